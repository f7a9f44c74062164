"""Files as people really have them: quantised, split, on the hub, too large, or damaged."""

import struct
import tracemalloc
import warnings
from dataclasses import replace

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.support import (
    all_logits,
    llama_cpp_logits,
    mean_kl,
    quantised,
    random_model,
    rewrite,
    tokens,
    write,
    write_parts,
)
from workbench.measure.prompts import shipped_prompt
from workbench.model import model as model_module
from workbench.sources.synth import SHAPES

Type = gguf.GGMLQuantizationType


def test_other_types_are_converted_and_one_line_says_so(model, odd_file, tmp_path, capsys):
    kinds = {"blk.0.attn_q.weight": Type.MXFP4, "blk.0.attn_k.weight": Type.Q5_1, "token_embd.weight": Type.Q5_0}
    packed = {name: (gguf.quants.quantize(model.tensors[name].floats(), kind), kind) for name, kind in kinds.items()}
    plain = {name: gguf.quants.dequantize(*pair) for name, pair in packed.items()}
    mixed, expected = (
        wb.load(rewrite(odd_file, tmp_path / f"{i}.gguf", tensors=t)) for i, t in enumerate([packed, plain])
    )
    said = capsys.readouterr().err
    assert said == f"odd: MXFP4 weights are converted to Q8_0 and will take {mixed.nbytes / 1e3:.1f} kB.\n"
    assert [mixed.tensors[name].kind for name in kinds] == [Type.Q8_0, Type.Q5_1, Type.Q5_0]
    assert np.abs(wb.Engine(mixed).prefill(tokens(9)) - wb.Engine(expected).prefill(tokens(9))).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_k_quants_hold_the_values_that_llama_cpp_reads(tmp_path_factory, tmp_path, recipe):
    """The default model is too narrow for K-quants in most of its matrices."""
    wide = random_model(tmp_path_factory, replace(SHAPES["tiny"], width=256, ffn_width=512, head_size=64))
    path = quantised(wide.path, tmp_path / "m.gguf", recipe)
    assert Type[recipe.removesuffix("_M")] in {tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    decoded = wb.load(quantised(path, tmp_path / "decoded.gguf", "F32")).tensors
    for name, tensor in wb.load(path, "f32").tensors.items():
        np.testing.assert_allclose(tensor.floats(), decoded[name].floats(), rtol=0, atol=1e-6)
    assert wb.load(path).weight_type == recipe.lower()
    theirs = llama_cpp_logits(path, tokens(64))
    ours = all_logits(wb.Engine(wb.load(path)), tokens(64))
    assert np.abs(ours - theirs).mean() < 6e-2 * theirs.std()  # both round activations to 8 bits, as for Q8_0


@pytest.mark.slow
def test_the_default_model_quantised_by_llama_cpp(tmp_path):
    engine = wb.Engine(wb.load(quantised(wb.load().path, tmp_path / "m.gguf", "Q4_K_M")))
    ids = engine.model.tokenizer.encode(shipped_prompt("long"))[:128]
    logits = all_logits(engine, ids)
    question = engine.model.tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in "".join(engine.generate(question, 16))
    theirs, exact = llama_cpp_logits(tmp_path / "m.gguf", ids), all_logits(wb.Engine(wb.load()), ids)
    assert mean_kl(theirs, logits) < 0.01
    assert mean_kl(exact, logits) <= 1.25 * mean_kl(exact, theirs)


@pytest.fixture
def parts(odd_file, tmp_path):
    return write_parts(odd_file, tmp_path / "odd-F32.gguf")


def test_any_part_of_a_split_file_opens_the_whole(parts, odd_file):
    expected = wb.Engine(wb.load(odd_file)).prefill(tokens(5))
    assert len(parts) == 3 and all(
        np.array_equal(wb.Engine(wb.load(part)).prefill(tokens(5)), expected) for part in parts
    )
    parts[1].unlink()
    with pytest.raises(wb.WorkbenchError, match=r"Part 2 of 3 is missing: .*odd-F32-00002-of-00003.gguf"):
        wb.load(parts[0])
    with pytest.raises(wb.WorkbenchError, match="one of 3 parts"):
        wb.load(parts[0].rename(parts[0].with_name("renamed.gguf")))


def test_a_model_that_cannot_fit_is_refused_with_figures(odd_file, monkeypatch):
    monkeypatch.setattr(model_module, "memory_bytes", lambda: 500_000)
    with pytest.raises(wb.WorkbenchError, match=r"needs 1.\d MB for its weights, and this machine has 500.0 kB"):
        wb.load(odd_file)
    assert wb.load(odd_file, "q8_0")


def test_an_adapter_is_named_as_one(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "tuned.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    write(writer)
    with pytest.raises(wb.WorkbenchError, match="LoRA adapter"):
        wb.load(tmp_path / "tuned.gguf")


def test_a_size_given_for_each_layer_must_be_the_same_in_all(odd_file, tmp_path):
    keys = {"llama.attention.head_count_kv": [2, 2], "llama.feed_forward_length": [160, 160]}
    assert wb.load(rewrite(odd_file, tmp_path / "a.gguf", keys)).config == wb.load(odd_file).config
    with pytest.raises(wb.WorkbenchError, match="head_count_kv in some layers"):
        wb.load(rewrite(odd_file, tmp_path / "b.gguf", {"llama.attention.head_count_kv": [2, 0]}))


def header(tensors, keys, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    "data",
    [
        header(2**60, 0),
        header(0, 2**60),
        header(0, 1, struct.pack("<Q", 2**62)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 2**40)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 6, 2**21)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 9, 5) * 1000),
        header(1, 0, KEY + struct.pack("<I", 2**31)),
        header(1, 0, KEY + struct.pack("<IQQIQ", 2, 2**40, 2**40, 0, 0)),
    ],
)
def test_absurd_headers_are_refused_without_allocating(tmp_path, data):
    (tmp_path / "m.gguf").write_bytes(data + bytes(100_000))
    tracemalloc.start()
    with pytest.raises(wb.WorkbenchError):
        wb.load(tmp_path / "m.gguf")
    assert tracemalloc.get_traced_memory()[1] < 1e6
    tracemalloc.stop()


def test_mutated_files_load_or_are_refused(tmp_path):
    original, random, outcomes = wb.load("synth:tiny", "q8_0").path.read_bytes(), np.random.default_rng(0), set()
    vocabulary, records = original.index(b"tokenizer.ggml.tokens"), original.index(b"tokenizer.ggml.bos")
    for _ in range(400):
        data = bytearray(original)
        low, high = [(0, vocabulary + 60), (records, records + 1500), (0, len(data))][random.integers(3)]
        for at in random.integers(low, high, random.integers(1, 4)):
            data[at] = random.choice([0, 1, 2, 8, 9, 127, 255, random.integers(256)])
        (tmp_path / "m.gguf").write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                "".join(wb.Engine(wb.load(tmp_path / "m.gguf"), context=16).generate("Hi é", 2))
            outcomes.add("ran")
        except wb.WorkbenchError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
