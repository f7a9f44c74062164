"""Text to token ids and back, from a GGUF file's own vocabulary."""

import codecs
import functools
import re
import unicodedata
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gguf import TokenType

from workbench.errors import WorkbenchError, one_of, truth_value, whole_number, whole_numbers
from workbench.tokenizer import bpe, chat, gemma4, pipeline, spm
from workbench.tokenizer.end_tokens import spelled_ends
from workbench.tokenizer.metadata import Metadata

CONTROL = (TokenType.CONTROL.value, TokenType.UNKNOWN.value)
NOT_PLAIN = {*CONTROL, TokenType.UNUSED.value}
LITERAL = {*CONTROL, TokenType.USER_DEFINED.value}
GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>")
PHI3_NAME = re.compile(r"phi-?3|\bphi[ _]3", re.IGNORECASE)
KINDS = ("gpt2", "llama", "gemma4")  # GGUF's names for byte-level BPE, SentencePiece, and Gemma 4's mix of the two
TEMPLATE = "tokenizer.chat_template"
MORE_ENDS = "workbench.tokenizer.end_token_ids"  # GGUF's own keys hold too few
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

    def __init__(self, file: Metadata) -> None:
        kind = one_of(f"The tokenizer of {file.path}", file.get("tokenizer.ggml.model", str), KINDS)
        is_spm = kind == "llama"
        self._spellings: list[str] = file.get_list("tokenizer.ggml.tokens", str)
        self._types: list[int] = self._per_token(file, "token_type", TokenType.NORMAL.value)
        self.chat_template = file.metadata.get(TEMPLATE, file.metadata.get(f"{TEMPLATE}.default"))
        self._tool_template = file.metadata.get(f"{TEMPLATE}.tool_use", self.chat_template)

        def named(role: str, spm_default: int | None = None) -> int | None:
            token = file.get(key := f"tokenizer.ggml.{role}_token_id", int, spm_default if is_spm else None)
            return None if token is None else whole_number(f"{key} in {file.path}", token, 0, len(self) - 1)

        # Google's own files of Gemma say neither that these are special, nor that no space goes before a text.
        is_gemma = is_spm and all(spelling in self._spellings for spelling in ("<eos>", *GEMMA_MARKERS))
        for spelling in GEMMA_MARKERS if is_gemma else ():
            self._types[self._spellings.index(spelling)] = TokenType.CONTROL.value
        self.bos = named("bos", 1)
        self.eos = named("eos", 2)
        end_spellings = spelled_ends(file, self._spellings)
        spelled = [token for token, spelling in enumerate(self._spellings) if spelling in end_spellings]
        ends = [self.eos, *map(named, END_ROLES), *spelled, *file.get_list(MORE_ENDS, int, [])]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        # As in llama.cpp, they are control tokens whatever the file calls them, so typed text cannot end a turn.
        # In a converted folder, a plain token stays plain, because transformers does not cut text at it.
        for token in spelled:
            if self._types[token] in LITERAL or pipeline.KEY not in file.metadata:
                self._types[token] = TokenType.CONTROL.value
        self._literal = {s: t for t, s in enumerate(self._spellings) if self._types[t] in LITERAL and s}
        self._find_all = _finder(self._literal)
        control = {spelling: token for spelling, token in self._literal.items() if self._types[token] in CONTROL}
        self._find_control = _finder(control)
        openers = {spelling[0] for spelling in control if not spelling[0].isalnum() and not spelling[0].isspace()}
        self._find_opener = re.compile(_finder(openers).pattern + r"(/?\w+[>\]])?")
        self._find_user_defined = _finder(self._literal.keys() - control.keys())
        markup = gemma4.MARKUP & self._literal.keys() if kind == "gemma4" else set()
        self._find_control_or_markup = _finder(control.keys() | markup)
        is_phi3 = PHI3_NAME.search(str(file.metadata.get("general.name")))
        self._eats_spaces = self._literal.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

        rule = bpe.split_rule(file) if kind == "gpt2" else None
        self._spelled_bytes = bpe.spelled_bytes if rule else spm.spelled_bytes
        self._prefix = " " if is_spm and file.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma) else ""
        add_bos = file.get("tokenizer.ggml.add_bos_token", bool, rule.add_bos if rule else True)
        if kind == "gemma4" and pipeline.KEY not in file.metadata:
            add_bos = True  # llama.cpp overrules the key, so files that set it wrongly go unnoticed
        self._add_bos = add_bos and self.bos is not None
        self._add_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)

        self._pipeline = None
        if pipeline.KEY in file.metadata:
            self._pipeline = pipeline.Pipeline(file, self._spellings, set(control.values()))
            return
        plain = {s: t for t, s in enumerate(self._spellings) if self._types[t] not in NOT_PLAIN and s}
        if rule:
            self._encode_plain = bpe.encoder(file, plain, rule)
        elif kind == "gemma4":
            self._encode_plain = gemma4.encoder(file, plain)
        else:
            scores = self._per_token(file, "scores", 0.0)
            self._encode_plain = spm.encoder(plain, scores, self._prefix, named("unknown") or 0)
        self._normalises = file.get("tokenizer.ggml.normalizer.nfc", bool, False)
        for key in ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"):
            if file.get(key, bool, False):
                raise WorkbenchError(f"{file.path} sets {key}, which only a converted folder applies. Name the folder.")

    def _per_token(self, file: Metadata, name: str, default: object) -> list:
        values = file.get_list(f"tokenizer.ggml.{name}", type(default), [default] * len(self))
        if len(values) != len(self):
            raise WorkbenchError(f"{file.path} has {len(self)} tokens, but {len(values)} entries in {name}.")
        return list(values)

    def __len__(self) -> int:
        return len(self._spellings)

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._spellings))

    def first_difference(self, other: "Tokenizer") -> int | None:
        """The first id that means something else in `other`, if any.

        Unused ids only pad a table. And one may lack a control token, as a small Gemma lacks that for images.
        """
        for token in range(max(len(self), len(other))):
            using = [own for own in (self, other) if token < len(own) and own._types[token] != TokenType.UNUSED]
            if len(using) == 1 and using[0]._types[token] not in CONTROL:
                return token
            if len({own._spellings[token] for own in using}) > 1 and self.token_bytes(token, True) != other.token_bytes(
                token, True
            ):
                return token
        return None

    def is_control(self, token: int) -> bool:
        return self._types[token] in CONTROL

    def spelled_control_token(self, text: str) -> str | None:
        """The first control token that `text` spells out, if any."""
        found = self._find_control.search(text)
        return found[0] if found else None

    def encode(self, text: str, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """Token ids for `text`. A control token's spelling stays plain text unless `special` is set."""
        _check_text(text)
        wants_bos = self._add_bos if add_bos is None else truth_value("add_bos", add_bos)
        tokens = self._with_bos(self._encode(text, truth_value("special", special), {}), wants_bos)
        if add_bos is None and self._add_eos and self.eos is not None:
            tokens.append(self.eos)
        return tokens

    def encode_chat(self, messages: chat.Messages, **options: Any) -> list[int]:
        """Token ids for a conversation in the model's own format, up to where the assistant speaks next.

        `options` go to the template, such as `enable_thinking=False` or `tools=[...]`.
        The template's control tokens count as such; any that were typed into a message or an option stay text.
        So does Gemma 4's markup, except in the assistant's own earlier answers.
        """
        mark = uuid.uuid4().hex
        stand_ins: dict[str, str] = {}

        def stand_in(found: re.Match[str]) -> str:
            name = f"{mark}x{self._literal[found[0]]}z"
            stand_ins[name] = found[0]
            return name

        def hidden(value: Any, finder: re.Pattern[str]) -> Any:
            def hide(text: str) -> str:
                _check_text(text)
                return finder.sub(stand_in, text)

            return chat.map_text(hide, value)

        typed = chat.variables(messages, options)
        given = hidden(typed, self._find_control_or_markup)
        for message, original in zip(given["messages"], typed["messages"], strict=True):
            if message["role"] == "assistant" and "content" in message:  # the template looks for its reasoning
                message["content"] = hidden(original["content"], self._find_control)
        template = self.chat_template if given["tools"] is None else self._tool_template
        _check_text(text := chat.render(template, self._named_tokens() | given))
        self._check_no_control_token_was_assembled(template, given, text)
        # transformers leaves BOS to the template. llama.cpp, for which other files are made, adds it if it is missing.
        return self._with_bos(self._encode(text, True, stand_ins), self._add_bos and not self._pipeline)

    def _check_no_control_token_was_assembled(self, template: Any, given: dict[str, Any], text: str) -> None:
        """Refuse typed pieces that the template has made into a control token, as by deleting the text between them.

        The chat is rendered again without the characters that start control tokens, such as "<". That must not change
        which control tokens there are. A tag that the template itself looks for, such as </think>, is left as it is.
        """

        def defuse(found: re.Match[str]) -> str:
            return found[0] if len(found[0]) > 1 and found[0] in template else "?" + found[0][1:]

        defused = chat.map_text(lambda typed: self._find_opener.sub(defuse, typed), given)
        if defused != given:
            other = chat.render(template, self._named_tokens() | defused)
            if surplus := Counter(self._find_control.findall(text)) - Counter(self._find_control.findall(other)):
                raise WorkbenchError(
                    f"The chat template would join pieces of a message into the control token {min(surplus)}. "
                    "Reword the message."
                )

    def _named_tokens(self) -> dict[str, str]:
        if self._pipeline:
            return self._pipeline.named_tokens
        ends = {"bos_token": self.bos, "eos_token": self.eos}
        return {name: "" if token is None else self._spellings[token] for name, token in ends.items()}

    def _encode(self, text: str, special: bool, stand_ins: Mapping[str, str]) -> list[int]:
        """Each key of `stand_ins` in `text` stands for its value as plain text."""
        if self._pipeline:
            return self._pipeline.encode(text, special, stand_ins)
        parts = (self._find_all if special else self._find_user_defined).split(text)  # text and spellings, in turns
        for name, spelling in stand_ins.items():
            parts = [part.replace(name, spelling) for part in parts]
        if self._normalises:
            parts[::2] = [unicodedata.normalize("NFC", part) for part in parts[::2]]
        tokens = self._encode_plain(parts[0])
        for spelling, text in zip(parts[1::2], parts[2::2], strict=True):
            tokens.append(self._literal[spelling])
            tokens += self._encode_plain(text.lstrip(" \t\n\r\v\f") if spelling in self._eats_spaces else text)
        return tokens

    def _with_bos(self, tokens: list[int], wanted: bool) -> list[int]:
        if not wanted:
            return tokens
        if self.bos is None:
            raise WorkbenchError("This vocabulary has no BOS token. Leave add_bos out.")
        return tokens if tokens[:1] == [self.bos] else [self.bos, *tokens]

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of `tokens`, without the spaces that `encode` adds. Control tokens show only if `special` is set."""
        special = truth_value("special", special)
        listed = list(tokens) if isinstance(tokens, Iterator) else tokens
        prefixes_every_part = not self._pipeline or self._pipeline.prefixes_every_part
        parts: list[bytes] = []
        is_prefixed = True
        for token in whole_numbers("Token ids", listed, 0, len(self) - 1).tolist():
            part = self.token_bytes(token, special)
            literal = self._types[token] in LITERAL
            parts.append(part.removeprefix(self._prefix.encode()) if is_prefixed and not literal else part)
            is_prefixed = literal and (prefixes_every_part or (len(parts) == 1 and token == self.bos))
        return codecs.utf_8_decode(b"".join(parts), "replace", False)[0]

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """Return the UTF-8 that a token stands for. A control token stands for none, unless `special` is set."""
        kind = self._types[token]
        spelling = self._spellings[token]
        if kind == TokenType.UNUSED or (kind in CONTROL and not special):
            return b""
        return spelling.encode() if kind in LITERAL else self._spelled_bytes(spelling)
