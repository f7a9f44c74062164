from pathlib import Path

import numpy as np
import pytest
import tokenizers

import workbench as wb
from tests.support import VOCABULARIES, rewrite, streamed
from workbench.tokenizer import bpe, spm
from workbench.tokenizer.merging import merged
from workbench.tokenizer.metadata import Metadata


@pytest.mark.parametrize("name", ["gpt-2", "refact", "llama-spm", "phi-3", "qwen35", "gemma-4"])
def test_llama_cpp_vocabulary_cases(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"needs llama.cpp's {path.name} in WORKBENCH_VOCABULARIES")
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = wb.load_tokenizer(path)
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


def test_a_character_split_across_tokens_streams_whole(model):
    ids = model.tokenizer.encode("🙂é")
    assert len(ids) == 6
    assert streamed(model.tokenizer, ids) == ["🙂", "é"]
    assert streamed(model.tokenizer, ids[:5]) == ["🙂"]


def test_bos_is_added_once(model):
    tokenizer = model.tokenizer
    assert tokenizer.encode("a") == [97]
    assert tokenizer.encode("a", add_bos=True) == tokenizer.encode("<s>a", add_bos=True, special=True) == [256, 97]


@pytest.mark.parametrize("ids", [[-1], [517], [1.5], "ab", 3])
def test_bad_ids_are_refused(model, ids):
    with pytest.raises(wb.WorkbenchError, match="Token ids"):
        model.tokenizer.decode(ids)


@pytest.mark.parametrize(("text", "cause"), [("a\udc80", "surrogate at index 1"), (b"a", "str")])
def test_what_is_no_text_is_refused(model, text, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        model.tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "strips"),
    [("Phi 3.5 Mini Instruct", True), ("Phi-3-mini", True), ("phi3", True), ("Delphi 3", False), ("Dolphin 3", False)],
)
def test_phi3_is_known_by_any_spelling_of_its_name(odd_file, tmp_path, name, strips):
    tokenizer = wb.load_tokenizer(rewrite(odd_file, tmp_path / "m.gguf", {"general.name": name}))
    assert tokenizer.encode("</s>\na", special=True) == ([257, 97] if strips else [257, 10, 97])


@pytest.mark.parametrize("seed", range(20))
def test_sentencepiece_word_by_word_is_sentencepiece_whole(seed):
    """Also where tokens span spaces, and where scores tie."""
    random, alphabet = np.random.default_rng(seed), list("ab▁▁]^\\-\n")
    spellings = {*alphabet, *("".join(random.choice(alphabet, random.integers(2, 5))) for _ in range(3 * seed))}
    vocabulary = {spelling: token for token, spelling in enumerate(sorted(spellings))}
    scores = random.integers(5, size=len(vocabulary)).tolist()
    encode = spm.encoder(dict(vocabulary), scores, "", -1)
    ranks = {spelling: -scores[token] for spelling, token in vocabulary.items()}
    for text in ("".join(random.choice(alphabet, 40)) for _ in range(30)):
        assert encode(text) == [vocabulary[piece] for piece in merged(text, lambda a, b: ranks.get(a + b))]


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe"])
@pytest.mark.parametrize("seed", range(10))
def test_byte_level_merges_are_those_of_the_tokenizers_library(name, seed):
    """The vocabulary has no "x", some merges make no token, and some tokens have several merges or none."""
    random = np.random.default_rng(seed)
    spellings = list("abcĠ")
    merges = []
    for _ in range(60):
        left, right = map(str, random.choice(spellings[:12], 2))
        merges += [f"{left} {right}"] * (random.random() < 0.9)
        spellings += [left + right] * (random.random() < 0.9)
    vocabulary = {spelling: token for token, spelling in enumerate(dict.fromkeys(spellings))}
    file = Metadata(Path("vocabulary.gguf"), {"tokenizer.ggml.merges": merges})
    rule = bpe.SPLIT_RULES[name]
    usable = bpe.usable_merges(file, vocabulary)
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, usable, ignore_merges=rule.whole_piece_first))
    library.pre_tokenizer = rule.pre_tokenizer()
    encode = bpe.encoder(file, vocabulary, rule)
    for text in ("".join(random.choice(list("aabbcc x"), 60)) for _ in range(30)):
        assert encode(text) == library.encode(text).ids


def test_sentencepiece_merges_each_word_once(monkeypatch):
    words = []
    monkeypatch.setattr(spm, "merged", lambda word, *rest: words.append(word) or merged(word, *rest))
    encode = spm.encoder({"▁": 0, "a": 1, "b": 2, "▁a": 3, "▁ab": 4}, [0.0] * 5, " ", -1)
    assert encode("ab a " * 1000) == [4, 3] * 1000 + [0]
    assert words == ["▁ab", "▁a", "▁"]


def test_text_that_can_never_fit_is_refused_before_it_is_cut(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "encode", None)
    engine = wb.Engine(model, context=16)
    for call in (engine.generate, wb.Scheduler(engine).submit):
        with pytest.raises(wb.WorkbenchError, match="context is too small: a prompt of 1,000,000 characters"):
            call("a" * 10**6)


def test_sentencepiece_ends_at_token_2_unless_the_file_names_another(odd_file, tmp_path):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.eos_token_id": None}
    assert 2 in wb.load_tokenizer(rewrite(odd_file, tmp_path / "m.gguf", keys)).end_tokens
