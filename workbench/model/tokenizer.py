"""Text to token ids and back, from a GGUF file's own vocabulary."""

import codecs
import re
from collections.abc import Iterable, Iterator

from gguf import TokenType

from workbench.errors import WorkbenchError, whole_number, whole_numbers
from workbench.model import bpe
from workbench.model.gguf_reader import GGUFFile

CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
# Chat models end a turn with one of these, and files often name only the end of the text.
END_SPELLINGS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>",
    "<｜end▁of▁sentence｜>",
}  # fmt: skip


def _finder(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures any of the spellings, longest first."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)") + ")")


class Tokenizer:
    """`encode` and `decode`, for the vocabulary of one model."""

    def __init__(self, file: GGUFFile) -> None:
        if (kind := file.get("tokenizer.ggml.model", str)) != "gpt2":
            raise WorkbenchError(f"{file.path} has a tokenizer of kind {kind!r}. Only byte-level BPE ('gpt2') is read.")
        self._spellings: list[str] = file.get_list("tokenizer.ggml.tokens", str)
        self._types: list[int] = file.get_list("tokenizer.ggml.token_type", int, [TokenType.NORMAL.value] * len(self))
        if len(self._types) != len(self):
            raise WorkbenchError(f"{file.path} has {len(self)} tokens but {len(self._types)} token types.")
        rule = bpe.split_rule(file)
        self._encode_plain = bpe.encoder(file, self._spellings, rule)

        literal = {*CONTROL, TokenType.USER_DEFINED}
        self._literal = {s: t for t, s in enumerate(self._spellings) if self._types[t] in literal and s}
        self._find_all = _finder(self._literal)
        self._find_user_defined = _finder(s for s, t in self._literal.items() if self._types[t] not in CONTROL)

        def named(role: str) -> int | None:
            key = f"tokenizer.ggml.{role}_token_id"
            token = file.get(key, int, None)
            return None if token is None else whole_number(f"{key} in {file.path}", token, 0, len(self) - 1)

        self.bos, self.eos = named("bos"), named("eos")
        self._add_bos = file.get("tokenizer.ggml.add_bos_token", bool, rule.add_bos) and self.bos is not None
        ends = [*map(named, ("eos", "eot", "eom")), *map(self._literal.get, END_SPELLINGS)]
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def __len__(self) -> int:
        return len(self._spellings)

    def encode(self, text: str, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """Token ids for `text`. A control token's spelling stays plain text unless `special` is set."""
        if not isinstance(text, str):
            raise WorkbenchError(f"encode takes a str, not {type(text).__name__}.")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise WorkbenchError(
                f"The text has a lone surrogate at index {surrogate.start()}, which is no character. "
                "It was probably read with the wrong encoding; use UTF-8."
            )
        tokens: list[int] = []
        for place, part in enumerate((self._find_all if special else self._find_user_defined).split(text)):
            tokens += [self._literal[part]] if place % 2 else self._encode_plain(part)
        if self._add_bos if add_bos is None else add_bos:
            if self.bos is None:
                raise WorkbenchError("This vocabulary has no BOS token. Leave add_bos out.")
            if tokens[:1] != [self.bos]:
                tokens.insert(0, self.bos)
        return tokens

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of `tokens`. Control tokens are left out unless `special` is set."""
        listed = list(tokens) if isinstance(tokens, Iterator) else tokens
        return "".join(self.stream(whole_numbers("Token ids", listed, 0, len(self) - 1).tolist(), special))

    def stream(self, tokens: Iterable[int], special: bool = False) -> Iterator[str]:
        """Yield text as tokens arrive. A character that spans tokens is held back until it is whole."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            if text := decoder.decode(self._bytes(token, special)):
                yield text

    def _bytes(self, token: int, special: bool) -> bytes:
        kind, spelling = self._types[token], self._spellings[token]
        if kind == TokenType.UNUSED or (kind in CONTROL and not special):
            return b""
        return spelling.encode() if spelling in self._literal else bpe.spelled_bytes(spelling)
