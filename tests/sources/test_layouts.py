"""Files from llama.cpp's converter with `--fuse-qkv` or `--fuse-gate-up-exps` give the logits of the unfused file."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import all_logits, random_model, rewrite, tokens
from workbench.sources.outline import outline

QKV = ("attn_qkv", ("attn_q", "attn_k", "attn_v"))
GATE_UP = ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))
MIXTURE = {"experts": 5, "experts_used": 2, "ffn_width": 64}


def fused(source, target, fusions, roles=("weight", "bias"), layers=(0, 1)):
    """As the converter does it: the parts' outputs follow one another, in each expert."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    changes = {}
    for whole, parts in fusions:
        for pattern in (f"blk.{layer}.%s.{role}" for layer in layers for role in roles):
            if found := [stored[pattern % part] for part in parts if pattern % part in stored]:
                data = np.concatenate([part.data for part in found], axis=max(found[0].data.ndim - 2, 0))
                changes |= {part.name: None for part in found} | {pattern % whole: (data, found[0].tensor_type)}
    assert changes
    return rewrite(source, target, tensors=changes)


@pytest.mark.parametrize(
    ("changes", "fusions", "options"),
    [
        ({}, [QKV], {}),
        ({}, [QKV], {"layers": [1]}),
        ({"architecture": "qwen2"}, [QKV], {}),
        ({"architecture": "qwen2"}, [QKV], {"roles": ["weight"]}),
        ({"architecture": "gemma3"}, [QKV], {}),
        (MIXTURE, [GATE_UP], {}),
        (MIXTURE | {"architecture": "qwen3moe"}, [QKV, GATE_UP], {}),
    ],
)
def test_a_fused_file_has_the_same_logits(tmp_path_factory, tmp_path, changes, fusions, options):
    plain = random_model(tmp_path_factory, replace(ODD, **changes)).path
    path = fused(plain, tmp_path / "fused.gguf", fusions, **options)
    for weight_type in (None, "q8_0"):
        got, expected = (all_logits(wb.Engine(wb.load(own, weight_type)), tokens(20)) for own in (path, plain))
        assert np.array_equal(got, expected)
    assert outline(path).sizes() == outline(plain).sizes()


def test_a_fused_file_of_low_bit_blocks(tmp_path):
    plain = wb.load("synth:tiny", "q4_0").path
    model = wb.load(fused(plain, tmp_path / "fused.gguf", [QKV]))
    assert np.array_equal(wb.Engine(model).prefill(tokens(9)), wb.Engine(wb.load(plain)).prefill(tokens(9)))
    assert model.weight_type == "q4_0"


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("attn_qkv", (239, 96), r"attn_qkv.weight has shape \(239, 96\)"),
        ("attn_qkv", (240, 96), "holds blk.0.attn_q.weight twice"),
        ("ffn_gate_up_exps", (2, 320, 96), "ffn_gate_up_exps.weight, which the engine does not use"),
    ],
)
def test_a_fused_tensor_that_does_not_belong_is_refused(odd_file, tmp_path, name, shape, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(rewrite(odd_file, tmp_path / "m.gguf", tensors={f"blk.0.{name}.weight": np.zeros(shape, "f4")}))
