"""The decode loop. `Generation` and `Scheduler` both call `advance`, once for each step, until their sequences end.

On its way to the kernels, one step's work takes these forms:

1. the plan: (sequence, number of rows) pairs;
2. a `Scheduled` for each sequence, with the tokens of its rows and later its results;
3. a `Step`: all rows in flat lists. Checking turns those into the arrays of a `CheckedStep`;
4. `Prepared`, which adds the cells and slots. The backend gets its arrays as a `Batch`.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from workbench.backends.protocol import NON_FINITE, Draw
from workbench.cache.kv_cache import KVCache
from workbench.cache.uninterruptible import uninterruptible
from workbench.cache.views import Prepared
from workbench.engine import sampler
from workbench.engine.model_runner import ModelRunner, non_finite_logits
from workbench.engine.scoring import score_prompt
from workbench.engine.sequence import Logprobs, Sequence
from workbench.engine.speculation import Draft, accept, propose
from workbench.engine.step import Step


@dataclass
class Scheduled:
    """One sequence's part of a step: a chunk of its prompt, or its newest token and then any draft tokens."""

    sequence: Sequence
    inputs: list[int]  # the pending tokens that run in this step
    want_logits: list[bool]  # for each of them
    draft: Draft  # it has no tokens unless the sequence speculates
    sampled: list[int] = field(default_factory=list)  # one token, and one more for each draft token that is accepted
    logprobs: list[Logprobs] = field(default_factory=list)  # of those, if they were asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # only if the prompt is being scored
    error: Exception | None = None

    @property
    def rows(self) -> int:
        return len(self.inputs) + len(self.draft.tokens)

    @property
    def logit_rows(self) -> int:
        return sum(self.want_logits) + len(self.draft.tokens)

    @property
    def accepted_drafts(self) -> int:
        return max(0, len(self.sampled) - 1)

    @property
    def rows_to_keep(self) -> int:
        """The rows whose keys and values stay in the cache: all but rejected draft tokens, or none after an error."""
        return 0 if self.error else len(self.inputs) + self.accepted_drafts


def advance(runner: ModelRunner, plan: Iterable[tuple[Sequence, int]], spare_rows: int) -> list[int]:
    """Run one step. `plan` gives each sequence a number of rows, and draft tokens may take `spare_rows` more in all.

    Returns the rows that each sequence really had. The caller holds the cache's lock. No sequence changes before the
    commit, so a step that raises an error can be run again.
    """
    # 1. Take the tokens that the plan has scheduled.
    batch = [Scheduled(sequence, *sequence.next_rows(rows), Draft(runner, sequence)) for sequence, rows in plan]

    # 2. Propose draft tokens, for the sequences that speculate.
    propose([part.draft for part in batch], spare_rows)

    # 3. Find cells for all rows, and run the model on them at once. Each output is a row of logits; or, if the backend
    #    can choose the tokens itself, a token. That spares a GPU the copying of the logits.
    prepared = runner.prepare(_as_step(batch))
    as_tokens = _backend_can_choose(runner, batch)
    outputs = iter(runner.execute(prepared, as_tokens, _draws(runner, batch) if as_tokens else ()))

    # 4. Sample. A failure here, such as NaN logits or a faulty logits processor, ends only its own sequence.
    for part in batch:
        own = list(itertools.islice(outputs, part.logit_rows))
        try:
            part.prompt_logprobs = score_prompt(part.sequence, len(part.inputs), own)
            _sample(part, own, as_tokens)
        except Exception as error:
            part.error = error

    # 5. Commit the rows to the cache, and the sampled tokens to their sequences. This is where a sequence finishes.
    _commit(runner.cache, prepared, batch)
    return [part.rows for part in batch]


def _as_step(batch: list[Scheduled]) -> Step:
    """Put all sequences' rows one after another. Every draft token needs logits, to check the token after it."""
    tokens: list[int] = []
    positions: list[int] = []
    seqs: list[int] = []
    want_logits: list[bool] = []
    for part in batch:
        tokens += part.inputs + part.draft.tokens
        positions += range(part.sequence.position, part.sequence.position + part.rows)
        seqs += [part.sequence.seq] * part.rows
        want_logits += part.want_logits + [True] * len(part.draft.tokens)
    return Step(tokens, positions, seqs, want_logits)


def _backend_can_choose(runner: ModelRunner, batch: list[Scheduled]) -> bool:
    """Every backend can take the best token. Only torch can sample, and all other options need logits on the host."""
    if any(part.sequence.needs_logits or part.draft.resamples for part in batch):
        return False
    return runner.samples_on_device or not any(part.sequence.params.temperature for part in batch)


def _draws(runner: ModelRunner, batch: list[Scheduled]) -> list[Draw]:
    """Return the settings and the random number of each row that gets logits; or none, if all take the best token."""
    if not any(part.sequence.params.temperature for part in batch):
        return []
    return [
        sampler.device_draw(part.sequence.params, runner.model.config.vocab_size, part.sequence.uniform(ahead))
        for part in batch
        for ahead in range(part.logit_rows)
    ]


def _sample(part: Scheduled, outputs: list[Any], as_tokens: bool) -> None:
    """Set `part.sampled`. `outputs` has an entry for the last pending token, and then one for each draft token."""
    sequence = part.sequence
    if len(part.inputs) < sequence.pending:  # the prompt goes on in a later step, so there is nothing to sample yet
        return
    if part.draft.error:
        raise part.draft.error

    def choose(ahead: int) -> int:
        """Choose the token that follows the answer and its first `ahead` draft tokens. Without a draft, that is 0."""
        if as_tokens:
            if outputs[ahead] == NON_FINITE:
                raise non_finite_logits()
            return int(outputs[ahead])
        scores = sampler.processed(outputs[ahead], sequence, part.draft.tokens[:ahead])
        if part.draft.resamples:
            return part.draft.resample(scores, ahead)
        return sampler.sample(scores, sequence.params, sequence.uniform(ahead))

    if part.draft.tokens:
        part.sampled = accept(range(len(outputs)), part.draft.tokens, choose, sequence.end_tokens)
    else:
        part.sampled = [choose(0)]
    if (count := sequence.params.logprobs) is not None:
        part.logprobs = [sampler.logprobs_of(outputs[n], token, count) for n, token in enumerate(part.sampled)]


@uninterruptible
def _commit(cache: KVCache, prepared: Prepared, batch: list[Scheduled]) -> None:
    """The last sampled token gets no cell yet. It is pending, and will be the sequence's row in its next step."""
    cache.commit(prepared, {part.sequence.seq: part.rows_to_keep for part in batch})
    for part in batch:
        sequence = part.sequence
        if part.error:
            sequence.finish("error", part.error)
            continue
        if sequence.decoding:  # statistics, from which a reader works out the acceptance rate
            sequence.checks.append((len(part.draft.tokens), part.accepted_drafts))
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += part.prompt_logprobs
        sequence.computed += part.rows_to_keep
        surplus = sequence.extend_answer(part.sampled, part.logprobs)  # this may finish the sequence
        if surplus:  # a stop string has ended the answer among the accepted draft tokens
            sequence.computed -= surplus
            cache.seq_rm(sequence.seq, sequence.position, -1)
