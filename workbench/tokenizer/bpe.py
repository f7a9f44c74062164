"""Byte-level BPE, with the split rule that a GGUF file names."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
from tokenizers import pre_tokenizers

from workbench.errors import WorkbenchError
from workbench.tokenizer.merging import encode_words, merged
from workbench.tokenizer.metadata import Metadata

# Every byte is spelled as one visible character. The printable ones stand for themselves.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_MARKED = r"\p{L}\p{M}"  # letters and combining marks, such as the vowel signs of Hindi and Thai
_MARKED_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}[{_MARKED}]+"


def _cased_words(ending: str = "") -> str:
    """Capitals and then small letters, so that camelCase splits."""
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


def _pieces(words: str, digits: int, trailing: str = "", letters: str = r"\p{L}") -> tuple[str]:
    """Words, short runs of digits, runs of other signs with the breaks after them, and whitespace."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n{trailing}]*"
    return (words + rf"|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+",)


@dataclass(frozen=True)
class SplitRule:
    """How text is cut into pieces, inside which merges happen."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_piece_first: bool = False  # a piece that is a token already skips the merges
    add_bos: bool = False  # when the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


# By the value of `tokenizer.ggml.pre`. `convert` writes a rule's first name, or the one that is the model's type.
SPLIT_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 mpt olmo phi-2": SplitRule((_GPT2 + r"|\s+",)),
        "smollm refact starcoder command-r exaone": SplitRule((r"\p{N}", _GPT2 + r"|\s+")),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": SplitRule(_pieces(_WORDS, 3), whole_piece_first=True, add_bos=True),
        "dbrx smaug-bpe": SplitRule(_pieces(_WORDS, 3)),
        "qwen2 deepseek-r1-qwen megrez": SplitRule(_pieces(_WORDS, 1)),
        "qwen35": SplitRule(_pieces(_MARKED_WORDS, 1, letters=_MARKED)),
        "tekken pixtral": SplitRule(_pieces(_cased_words(), 1, "/"), whole_piece_first=True, add_bos=True),
        "gpt-4o llama4": SplitRule(_pieces(_cased_words(f"(?i:{_ENDINGS})?"), 3, "/")),
        "default": SplitRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}


def split_rule(file: Metadata) -> SplitRule:
    if not (name := file.get("tokenizer.ggml.pre", str, "")):
        raise WorkbenchError(
            f"{file.path} names no pre-tokenizer (tokenizer.ggml.pre), so its text cannot be cut into the tokens that "
            "the model was trained on. Download a newer file, or write a copy that names one: "
            "gguf-new-metadata --pre-tokenizer NAME OLD.gguf NEW.gguf. NAME is llama-bpe for Llama 3, qwen2 for Qwen, "
            "smollm for SmolLM, refact for Granite 3, or default for llama.cpp's guess; see docs/models.md."
        )
    if name not in SPLIT_RULES:
        raise WorkbenchError(
            f"{file.path} asks for the pre-tokenizer {name!r}. The known ones are {', '.join(SPLIT_RULES)}."
        )
    return SPLIT_RULES[name]


def spelled_bytes(spelling: str) -> bytes:
    """The bytes that a token's spelling stands for."""
    return b"".join(bytes([BYTE_OF[char]]) if char in BYTE_OF else char.encode() for char in spelling)


def usable_merges(file: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in file.get_list("tokenizer.ggml.merges", str))
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def encoder(file: Metadata, vocabulary: dict[str, int], rule: SplitRule) -> Callable[[str], list[int]]:
    """Return a function from plain text to token ids. A byte that has no token is dropped.

    The `tokenizers` library only splits the text into words. Building its BPE model for a vocabulary of 150,000 tokens
    would take longer than packing a small model's weights, at every start.
    """
    ranks = dict(zip(file.get_list("tokenizer.ggml.merges", str), itertools.count()))
    splitter = rule.pre_tokenizer()

    def rank_of(left: str, right: str) -> int | None:
        return ranks.get(f"{left} {right}") if left + right in vocabulary else None

    def encode_word(word: str) -> list[int]:
        if rule.whole_piece_first and word in vocabulary:
            return [vocabulary[word]]
        return [vocabulary[piece] for piece in merged("".join(char for char in word if char in vocabulary), rank_of)]

    def encode(text: str) -> list[int]:
        return encode_words((word for word, _ in splitter.pre_tokenize_str(text)), encode_word)

    return encode
