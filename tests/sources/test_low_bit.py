"""Low-bit models: their names, their conversions, and what they cost in memory."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.sources.folders import save_llama
from tests.support import all_logits, llama_cpp_logits, quantised, rewrite, tokens
from workbench import lab
from workbench.bench import output, peer_race, peers
from workbench.cli import main
from workbench.sources.loader import load_file
from workbench.sources.synth import SHAPES

Type = gguf.GGMLQuantizationType
WIDE = replace(SHAPES["tiny"], width=256, ffn_width=512, head_size=64)  # K-quants need rows of 256


@pytest.fixture(scope="module")
def q4_k_m():
    return lab.load_slice(WIDE, "q4_k_m").path


@pytest.fixture(scope="module")
def iq3_s(q4_k_m, tmp_path_factory):
    """IQ3_S, which has no kernel, wherever the other file has Q4_K. Bytes of 0 are valid blocks."""
    tensors = {
        name: (np.zeros((tensor.rows, tensor.shape[-1] // 256 * 110), np.uint8), Type.IQ3_S)
        for name, tensor in wb.load(q4_k_m).tensors.items()
        if tensor.kind == Type.Q4_K
    }
    keys = {"general.file_type": int(gguf.LlamaFileType.MOSTLY_IQ3_S), "general.name": "wide"}
    return rewrite(q4_k_m, tmp_path_factory.mktemp("models") / "m.gguf", keys, tensors)


def test_a_mixed_file_keeps_its_name_its_types_and_its_size(q4_k_m, capsys):
    model, stored = wb.load(q4_k_m), gguf.GGUFReader(q4_k_m).tensors
    assert model.weight_type == wb.load(q4_k_m, "Q4_K_M").weight_type == "q4_k_m"
    assert {name: tensor.kind for name, tensor in model.tensors.items()} == {t.name: t.tensor_type for t in stored}
    assert model.nbytes == sum(tensor.n_bytes for tensor in stored)
    assert [part.kind for part in model.weights.layers[1].qkv.parts] == [Type.Q4_K, Type.Q6_K]
    assert lab.conditions(wb.Engine(model))["weight_type"] == "q4_k_m"
    assert "converted" not in capsys.readouterr().err
    assert wb.load(q4_k_m, "f16").weight_type == "f16"


def test_a_mixed_file_has_the_same_bits_in_every_mode(q4_k_m):
    model, ids = wb.load(q4_k_m), tokens(75)
    one_by_one = wb.Engine(model, threads=1)
    assert np.array_equal(all_logits(wb.Engine(model), ids), [one_by_one.decode(token) for token in ids])


def test_torch_runs_its_own_values(q4_k_m, capsys):
    got = all_logits(wb.Engine(wb.load(q4_k_m), "torch", device="cpu"), tokens(20))
    expected = all_logits(wb.Engine(wb.load(q4_k_m), "reference"), tokens(20))
    assert np.abs(got - expected).max() < 1e-4 * np.ptp(expected)
    assert not capsys.readouterr().err


def test_a_widened_file_is_named_for_what_runs_and_for_what_it_was(iq3_s):
    for model in (wb.load(iq3_s), wb.load(iq3_s, "iq3_s"), wb.load(iq3_s, "q8_0")):
        conditions = lab.conditions(wb.Engine(model))
        assert (conditions["weight_type"], conditions["model"]) == ("q8_0", "wide (from IQ3_S)")
        assert model.stored_type == "iq3_s"


def test_a_few_widened_tensors_do_not_rename_a_mix(q4_k_m, tmp_path):
    tensors = {"blk.0.attn_q.weight": (np.zeros((256, 110), np.uint8), Type.IQ3_S)}
    model = wb.load(rewrite(q4_k_m, tmp_path / "m.gguf", tensors=tensors))
    assert (model.weight_type, model.name) == ("q4_k_m", wb.load(q4_k_m).name)


@pytest.mark.parametrize("weight_type", ["q5_k_m", "q4_k_s", "q6_k", "iq4_xs"])
def test_a_type_that_only_llama_cpp_makes_is_refused_for_other_weights(q4_k_m, odd_file, tmp_path, weight_type):
    for source in (save_llama(tmp_path), odd_file, q4_k_m):
        with pytest.raises(wb.WorkbenchError, match=f"does not hold {weight_type} weights.*llama-quantize"):
            wb.load(source, weight_type)


@pytest.mark.parametrize(("name", "kind"), [("q4_k_m", Type.Q4_K), ("q5_k_s", Type.Q5_K), ("q6_k", Type.Q6_K)])
def test_a_random_model_really_has_a_k_quants_type(name, kind):
    """Lessons pass a file's type on: `lab.load_slice(shape, model.weight_type)`."""
    model = lab.load_slice(WIDE, name)
    assert model.weight_type == name and model.weights.layers[0].gate_up.kind == kind
    assert model.tensors["blk.0.ffn_up.weight"].floats().std() == pytest.approx(256**-0.5, rel=0.6)
    assert np.isfinite(wb.Engine(model).prefill(tokens(9))).all()


