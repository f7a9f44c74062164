import pytest

import workbench as wb
from tests.support import VOCABULARIES


@pytest.mark.parametrize("name", ["gpt-2", "refact", "llama-spm", "phi-3"])
def test_llama_cpp_vocabulary_cases(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"needs llama.cpp's {path.name} in ../shared/vocab")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = wb.load_tokenizer(path)
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


def test_a_character_split_across_tokens_streams_whole(model):
    ids = model.tokenizer.encode("🙂é")
    assert len(ids) == 6
    assert list(model.tokenizer.stream(ids)) == ["🙂", "é"]
    assert list(model.tokenizer.stream(ids[:5])) == ["🙂"]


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
