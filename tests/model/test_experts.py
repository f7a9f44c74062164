"""What is particular to mixtures of experts. `test_families.py` compares them with transformers and llama.cpp."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch

import workbench as wb
from tests.conftest import ODD
from tests.hf_models import hf_logits, save_random_model
from tests.model.test_families import CASES, error
from tests.support import (
    MOST_THREADS,
    all_logits,
    edit_json,
    llama_cpp_logits,
    quantised,
    random_model,
    rewrite,
    tokens,
)
from tests.tiny_models import tiny_model
from workbench import lab
from workbench.backends.torch.experts import sort_into_blocks
from workbench.errors import FallbackWarning
from workbench.model.formats import WEIGHT_TYPES
from workbench.sources.outline import outline

MIXTURE = replace(ODD, width=96, ffn_width=64, experts=7, experts_used=3)
IDS = tokens(450)  # some expert gets more than one band of rows


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return random_model(tmp_path_factory, MIXTURE)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_logits_do_not_depend_on_the_batch_the_threads_or_a_replay(mixture, weight_type):
    model = wb.load(mixture.path, weight_type)
    assert model.tensors["blk.0.ffn_gate_inp.weight"].kind.name == "F32"
    assert model.tensors["blk.0.ffn_up_exps.weight"].kind.name == weight_type.upper()
    expected = all_logits(wb.Engine(model), IDS)
    for size, options in [(1, {}), (3, {"threads": 1}), (30, {"threads": MOST_THREADS}), (70, {"replay": False})]:
        engine = wb.Engine(model, **options)
        got = [all_logits(engine, IDS[first : first + size]) for first in range(0, 210, size)]
        assert np.array_equal(np.concatenate(got), expected[:210])
    for backend in ("reference", "torch"):  # rounding may tip a row's choice of experts
        by_row = np.abs(all_logits(wb.Engine(model, backend, device="cpu"), IDS) - expected).mean(axis=1)
        assert np.median(by_row) < (0.03 if "q" in weight_type else 0.002) * expected.std()


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_experts_of_odd_sizes_and_mixed_types(tmp_path_factory, tmp_path, backend):
    plain = random_model(tmp_path_factory, replace(MIXTURE, width=52, ffn_width=21, experts=2, experts_used=2))
    name = "blk.0.ffn_gate_exps.weight"
    model = wb.load(rewrite(plain.path, tmp_path / "m.gguf", tensors={name: plain.tensors[name].floats().astype("f2")}))
    assert [part.kind.name for part in model.weights.layers[0].gate_up.parts] == ["F16", "F32"]
    got, expected = (all_logits(wb.Engine(model, own, device="cpu"), IDS[:70]) for own in (backend, "reference"))
    assert error(got, expected) < 2e-3


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_only_the_chosen_experts_are_read_and_a_broken_router_is_reported(mixture, tmp_path, backend):
    def first_logits(path):
        return wb.Engine(wb.load(path), backend, device="cpu").decode(5)

    shares = wb.Engine(mixture, backend, device="cpu").inspect([5]).routing[1][0]
    assert np.count_nonzero(shares) == 3 and shares.sum() == pytest.approx(1)
    name = "blk.1.ffn_down_exps.weight"
    spoiled = np.where(shares[:, None, None] > 0, mixture.tensors[name].floats(), np.float32("nan"))
    assert np.array_equal(
        first_logits(rewrite(mixture.path, tmp_path / "a", tensors={name: spoiled})), first_logits(mixture.path)
    )
    router = mixture.tensors[name := "blk.1.ffn_gate_inp.weight"].floats().copy()
    router[shares.argmin()] = np.nan
    assert np.isnan(first_logits(rewrite(mixture.path, tmp_path / "b", tensors={name: router}))).all()


@pytest.mark.slow
@pytest.mark.parametrize("experts", [5, 8])
def test_k_quants_run_as_in_llama_cpp_and_have_the_estimated_sizes(tmp_path_factory, tmp_path, experts):
    config = replace(MIXTURE, width=256, ffn_width=256, heads=4, head_size=64, experts=experts, experts_used=2)
    file = quantised(random_model(tmp_path_factory, config).path, tmp_path / "q.gguf", "Q4_K_M")
    assert outline(config, "q4_k_m").sizes() == {t.name: t.n_bytes for t in gguf.GGUFReader(file).tensors}
    exact, ours = (all_logits(wb.Engine(wb.load(file), own), IDS[:60]) for own in ("reference", "numba"))
    own, peer = (np.median(np.abs(got - exact).mean(axis=1)) for got in (ours, llama_cpp_logits(file, IDS[:60])))
    assert own < 1.25 * peer < 0.1 * exact.std()


@pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU")
def test_torch_runs_them_in_a_graphs_padded_steps(mixture):
    engine, exact = wb.Engine(mixture, "torch", device="cpu", cuda_graphs=True), wb.Engine(mixture, "reference")
    assert engine.cuda_graphs
    for count in (37, 3, 1):
        np.testing.assert_allclose(engine.prefill(IDS[:count]), exact.prefill(IDS[:count]), atol=1e-3)


@pytest.mark.parametrize("rows", [1, 8, 9, 100])
@pytest.mark.parametrize("favourites", [3, 4, 7])
def test_every_visit_has_a_place_in_a_block_of_its_expert(rows, favourites):
    chosen = torch.rand(rows, favourites, generator=torch.Generator().manual_seed(0)).argsort()[:, :3] + 7 - favourites
    blocks = sort_into_blocks(chosen, 7)
    size = len(blocks.rows) // len(blocks.experts)
    assert blocks.experts[blocks.places // size].equal(chosen.flatten())
    assert blocks.rows[blocks.places].equal(torch.arange(3 * rows) // 3) and len(blocks.rows) <= 6 * rows


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixtral", "granite moe", "qwen3 moe"])
def test_routing_is_transformers_and_either_layout_of_a_folder_converts(tmp_path, case):
    hf = save_random_model(tmp_path, **CASES[case])
    scores = []
    for router in (module for module in hf.modules() if "Router" in type(module).__name__):
        router.register_forward_hook(lambda _, __, output: scores.append(output[0]))
    expected = hf_logits(hf, IDS[:40])
    view = wb.Engine(wb.load(tmp_path, "f32"), "reference").inspect(IDS[:40])
    for shares, own in zip(view.routing, scores, strict=True):
        assert np.array_equal(shares.argmax(axis=1), own.argmax(dim=1))
    as_in_memory = {name: weight.detach().numpy() for name, weight in hf.named_parameters()}
    safetensors.numpy.save_file(as_in_memory, tmp_path / "model.safetensors")
    assert error(all_logits(wb.Engine(wb.load(tmp_path, "f32")), IDS[:40]), expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"norm_topk_prob": False}, {"decoder_sparse_step": 2}, {"mlp_only_layers": [0]}])
def test_what_is_not_run_is_refused_by_name(tmp_path, change):
    save_random_model(tmp_path, **CASES["qwen3 moe"])
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(wb.WorkbenchError, match=next(iter(change))):
        wb.load(tmp_path)


@pytest.mark.slow
def test_a_folder_that_lacks_an_expert_is_refused(tmp_path):
    save_random_model(tmp_path, **CASES["mixtral"])
    tensors = safetensors.numpy.load_file(file := tmp_path / "model.safetensors")
    safetensors.numpy.save_file({name: own for name, own in tensors.items() if ".experts.1.w2" not in name}, file)
    with pytest.raises(wb.WorkbenchError, match="not all there"):
        wb.load(tmp_path)


@pytest.mark.parametrize(("shape", "total", "active"), [("qwen3-30b-a3b", 30.5, 3.3), ("mixtral-8x7b", 46.7, 12.9)])
def test_total_and_active_weights_are_the_published_ones(shape, total, active):
    config = outline(shape).config
    assert (config.total_weights / 1e9, config.active_weights / 1e9) == pytest.approx((total, active), abs=0.06)


def test_the_cost_of_a_batch_is_that_of_the_experts_that_it_touches(mixture):
    random = np.random.default_rng(0)
    touched = np.mean([len({*random.random((4, 7)).argsort()[:, :3].flat}) for _ in range(3000)])
    assert MIXTURE.experts_touched(4) == pytest.approx(touched, rel=0.01)
    cost = lab.Cost.of(mixture)
    one_expert = 4 * MIXTURE.layers * 3 * 96 * 64  # bytes
    assert cost.layer_bytes_for(4) == pytest.approx(cost.layer_bytes + (MIXTURE.experts_touched(4) - 3) * one_expert)
    assert cost.layer_bytes_for(1000) == sum(t.nbytes for n, t in mixture.tensors.items() if "blk" in n and t.rows > 1)
    assert cost.layer_bytes == 4 * cost.layer_weights


@pytest.mark.slow
def test_a_mixture_is_calibrated_profiled_and_estimated(mixture):
    engine = wb.Engine(mixture)
    assert wb.calibrate(engine, 0).seconds(8) > 0
    parts = lab.profile_step(engine, 4)
    assert parts["experts"].seconds > 0 and "down" not in parts
    sparse, dense = (wb.estimate(shape, "a100", "q4_k_m") for shape in ("qwen3-30b-a3b", "llama-3-8b"))
    assert sparse.weight_bytes > 3 * dense.weight_bytes and sparse.decode.weights < dense.decode.weights / 2
    assert "3.4B of 30.5B weights are active" in repr(sparse)


def test_an_early_file_with_a_tensor_for_each_expert(mixture, tmp_path):
    tensors = {}
    for name, tensor in mixture.tensors.items():
        if "_exps" in name:
            tensors[name] = None
            tensors |= {name.replace("_exps", f".{n}"): own.floats() for n, own in enumerate(tensor.experts())}
    early = rewrite(mixture.path, tmp_path / "m.gguf", tensors=tensors)
    for weight_type in ("f32", "q8_0"):
        got, expected = (wb.Engine(wb.load(path, weight_type)).prefill(IDS[:40]) for path in (early, mixture.path))
        assert np.array_equal(got, expected)
    assert outline(early).sizes() == outline(wb.load(early)).sizes()
    with pytest.raises(wb.WorkbenchError, match="not all there"):
        wb.load(rewrite(early, tmp_path / "holed.gguf", tensors={"blk.1.ffn_up.2.weight": None}))


def test_no_arm_is_named_for_graphs_that_a_hybrid_does_not_have():
    with pytest.warns(FallbackWarning):
        assert list(lab.eager_and_graphs(tiny_model("lfm2"), 8, None, "cpu")) == ["eager", "eager again"]
