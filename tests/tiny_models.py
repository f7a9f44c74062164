"""A tiny model of each family that is more than Llama's layer, with every optional feature on.

`tiny_model(name)` writes one with random F32 weights, once in a process. llama.cpp loads these files too.
"""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import workbench as wb
from workbench.model.config import Config
from workbench.sources.synth import ngram_table, write_random_model

VOCAB_SIZE = 517
CONTEXT = 4096

_QWEN35 = Config(
    *(5, 64, 96, 4, 2, 32, VOCAB_SIZE, CONTEXT, "qwen35"),
    unrotated=16,
    recurrent_layers=(0, 1, 3),
    conv_taps=4,
    delta_key_heads=2,
    delta_value_heads=6,
    delta_head_size=16,
)
_QWEN35MOE = replace(_QWEN35, architecture="qwen35moe", ffn_width=32, experts=6, experts_used=2, shared_ffn_width=96)
_GEMMA4 = Config(
    *(6, 64, 96, 4, 2, 16, VOCAB_SIZE, CONTEXT, "gemma4"),
    tied=True,
    window=24,
    rope_base=1e6,
    local_rope_base=1e4,
    score_scale=1.0,
    global_layers=(1, 3, 5),
    global_head_size=32,
    global_kv_heads=1,
    values_from_keys=True,
    shared_kv_layers=2,
    ffn_widths=(96, 96, 96, 96, 192, 192),
    layer_input_width=32,
    logit_cap=6.0,
)
TINY = {
    "lfm2": Config(
        4, 64, 96, 4, 2, 16, VOCAB_SIZE, CONTEXT, "lfm2", tied=True, recurrent_layers=(0, 1, 3), conv_taps=3
    ),
    "mistral3": Config(
        *(2, 64, 96, 4, 2, 32, VOCAB_SIZE, CONTEXT, "mistral3"),
        rope_scale=256.0,
        yarn=True,
        original_context=16,
        query_growth=0.25,
        yarn_log_multiplier=0.5,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35MOE,
    "gemma4": _GEMMA4,
    "gemma4moe": replace(_GEMMA4, ffn_widths=(), ffn_width=32, experts=6, experts_used=2, shared_ffn_width=96),
    "qwen4exp": replace(
        _QWEN35MOE,
        architecture="qwen4exp",
        streams=4,
        stream_rank=32,
        sparse_budget=16,
        sparse_block=4,
        indexer_heads=8,  # with few heads, several blocks score exactly 0, and programs break such ties differently
        indexer_size=32,
        ngram_layer=1,
        ngram_width=16,
        ngram_taps=4,
        **ngram_table(3, 2, 100, VOCAB_SIZE),
    ),
}
HYBRIDS = [name for name, config in TINY.items() if config.recurrent_layers]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tiny-models-", ignore_cleanup_errors=True)


@functools.cache
def tiny_model(name, weight_type="f32"):
    path = Path(_folder().name) / f"{name}-{weight_type}.gguf"
    write_random_model(TINY[name], name, weight_type, path)
    return wb.load(path)
