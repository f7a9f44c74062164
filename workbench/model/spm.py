"""SentencePiece's BPE, with byte fallback: keep joining the two neighbours that make the highest-scoring token."""

import heapq
import re
from collections.abc import Callable

SPACE = "▁"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def spelled_bytes(spelling: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()


def _pieces(text: str, vocabulary: dict[str, int], scores: list[float]) -> list[str]:
    """A joined piece takes the place of its left part, so `pieces[i]` always starts at character i."""
    pieces, before = list(text), list(range(-1, len(text)))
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
            pieces[left], pieces[right], before[left + len(joined)] = joined, "", left
            offer(before[left])
            offer(left)
    return [piece for piece in pieces if piece]


def encoder(vocabulary: dict[str, int], scores: list[float], prefix: str, unknown: int) -> Callable[[str], list[int]]:
    """A function from plain text to token ids. A character that is no token becomes its bytes."""
    byte_tokens = [vocabulary.pop(f"<0x{byte:02X}>", unknown) for byte in range(256)]

    def encode(text: str) -> list[int]:
        tokens = []
        for piece in _pieces((prefix + text).replace(" ", SPACE), vocabulary, scores) if text else ():
            tokens += [vocabulary[piece]] if piece in vocabulary else [byte_tokens[byte] for byte in piece.encode()]
        return tokens

    return encode
