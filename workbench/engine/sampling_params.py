"""`wb.SamplingParams`: how a request's tokens are chosen, and when it ends. The names are vLLM's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from workbench.errors import WorkbenchError, instance_of, one_of, real_number, whole_number
from workbench.model.model import Model

DRAFTS = ("lookup", "grammar")  # the sources of draft tokens, apart from a draft model
MOST_GUESSES = 7  # draft tokens in a step. With the token that is known, that is 8 rows.

LogitsProcessor = Callable[[list[int], Any], Any]


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when it ends.

    `sampler.py` applies the options in this order: the three penalties, `logits_processors`, the grammar,
    `temperature`, `top_k`, `top_p`, `min_p`.
    """

    max_tokens: int = 128
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # keep only this many likeliest tokens; 0 keeps all
    top_p: float = 1.0  # keep the fewest likeliest tokens whose probabilities add up to this
    seed: int | None = None
    draft: str | Model | None = None  # where draft tokens come from: "lookup", "grammar", or a small model
    guesses: int | None = None  # the most draft tokens in a step; None is the draft's usual number
    _: KW_ONLY
    min_p: float = 0.0  # drop tokens whose probability is below this fraction of the best token's
    repetition_penalty: float | None = None  # divides the logits of tokens seen so far; None is the model's own
    presence_penalty: float = 0.0  # is subtracted from the logit of each token that is in the answer
    frequency_penalty: float = 0.0  # is subtracted once for each time that the token is in the answer
    logits_processors: Sequence[LogitsProcessor] = ()  # each is f(token_ids, logits) -> logits
    json_schema: dict[str, Any] | str | None = None  # the answer is JSON that fits this schema
    regex: str | None = None  # the whole answer matches this regular expression
    stop: Sequence[str] = ()  # the answer ends before the first of these strings. One string alone is fine too.
    logprobs: int | None = None  # report each token's log-probability, and those of this many likeliest tokens

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "max_tokens": whole_number("max_tokens", self.max_tokens, 0),
            "temperature": real_number("temperature", self.temperature, 0),
            "top_k": whole_number("top_k", self.top_k, 0),
            "top_p": real_number("top_p", self.top_p, 0, 1),
            "min_p": real_number("min_p", self.min_p, 0, 1),
            "presence_penalty": real_number("presence_penalty", self.presence_penalty, -math.inf),
            "frequency_penalty": real_number("frequency_penalty", self.frequency_penalty, -math.inf),
            "logits_processors": _checked_processors(self.logits_processors),
            "stop": _checked_stop(self.stop),
        }
        vars(self).update(checked)
        for name, low, high in (("seed", 0, math.inf), ("logprobs", 0, math.inf), ("guesses", 1, MOST_GUESSES)):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, low, high)
        if self.repetition_penalty is not None:
            real_number("repetition_penalty (1 means none)", self.repetition_penalty, 0.001)
        self._check_grammar()
        if self.draft is not None and not isinstance(self.draft, Model):
            one_of("Unless it is a model from wb.load(), draft", self.draft, DRAFTS)
        if self.draft == "grammar" and not self.has_grammar:
            raise WorkbenchError('draft="grammar" drafts the tokens that a grammar forces. Add json_schema= or regex=.')

    def _check_grammar(self) -> None:
        if self.regex is not None:
            instance_of("regex", self.regex, str, "a regular expression, as text")
        if not isinstance(self.json_schema, dict | str | None):
            raise WorkbenchError(
                f'json_schema must be a dict, such as {{"type": "object"}}, or its JSON text, not '
                f"{self.json_schema!r:.60}. For a Pydantic model, pass its model_json_schema()."
            )
        if self.regex is not None and self.json_schema is not None:
            raise WorkbenchError("An answer can follow only one grammar. Give json_schema or regex, not both.")

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None


def _checked_stop(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) and string for string in strings):
        raise WorkbenchError(
            f'stop must be a list of strings that are not empty, such as ["\\n\\n"], not {stop!r:.60}.'
        )
    return tuple(strings)


def _checked_processors(processors: Any) -> tuple[LogitsProcessor, ...]:
    functions = () if processors is None else processors
    if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
        raise WorkbenchError(
            f"logits_processors must be a list of functions, each f(token_ids, logits), not {processors!r:.60}."
        )
    return tuple(functions)
