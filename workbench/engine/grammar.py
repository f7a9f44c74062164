"""Structured output: which tokens may come next, so that the answer fits a JSON schema or a regular expression.

The llguidance library does the work, as it can in vLLM and llama.cpp.
"""

import json
import weakref
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, first_line
from workbench.tokenizer.tokenizer import Tokenizer

# The layout of json.dumps. If whitespace were free, a small model could fill its whole answer with it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LONGEST = 32  # bytes of a token that `_Vocabulary` looks for by itself

_vocabularies: weakref.WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer] = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer in the form that llguidance reads. Control tokens are "special", which no grammar's text matches."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # or `_vocabularies` would keep the tokenizer alive
        texts = [
            b"" if token in tokenizer.end_tokens else tokenizer.token_bytes(token) for token in range(len(tokenizer))
        ]
        self.tokens = [text or f"<[{token}]>".encode() for token, text in enumerate(texts)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self._by_text = {text: token for token, text in enumerate(texts) if text}
        self.eos_token_id = min(tokenizer.end_tokens)
        self.bos_token_id = tokenizer.bos

    def __call__(self, data: bytes) -> list[int]:
        """Return tokens that spell exactly `data`. llguidance calls this for text that a grammar forces.

        The model's own way to cut the text is best. But `encode` may add a space in front, which a line break before
        the text absorbs; or it may normalise the text, and then the longest tokens that fit have to do.
        """
        for before in ("", "\n"):
            tokens = list(self._tokenizer.encode(before + data.decode(errors="replace"), add_bos=False))
            while tokens and len(spelled := b"".join(self.tokens[token] for token in tokens)) >= len(data):
                if spelled == data:
                    return tokens
                del tokens[0]
        tokens = []
        while length := next((n for n in range(min(len(data), LONGEST), 0, -1) if data[:n] in self._by_text), 0):
            tokens.append(self._by_text[data[:length]])
            data = data[length:]
        return tokens


def _compiled(option: str, params: SamplingParams) -> str:
    try:
        if params.regex is not None:
            return llguidance.LLMatcher.grammar_from_regex(params.regex)
        schema = params.json_schema if isinstance(params.json_schema, str) else json.dumps(params.json_schema)
        return llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"This {option} is not valid: {first_line(error)}.") from error


class GrammarError(WorkbenchError):
    """The request's own schema or regular expression is at fault. That may show only in the middle of its answer."""


class Grammar:
    """One request's grammar. Each method takes the whole answer so far, so rejected draft tokens need no undoing."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        if not tokenizer.end_tokens:
            raise WorkbenchError("This model has no end token, so it cannot finish an answer that follows a grammar.")
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
        self._tokenizer = tokenizer
        self._end_tokens = list(tokenizer.end_tokens)
        self._option = "json_schema" if params.regex is None else "regex"
        self._matcher = llguidance.LLMatcher(_vocabularies[tokenizer], _compiled(self._option, params), log_level=0)
        self._consumed: list[int] | None = []  # the tokens that the matcher has taken; None if that is unknown
        self.allowed([])  # a faulty grammar is refused now, before any step

    def allowed(self, answer: list[int]) -> NDArray[np.bool_]:
        """Return, for each token of the vocabulary, whether it may follow `answer`."""
        self._follow(answer)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(self._tokenizer), bitorder="little").view(bool)
        allowed[self._end_tokens] = self._matcher.is_accepting()
        return allowed

    def forced(self, answer: list[int]) -> list[int]:
        """Return the tokens that must follow `answer`, such as the next key of a JSON object. Often there are none."""
        self._follow(answer)
        return self._matcher.compute_ff_tokens()

    def _follow(self, answer: list[int]) -> None:
        """Bring the matcher to the end of `answer`, first taking back any tokens that it no longer has."""
        consumed = self._consumed
        self._consumed = None  # if Ctrl-C lands below, the next call starts afresh
        if consumed is None:
            self._matcher.reset()
            consumed = []
        kept = len(consumed)
        while consumed[:kept] != answer[:kept]:
            kept -= 1
        if kept < len(consumed):
            self._matcher.rollback(len(consumed) - kept)
        if kept < len(answer):
            self._matcher.consume_tokens(answer[kept:])
        self._consumed = answer.copy()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())[:400]
            raise GrammarError(f"llguidance cannot follow this {self._option}: {cause}. Correct or simplify it.")