def test_no_random_model_has_a_type_without_a_kernel():
    with pytest.raises(wb.WorkbenchError, match="no kernel for iq3_s"):
        wb.load("synth:tiny", "iq3_s")


@pytest.mark.parametrize("weight_type", ["q8_0", "q4_0", "f16"])
def test_bench_refuses_a_type_that_the_file_does_not_run_in(q4_k_m, iq3_s, capsys, weight_type):
    for file, own in ((q4_k_m, "q4_k_m"), (iq3_s, "iq3_s")):
        assert main(["bench", "-m", str(file), "--type", weight_type, "-p", "4", "-n", "0", "-r", "1"]) == 1
        assert f"holds {own} weights, not {weight_type}" in capsys.readouterr().err
        assert load_file(file, own.upper()) == file


@pytest.mark.parametrize(("engine", "named"), [("workbench", "Q8_0"), ("llama.cpp", "IQ3_S")])
def test_each_row_of_a_race_names_the_type_that_its_engine_ran(iq3_s, engine, named):
    model = wb.load(iq3_s)
    timing = peer_race.Timing(peers.Setup(engine, str(iq3_s), 4, 1, 4), peers.Test(4, 0, 0), "1", "", None, [0.1])
    assert output.record(timing, timing, model)["model_type"].endswith(named)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K"]
)
def test_a_random_k_quant_has_the_types_of_llama_quantize_and_runs_in_llama_cpp(tmp_path, recipe):
    ours = lab.load_slice(WIDE, recipe)
    theirs = wb.load(quantised(lab.load_slice(WIDE, "f32").path, tmp_path / "m.gguf", recipe))
    assert {name: own.kind for name, own in ours.tensors.items()} == {n: t.kind for n, t in theirs.tensors.items()}
    expected = llama_cpp_logits(ours.path, tokens(20))
    assert np.abs(all_logits(wb.Engine(ours), tokens(20)) - expected).mean() < 6e-2 * expected.std()


def test_a_label_does_not_rename_wide_tensors(odd_file, tmp_path):
    assert wb.load(rewrite(odd_file, tmp_path / "m.gguf", {"general.file_type": 15})).weight_type == "f32"


@pytest.mark.slow
@pytest.mark.parametrize("weight_type", ["q4_0", "q4_1", "q5_0", "q5_1"])
def test_a_conversion_writes_the_bytes_of_llama_quantize(tmp_path, weight_type):
    for kind in ("f32", weight_type):
        main(["synth", "tiny", "--type", kind, "-o", str(tmp_path / f"{kind}.gguf")])
    ours = tmp_path / f"{weight_type}.gguf"
    theirs = quantised(tmp_path / "f32.gguf", tmp_path / "theirs.gguf", weight_type.upper())

    def contents(path):
        return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}

    assert contents(ours) == contents(theirs)
    model = wb.load(ours)
    assert model.weight_type == weight_type and model.weights.output.kind == Type.Q8_0
    expected = llama_cpp_logits(ours, tokens(20))
    assert np.abs(all_logits(wb.Engine(model), tokens(20)) - expected).mean() < 3e-2 * expected.std()
    assert np.array_equal(
        all_logits(wb.Engine(wb.load(tmp_path / "f32.gguf", weight_type)), tokens(20)),
        all_logits(wb.Engine(model), tokens(20)),
    )
