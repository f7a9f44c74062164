"""Workloads for load tests: when requests come, how long they are, and which prefixes they share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from workbench.errors import WorkbenchError, real_number, whole_number

MOST_REQUESTS = 10_000_000
MOST_TOKENS = 10_000_000
ID_DIGITS = 3  # a block's first tokens spell its id, so that no two blocks start alike


class Call(NamedTuple):
    """One request. Its prompt starts with `blocks`; equal ids are equal text. The rest is its own."""

    second: float
    prompt_tokens: int
    answer_tokens: int
    blocks: tuple[int, ...] = ()
    priority: float = 0  # lower goes first, as in `Scheduler.submit`


PriorityRule = Callable[[Call], float] | tuple[float, ...]


class Recipe(NamedTuple):
    """The arguments that a random workload was drawn with, and what has been done to it since."""

    prompt_tokens: int
    answer_tokens: int
    burstiness: float
    prefix_tokens: int
    prefixes: int
    seed: int
    length: float = 1.0  # the factor on its lengths
    priorities: tuple[PriorityRule, float] | None = None  # what `with_priorities` was given, and `length` at that time


@dataclass(frozen=True, repr=False)
class Workload:
    """Calls in order of arrival. No client knows how long its answer will be, so all ask for the same `max_tokens`.

    Without `max_tokens`, they ask for the length of the workload's longest answer.
    """

    calls: Sequence[Call]
    block_tokens: int = 0
    max_tokens: int | None = None
    recipe: Recipe | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        calls = self.calls
        if not isinstance(calls, Sequence) or not calls or not all(isinstance(call, Call) for call in calls):
            raise WorkbenchError(
                f"A workload needs at least one request, and {calls!r:.40} is no list of requests. "
                "Make one with lab.Workload.random or lab.read_trace."
            )
        whole_number("block_tokens", self.block_tokens, 0)
        if self.max_tokens is not None:
            whole_number("max_tokens", self.max_tokens, 1)

    @classmethod
    def random(
        cls,
        requests: int,
        rate: float = 1.0,
        prompt_tokens: int = 128,
        answer_tokens: int = 32,
        *,
        burstiness: float = 1.0,
        prefix_tokens: int = 0,
        prefixes: int = 1,
        seed: int = 0,
    ) -> Self:
        """Lengths vary evenly by half around their means. One of `prefixes` shared texts comes before each prompt.

        Gaps between arrivals are gamma-distributed with the shape `burstiness`: 1 is Poisson, and less is burstier.
        """
        count = whole_number("requests", requests, 2, MOST_REQUESTS)
        prefix = whole_number("prefix_tokens", prefix_tokens, 0, MOST_TOKENS)
        random = np.random.default_rng(whole_number("seed", seed, 0))

        def lengths(name: str, mean: int) -> list[int]:
            half = whole_number(name, mean, 1, MOST_TOKENS) // 2
            return random.integers(mean - half, mean + half + 1, count).tolist()

        prompts = lengths("prompt_tokens", prompt_tokens)
        answers = lengths("answer_tokens", answer_tokens)
        shared = random.integers(whole_number("prefixes", prefixes, 1, MOST_REQUESTS), size=count).tolist()
        gaps = random.gamma(real_number("burstiness", burstiness, 0.01, 1e6), size=count - 1)
        seconds = [0.0, *gaps.cumsum().tolist()]
        calls = [
            Call(second, prefix + prompt, answer, (block,) if prefix else ())
            for second, prompt, answer, block in zip(seconds, prompts, answers, shared, strict=True)
        ]
        recipe = Recipe(prompt_tokens, answer_tokens, burstiness, prefix, prefixes, seed)
        return cls(calls, prefix, recipe=recipe).at_rate(rate)

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        prompt, answer = np.median([call[1:3] for call in self.calls], axis=0)
        return (
            f"<Workload: {len(self):,} requests in {self.calls[-1].second:,.1f} s; "
            f"median {prompt:,.0f} tokens in and {answer:,.0f} out>"
        )

    @property
    def rate(self) -> float:
        """Requests a second."""
        span = self.calls[-1].second - self.calls[0].second
        return (len(self) - 1) / span if span else math.inf

    @functools.cached_property
    def asked(self) -> int:
        """The `max_tokens` of every request."""
        return self.max_tokens or max(call.answer_tokens for call in self.calls)

    @property
    def longest(self) -> int:
        """The most cells that one request may need."""
        return max(call.prompt_tokens for call in self.calls) + self.asked - 1

    def first(self, requests: int) -> Self:
        return replace(self, calls=self.calls[: whole_number("requests", requests, 1)])

    def extended(self, requests: int) -> Self:
        """The same kind of traffic with at least this many requests. Only a random workload can grow."""
        if requests <= len(self) or self.recipe is None:
            return self
        arguments = self.recipe._asdict()
        length = arguments.pop("length")
        priorities = arguments.pop("priorities")
        drawn = self.random(requests, **arguments)
        calls = drawn.scaled(length=length).calls
        if priorities:  # a function must see lengths on the scale that it was written for
            rule, length_then = priorities
            ranked = drawn.scaled(length=length_then).with_priorities(rule).calls
            calls = [call._replace(priority=other.priority) for call, other in zip(calls, ranked, strict=True)]
        longer = replace(self, calls=calls)
        return longer.asking(self.max_tokens) if self.max_tokens else longer

    def at_rate(self, rate: float) -> Self:
        """The same pattern of arrivals, faster or slower."""
        if self.rate == math.inf:
            raise WorkbenchError(f"All {len(self):,} requests arrive at once, so they have no rate. Take more of them.")
        return self.scaled(time=self.rate / real_number("The rate", rate, 1e-6, 1e9))

    def scaled(self, length: float = 1.0, time: float = 1.0) -> Self:
        """With every length and every arrival time multiplied. With `time=0`, all arrive at once."""
        real_number("The scale of lengths", length, 1e-6, 1000)
        real_number("The scale of time", time, 0)

        def sized(tokens: int) -> int:
            return max(1, round(tokens * length)) if tokens else 0

        calls = [
            Call(call.second * time, sized(call.prompt_tokens), sized(call.answer_tokens), call.blocks, call.priority)
            for call in self.calls
        ]
        max_tokens = self.max_tokens and sized(self.max_tokens)
        recipe = self.recipe and self.recipe._replace(length=self.recipe.length * length)
        return replace(self, calls=calls, block_tokens=sized(self.block_tokens), max_tokens=max_tokens, recipe=recipe)

    def asking(self, max_tokens: int) -> Self:
        """With this `max_tokens` in every request. Longer answers are cut there."""
        most = whole_number("max_tokens", max_tokens, 1, MOST_TOKENS)
        calls = [call._replace(answer_tokens=min(call.answer_tokens, most)) for call in self.calls]
        return replace(self, calls=calls, max_tokens=most)

    def with_priorities(self, priorities: Callable[[Call], float] | Iterable[float]) -> Self:
        """Return a copy in which each request has a priority. A lower one is admitted earlier and preempted later.

        `priorities` is a function from a request to its priority, or a list that is dealt out in turn: with [0, 1, 1],
        every third request is urgent.
        """
        rule: PriorityRule = ()
        if callable(priorities):
            rule = priorities
        elif np.iterable(priorities) and not isinstance(priorities, str | bytes | Mapping):
            rule = tuple(itertools.islice(priorities, MOST_REQUESTS))
        if rule == ():
            raise WorkbenchError(
                "priorities must be a list of numbers, such as [0, 1, 1], or a function from a request to a number, "
                f"not {priorities!r:.40}."
            )
        values = map(rule, self.calls) if callable(rule) else itertools.cycle(rule)
        calls = [
            call._replace(priority=real_number("A priority", value, -math.inf))
            for call, value in zip(self.calls, values, strict=False)
        ]
        recipe = self.recipe and self.recipe._replace(priorities=(rule, self.recipe.length))
        return replace(self, calls=calls, recipe=recipe)

    def prompts(self, vocab_size: int) -> Iterator[list[int]]:
        """Meaningless tokens for each call, made only when they are needed."""
        return self._prompts(whole_number("vocab_size", vocab_size, 1, 2**31))

    def _prompts(self, vocab_size: int) -> Iterator[list[int]]:
        longest = max(ID_DIGITS, *(call.prompt_tokens for call in self.calls))
        filler = np.random.default_rng(0).integers(vocab_size, size=longest).tolist()
        numbers: dict[object, int] = {}  # of shared blocks. Those of a call's own text come after them.
        for call in self.calls:
            for block in call.blocks:
                numbers.setdefault(block, len(numbers))
        for own, call in enumerate(self.calls, len(numbers)):
            prompt: list[int] = []
            for number, length in [*((numbers[b], self.block_tokens) for b in call.blocks), (own, call.prompt_tokens)]:
                digits = [number // vocab_size**place % vocab_size for place in range(ID_DIGITS)]
                prompt += (digits + filler[ID_DIGITS:length])[: min(length, call.prompt_tokens - len(prompt))]
            yield prompt
