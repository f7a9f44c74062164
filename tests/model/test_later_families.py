"""LFM2, Ministral 3, Qwen3.5, Gemma 4 and qwen4exp, as tiny random models, against transformers and llama.cpp."""

import copy
import functools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from tests.hf_models import hf_logits, save_random_model
from tests.support import all_logits, edit_json, llama_cpp_logits, llama_cpp_peer, python, rewrite, tokens
from tests.tiny_models import TINY, tiny_model
from workbench.bench.hf_model import hf_model
from workbench.model.mixes import mixed_types
from workbench.model.tensors import Type
from workbench.sources.gguf_reader import read_gguf
from workbench.sources.loader import convert
from workbench.sources.synth import write_random_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU", "ignore:A mixture of experts runs without"),
]

PEER = "0.3.38"  # the first llama-cpp-python that was tried with all of these families
LLAMA_CPP = os.environ.get("WORKBENCH_LLAMA_CPP")
BLOCK_SIZES = "qwen4exp.attention.compress_ratios"
DELTA, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
QWEN35 = {
    "num_hidden_layers": 4,
    "layer_types": [DELTA, DELTA, FULL, DELTA],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
QWEN35_MOE = QWEN35 | {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
QWEN4EXP = QWEN35_MOE | {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "indexer_n_heads": 16,  # with few heads, several blocks score exactly 0, and programs break such ties differently
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
GEMMA4 = {
    "pad_token_id": 0,
    "vocab_size": 502,  # llama.cpp's converter cuts Gemma's embedding to its own count of the tokenizer's entries
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "sliding_window": 21,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 6.0,
}
LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 502}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
LFM2 = {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_ff_dim": 130, "block_multiple_of": 32}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
MINISTRAL = {
    "head_dim": 32,
    "rope_parameters": MINISTRAL_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.25},
}
CASES = {
    "lfm2": {"model_type": "lfm2", **LFM2},
    "mistral3": {"model_type": "ministral3", **MINISTRAL},
    "qwen35": {"model_type": "qwen3_5_text", "tie_word_embeddings": True, **QWEN35},
    "qwen35moe": {"model_type": "qwen3_5_moe_text", **QWEN35_MOE},
    "gemma4": {"model_type": "gemma4_text", "use_double_wide_mlp": True, **GEMMA4, **LAYER_INPUTS},
    "gemma4moe": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, **GEMMA4, **GEMMA4_EXPERTS},
    "qwen4exp": {"model_type": "qwen4_exp_text", **QWEN4EXP},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
GEMMA_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 8, "use_clipped_linears": True}
MULTIMODAL = {
    "lfm2_vl": {"text_config": CASES["lfm2"], "vision_config": VISION, "projector_hidden_size": 16},
    "mistral3": {"text_config": CASES["mistral3"], "vision_config": VISION, "tie_word_embeddings": False},
    "qwen3_5": {"text_config": QWEN35 | {"linear_num_value_heads": 2}, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {"text_config": QWEN35_MOE, "vision_config": QWEN_VISION},
    "qwen4_exp": {"text_config": QWEN4EXP | {"ple_layer_ids": []}, "vision_config": QWEN_VISION},
    "gemma4": {"text_config": GEMMA4 | LAYER_INPUTS | {"attention_k_eq_v": False}, "vision_config": GEMMA_VISION},
    "gemma4_unified": {"text_config": GEMMA4, "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}},
}
IDS = tokens(90)
IDS[40] = IDS[60] = IDS[61] = 1  # the end token, at which n-grams start anew
each_case = pytest.mark.parametrize("case", CASES)


def add_unused_tensors(folder, case):
    """Published folders have a block for multi-token prediction, or K and V in layers that share those of others."""
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    layer = {name.partition("layers.2.")[2]: values for name, values in stored.items() if "layers.2." in name}
    if case.startswith("qwen"):
        others = {"fc": (64, 128), "norm": 64, "pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 64}
        others = {"fc_embedding": (64, 64), "fc_hidden": (64, 64)} if case == "qwen4exp" else others
        stored |= {f"mtp.layers.0.{name}": values for name, values in layer.items()}
        stored |= {f"mtp.{name}.weight": np.ones(shape, "f4") for name, shape in others.items()}
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    if case.startswith("gemma4"):
        names = (f"self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm"))
        stored |= {f"model.layers.4.{name}": layer[name] for name in names}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(case):
        """Return our conversion of the case's folder, and transformers' logits."""
        folder = tmp_path_factory.mktemp(case)
        expected = hf_logits(save_random_model(folder, **copy.deepcopy(CASES[case])), IDS)
        add_unused_tensors(folder, case)
        convert(folder, Type.F32, folder / "m.gguf")
        return folder / "m.gguf", expected

    return build


def error(logits, expected):
    return np.abs(logits - expected).max() / np.ptp(expected)


def row_errors(logits, expected):
    return np.abs(logits - expected).mean(axis=1) / expected.std()


def our_logits(model, backend="numba"):
    """The cache is in float32, because rounding would tip near ties between experts and between blocks."""
    model = wb.load(model) if isinstance(model, Path) else model
    return all_logits(wb.Engine(model, backend, context=512, device="cpu", kv_type="f32"), IDS)


def their_logits(path):
    return llama_cpp_logits(path, IDS, oldest=PEER, type_k=Type.F32, type_v=Type.F32)


@each_case
@pytest.mark.parametrize("backend", ["reference", "numba", "torch"])
def test_logits_match_transformers(build, case, backend):
    path, expected = build(case)
    assert error(our_logits(path, backend), expected) < 2e-5


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_folder_gives_the_logits_of_its_text_model(tmp_path, model_type):
    ids = {"image_token_id": 522} if model_type in ("lfm2_vl", "mistral3") else {}
    hf = save_random_model(tmp_path, model_type, **copy.deepcopy(MULTIMODAL[model_type]), **ids)
    convert(tmp_path, Type.F32, tmp_path / "m.gguf")
    assert error(our_logits(tmp_path / "m.gguf", "reference"), hf_logits(hf, IDS)) < 2e-5


@each_case
def test_llama_cpp_gets_the_same_logits_from_our_conversion(build, case):
    path, expected = build(case)
    assert error(their_logits(path), expected) < 1e-3


@pytest.mark.parametrize("name", TINY)
def test_llama_cpp_gets_the_same_logits_from_a_synthetic_model(name):
    theirs = their_logits(tiny_model(name).path)
    assert error(our_logits(tiny_model(name)), theirs) < 1e-3


@pytest.fixture(scope="module")
def their_files(build):
    if not LLAMA_CPP:
        pytest.skip("needs llama.cpp's source in WORKBENCH_LLAMA_CPP")
    folders = {case: build(case)[0].parent for case in CASES}
    python(Path(__file__).with_name("their_converter.py"), LLAMA_CPP, *folders.values())
    files = {case: folder / "theirs.gguf" for case, folder in folders.items()}
    # The converter gives a block size only to "full_attention" layers, and our transformers renames those.
    sparse = rewrite(files["qwen4exp"], folders["qwen4exp"] / "sparse.gguf", {BLOCK_SIZES: [0, 0, 4, 0, 4]})
    return files | {"qwen4exp": sparse}


@each_case
def test_a_file_from_llama_cpps_converter_matches_transformers(build, their_files, case):
    merged = {
        "qwen35": "blk.0.attn_qkv_gate",
        "qwen35moe": "blk.4.nextn.eh_proj",
        "qwen4exp": "blk.0.hc_ffn_down_inject",
    }
    assert f"{merged.get(case, 'token_embd')}.weight" in read_gguf(their_files[case]).tensors
    assert error(our_logits(their_files[case]), build(case)[1]) < 2e-5


@pytest.mark.filterwarnings("ignore:.*no block size in attention.compress_ratios")
def test_qwen4exp_without_a_block_size_is_dense_as_in_llama_cpp(build, tmp_path):
    path, sparse = build("qwen4exp")
    theirs = their_logits(dense := rewrite(path, tmp_path / "m.gguf", {BLOCK_SIZES: [0] * 4}))
    assert error(our_logits(dense), theirs) < 1e-3 < error(theirs, sparse)


@each_case
def test_narrow_types_stay_close(build, case):
    """Rounding gives a few rows other experts or blocks, and the state passes that on. So the median row counts."""
    path, expected = build(case)
    # In Q8_0, llama.cpp errs by up to 0.1 on these models. The next test compares case by case.
    for weight_type, limit in [("f16", 3e-3), ("bf16", 3e-2), ("q8_0", 0.125)]:
        assert np.median(row_errors(our_logits(wb.load(path, weight_type)), expected)) < limit


@each_case
def test_q8_0_errs_about_as_much_as_llama_cpp(build, tmp_path, case):
    path, expected = build(case)
    convert(path.parent, Type.Q8_0, narrow := tmp_path / "m.gguf")
    peer, own = (np.median(row_errors(logits, expected)) for logits in (their_logits(narrow), our_logits(narrow)))
    assert own < 1.25 * peer


@pytest.mark.parametrize("name", TINY)
def test_a_q4_k_m_file_that_llama_cpp_quantised(tmp_path, name):
    llama_cpp = llama_cpp_peer(PEER)
    config = TINY[name]
    wide = {"width": 256, "ffn_width": 256, "ffn_widths": (), "heads": 16 if name == "lfm2" else 8}  # rows of 256
    config = replace(config, **wide, ngram_width=4 * config.ngram_width)
    write_random_model(config, name, "f16", tmp_path / "wide.gguf")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    path = tmp_path / "m.gguf"
    assert llama_cpp.llama_model_quantize(bytes(tmp_path / "wide.gguf"), bytes(path), options) == 0
    model = wb.load(path)
    kinds = {name: kind for name, kind in mixed_types(config, "q4_k_m").items() if "ple_conv1d" not in name}
    assert model.weight_type == "q4_k_m" and {name: model.tensors[name].kind for name in kinds} == kinds
    exact = our_logits(wb.load(path, "f32"), "reference")
    peer, own = (np.median(row_errors(logits, exact)) for logits in (their_logits(path), our_logits(model)))
    assert own < 1.25 * peer < 0.25


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("mistral3", {"query_growth": 0.0}),
        ("mistral3", {"yarn_log_multiplier": 0.0}),
        ("gemma4", {"logit_cap": 0.0}),
        ("gemma4", {"window": 22}),
        ("gemma4", {"local_rope_base": 500.0}),
        ("qwen35", {"rope_base": 10000.0}),
        ("qwen4exp", {"sparse_budget": 20}),
        ("qwen4exp", {"ngram_end_token": 2}),
        ("qwen4exp", {"ngram_multipliers": (1, 3, 5)}),
    ],
)
def test_breaking_a_detail_is_seen(build, case, change):
    path, expected = build(case)
    model = wb.load(path)
    model.config = replace(model.config, **change)
    assert error(our_logits(model, "reference"), expected) > 0.02


def test_the_transformers_peer_is_ministral_itself(build):
    path, expected = build("mistral3")
    assert error(hf_logits(hf_model(wb.load(path), 512), IDS), expected) < 1e-4


@pytest.mark.parametrize("name", ["lfm2", "qwen35", "gemma4", "qwen4exp"])
def test_the_transformers_peer_refuses_the_other_kinds_of_layer(name):
    with pytest.raises(wb.WorkbenchError, match=f"architecture {name} .* Compare it with llama.cpp"):
        hf_model(tiny_model(name), 512)
