import json

import gguf
import pytest

import workbench as wb
from tests.support import quantised, random_model
from workbench import lab
from workbench.cost.device_fit import fitted, published_rows
from workbench.cost.devices import device_named, efficiency, table
from workbench.sources.outline import outline

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("shape", "weight_type", "gib"),  # as llama-bench prints them
    [("llama-3-8b", "q4_k_m", 4.58), ("llama-3-8b", "f16", 14.96), ("llama-2-7b", "q4_0", 3.56)],
)
def test_weights_have_their_published_size(shape, weight_type, gib):
    assert wb.estimate(shape, "a100", weight_type).weight_bytes / 2**30 == pytest.approx(gib, abs=0.006)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["q4_k_m", "q5_k_m", "q4_0"])
@pytest.mark.parametrize(("width", "tied"), [(256, False), (96, True)])
def test_a_shape_is_mixed_as_llama_quantize_does(tmp_path_factory, tmp_path, recipe, width, tied):
    config = lab.Config(11, width, 256, 2, 1, 128, 512, 2048, tied=tied)
    file = quantised(random_model(tmp_path_factory, config).path, tmp_path / "q.gguf", recipe.upper())
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors}
    assert outline(config, recipe).sizes() == sizes == outline(file).sizes()
    assert wb.estimate(file, "m4").weight_type == recipe


def test_a_config_a_folder_and_a_shape_agree(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    sources = (tmp_path, tmp_path / "config.json", "llama-3-8b", "synth:llama-3-8b")
    assert len({(own.memory_bytes, own.ttft, own.tpot) for own in (wb.estimate(s, "RTX 4090") for s in sources)}) == 1


def test_memory_and_limits_follow_the_settings():
    one = wb.estimate("llama-3-8b", "rtx-4090", "q4_k_m", context=8192)
    many = wb.estimate("llama-3-8b", "rtx-4090", "q4_k_m", context=8192, concurrency=24)
    narrow = wb.estimate("llama-3-8b", "rtx-4090", "q4_k_m", context=8192, concurrency=24, kv_type="q8_0")
    assert one.cache_bytes == 2**30 and many.cache_bytes == 24 * 2**30 == narrow.cache_bytes * 64 / 34
    assert (one.fits, many.fits, narrow.fits) == (True, False, True) and "DOES NOT FIT" in repr(many)
    assert one.limits == {"prefill": "arithmetic", "decode": "memory bandwidth"}
    assert many.limits["decode"] == "attention" and one.ttft < many.ttft and one.tpot < narrow.tpot < many.tpot
    assert repr(one).startswith("ESTIMATE, not measured") and f"{one.errors['decode'].factor:.2f}× the" in repr(one)


@pytest.mark.parametrize(("context", "local_cells"), [(1200, 1200), (2048, 1536), (32768, 1536)])
def test_gemmas_local_layers_hold_their_window_and_a_step(context, local_cells):
    found = wb.estimate("gemma-3-27b", "rtx-4090", "q4_k_m", context=context, concurrency=3)
    assert found.cache_bytes == 3 * (10 * context + 52 * local_cells) * 8192


@pytest.mark.parametrize(
    ("model", "device"),
    [("Llama-3-8B", "RTX4090"), ("llama3_8b", "NVIDIA GeForce RTX 4090"), ("LLAMA 3 8B", "rtx_4090")],
)
def test_names_may_be_spelt_as_people_do(model, device):
    assert repr(wb.estimate(model, device)) == repr(wb.estimate("llama-3-8b", "rtx-4090"))


def test_every_name_and_title_finds_its_own_device():
    assert all(device_named(name) is device_named(own.title) is own for name, own in lab.devices().items())


def test_memory_is_given_in_one_unit():
    assert "the 23.3 GiB that are usable of the device's 24 GiB" in repr(wb.estimate("llama-3-8b", "rtx-4090"))


def test_ones_own_figures_give_what_the_name_gives():
    assert wb.estimate("llama-3-8b", wb.Device(24, 1008, 330)).tpot == wb.estimate("llama-3-8b", "rtx-4090").tpot


def test_every_figure_has_a_source():
    assert all(
        line[f"{name}_source"] for line in table("devices/devices") for name in ("memory", "bandwidth", "tflops")
    )


@pytest.mark.parametrize("kind", ["nvidia", "apple"])
def test_the_shipped_fit_is_that_of_the_shipped_rows(kind):
    rows = [row for row in published_rows() if row.kind == kind]
    fresh = fitted(rows)
    for row in rows:
        assert row.predicted_seconds(efficiency(kind)) == pytest.approx(row.predicted_seconds(fresh), rel=0.01)

    left_out = rows[-1]
    others = [row for row in rows if all(row.line[name] != left_out.line[name] for name in ("device", "model"))]
    line = table("devices/held-out")[published_rows().index(left_out)]
    expected = left_out.tokens / left_out.predicted_seconds(fitted(others))
    assert float(line["estimated_tok_s"]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("llama-3-8b", "rtx-409"), "rtx-4090"),
        (("llama-8b", "m4"), "llama-3-8b"),
        (("llama-3-8b", "m4", "q3"), "q4_k_m"),
        (("nowhere/at/all.gguf", "m4"), "all.gguf"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.estimate(*arguments)


def test_a_faster_device_serves_many_sequences_faster():
    slow, fast = (wb.estimate("llama-3-8b", wb.Device(80, 1000 * k, 300 * k), concurrency=128) for k in (1, 4))
    assert slow.tpot > 3 * fast.tpot and "less certain" in repr(fast)
