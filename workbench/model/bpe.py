"""Byte-level BPE on the `tokenizers` library, with the split rule that a GGUF file names."""

from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
from tokenizers import pre_tokenizers

from workbench.errors import WorkbenchError
from workbench.model.gguf_reader import GGUFFile

# Every byte is spelled as one visible character. The printable ones stand for themselves.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}

_LLAMA3_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class SplitRule:
    """How text is cut into pieces, inside which merges happen."""

    pattern: str | None = None  # None: GPT-2's, which the library has built in
    single_digits: bool = False
    whole_piece_first: bool = False  # a piece that is a token already skips the merges
    add_bos: bool = False  # when the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        stages: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            stages.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            stages.append(pre_tokenizers.Split(tokenizers.Regex(self.pattern), "isolated"))
        stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(stages)


# By the value of `tokenizer.ggml.pre`.
SPLIT_RULES = {
    "gpt-2": SplitRule(),
    **dict.fromkeys(["smollm", "refact", "starcoder"], SplitRule(single_digits=True)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], SplitRule(_LLAMA3_PIECES, False, True, True)),
}


def split_rule(file: GGUFFile) -> SplitRule:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name not in SPLIT_RULES:
        raise WorkbenchError(
            f"{file.path} asks for the pre-tokenizer {name!r}. The known ones are {', '.join(SPLIT_RULES)}."
        )
    return SPLIT_RULES[name]


def spelled_bytes(spelling: str) -> bytes:
    """The bytes that a token's spelling stands for."""
    return b"".join(bytes([BYTE_OF[char]]) if char in BYTE_OF else char.encode() for char in spelling)


def encoder(file: GGUFFile, spellings: list[str], rule: SplitRule) -> Callable[[str], list[int]]:
    """A function from plain text to token ids."""
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    pairs = (merge.partition(" ")[::2] for merge in file.get_list("tokenizer.ggml.merges", str))
    merges = [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=rule.whole_piece_first))
    library.pre_tokenizer = rule.pre_tokenizer()
    return lambda text: library.encode(text).ids
