"""Generation stops where llama.cpp stops, also at tokens that a file marks only by their spelling."""

from pathlib import Path

import pytest
from gguf import TokenType

import workbench as wb
from tests.sources.folders import byte_level_tokenizer, save_llama
from tests.support import llama_cpp_peer, rewrite
from workbench.tokenizer.metadata import Metadata
from workbench.tokenizer.tokenizer import Tokenizer

BASE = ["<unk>", "<s>", "<stop>", *(f"<0x{byte:02X}>" for byte in range(256))]


def keys(spellings, kind=TokenType.CONTROL, **more):
    types = [2, 3, 3, *[6] * 256, *[int(kind)] * len(spellings)]
    own = {"model": "llama", "tokens": BASE + spellings, "token_type": types, "scores": [0.0] * len(types)}
    own |= {"bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in (own | more).items()}


def ends(spellings, **more):
    tokenizer = Tokenizer(Metadata(Path("v.gguf"), keys(spellings, **more)))
    return {(BASE + spellings)[token] for token in tokenizer.end_tokens} - {"<stop>"}


def test_unsloths_gemma_3_also_stops_at_eos():
    spellings = ["<end_of_turn>", "<start_of_turn>", "<eos>", "<pad>", "</s>"]
    assert ends(spellings, eos_token_id=len(BASE)) == {"<end_of_turn>", "<eos>", "</s>"}


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.CONTROL])
def test_the_spelling_counts_whatever_type_the_file_gives(kind):
    tokenizer = Tokenizer(Metadata(Path("v.gguf"), keys(["<|eot_id|>"], kind)))
    assert len(BASE) in tokenizer.end_tokens
    assert tokenizer.encode("<|eot_id|>", special=True)[-1] == len(BASE) not in tokenizer.encode("<|eot_id|>")


def test_a_code_model_stops_at_the_end_of_a_file_unless_the_file_names_that_token():
    spellings = ["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
    assert ends(spellings) == set(spellings[1:])
    assert ends(spellings, fim_sep_token_id=2) == set(spellings[1:3])


def test_harmonys_end_of_a_message_does_not_end_the_turn():
    assert ends(["<|end|>", "<|return|>", "<|call|>"]) == {"<|return|>", "<|call|>"}
    assert ends(["<|end|>", "<|return|>"]) == {"<|end|>", "<|return|>"}


def test_a_plain_token_of_a_folder_ends_generation_but_is_cut_as_before(tmp_path):
    library = byte_level_tokenizer()
    description = library.to_str().replace('"vocab":{', '"vocab":{"[EOS]":500,')
    (save_llama(tmp_path) / "tokenizer.json").write_text(description)
    tokenizer = wb.load_tokenizer(tmp_path)
    assert tokenizer.end_tokens == {1, 500}
    assert tokenizer.encode("a[EOS]", special=True) == library.encode("a[EOS]").ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("oldest", "spellings"),
    [
        ("0", "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <EOT> _<EOT> <|end_of_text|>"),
        ("0", "<end_of_utterance> <|im_start|> <|fim_prefix|> <|fim_pad|> <|repo_name|> <|file_sep|> <pad>"),
        ("0", "<fim_pad> <reponame> <｜end▁of▁sentence｜>"),
        ("0", "<PAD> <REPO> <|end|> <|return|> <|call|>"),
        ("0.3.38", "<eos> </s> [EOS] [EOT] [PAD] <|eot|> [e~[ <|ifm|im_end|> <|flush|> <|calls|> <|end|>"),
        ("0.3.38", "<turn|> <|tool_response> </s>"),
    ],
)
def test_the_end_tokens_are_llama_cpps(odd_file, tmp_path, oldest, spellings):
    llama_cpp = llama_cpp_peer(oldest)
    path = rewrite(odd_file, tmp_path / "v.gguf", keys(spellings.split(), TokenType.NORMAL))
    ours, peer = wb.load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    assert ours.end_tokens == {token for token in range(len(ours)) if llama_cpp.llama_vocab_is_eog(vocabulary, token)}
