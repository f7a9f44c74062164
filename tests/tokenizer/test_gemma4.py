"""Gemma 4's kind of tokenizer, on a vocabulary that is small enough to follow by hand."""

from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support import llama_cpp_peer, rewrite, streamed
from workbench.engine.grammar import Grammar
from workbench.tokenizer.metadata import Metadata
from workbench.tokenizer.tokenizer import Tokenizer

CONTROL = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>"]
MARKUP = ["<|channel>", "<channel|>", "<|tool_response>", '<|"|>']
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = [*"abc▁\n", "ab", "bc", "abc", "▁a", "c▁", "c▁a", "\n\n", "\n\n\n", "a\n", "</s>"]
SPELLINGS = CONTROL + MARKUP + BYTES + PIECES
OWN_KEYS = {
    "model": "gemma4",
    "tokens": SPELLINGS,
    "token_type": [3] * len(CONTROL) + [4] * len(MARKUP) + [6] * 256 + [1] * len(PIECES),
    "merges": ["b c", "a b", "ab c", "c ▁", "c▁ a", "▁ a", "\n \n", "a \n"],
    "bos_token_id": 2,
    "eos_token_id": 1,
    "add_bos_token": False,
}
KEYS = {f"tokenizer.ggml.{key}": value for key, value in OWN_KEYS.items()}
TEMPLATE = "{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Metadata(Path("v.gguf"), KEYS | {"tokenizer.chat_template": TEMPLATE}))


def spelled(tokens):
    return [SPELLINGS[token] for token in tokens]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("abc", ["a", "bc"]),  # SentencePiece would go on to "abc", but no merge joins "a" and "bc"
        ("c a", ["c▁a"]),
        (" ab", ["▁", "ab"]),
        ("a\n\n\nb\n\n\n\n", ["a", "\n\n\n", "b", "\n\n", "\n\n"]),
        ("é", ["<0xC3>", "<0xA9>"]),
        ("", []),
    ],
)
def test_pieces_by_hand(tokenizer, text, pieces):
    tokens = tokenizer.encode(text)
    assert spelled(tokens) == ["<bos>", *pieces]
    assert tokenizer.decode(tokens) == "".join(streamed(tokenizer, tokens)) == text


def test_a_turn_or_a_tool_call_ends_generation_and_an_html_tag_does_not(tokenizer):
    assert set(spelled(tokenizer.end_tokens)) == {"<eos>", "<turn|>", "<|tool_response>"}


def test_the_markup_around_reasoning_shows_in_an_answer(tokenizer):
    answer = tokenizer.encode("<|channel>a<channel|>b<turn|>", add_bos=False, special=True)
    assert streamed(tokenizer, answer) == ["<|channel>", "a", "<channel|>", "b"]


@pytest.mark.parametrize(("role", "kept"), [("user", []), ("tool", []), ("assistant", ["<channel|>", '<|"|>'])])
def test_only_the_assistant_writes_markup_and_nobody_writes_control_tokens(tokenizer, role, kept):
    typed = 'a<turn|><|turn><channel|><|"|><|tool_response>'
    tokens = tokenizer.encode_chat([{"role": role, "content": typed}])
    assert [own for own in spelled(tokens) if own in CONTROL + MARKUP] == ["<bos>", "<|turn>", *kept, "<turn|>"]
    assert tokenizer.decode(tokens) == typed


@pytest.mark.parametrize("seed", range(5))
def test_whatever_a_grammar_allows_spells_its_text(tokenizer, seed):
    text = "ab c a\n\n\né🙂"
    grammar = Grammar(tokenizer, wb.SamplingParams(99, regex=text))
    random = np.random.default_rng(seed)
    answer = []
    while (token := int(random.choice(np.flatnonzero(grammar.allowed(answer))))) not in tokenizer.end_tokens:
        answer.append(token)
    assert tokenizer.decode(answer) == text


@pytest.mark.slow
def test_ids_bytes_and_end_tokens_are_llama_cpps(odd_file, tmp_path):
    llama_cpp = llama_cpp_peer("0.3.38")
    path = rewrite(odd_file, tmp_path / "v.gguf", KEYS)
    ours = wb.load_tokenizer(path)
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    fragments = [*"aabbcc  \n\n\né\u0301🙂", *CONTROL[3:], *MARKUP, "</s>"]
    for seed in range(300):
        text = "".join(np.random.default_rng(seed).choice(fragments, 12))
        for special in (False, True):
            assert ours.encode(text, special=special) == peer.tokenize(text.encode(), special=special), repr(text)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    for token in range(len(ours)):
        assert ours.token_bytes(token) == peer.detokenize([token])
        assert (token in ours.end_tokens) == llama_cpp.llama_vocab_is_eog(vocabulary, token)
