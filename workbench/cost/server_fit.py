"""`wb.calibrate(url)`: fit the step model to a server, from nothing but the times at which its tokens arrive.

A client sees no steps. But while n answers stream and no prompt is waiting, the gap between two tokens is one decode
step of n sequences. And the TTFT of a request that is alone is the sum of its prefill steps, plus a constant for HTTP.
Under load, steps mix prefill and decode, and requests come and go meanwhile. So bursts of requests are timed too.
"""

import math
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from workbench.cache.cells import MAX_SEQS
from workbench.cost.fitting import fit
from workbench.cost.step_model import Rates, Share, StepModel, prompt_steps
from workbench.cost.work import Cost
from workbench.errors import WorkbenchError
from workbench.model.config import Config
from workbench.traffic.driver import Served
from workbench.traffic.remote import Remote
from workbench.traffic.workloads import Call, Workload

# The server does not say what model it runs. Any dense shape will do, because only bytes ÷ bandwidth and FLOPs ÷ FLOP
# rate enter a step's time. So the fitted rates mean nothing alone, and the fit shows only times.
STAND_IN = Config(
    layers=32, width=4096, ffn_width=14336, heads=32, kv_heads=8, head_size=128, vocab_size=256, context=1 << 20
)
SHORT_PROMPT = 8
LONGEST_PROMPT = 4096
MOST_STREAMS = 16
WHOLE_PROMPT_BUDGET = 2048  # is assumed if the longest prompt ran in one step. It is llama-server's default.
MOST_ROUNDS = 10
BURST_ANSWER_TOKENS = 4


@dataclass(frozen=True)
class ServerFit(StepModel):
    longest_prompt: int = 0  # that was timed

    def __repr__(self) -> str:
        at_once = f"at least {MOST_STREAMS}" if self.max_sequences == MAX_SEQS else self.max_sequences
        long = self.longest_prompt
        return (
            f"A step of {self.name}, fitted to the times of its answers:\n"
            f"  decode    {1000 * self.seconds(1, SHORT_PROMPT):,.1f} ms for one request, and "
            f"{1000 * self.seconds(1, SHORT_PROMPT, MOST_STREAMS):,.1f} ms for {MOST_STREAMS}\n"
            f"  prefill   {1000 * self.prefill_seconds(long, self.budget):,.0f} ms for {long:,} tokens, "
            f"with a token budget of about {self.budget:,}\n"
            f"  requests  {at_once} at once; each takes {1000 * self.request_seconds:,.1f} ms outside the steps\n"
            f"Each timing, left out in turn, was missed by {self.error:.0%} in the median."
        )


class Timing(NamedTuple):
    steps: tuple[tuple[Share, ...], ...]
    is_whole_request: bool  # whether it includes a request's way to the server and back


def _answers(remote: Remote, calls: list[Call]) -> list[Served]:
    requests = list(remote.serve(Workload(calls)).requests)
    if cause := next((request.error for request in requests if request.error), None):
        raise WorkbenchError(f"A request failed during the calibration: {cause}. Calibrate a server that is idle.")
    return requests


def _prompt_tokens(request: Served) -> int:
    """Return the rows that the server has really prefilled."""
    details = request.over_http
    return max(1, details.prompt_tokens - details.cached_tokens) if details else 1


def _longest_prompt(remote: Remote, seconds: float) -> int:
    """Double the prompt for as long as the server takes it, and a round of timings can afford it."""
    length = 4 * SHORT_PROMPT
    while length < LONGEST_PROMPT:
        (request,) = remote.serve(Workload([Call(0, 2 * length, 1)])).requests
        if request.error:
            break
        length *= 2
        if (request.ttft or 0) > seconds / 30:
            break
    return length * 3 // 4  # so that an answer fits behind it


def _most_at_once(requests: list[Served]) -> int:
    """Count the answers that were under way at one moment. Their ends are left out, where one may replace another."""
    spans = [times[[1, -2]] for request in requests if len(times := request.token_times) > 3]
    most = max((sum(start <= moment <= end for start, end in spans) for moment, _ in spans), default=1)
    return MAX_SEQS if most == MOST_STREAMS else most


def _token_budget(remote: Remote, long: int, step_seconds: float, answer_tokens: int) -> int:
    """Send a long prompt while an answer streams. The answer gets one token for each chunk of that prompt."""
    stream, prompt = _answers(remote, [Call(0, SHORT_PROMPT, answer_tokens), Call(6 * step_seconds, long, 1)])
    times = stream.token_times
    gaps = np.diff(times)[(times[1:] > prompt.arrival) & (times[:-1] < prompt.token_times[0])]
    # The share of a typical chunk in the wait. Weighted by time, so that the decode steps around it do not count.
    share = float((gaps**2).sum() / gaps.sum() ** 2) if gaps.sum() else 1.0
    return (
        max(WHOLE_PROMPT_BUDGET, long) if share > 0.7 else 2 ** max(4, round(math.log2(share * _prompt_tokens(prompt))))
    )


def _decode_step(requests: list[Served]) -> float | None:
    """Return the mean gap between tokens while all these requests were decoding, if they ever were."""
    start = max(request.token_times[0] for request in requests)
    end = min(request.token_times[-1] for request in requests)
    all_times = (request.token_times for request in requests)
    pooled = np.concatenate([np.diff(times[(start <= times) & (times <= end)]) for times in all_times])
    return float(pooled.mean()) if len(pooled) and pooled.any() else None


