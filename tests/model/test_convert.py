import json

import numpy as np
import pytest

import workbench as wb
from tests.hf_models import byte_level_tokenizer, hf_logits, save_random_model
from tests.support import all_logits, llama_cpp_logits, tokens
from workbench.model.sources import convert
from workbench.model.tensors import WEIGHT_TYPES

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = {
    "plain": {},
    "tied, sharded": {"tie_word_embeddings": True, "shard": "100kB"},
    "odd sizes": {"hidden_size": 52, "intermediate_size": 75, "head_dim": 10, "num_key_value_heads": 1},
    "large heads": {"head_dim": 128, "num_key_value_heads": 4},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
}
IDS = tokens(150)


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    expected = hf_logits(save_random_model(folder, **CASES[request.param]), IDS)
    convert(folder, WEIGHT_TYPES["f32"], folder / "m.gguf")
    return folder / "m.gguf", expected


def test_logits_match_transformers(converted):
    path, expected = converted
    assert np.abs(all_logits(wb.Engine(wb.load(path)), IDS) - expected).max() < 2e-3 * np.ptp(expected)


def test_llama_cpp_runs_the_same_file(converted):
    path, expected = converted
    assert np.abs(llama_cpp_logits(path, IDS) - expected).max() < 2e-3 * np.ptp(expected)


@pytest.mark.parametrize(("weight_type", "tolerance"), [("f16", 2e-3), ("bf16", 2e-2), ("q8_0", 4e-2)])
def test_narrow_types_stay_close(converted, weight_type, tolerance):
    path, expected = converted
    logits = all_logits(wb.Engine(wb.load(path, weight_type)), IDS)
    assert np.abs(logits - expected).max() < tolerance * np.ptp(expected)


def test_the_tokenizer_survives(converted):
    text = "The baker's 12 ovens,\n  naïve 🙂"
    assert wb.load_tokenizer(converted[0]).encode(text) == byte_level_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"intermediate_size": 100}, "has shape"),
        ({"rms_norm_eps": None}, "missing or unusable"),
    ],
)
def test_a_folder_that_cannot_be_converted_leaves_no_file(tmp_path, change, cause):
    save_random_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(wb.WorkbenchError, match=cause):
        convert(tmp_path, WEIGHT_TYPES["f16"], tmp_path / "out" / "m.gguf")
    assert not list(tmp_path.glob("out/*"))
