"""SentencePiece's BPE, with byte fallback: keep joining the two neighbours that make the highest-scoring token."""

import re
from collections.abc import Callable, Iterable

from workbench.tokenizer.merging import encode_words, merged

SPACE = "▁"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def spelled_bytes(spelling: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()


def _any_of(characters: Iterable[str]) -> str:
    return (
        f"[{''.join(map(re.escape, sorted(characters)))}\ud800]"  # no text holds a surrogate; a class cannot be empty
    )


def _word_pattern(vocabulary: dict[str, int]) -> re.Pattern[str]:
    """Cuts text only where no token could lie across the cut: around characters that never join, and before a space,
    unless some token has a space after that character. Each word can then be merged alone, with the same result."""
    long_tokens = "\0".join(spelling for spelling in vocabulary if len(spelling) > 1)
    joining = set(long_tokens)
    before_space = set(re.findall(f"(?s)(.)(?={SPACE})", long_tokens))
    rest = f"{_any_of(joining - {SPACE})}+|(?<={_any_of(before_space)}){SPACE}"
    return re.compile(f"(?s){_any_of(joining)}(?:{rest})*|.")


def encoder(vocabulary: dict[str, int], scores: list[float], prefix: str, unknown: int) -> Callable[[str], list[int]]:
    """A function from plain text to token ids. A character that is no token becomes its bytes."""
    byte_tokens = [vocabulary.pop(f"<0x{byte:02X}>", unknown) for byte in range(256)]
    words = _word_pattern(vocabulary)

    def rank_of(left: str, right: str) -> float | None:
        return -scores[vocabulary[left + right]] if left + right in vocabulary else None

    def encode_word(word: str) -> list[int]:
        tokens = []
        for piece in merged(word, rank_of):
            tokens += [vocabulary[piece]] if piece in vocabulary else [byte_tokens[byte] for byte in piece.encode()]
        return tokens

    def encode(text: str) -> list[int]:
        found = words.findall((prefix + text).replace(" ", SPACE)) if text else []
        return encode_words(found, encode_word)

    return encode
