"""The decode loop. `Generation` and `Scheduler` both call `advance`, once for each step, until their sequences end."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.backends.protocol import NON_FINITE, Draw
from workbench.cache.kv_cache import KVCache, Prepared
from workbench.cache.uninterruptible import uninterruptible
from workbench.engine import sampler
from workbench.engine.model_runner import ModelRunner, non_finite_logits
from workbench.engine.prefill import MODES
from workbench.engine.sequence import Logprobs, Sequence
from workbench.engine.speculation import Draft, accept, propose
from workbench.engine.step import Step


@dataclass
class Scheduled:
    """One sequence's part of a step: a chunk of its prompt, or its newest token and then any draft tokens."""

    sequence: Sequence
    tokens: list[int]  # the pending tokens that run in this step
    want_logits: list[bool]  # for each of them
    draft: Draft
    sampled: list[int] = field(default_factory=list)  # one token, and one more for each draft token that is accepted
    logprobs: list[Logprobs] = field(default_factory=list)  # of those, if they were asked for
    error: Exception | None = None

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.draft.tokens)

    @property
    def logit_rows(self) -> int:
        return sum(self.want_logits) + len(self.draft.tokens)


def advance(runner: ModelRunner, plan: Iterable[tuple[Sequence, int]], spare_rows: int) -> list[int]:
    """Run one step. `plan` gives each sequence a number of rows, and draft tokens may take `spare_rows` more in all.

    Returns the rows that each sequence really had. The caller holds the cache's lock. Nothing changes before the
    commit, so a step that raises an error, or is interrupted, can be run again.
    """
    # 1. Schedule: take each sequence's next tokens.
    batch = [_schedule(runner, sequence, rows) for sequence, rows in plan]

    # 2. Propose draft tokens, for the sequences that speculate.
    propose([part.draft for part in batch], spare_rows)

    # 3. Run the model on all rows at once. If it can, the backend samples too, so that the logits stay on its device.
    prepared = runner.prepare(_as_step(batch))
    as_tokens = _backend_can_sample(runner, batch)
    outputs = runner.execute(prepared, as_tokens, _draws(runner, batch) if as_tokens else ())

    # 4. Sample. A failure here, such as NaN logits or a faulty logits processor, ends only its own sequence.
    rows = iter(outputs)
    for part in batch:
        try:
            _sample(part, list(itertools.islice(rows, part.logit_rows)), as_tokens)
        except Exception as error:
            part.error = error

    # 5. Commit the accepted rows to the cache, and the sampled tokens to their sequences.
    _commit(runner.cache, prepared, batch)
    return [part.rows for part in batch]


def _schedule(runner: ModelRunner, sequence: Sequence, rows: int) -> Scheduled:
    """Let the sequence's prefill mode cut off the next chunk. A decode step is simply a chunk of one token."""
    tokens = sequence.pending_tokens(rows + 1)  # the extra token tells the mode that the prompt goes on
    chunk: Any = next(MODES[sequence.mode](tokens, sequence.position, sequence.seq, rows))
    return Scheduled(sequence, chunk.tokens, chunk.want_logits, Draft(runner, sequence))


def _as_step(batch: list[Scheduled]) -> Step:
    """Put all sequences' rows one after another. Every draft token needs logits, to check the token after it."""
    tokens: list[int] = []
    positions: list[int] = []
    seqs: list[int] = []
    want_logits: list[bool] = []
    for part in batch:
        tokens += part.tokens + part.draft.tokens
        positions += range(part.sequence.position, part.sequence.position + part.rows)
        seqs += [part.sequence.seq] * part.rows
        want_logits += part.want_logits + [True] * len(part.draft.tokens)
    return Step(tokens, positions, seqs, want_logits)


def _backend_can_sample(runner: ModelRunner, batch: list[Scheduled]) -> bool:
    """Every backend can take the best token, and torch can also sample. All other options need logits on the host."""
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


def _sample(part: Scheduled, outputs: list[Any], are_tokens: bool) -> None:
    """Set `part.sampled`. `outputs` has an entry for the last pending token, and then one for each draft token."""
    sequence = part.sequence
    params = sequence.params
    draft = part.draft
    if len(part.tokens) < sequence.pending:  # the prompt goes on in a later step
        return
    if draft.error:
        raise draft.error

    def choose(ahead: int) -> int:
        """Choose the token that follows the first `ahead` draft tokens."""
        if are_tokens:
            if outputs[ahead] == NON_FINITE:
                raise non_finite_logits()
            return int(outputs[ahead])
        scores = sampler.processed(outputs[ahead], sequence, draft.tokens[:ahead])
        if draft.resamples:
            return draft.resample(scores, ahead)
        return sampler.sample(scores, params, sequence.uniform(ahead) if params.temperature else 0)

    part.sampled = accept(range(len(outputs)), draft.tokens, choose, sequence.end_tokens)
    if params.logprobs is not None:
        pairs = zip(outputs, part.sampled, strict=False)
        part.logprobs = [sampler.logprobs_of(np.asarray(row), token, params.logprobs) for row, token in pairs]


@uninterruptible
def _commit(cache: KVCache, prepared: Prepared, batch: list[Scheduled]) -> None:
    """The last sampled token gets no cell yet. It is pending, and will be the sequence's row in its next step."""
    accepted = {
        part.sequence.seq: 0 if part.error else len(part.tokens) + max(0, len(part.sampled) - 1) for part in batch
    }
    cache.commit(prepared, accepted)
    for part in batch:
        sequence = part.sequence
        if part.error:
            sequence.finish("error", part.error)
            continue
        if sequence.decoding:
            sequence.checks.append((len(part.draft.tokens), len(part.sampled) - 1))
        sequence.computed += len(part.tokens)
        for number, (token, logprobs) in enumerate(itertools.zip_longest(part.sampled, part.logprobs)):
            if sequence.finished:  # a stop string has ended the answer among the accepted draft tokens
                cache.seq_rm(sequence.seq, sequence.position, -1)
                break
            sequence.computed += number > 0  # the token before this one was an accepted draft token, and has its cell
            sequence.append(token, logprobs)
