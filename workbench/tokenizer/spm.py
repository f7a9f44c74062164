"""SentencePiece's BPE, with byte fallback: keep joining the two neighbours that make the highest-scoring token."""

import functools
import heapq
import itertools
import re
from collections.abc import Callable, Iterable

SPACE = "▁"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def spelled_bytes(spelling: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()


def _pieces(text: str, vocabulary: dict[str, int], scores: list[float]) -> list[str]:
    """A joined piece takes the place of its left part, so `pieces[i]` always starts at character i."""
    pieces = list(text)
    before = list(range(-1, len(text)))
    queue: list[tuple[float, int, str]] = []

    def offer(left: int) -> None:
        right = left + len(pieces[left])
        if left >= 0 and right < len(text) and (joined := pieces[left] + pieces[right]) in vocabulary:
            heapq.heappush(queue, (-scores[vocabulary[joined]], left, joined))  # the leftmost wins a tie

    for start in range(len(text)):
        offer(start)
    while queue:
        _, left, joined = heapq.heappop(queue)
        right = left + len(pieces[left])
        if pieces[left] and right < len(text) and pieces[left] + pieces[right] == joined:  # neither has changed since
            pieces[left] = joined
            pieces[right] = ""
            before[left + len(joined)] = left
            offer(before[left])
            offer(left)
    return [piece for piece in pieces if piece]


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

    def encode_word(word: str) -> list[int]:
        tokens = []
        for piece in _pieces(word, vocabulary, scores):
            tokens += [vocabulary[piece]] if piece in vocabulary else [byte_tokens[byte] for byte in piece.encode()]
        return tokens

    def encode(text: str) -> list[int]:
        once_each = functools.cache(encode_word)  # most words of a long text come again
        found = words.findall((prefix + text).replace(" ", SPACE)) if text else []
        return list(itertools.chain.from_iterable(map(once_each, found)))

    return encode
