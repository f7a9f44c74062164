"""The TTFT and TPOT of a server that always has the same number of requests under way."""

from dataclasses import dataclass

import numpy as np

from workbench.cost.step_model import Parts, StepModel, StepSize, prompt_steps


@dataclass(frozen=True)
class RequestTimes:
    prefill: Parts  # of one prompt's steps, in which the other requests go on decoding
    decode: Parts  # of one step
    interruptions: float  # the seconds that other requests' prompts add to each token

    @property
    def ttft(self) -> float:
        return sum(self.prefill)

    @property
    def tpot(self) -> float:
        return sum(self.decode) + self.interruptions


def request_times(steps: StepModel, concurrency: int, prompt: int, depth: int, answer: int | None) -> RequestTimes:
    """`depth` is the number of tokens that a decoding request has in the cache.

    While one answer is written, each of the other requests ends and is replaced once. So each token waits for
    (concurrency − 1) ÷ `answer` prompts. Without `answer`, no request ever ends.
    """
    others = np.array(steps.size_of([(1, depth, 1)])) * (concurrency - 1)
    chunks = [steps.size_of([share]) for share in prompt_steps(prompt, steps.budget)]
    prefill = np.sum([steps.parts_of(StepSize(*(others + chunk).tolist())) for chunk in chunks], axis=0)
    decode = steps.parts(1, depth, concurrency)
    added = max(0.0, float(prefill.sum()) - len(chunks) * sum(decode))
    # Once every step holds a chunk of some prompt, further prompts can only wait.
    prompts = min((concurrency - 1) / answer, 1 / len(chunks)) if answer else 0
    return RequestTimes(Parts(*prefill.tolist()), decode, prompts * added)
