"""Loading LFM2, Ministral 3, Qwen3.5, Gemma 4 and qwen4exp. `tests/model/test_later_families.py` has their oracles."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support import rewrite
from tests.tiny_models import TINY, tiny_model
from workbench.model.config import CONVOLUTIONS
from workbench.model.tensors import Type
from workbench.sources.config_keys import config_keys, read_partial_config
from workbench.sources.gguf_reader import GGUFFile, read_gguf
from workbench.sources.hf_config import read_hf_config
from workbench.sources.outline import outline
from workbench.sources.synth import SHAPES, has_shape, sliced

each_family = pytest.mark.parametrize("name", TINY)


def changed(name, tmp_path, keys=None, tensors=None):
    """Load a tiny model with other keys and tensors. The keys are named without the architecture."""
    prefixed = {f"{TINY[name].architecture}.{key}": value for key, value in (keys or {}).items()}
    return wb.load(rewrite(tiny_model(name).path, tmp_path / "m.gguf", prefixed, tensors))


def assert_same(model, name):
    assert model.config == tiny_model(name).config and model.weights_digest() == tiny_model(name).weights_digest()


@each_family
def test_a_config_comes_back_from_its_file(name):
    model = tiny_model(name)
    assert replace(model.config, norm_eps=TINY[name].norm_eps) == TINY[name]
    assert has_shape(read_gguf(model.path), TINY[name]) and outline(model.path).config == model.config


@each_family
def test_no_start_of_a_header_is_refused(name):
    keys = list(config_keys(TINY[name]).items())
    starts = [read_partial_config(GGUFFile(Path("m.gguf"), dict(keys[:count]), {})) for count in range(len(keys) + 1)]
    assert starts[0] is None and starts[-1].recurrent_layers == TINY[name].recurrent_layers


@pytest.mark.parametrize("weight_type", ["f16", "q4_0", "q4_k_m"])
@pytest.mark.parametrize("name", ["lfm2", "qwen4exp"])
def test_convolutions_stay_in_float32(name, weight_type):
    tensors = tiny_model(name, weight_type).tensors
    assert {tensor.kind for own, tensor in tensors.items() if own.endswith(CONVOLUTIONS)} == {Type.F32}


@pytest.mark.parametrize(
    ("name", "merged", "parts"),
    [
        ("qwen35", "0.attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen35", "1.ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("qwen35", "2.attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen4exp", "2.hc_attn_down_inject", ("hc_attn_down", "hc_attn_inject")),
        ("qwen4exp", "0.hc_ffn_down_inject", ("hc_ffn_down", "hc_ffn_inject")),
        ("gemma4moe", "5.ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_a_merged_tensor_is_split(tmp_path, name, merged, parts):
    names = [f"blk.{merged[0]}.{part}.weight" for part in parts]
    values = np.concatenate([tiny_model(name).tensors[own].floats() for own in names], axis=-2)
    assert_same(changed(name, tmp_path, tensors=dict.fromkeys(names) | {f"blk.{merged}.weight": values}), name)


def test_a_block_for_multi_token_prediction_is_left_out(tmp_path):
    block = {f"blk.5.{name}.weight": np.ones((64, 128), "f4") for name in ("nextn.eh_proj", "attn_q")}
    flags = [True, True, False, True, False, False]
    keys = {"block_count": 6, "nextn_predict_layers": 1, "attention.recurrent_layers": flags}
    assert_same(changed("qwen35", tmp_path, keys, block), "qwen35")


def test_keys_and_values_that_a_sharing_layer_does_not_use_are_left_out(tmp_path):
    tensors = tiny_model("gemma4").tensors
    unused = {
        f"blk.4.attn_{name}.weight": tensors[f"blk.2.attn_{name}.weight"].floats() for name in ("k", "v", "k_norm")
    }
    assert_same(changed("gemma4", tmp_path, tensors=unused), "gemma4")


def test_the_ngram_table_may_be_padded_but_not_short(tmp_path):
    table = tiny_model("qwen4exp").tensors[name := "per_layer_token_embd.weight"].floats()
    padded = changed("qwen4exp", tmp_path, tensors={name: np.pad(table, ((0, 9), (0, 0)))})
    assert padded.config == replace(tiny_model("qwen4exp").config, ngram_rows=len(table) + 9)
    (tmp_path / "short").mkdir()
    with pytest.raises(wb.WorkbenchError, match="n-gram table"):
        changed("qwen4exp", tmp_path / "short", tensors={name: table[:-1]})


def test_without_a_block_size_attention_is_dense_and_the_loader_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no block size in attention.compress_ratios"):
        model = changed("qwen4exp", tmp_path, {"attention.compress_ratios": [0] * 5})
    assert not model.config.sparse_budget and not [name for name in model.tensors if "indexer" in name]


def test_without_a_list_of_recurrent_layers_the_interval_counts():
    keys = config_keys(SHAPES["qwen3.5-0.8b"])
    del keys["qwen35.attention.recurrent_layers"]
    for more, period in [({}, 4), ({"qwen35.full_attention_interval": 6}, 6)]:
        config = read_partial_config(GGUFFile(Path("m.gguf"), keys | more, {}))
        assert list(config.attention_layers) == list(range(period - 1, 24, period))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("lfm2", {"attention.head_count_kv": [0, 2, 1, 0]}, "another lfm2.attention.head_count_kv"),
        ("lfm2", {"attention.head_count_kv": [0, 2]}, "4 layers, but 2 in lfm2.attention.head_count_kv"),
        ("lfm2", {"shortconv.l_cache": None}, "lacks the key lfm2.shortconv.l_cache"),
        ("mistral3", {"realtime.delay_tokens": 6}, "realtime.delay_tokens"),
        ("qwen35", {"ssm.inner_size": 192}, "value heads have another size"),
        ("qwen35", {"ssm.dt_b_c_rms": True}, "ssm.dt_b_c_rms"),
        ("qwen35", {"nextn_predict_layers": 5}, "nextn_predict_layers"),
        ("qwen35", {"final_logit_softcapping": 30.0}, "soft-capped logits"),
        ("qwen35moe", {"expert_gating_func": 2}, "routing without a softmax"),
        ("gemma4", {"attn_logit_softcapping": 50.0}, "soft-capped attention"),
        ("gemma4", {"rope.dimension_count_swa": 8}, "rope.dimension_count_swa"),
        ("qwen4exp", {"ple.layers": [0, 1]}, "n-gram embeddings in 2 layers"),
        ("qwen4exp", {"attention.compress_ratios": [0, 0, 4, 0, 2]}, "another qwen4exp.attention.compress_ratios"),
    ],
)
def test_a_key_that_the_engine_cannot_honour_is_refused_by_name(tmp_path, name, keys, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        changed(name, tmp_path, keys)


QWEN4EXP = {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "eos_token_id": 1, "indexer_kv_heads": 1}
QWEN4EXP |= {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


@pytest.mark.parametrize(
    ("hf", "cause"),
    [
        ({"model_type": "lfm2_moe"}, "LFM2 mixture-of-experts model"),
        ({"model_type": "lfm2_vl", "text_config": {"model_type": "lfm2_moe"}}, "LFM2 mixture-of-experts model"),
        ({"model_type": "lfm3"}, "LFM3 model"),
        ({"model_type": "granitemoehybrid"}, "hybrid Granite model"),
        ({"model_type": "lfm2", "conv_bias": True}, "conv_bias true"),
        ({"model_type": "lfm2", "layer_types": ["conv", "sliding_attention"] * 16}, "'sliding_attention' among"),
        ({"model_type": "ministral3", "rope_parameters": {"rope_type": "yarn", "mscale": 0.7}}, "'mscale'"),
        ({"model_type": "qwen3_5", "text_config": {"attention_bias": True}}, "attention_bias true"),
        ({"model_type": "qwen3_5_text", "linear_value_head_dim": 64}, "linear_value_head_dim"),
        ({"model_type": "qwen3_5_text", "layer_types": ["full_attention"]}, "32 layers, but 1 layer_types"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"head_dim": 512}}}, "per_layer_config"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        (QWEN4EXP | {"output_gate_type": "silu"}, "output_gate_type"),
        (QWEN4EXP | {"ple_layer_ids": [1, 2]}, "ple_layer_ids"),
    ],
)
def test_a_setting_that_the_engine_cannot_honour_is_refused_by_name(hf, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        read_hf_config(Path("folder"), hf)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hf",
    [
        *(
            {"model_type": kind}
            for kind in ("lfm2", "ministral3", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified")
        ),
        {"model_type": "lfm2", "full_attn_idxs": [2], "block_ff_dim": 6656, "tie_embedding": False},
        {"model_type": "gemma4_text", "num_hidden_layers": 8, "num_global_key_value_heads": 1},
        QWEN4EXP | {"ple_layer_ids": [2]},
    ],
)
def test_an_absent_setting_gets_transformers_default(hf):
    import transformers

    whole = json.loads(transformers.AutoConfig.for_model(**hf).to_json_string(use_diff=False))
    (config, factors), (expected, expected_factors) = (read_hf_config(Path("folder"), own) for own in (hf, whole))
    assert config == expected and [t.floats().tolist() for t in factors] == [
        t.floats().tolist() for t in expected_factors
    ]


@pytest.mark.parametrize("shape", ["lfm2-350m", "qwen3.5-0.8b", "gemma-4-e2b", "qwen4exp-small"])
def test_a_slice_keeps_each_kind_of_layer(shape):
    config = SHAPES[shape]
    for layers in (None, 1, config.layers - 1):
        part = sliced(config, layers)
        assert part.layer_descriptions == config.layer_descriptions[: part.layers]
        assert len(part.groups) == len(config.groups) and bool(part.state_bytes) == bool(config.state_bytes)
