import gguf
import numpy as np
import pytest

import workbench as wb
from tests.support import rewrite, tokens
from workbench.sources.gguf_reader import read_gguf


def test_reader_agrees_with_the_gguf_package(odd_file):
    ours, theirs = read_gguf(odd_file), gguf.GGUFReader(odd_file)
    assert ours.metadata == {name: f.contents() for name, f in theirs.fields.items() if not name.startswith("GGUF.")}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert np.array_equal(ours.tensors[tensor.name].floats(), tensor.data)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1000], "truncated: it ends inside tensor"),
        (lambda data: data[:3000], "truncated: it ends inside its header"),
        (lambda data: b"", "empty"),
        (lambda data: b"\n<!DOCTYPE html><html>", "HTML page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"PK\3\4" + data, "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "version"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "tensors, and the limit"),
    ],
)
def test_a_damaged_file_is_named_for_what_it_is(odd_file, tmp_path, change, cause):
    (tmp_path / "m.gguf").write_bytes(change(odd_file.read_bytes()))
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "gpt2"}, {}, "architecture 'gpt2'"),
        ({"general.architecture": "mamba"}, {}, "Mamba model .* recurrent layers"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": "two"}, {}, "should be one int"),
        ({"llama.attention.head_count_kv": 4}, {}, "divide evenly"),
        ({"llama.expert_count": 8}, {}, "experts_used must be"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, {}, "lacks the tensor blk.0.ffn_gate_exps"),
        ({}, {"blk.0.ssm_a": np.zeros(4, np.float32)}, "blk.0.ssm_a"),
        ({"llama.rope.scaling.type": "novel"}, {}, "'novel' RoPE scaling"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, {}, "RoPE setting llama.rope.scaling.yarn_log"),
        ({"tokenizer.ggml.eos_token_id": 9999}, {}, "eos_token_id"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"blk.0.attn_k.weight": np.zeros((47, 96), np.float32)}, r"attn_k.weight has shape \(47, 96\)"),
        ({}, {"blk.0.novel.weight": np.zeros(4, np.float32)}, "blk.0.novel.weight"),
        ({}, {"blk.0.attn_k.weight": np.zeros((48, 96), np.int32)}, "type I32"),
    ],
)
def test_what_the_engine_cannot_honour_is_refused_by_name(odd_file, tmp_path, keys, tensors, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(rewrite(odd_file, tmp_path / "m.gguf", keys, tensors))


def test_stacked_matrices_may_differ_in_type(odd_file, tmp_path):
    float16s = read_gguf(odd_file).tensors["blk.0.attn_k.weight"].floats().astype(np.float16)
    files = [
        rewrite(odd_file, tmp_path / f"{kind}.gguf", tensors={"blk.0.attn_k.weight": float16s.astype(kind)})
        for kind in ("float16", "float32")
    ]
    mixed, plain = (wb.Engine(wb.load(file)).prefill(tokens(9)) for file in files)
    assert np.array_equal(mixed, plain)
