"""The real model against outside oracles: transformers, the Hugging Face tokenizer and llama.cpp."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.hf_models import hf_logits
from tests.support import all_logits, llama_cpp_logits, mean_kl
from workbench.measure.prompts import shipped_prompt
from workbench.sources.loader import DEFAULT_MODEL
from workbench.sources.synth import SHAPES

pytestmark = pytest.mark.slow

TEXTS = [
    "Hello, world! It's 2026; we'll pay $1,234.56.",
    "Größe naïve café — Привет мир — 你好，世界 — こんにちは — مرحبا — हिन्दी — ٣٤ ½ Ⅷ",
    "👩‍👩‍👧 🇳🇴 🙂🙂 ❤️",
    "def f(x):\n\tif x >= 0x1F:\r\n        return {'a': [1, 2.5e-3]}  # done\n",
    "   lead   mid\n\n\n  \t trail    \u00a0\u2003 1  2",
    "",
]


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return wb.load_tokenizer()


@pytest.fixture(scope="module")
def hf_tokenizer():
    return tokenizers.Tokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.mark.parametrize("weight_type", ["f32", "f16"])
def test_logits_and_greedy_tokens_match_transformers(oracle, tokenizer, weight_type):
    engine = wb.Engine(wb.load(weight_type=weight_type))
    for prompt in ("short", "long"):
        ids = tokenizer.encode(shipped_prompt(prompt))
        engine.reset()
        logits = first = engine.prefill(ids)
        for _ in range(32):
            ids.append(int(logits.argmax()))
            logits = engine.decode(ids[-1])
        expected = hf_logits(oracle, ids[:-1])[-32:]
        assert np.abs(first - expected[0]).max() < 0.008
        assert expected.argmax(axis=1).tolist() == ids[-32:]


def test_the_named_shape_is_the_real_models():
    assert SHAPES["smollm2-135m"].tensor_shapes() == wb.load().config.tensor_shapes()


@pytest.fixture(scope="module")
def long_text(oracle, tokenizer):
    """Token ids, and transformers' logits for them in float32."""
    ids = tokenizer.encode(shipped_prompt("long"))[:256]
    return ids, hf_logits(oracle, ids)


def test_q8_0_loses_little_and_at_most_twice_what_llama_cpp_loses(long_text):
    (ids, reference), model = long_text, wb.load(weight_type="q8_0")
    ours = mean_kl(reference, all_logits(wb.Engine(model), ids))
    assert ours < 0.01
    assert ours <= 2 * mean_kl(reference, llama_cpp_logits(model.path, ids)) < 0.02


def test_an_8_bit_cache_loses_little_more_than_llama_cpps(long_text):
    (ids, reference), model = long_text, wb.load()
    ours = mean_kl(reference, all_logits(wb.Engine(model, kv_type="q8_0"), ids))
    assert ours < 3e-4  # without the Hadamard transform it is about twice that
    # Without AVX, llama.cpp multiplies by F16 weights slowly.
    theirs = llama_cpp_logits(wb.load(weight_type="f32").path, ids, flash_attn=True, type_k=8, type_v=8)
    assert ours <= 1.25 * mean_kl(reference, theirs)


@pytest.mark.parametrize("text", TEXTS)
def test_token_ids_match_and_text_comes_back(tokenizer, hf_tokenizer, text):
    assert tokenizer.encode(text) == hf_tokenizer.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


@settings(derandomize=True, max_examples=300, deadline=None)
@given(text=st.text() | st.text(" \n\t'sa1é.🙂"))
def test_token_ids_match_on_any_text(tokenizer, hf_tokenizer, text):
    assert tokenizer.encode(text) == hf_tokenizer.encode(text).ids


def test_typed_control_tokens_stay_text_unless_asked_for(tokenizer, hf_tokenizer):
    text = "<|im_start|>user\nHi<|im_end|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode(text, special=True) == hf_tokenizer.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text, special=True)) == "user\nHi"
