"""Move a request from one scheduler to another with its keys and values, as disaggregated serving does."""

import math
from typing import Any

from workbench.engine import export
from workbench.engine.engine import Engine
from workbench.engine.sequence import Logprobs
from workbench.errors import WorkbenchError, instance_of
from workbench.serving.request import Handover, Request


def handover_of(engine: Any, request: Request, as_bytes: bool) -> Handover:
    """Copy a request's KV cache and its answer so far. A hybrid model needs only its latest recurrent state."""
    logprobs = list(map(Logprobs, request.logprobs or [], request.top_logprobs or []))
    handover = Handover(export.copy_of(engine, request.seq, least_weight=math.inf), list(request.tokens), logprobs)
    return written(engine, handover) if as_bytes else handover


def written(engine: Engine, handover: Handover) -> Handover:
    """Turn the sequence into bytes. Like reading them, that takes long, so a worker does it in another thread."""
    assert isinstance(handover.data, export.Exported)
    return handover._replace(data=export.write(engine, handover.data))


def read(engine: Engine, handover: Handover) -> export.Exported:
    data = handover.data
    return data if isinstance(data, export.Exported) else export.read(engine, data, "The handover")


def resume(engine: Any, request: Request, handover: Handover) -> None:
    """Give a new request its answer so far. Its sequence enters the cache only when the request is admitted."""
    instance_of("The scheduler's engine", engine, Engine, "a wb.Engine")
    instance_of("handover", handover, Handover, "what Scheduler.hand_over returned")
    exported = read(engine, handover)
    request.extend_answer(handover.tokens, handover.logprobs)
    text = request.prompt + request.tokens
    if (
        request.finished
        or request.prompt_logprobs is not None
        or exported.tokens.tolist() != text[:-1][: len(exported.tokens)]
    ):
        raise WorkbenchError(
            "This handover is of another request. Submit the same prompt and options, without score_prompt."
        )
    request._handed_over = exported


def restore(engine: Any, request: Request) -> int:
    """Put the sequence in the cache, and return its length. After a preemption, it is computed again like any other."""
    exported = request._handed_over
    assert exported
    export.restore(engine, exported, request.seq)
    request._handed_over = None
    return len(exported.tokens)