def _burst_steps(count: int, prompt_tokens: int, budget: int) -> tuple[tuple[Share, ...], ...]:
    """Return the steps in which chunked prefill serves `count` equal requests that arrive together."""
    computed = [0] * count
    all_rows = prompt_tokens + BURST_ANSWER_TOKENS - 1
    steps = []
    while computed[-1] < all_rows:
        step = []
        rows_left = budget
        for request, depth in enumerate(computed):
            if rows := min(rows_left, max(1, prompt_tokens - depth), all_rows - depth):
                step.append((rows, depth, int(depth + rows >= prompt_tokens)))
                computed[request] += rows
                rows_left -= rows
        steps.append(tuple(step))
    return tuple(steps)


def _time_burst(remote: Remote, count: int, length: int, budget: int) -> tuple[Timing, float]:
    requests = _answers(remote, [Call(0, length, BURST_ANSWER_TOKENS)] * count)
    rows = round(statistics.mean(map(_prompt_tokens, requests)))
    return Timing(_burst_steps(count, rows, budget), True), max(request.token_times[-1] for request in requests)


def _fitted(model: ServerFit, timings: dict[Timing, float]) -> ServerFit:
    """Fit all but the fixed cost, which a client cannot tell from reading the weights."""
    sizes = [[model.size_of(shares) for shares in timing.steps] for timing in timings]
    guess = [*model.rates[1:], model.request_seconds]

    def with_numbers(numbers: list[float]) -> ServerFit:
        return replace(model, rates=Rates(0, *numbers[:-1]), request_seconds=numbers[-1])

    def predict(numbers: list[float]) -> list[float]:
        trial = with_numbers(numbers)
        return [
            sum(sum(trial.parts_of(size)) for size in own) + timing.is_whole_request * trial.request_seconds
            for timing, own in zip(timings, sizes, strict=True)
        ]

    most = [*Rates(*np.multiply(model.rates, 1e4))._replace(exposed=1)[1:], 1e4 * model.request_seconds]
    return with_numbers(fit(predict, list(timings.values()), guess, most))


def fit_to_timings(first: ServerFit, timings: dict[Timing, float]) -> ServerFit:
    """The first guess gives the shortest timing to reading the weights, and the fastest row to arithmetic."""
    shortest = min(timings.values())
    row_seconds = min(
        seconds / sum(share[0] for step in own.steps for share in step) for own, seconds in timings.items()
    )
    bandwidth = first.cost.layer_bytes / shortest
    flop_rate = 2 * first.cost.layer_weights / row_seconds
    rates = Rates(0, shortest / 100, bandwidth, flop_rate, 0.5, bandwidth, flop_rate)
    guess = replace(first, rates=rates, request_seconds=shortest / 4)
    misses = []
    for left, seconds in timings.items():
        other = _fitted(guess, {timing: own for timing, own in timings.items() if timing != left})
        predicted = sum(map(other.seconds_of, left.steps)) + left.is_whole_request * other.request_seconds
        misses.append(abs(predicted / seconds - 1))
    return replace(_fitted(guess, timings), error=statistics.median(misses))


def calibrate_server(remote: Remote, seconds: float) -> ServerFit:
    end = time.perf_counter() + seconds
    (alone,) = _answers(remote, [Call(0, SHORT_PROMPT, 8)])
    if not alone.tpot:
        raise WorkbenchError("The server's answers end at once, or come in one piece, so its steps cannot be timed.")
    long = _longest_prompt(remote, max(seconds, 3))
    # Answers must last long enough to overlap, although the client sends its requests one after another.
    answer_tokens = int(np.clip(0.2 / alone.tpot, 12, max(12, long // 4)))
    at_once = _most_at_once(_answers(remote, [Call(0, SHORT_PROMPT, answer_tokens)] * MOST_STREAMS))
    budget = WHOLE_PROMPT_BUDGET
    if at_once > 1:
        budget = _token_budget(remote, long, alone.tpot + (alone.ttft or 0) / 6, answer_tokens + long // 32)

    lengths = sorted({SHORT_PROMPT, *(max(SHORT_PROMPT, long // parts) for parts in (16, 4, 2))})
    batches = [(1, length, answer_tokens) for length in (*lengths, long)]  # (requests, prompt tokens, answer tokens)
    batches += [
        (count, SHORT_PROMPT, answer_tokens) for count in sorted({min(n, at_once) for n in (2, 4, 8, 16)} - {1})
    ]
    bursts = [(min(count, at_once), max(SHORT_PROMPT, long // count)) for count in (4, 8, 16) if at_once > 1]
    samples: dict[tuple[int, int, str], list[tuple[Timing, float]]] = defaultdict(list)
    for _ in range(MOST_ROUNDS):
        start = time.perf_counter()
        for count, length, tokens in batches:
            requests = _answers(remote, [Call(0, length, tokens)] * count)
            rows = _prompt_tokens(requests[0])
            if count == 1:
                prefill = Timing(tuple((share,) for share in prompt_steps(rows, budget)), True)
                samples[count, length, "prefill"].append((prefill, requests[0].ttft or 0))
            if step := _decode_step(requests):
                decode = Timing((((1, rows + tokens // 2, 1),) * count,), False)
                samples[count, length, "decode"].append((decode, step))
        for count, length in bursts:
            samples[count, length, "burst"].append(_time_burst(remote, count, length, budget))
        if 2 * time.perf_counter() - start > end:  # another round would not fit
            break
    timings = {own[0][0]: statistics.median(seconds for _, seconds in own) for own in samples.values()}
    unfitted = ServerFit(
        f"{remote.model} at {remote.url}",
        STAND_IN,
        Cost.of_shape(STAND_IN, 2),
        "f16",
        Rates(0, 0, 1, 1, 1, 1, 1),
        budget=budget,
        max_sequences=at_once,
        longest_prompt=long,
    )
    return fit_to_timings(unfitted, timings)
