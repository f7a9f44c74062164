"""What a GGUF file's keys ask for is applied or refused, and what a known model's files leave out is filled in."""

from dataclasses import replace
from pathlib import Path

import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import VOCABULARIES, random_model, rewrite
from workbench.sources.config_keys import REVISION_KEY, config_keys, read_partial_config
from workbench.sources.gguf_reader import GGUFFile, read_gguf
from workbench.sources.synth import SHAPES

PHI3, MISTRAL = SHAPES["phi-3-mini"], SHAPES["mistral-7b"]


def config_from(config, changes):
    """The config of a file that was written for `config`, and then changed. None removes a key."""
    keys = {key: value for key, value in (config_keys(config) | changes).items() if value is not None}
    return read_partial_config(GGUFFile(Path("m.gguf"), keys, {}))


@pytest.mark.parametrize(
    ("config", "window"),
    [
        (PHI3, 2047),
        (replace(PHI3, layers=40), 2047),  # Phi-3-medium-4k
        (replace(PHI3, context=131072), 0),
        (replace(PHI3, layers=40, context=16384), 0),  # Phi-4
        (MISTRAL, 4096),
        (replace(MISTRAL, rope_base=1e6), 0),  # v0.2 and v0.3
        (replace(MISTRAL, experts=8, experts_used=2), 0),
        (replace(PHI3, architecture="llama"), 0),  # Llama 2 7B has Phi-3's depth and context
    ],
)
def test_a_known_model_gets_the_window_that_its_file_leaves_out(config, window):
    key = f"{config.architecture}.attention.sliding_window"
    assert config_from(config, {key: None}).window == window
    assert [config_from(replace(config, window=stated), {}).window for stated in (0, 9)] == [0, 9]
    assert config_from(config, {key: None, REVISION_KEY: 1}).window == 0  # our releases wrote every window


def test_the_header_of_microsofts_phi3():
    if not (path := VOCABULARIES / "ggml-vocab-phi-3.gguf").exists():
        pytest.skip(f"needs llama.cpp's {path.name} in WORKBENCH_VOCABULARIES")
    assert read_partial_config(read_gguf(path)).window == 2047


def test_an_unstated_window_is_applied(tmp_path_factory, tmp_path):
    stated = random_model(
        tmp_path_factory, replace(PHI3, width=8, ffn_width=8, heads=1, kv_heads=1, head_size=8, vocab_size=512)
    )
    unstated = wb.load(rewrite(stated.path, tmp_path / "m.gguf", {"phi3.attention.sliding_window": None}))
    assert unstated.config == stated.config and set(unstated.config.windows) == {2047}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("prism.hadamard.weight_names", ["blk.0.attn_q.weight"]),
        ("tokenizer.ggml.suppress_tokens", [5]),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.causal", False),
        ("llama.attention.value_length", 48),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.attention.rope_pattern", [False, False]),
        ("llama.attention.shared_kv_layers", 1),
        ("llama.attn_logit_softcapping", 50.0),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.hidden_activation", "gelu"),
        ("llama.swiglu_clamp", [0.0, 7.0]),
        ("llama.use_parallel_residual", True),
        ("llama.num_loops", 2),
        ("llama.rope.scaling.yarn_attn_factor", 0.0),
        ("llama.a_key_of_next_year", 3),
    ],
)
def test_a_key_that_changes_the_maths_is_refused_by_name(odd_file, tmp_path, key, value):
    with pytest.raises(wb.WorkbenchError, match=key):
        wb.load(rewrite(odd_file, tmp_path / "m.gguf", {key: value}))


@pytest.mark.parametrize(
    "change", [{"expert_weights_norm": False}, {"expert_group_count": 2}, {"expert_shared_feed_forward_length": 8}]
)
def test_other_routing_is_refused(change):
    with pytest.raises(wb.WorkbenchError, match=next(iter(change))):
        config_from(replace(ODD, experts=4, experts_used=2), {f"llama.{key}": own for key, own in change.items()})


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"llama.vocab_size": 517, "llama.tensor_data_layout": "Meta AI original pth"}),
        ("llama", {"quantize.imatrix.file": "m.dat", "mradermacher.quantize_version": "2", "general.tags": ["a"]}),
        ("llama", {"llama.attention.max_alibi_bias": 0.0, "llama.use_parallel_residual": False}),
        ("llama", {"llama.hidden_activation": "silu", "llama.attention.causal": True, "llama.expert_count": 0}),
        ("granite", {"granite.expert_shared_feed_forward_length": 160, "granite.ssm.conv_kernel": 4}),  # Granite 4
        ("gemma3", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}),
        ("qwen3", {"qwen3.pooling_type": 3}),
        ("smollm3", {"smollm3.attention.rope_pattern": [True, True, True, False, True]}),
    ],
)
def test_a_key_that_changes_nothing_is_accepted(architecture, changes):
    config = replace(ODD, architecture=architecture, layers=5)
    assert config_from(config, changes) == config_from(config, {})


def test_qwen_1_5_loads_with_the_key_that_llama_cpp_ignores():
    config = SHAPES["qwen2.5-0.5b"]
    assert config_from(config, {"qwen2.use_parallel_residual": True}) == config_from(config, {})
