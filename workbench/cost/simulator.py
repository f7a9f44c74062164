"""The real scheduler on a virtual clock: a step computes nothing, and takes the time that a cost model gives it."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.cache.cells import MAX_SEQS
from workbench.cache.states import SLOTS_PER_SEQUENCE
from workbench.cost.calibration import Fit
from workbench.cost.counting_cache import CountingCache
from workbench.cost.estimate_report import Estimate
from workbench.cost.step_model import StepModel
from workbench.cost.work import GIGA
from workbench.engine.sampling_params import SamplingParams
from workbench.errors import WorkbenchError, real_number, truth_value, whole_number
from workbench.serving.executor import Executor
from workbench.serving.policies import POLICIES, Plan, Policy
from workbench.serving.request import Request
from workbench.serving.waiting import Admission
from workbench.traffic.driver import Report, Served, check_workload, served, settings
from workbench.traffic.workloads import Call, Workload

MOST_STEPS_AT_ONCE = 256


class VirtualEngine(Executor):
    """With `receives`, prompts come with their K and V from another machine, and only their last row costs time.

    `arrivals` are the seconds at which requests will come. An engine that knows them takes many decode steps at once:
    a built-in policy repeats its plan until a request comes or ends, or the cells run out.
    The step after a preemption is an exception, because a waiting request may start in the cells that were freed.
    """

    cache: CountingCache

    def __init__(
        self, steps: StepModel, cells: int, receives: bool = False, arrivals: Sequence[float] | None = None
    ) -> None:
        self._arrivals = None if arrivals is None else [*arrivals, math.inf]
        self.cache = CountingCache(cells, steps.max_sequences)
        self.context = cells
        self.vocab_size = steps.config.vocab_size
        self._steps = steps
        self._receives = receives
        self._now = 0.0
        self._expected_releases = 0  # the cache's count, if the scheduler releases only the requests that have ended

    def make_request(self, prompt: Any, params: SamplingParams) -> Request:
        return Request(list(prompt), params, model=None)

    def clock(self) -> float:
        return self._now

    def skip_to(self, second: float) -> None:
        self._now = max(self._now, second)

    def advance(self, plan: Plan, spare_rows: int) -> list[int]:
        may_have_preempted = self.cache.releases > self._expected_releases
        if self._arrivals and not may_have_preempted and all(request.decoding for request, _ in reversed(plan)):
            self._decode(plan, until=self._arrivals[bisect.bisect_right(self._arrivals, self._now)])
        else:
            self._step(plan)
        self._expected_releases = self.cache.releases + sum(request.finished for request, _ in plan)
        return [rows for _, rows in plan]

    def _decode(self, plan: Plan, until: float) -> None:
        requests = [request for request, _ in plan]
        to_first_end = min(request.limit - len(request.tokens) for request in requests)
        most = min(to_first_end, self.cache.free // len(requests), MOST_STEPS_AT_ONCE)
        depths = [request.computed for request in requests]
        ends = (self._now + self._steps.decode_seconds(depths, most).cumsum()).tolist()
        del ends[bisect.bisect_left(ends, until) + 1 :]
        earlier_tokens = [0] * (len(ends) - 1)
        for request in requests:
            self.cache.append(request.seq, len(ends))
            request.computed += len(ends)
            request.tokens += earlier_tokens
            request.extend_answer([0])  # only the last token can end the request
            request.token_times += ends
        self._now = ends[-1]

    def _step(self, plan: Plan) -> None:
        shares = []
        for request, rows in plan:
            depth = request.computed
            self.cache.append(request.seq, rows)
            request.computed += rows
            if request.pending:
                shares.append((rows, depth, 0))
            else:
                is_received = self._receives and not request.preemptions
                shares.append((1, depth + rows - 1, 1) if is_received else (rows, depth, 1))
                request.extend_answer([0])
        self._now += sum(self._steps.parts_of(self._steps.size_of(shares)))


def _on_machines(
    steps: StepModel,
    cells: int,
    workload: Workload,
    machines: int,
    policy: str | Policy,
    budget: int,
    *,
    receives: bool = False,
    **options: Any,
) -> list[Served]:
    """Requests are dealt out in turn. The machines never wait for each other, so each is simulated alone."""
    found: list[Any] = [None] * len(workload)
    for machine in range(min(machines, len(workload))):
        own = replace(workload, calls=workload.calls[machine::machines], max_tokens=workload.asked)
        is_built_in = isinstance(policy, str) or policy in POLICIES.values()
        engine = VirtualEngine(steps, cells, receives, [call.second for call in own.calls] if is_built_in else None)
        found[machine::machines] = served(engine, own, policy, budget, **options)
    return found


def _decoded_elsewhere(
    steps: StepModel,
    cells: int,
    workload: Workload,
    firsts: Sequence[Served],
    machines: int,
    link: float,
    preempt: bool,
    admission: Admission | None,
) -> list[Served]:
    """After its first token, a request's K, V and recurrent state cross the link to a machine that only decodes."""
    transfers = (steps.kv_bytes([call.prompt_tokens for call in workload.calls]) + steps.config.state_bytes) / link
    handed = sorted(
        (float(first.token_times[0] + transfers[place]), place, call)
        for place, (call, first) in enumerate(zip(workload.calls, firsts, strict=True))
        if call.answer_tokens > 1
    )
    if not handed:
        return list(firsts)
    calls = [
        Call(second, call.prompt_tokens + 1, call.answer_tokens - 1, priority=call.priority)
        for second, _, call in handed
    ]
    rest = Workload(calls, max_tokens=workload.asked - 1)
    whole = list(firsts)
    decoded = _on_machines(
        steps, cells, rest, machines, "chunked", cells, receives=True, preempt=preempt, admission=admission
    )
    for (_, place, _), own in zip(handed, decoded, strict=True):
        times = np.append(whole[place].token_times, own.token_times)
        whole[place] = replace(whole[place], token_times=times, preemptions=own.preemptions)
    return whole


