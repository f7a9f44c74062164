"""Text to token ids and back, from a GGUF file's own vocabulary."""

import codecs
import re
import uuid
from collections.abc import Iterable, Iterator

from gguf import TokenType

from workbench.errors import WorkbenchError, one_of, whole_number, whole_numbers
from workbench.model import bpe, chat, spm
from workbench.model.gguf_reader import GGUFFile

CONTROL = (TokenType.CONTROL.value, TokenType.UNKNOWN.value)
NOT_PLAIN = {*CONTROL, TokenType.UNUSED.value}
LITERAL = {*CONTROL, TokenType.USER_DEFINED.value}
# Chat models end a turn with one of these, and files often name only the end of the text.
END_SPELLINGS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>",
    "<｜end▁of▁sentence｜>",
}  # fmt: skip
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def _finder(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures any of the spellings, longest first."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)") + ")")


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise WorkbenchError(f"encode takes a str, not {type(text).__name__}.")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise WorkbenchError(
            f"The text has a lone surrogate at index {surrogate.start()}, which is no character. "
            "It was probably read with the wrong encoding; use UTF-8."
        )


class Tokenizer:
    """`encode` and `decode`, for the vocabulary of one model."""

    def __init__(self, file: GGUFFile) -> None:
        is_spm = (
            one_of(f"The tokenizer of {file.path}", file.get("tokenizer.ggml.model", str), ("gpt2", "llama")) == "llama"
        )
        self._spellings: list[str] = file.get_list("tokenizer.ggml.tokens", str)
        self._types: list[int] = self._per_token(file, "token_type", TokenType.NORMAL.value)
        self._template = file.metadata.get(
            "tokenizer.chat_template", file.metadata.get("tokenizer.chat_template.default")
        )

        def named(role: str, spm_default: int | None = None) -> int | None:
            token = file.get(key := f"tokenizer.ggml.{role}_token_id", int, spm_default if is_spm else None)
            return None if token is None else whole_number(f"{key} in {file.path}", token, 0, len(self) - 1)

        self._literal = {s: t for t, s in enumerate(self._spellings) if self._types[t] in LITERAL and s}
        self.bos, self.eos = named("bos", 1), named("eos", 2)
        spelled_ends = [self._literal[spelling] for spelling in END_SPELLINGS & self._literal.keys()]
        self.end_tokens = frozenset(t for t in [self.eos, *map(named, END_ROLES), *spelled_ends] if t is not None)
        for token in spelled_ends:  # some files call them user-defined, which would let typed text end a turn
            self._types[token] = TokenType.CONTROL.value
        self._find_all = _finder(self._literal)
        self._find_user_defined = _finder(s for s, t in self._literal.items() if self._types[t] not in CONTROL)
        is_phi3 = PHI3_NAME.search(str(file.metadata.get("general.name")))
        self._eats_spaces = self._literal.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

        plain = {s: t for t, s in enumerate(self._spellings) if self._types[t] not in NOT_PLAIN and s}
        if is_spm:
            self._prefix = " " if file.get("tokenizer.ggml.add_space_prefix", bool, True) else ""
            self._encode_plain = spm.encoder(
                plain, self._per_token(file, "scores", 0.0), self._prefix, named("unknown") or 0
            )
            self._spelled_bytes, add_bos = spm.spelled_bytes, True
        else:
            rule = bpe.split_rule(file)
            self._prefix, self._encode_plain = "", bpe.encoder(file, plain, rule)
            self._spelled_bytes, add_bos = bpe.spelled_bytes, rule.add_bos
        self._add_bos = file.get("tokenizer.ggml.add_bos_token", bool, add_bos) and self.bos is not None

    def _per_token(self, file: GGUFFile, name: str, default: object) -> list:
        values = file.get_list(f"tokenizer.ggml.{name}", type(default), [default] * len(self))
        if len(values) != len(self):
            raise WorkbenchError(f"{file.path} has {len(self)} tokens, but {len(values)} entries in {name}.")
        return list(values)

    def __len__(self) -> int:
        return len(self._spellings)

    def encode(self, text: str, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """Token ids for `text`. A control token's spelling stays plain text unless `special` is set."""
        _check_text(text)
        return self._encode_parts((self._find_all if special else self._find_user_defined).split(text), add_bos)

    def encode_chat(self, messages: chat.Messages) -> list[int]:
        """Token ids for a conversation in the model's own format, up to where the assistant speaks next.

        The template's control tokens count as such; any that were typed into a message stay text.
        """
        chat.check_messages(messages)
        typed, mark = _finder(s for s, t in self._literal.items() if self._types[t] in CONTROL), uuid.uuid4().hex

        def hidden(text: str) -> str:
            _check_text(text)
            return typed.sub(lambda found: f"{mark}{self._literal[found[0]]}{mark}", text)

        ends = {
            f"{role}_token": "" if t is None else self._spellings[t]
            for role, t in (("bos", self.bos), ("eos", self.eos))
        }
        safe = [{key: hidden(message[key]) for key in ("role", "content")} for message in messages]
        _check_text(text := chat.render(self._template, {"messages": safe, "add_generation_prompt": True, **ends}))
        parts = self._find_all.split(text)
        return self._encode_parts(
            [re.sub(rf"{mark}(\d+){mark}", lambda m: self._spellings[int(m[1])], p) for p in parts], None
        )

    def _encode_parts(self, parts: list[str], add_bos: bool | None) -> list[int]:
        """`parts` holds plain text and the spellings of special tokens, in turns."""
        tokens = self._encode_plain(parts[0])
        for spelling, text in zip(parts[1::2], parts[2::2], strict=True):
            tokens.append(self._literal[spelling])
            tokens += self._encode_plain(text.lstrip(" \t\n\r\v\f") if spelling in self._eats_spaces else text)
        if self._add_bos if add_bos is None else add_bos:
            if self.bos is None:
                raise WorkbenchError("This vocabulary has no BOS token. Leave add_bos out.")
            if tokens[:1] != [self.bos]:
                tokens.insert(0, self.bos)
        return tokens

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of `tokens`, without the spaces that `encode` adds. Control tokens show only if `special` is set."""
        listed = list(tokens) if isinstance(tokens, Iterator) else tokens
        parts, after_special = [], True
        for token in whole_numbers("Token ids", listed, 0, len(self) - 1).tolist():
            part, literal = self._bytes(token, special), self._types[token] in LITERAL
            parts.append(part.removeprefix(self._prefix.encode()) if after_special and not literal else part)
            after_special = literal
        return codecs.utf_8_decode(b"".join(parts), "replace", False)[0]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text that continues a prompt. A character that spans tokens is held back until it is whole."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            if text := decoder.decode(self._bytes(token, special=False)):
                yield text

    def _bytes(self, token: int, special: bool) -> bytes:
        kind, spelling = self._types[token], self._spellings[token]
        if kind == TokenType.UNUSED or (kind in CONTROL and not special):
            return b""
        return spelling.encode() if kind in LITERAL else self._spelled_bytes(spelling)
