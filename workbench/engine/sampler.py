"""The sampler: from one row of logits to the next token.

    scores = processed(logits, sequence, drafted)
    token = sample(scores, sequence.params, sequence.uniform(len(drafted)))

No function here changes a sequence, so a step that is interrupted can simply be run again.
`backends/torch/sampling.py` does what `sample` does on a GPU, for steps in which no sequence needs `processed`.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from workbench.backends.protocol import Draw, Floats
from workbench.engine.model_runner import non_finite_logits
from workbench.engine.sampling_params import LogitsProcessor, SamplingParams
from workbench.engine.sequence import Logprobs, Sequence
from workbench.errors import WorkbenchError

Probabilities = NDArray[np.float64]


def processed(logits: Floats, sequence: Sequence, drafted: list[int], run_processors: bool = True) -> Floats:
    """Apply the penalties, the logits processors and the grammar. A token that is ruled out gets -inf.

    `logits` is (vocabulary,). They are for the token after the sequence's answer and the draft tokens `drafted`.
    """
    if not np.isfinite(logits).all():
        raise non_finite_logits()
    scores = _penalised(logits, sequence, drafted) if sequence.has_penalties else logits
    for processor in sequence.params.logits_processors if run_processors else ():
        scores = _run_processor(processor, sequence.prompt + sequence.tokens + drafted, scores)
    if sequence.grammar:
        scores = np.where(sequence.grammar.allowed(sequence.tokens + drafted), scores, np.float32(-np.inf))
    if scores is not logits and not np.isfinite(best := scores.max()):
        cause = "no token is left" if best < 0 else f"a logit is {best}"
        raise WorkbenchError(
            f"After the penalties, logits processors and grammar, {cause}. They must leave at least one token with a "
            "finite logit, and give none NaN or +inf. To rule a token out, use -inf."
        )
    return scores


def _penalised(logits: Floats, sequence: Sequence, drafted: list[int]) -> Floats:
    """The repetition penalty looks at the prompt and the answer. The other two look only at the answer, as in vLLM."""
    counts = sequence.answer_counts + Counter(drafted) if drafted else sequence.answer_counts
    answered = np.fromiter(counts, np.int64)
    seen = np.concatenate([sequence.distinct_prompt_tokens, answered])
    params = sequence.params
    scores = logits.copy()
    with np.errstate(over="ignore"):
        penalty = np.float32(sequence.repetition_penalty)
        scores[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        scores[answered] -= params.presence_penalty + params.frequency_penalty * np.fromiter(counts.values(), float)
    return scores


def _run_processor(processor: LogitsProcessor, token_ids: list[int], scores: Floats) -> Floats:
    result = processor(token_ids, scores.copy())
    if np.shape(result) != scores.shape:
        got = "None" if result is None else f"the shape {tuple(np.shape(result))}"
        raise WorkbenchError(f"A logits processor must return logits of shape {scores.shape}, but it returned {got}.")
    return np.asarray(result, np.float32)


def sample(scores: Floats, params: SamplingParams, uniform: float) -> int:
    """Choose a token with the random number `uniform`, which lies in [0, 1). At temperature 0, take the best one."""
    return draw(probabilities(scores, params), uniform) if params.temperature else int(scores.argmax())


def probabilities(scores: Floats, params: SamplingParams) -> Probabilities:
    """Apply a temperature above 0, top_k, top_p and min_p. Returns each token's probability."""
    weights = _weights(scores, params.temperature)
    if params.top_k or params.top_p < 1:
        best_first = np.sort(scores)[::-1][: params.top_k or None]
        count = len(best_first)
        if params.top_p < 1:
            sums = _weights(best_first, params.temperature).cumsum()
            count = int(sums.searchsorted(params.top_p * sums[-1])) + 1
        weights *= _best(scores, count, lowest=best_first[count - 1])
    if params.min_p:
        weights *= weights >= params.min_p  # the best token's weight is 1
    weights /= weights.sum()
    return weights


def _weights(scores: Floats, temperature: float) -> Probabilities:
    """Return exp((score - highest) / temperature). It works in place: a new array costs as much as its exp."""
    weights = scores.astype(np.float64)
    weights -= scores.max()
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, as it should
        weights /= temperature
    return np.exp(weights, out=weights)


def _best(scores: Floats, count: int, lowest: float) -> NDArray[np.bool_]:
    """Mark the `count` highest scores, of which `lowest` is the last. Among equal scores, lower token ids go first."""
    marked = scores > lowest
    marked[np.flatnonzero(scores == lowest)[: count - np.count_nonzero(marked)]] = True
    return marked


def draw(weights: Probabilities, uniform: float) -> int:
    """Line the tokens up in the vocabulary's order, each as wide as its weight. Return the one at `uniform`."""
    sums = weights.cumsum()
    return int(sums.searchsorted(uniform * sums[-1], side="right"))


def device_draw(params: SamplingParams, vocab_size: int, uniform: float) -> Draw:
    """Return the arguments of `sample` as a device takes them. To take the best token is to keep only one."""
    if params.temperature == 0:
        return Draw(1.0, 1, 1.0, 0.0, uniform)
    return Draw(params.temperature, min(params.top_k or vocab_size, vocab_size), params.top_p, params.min_p, uniform)


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    """Return the log-probabilities of `token` and of the `count` likeliest tokens, from the model's own logits."""
    log_total = float(logits.max()) + float(np.log(_weights(logits, 1.0).sum()))
    top = []
    if count := min(count, len(logits)):
        likeliest = np.flatnonzero(_best(logits, count, lowest=np.partition(logits, -count)[-count]))
        top = likeliest[np.argsort(-logits[likeliest], kind="stable")].tolist()
    return Logprobs(float(logits[token]) - log_total, {other: float(logits[other]) - log_total for other in top})