def _sequence_state_bytes(steps: StepModel) -> int:
    """Return the memory that our engine sets aside for the recurrent states of each request that is under way."""
    return SLOTS_PER_SEQUENCE * steps.config.state_bytes


def _cells_for(steps: StepModel, lengths: Sequence[int]) -> int | None:
    """Return the cells that one machine has for requests of these lengths.

    A fit has its engine's cells. A device has as many as fit in its memory, and a sliding-window layer keeps only the
    end of each sequence. So the longer the requests are, the less their mean token takes, and the more cells fit.
    A hybrid's memory first goes to the states of as many such requests as it could hold whole.
    """
    if isinstance(steps, Fit) or not steps.cells:
        return steps.cells
    if states := _sequence_state_bytes(steps):
        memory = steps.cells * steps.cell_bytes
        sequences = min(max(1, int(memory / (states + steps.kv_bytes(lengths).mean()))), MAX_SEQS)
        return (memory - sequences * states) // steps.cell_bytes
    return int(steps.cells * (sum(lengths) * steps.cell_bytes / steps.kv_bytes(lengths).sum()))


def _most_cells(steps: StepModel, workload: Workload) -> float:
    """Return the cells that a device holds in the best case: with the longest requests, or beside one's states."""
    if isinstance(steps, Fit) or steps.cells is None:  # another engine could have more
        return math.inf
    if states := _sequence_state_bytes(steps):
        return (steps.cells * steps.cell_bytes - states) // steps.cell_bytes
    return _cells_for(steps, [max(steps.config.context, workload.longest + 1)]) or 0


def max_sequences(steps: StepModel, cells: int) -> int:
    """Return how many requests one machine runs at once. A device gives a hybrid's states what the cells leave."""
    if isinstance(steps, Fit) or steps.cells is None or not (states := _sequence_state_bytes(steps)):
        return steps.max_sequences
    return min((steps.cells - cells) * steps.cell_bytes // states, MAX_SEQS)


def checked_cells(steps: StepModel, workload: Workload, cells: int | None) -> int:
    """Return `cells` or its default, or refuse a simulation that does not fit."""
    check_workload(workload)
    if (most := _most_cells(steps, workload)) < 1:
        raise WorkbenchError(
            f"There is no room for a cache with {steps.name}. Take a device with more memory, or smaller weights."
        )
    if cells is None:
        cells = _cells_for(steps, [call.prompt_tokens + call.answer_tokens for call in workload.calls])
    if cells is None:  # a client cannot see the size of a server's cache, so it is taken to be no limit
        cells = steps.max_sequences * workload.longest
    cells = whole_number(f"With {steps.name}, cells", cells, 1, most)
    check_workload(workload, cells)
    return cells


def simulate(
    steps: StepModel | Estimate,
    workload: Workload,
    policy: str | Policy = "chunked",
    budget: int | None = None,
    *,
    cells: int | None = None,
    share_prefixes: bool = False,
    preempt: bool = False,
    admission: Admission | None = None,
    machines: int = 1,
    decode_machines: int = 0,
    link: float = 10.0,
) -> Report:
    """What `serve` would report. Each machine has `cells`: by default, as many as the engine or the device.

    The token budget defaults to `serve`'s for a fit, and to llama.cpp's 512 for an estimate.
    With `decode_machines`, that many of the `machines` only decode, and the rest only prefill. `link` is in GB/s.
    """
    model = steps.steps if isinstance(steps, Estimate) else steps
    if not isinstance(model, StepModel):
        raise WorkbenchError(f"simulate takes what wb.calibrate or wb.estimate returns, not {steps!r:.40}.")
    budget = model.budget if budget is None else budget
    cells = checked_cells(model, workload, cells)
    model = replace(model, max_sequences=max_sequences(model, cells))
    whole_number("decode_machines", decode_machines, 0, whole_number("machines", machines, 1) - 1)
    bytes_a_second = GIGA * real_number("link", link, 1e-9)
    options: dict[str, Any] = {
        "share_prefixes": truth_value("share_prefixes", share_prefixes),
        "preempt": truth_value("preempt", preempt),
        "admission": admission,
    }
    if decode_machines and model.request_seconds:
        raise WorkbenchError("A fit to a server does not know how large K and V are. Leave decode_machines out.")
    if decode_machines:
        prompts = workload.asking(1)
        firsts = _on_machines(model, cells, prompts, machines - decode_machines, policy, budget, **options)
        requests = _decoded_elsewhere(
            model, cells, workload, firsts, decode_machines, bytes_a_second, preempt, admission
        )
    else:
        requests = _on_machines(model, cells, workload, machines, policy, budget, **options)
    if model.request_seconds:
        requests = [replace(own, token_times=own.token_times + model.request_seconds) for own in requests]
    conditions = {"cost_model": model.name} | settings(workload, policy, budget, cells, **options)
    if machines > 1:
        conditions |= {"machines": machines, "decode_machines": decode_machines}
    if decode_machines:
        conditions["link"] = link
    return Report(requests, workload.rate, "estimated", conditions)
