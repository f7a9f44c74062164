"""Turn an answer into text token by token, and end it at a stop string. A token's cost is independent of the length."""

import codecs
from collections.abc import Sequence

from workbench.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """`pieces` is the text so far. A piece is never taken back, so it can be streamed at once.

    Two things are held back until later tokens settle them: the bytes of an unfinished character, and an ending that
    could be the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self.pieces: list[str] = []
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: int) -> bool:
        """Add a token's text. Returns whether that completes a stop string, before which the text then ends."""
        text = self._held + self._decoder.decode(self._tokenizer.token_bytes(token))
        if found := [start for string in self._stop if (start := text.find(string)) >= 0]:
            self._held = text[: min(found)]
            self.flush()
            return True
        settled = 0 if self._stop else len(text)
        while settled < len(text) and not any(string.startswith(text[settled:]) for string in self._stop):
            settled += 1
        self._held = text[settled:]
        if settled:
            self.pieces.append(text[:settled])
        return False

    def flush(self) -> None:
        """Release the ending that was held back, because the answer has ended. An unfinished character is dropped."""
        if self._held:
            self.pieces.append(self._held)
            self._held = ""
