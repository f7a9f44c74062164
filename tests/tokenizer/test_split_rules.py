"""Every pre-tokenizer and SentencePiece, against llama.cpp on the same vocabulary."""

import itertools

import numpy as np
import pytest

import workbench as wb
from tests.support import VOCABULARIES, llama_cpp_peer, python, rewrite
from workbench.tokenizer.bpe import BYTE_OF, SPLIT_RULES

TEXT = "He'S we'll camelCase HTTPServer 12345 (x)\n/ a\n\n  b"
PIECES = {
    "gpt-2": "He|'|S| we|'ll| camelCase| HTTPServer| 12345| (|x|)|\n|/| a|\n\n | b",
    "smollm": "He|'|S| we|'ll| camelCase| HTTPServer| |1|2|3|4|5| (|x|)|\n|/| a|\n\n | b",
    "llama-bpe": "He|'S| we|'ll| camelCase| HTTPServer| |123|45| (|x|)\n|/| a|\n\n| | b",
    "qwen2": "He|'S| we|'ll| camelCase| HTTPServer| |1|2|3|4|5| (|x|)\n|/| a|\n\n| | b",
    "qwen35": "He|'S| we|'ll| camelCase| HTTPServer| |1|2|3|4|5| (|x|)\n|/| a|\n\n| | b",
    "tekken": "He|'S| we|'ll| camel|Case| HTTPServer| |1|2|3|4|5| (|x|)\n/| a|\n\n| | b",
    "gpt-4o": "He'S| we'll| camel|Case| HTTPServer| |123|45| (|x|)\n/| a|\n\n| | b",
    "default": "He|'|S| we|'|ll| camelCase| HTTPServer| |123|45| |(|x|)|\n|/| a|\n\n | b",
}
FRAGMENTS = [*"aeABé中ж0123 \n\r\t.,/$+(🙂½", "the", " the", "  ", "'s", "'LL", "Case", "\n\n"]
TEXTS = ["".join(np.random.default_rng(seed).choice(FRAGMENTS, 12)) for seed in range(300)]
MARKS = [*FRAGMENTS, *"\u0301\u0308\u093f\u094d\u0e34\u20dd\ufe0f\u200dकก❤👩"]
MARKED_TEXTS = ["".join(np.random.default_rng(seed).choice(MARKS, 12)) for seed in range(300)]
# The oldest llama-cpp-python that a rule is tested against. b6191 gives Pixtral Llama 3's rule.
OLDEST = {"pixtral": "0.3.17", "qwen35": "0.3.38"}


@pytest.mark.parametrize("name", PIECES)
def test_pieces_by_hand(name):
    pieces = SPLIT_RULES[name].pre_tokenizer().pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:stop] for _, (start, stop) in pieces) == PIECES[name]


@pytest.mark.parametrize(("name", "expected"), [("qwen2", "नमस|्त|े| !\u0301"), ("qwen35", "नमस्ते| !|\u0301")])
def test_qwen35_keeps_combining_marks_in_their_word(name, expected):
    text = expected.replace("|", "")
    pieces = SPLIT_RULES[name].pre_tokenizer().pre_tokenize_str(text)
    assert "|".join(text[start:stop] for _, (start, stop) in pieces) == expected


def assert_same_ids(path, oldest="0", texts=TEXTS):
    llama_cpp = llama_cpp_peer(oldest)
    ours, theirs = wb.load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in texts:
        assert ours.encode(text, add_bos=False) == theirs.tokenize(text.encode(), add_bos=False), repr(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT_RULES)
def test_byte_level_ids_match_llama_cpp(odd_file, tmp_path, name):
    """Any two neighbouring bytes of the texts can merge, so a wrong cut changes the ids."""
    texts = MARKED_TEXTS if name in ("qwen2", "qwen35", "lfm2") else TEXTS
    spelling = {byte: char for char, byte in BYTE_OF.items()}
    data = [spelling[byte] for byte in "".join(texts).encode()]
    pairs = list(dict.fromkeys(itertools.pairwise(data)))
    vocabulary = [*BYTE_OF, "<s>", "</s>", *map("".join, pairs), "Ġthe"]
    keys = {"pre": name, "tokens": vocabulary, "merges": list(map(" ".join, pairs)), "token_type": None}
    path = rewrite(odd_file, tmp_path / "v.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert_same_ids(path, OLDEST.get(name, "0"), texts)


def test_a_file_without_a_pre_tokenizer_is_refused_with_a_command_that_names_one(odd_file, tmp_path):
    old = rewrite(odd_file, tmp_path / "old.gguf", {"tokenizer.ggml.pre": None})
    with pytest.raises(wb.WorkbenchError, match="gguf-new-metadata --pre-tokenizer NAME"):
        wb.load(old)
    python("-m", "gguf.scripts.gguf_new_metadata", "--pre-tokenizer", "gpt-2", old, tmp_path / "new.gguf")
    assert wb.load(tmp_path / "new.gguf").tokenizer.encode(TEXT) == wb.load_tokenizer(odd_file).encode(TEXT)


def test_a_file_that_asks_for_nfc_gets_it(odd_file, tmp_path):
    plain = wb.load_tokenizer(odd_file)
    asking = wb.load_tokenizer(rewrite(odd_file, tmp_path / "v.gguf", {"tokenizer.ggml.normalizer.nfc": True}))
    assert asking.encode("e\u0301") == plain.encode("\u00e9") != plain.encode("e\u0301")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "oldest"), [("llama-spm", "0"), ("qwen35", "0.3.38"), ("gemma-4", "0.3.38")])
def test_the_ids_of_a_real_vocabulary_match_llama_cpp(name, oldest):
    if not (path := VOCABULARIES / f"ggml-vocab-{name}.gguf").exists():
        pytest.skip(f"needs llama.cpp's {path.name} in WORKBENCH_VOCABULARIES")
    assert_same_ids(path, oldest, [*TEXTS, *MARKED_TEXTS, *("\n" * count for count in range(70))])
