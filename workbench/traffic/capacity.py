"""The highest rate that holds for a long run: the search for it, and its range."""

import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple

from workbench.errors import WorkbenchError, instance_of, real_number, whole_number
from workbench.traffic.driver import Report, Targets, check_reports, check_targets, check_workload
from workbench.traffic.steady_state import FEWEST_TO_BE_SURE, Judgement, judge
from workbench.traffic.workloads import MOST_REQUESTS, Workload

LONG_RUN = 5000  # requests
DEFAULT_SECONDS = 600.0
SETTLED = 0.1  # the farthest that either end of the range may lie from a settled rate, as a share of it
AT_ONCE = 32  # requests, whose time gives the first guess
FIRST_LENGTH = FEWEST_TO_BE_SURE  # requests in each test of the first round
GROWTH = 4  # of the tests' length from one round to the next
LIGHTEST_LOAD = 1 / 256  # of the saturation rate. There, requests are served alone.

Server = Callable[[Workload], Report]


class Capacity(NamedTuple):
    """In requests a second. `low` surely holds and `high` surely fails; each is None if no test showed such a rate."""

    rate: float | None
    low: float | None
    high: float | None
    requests: int  # in each of the tests that decided

    @property
    def narrow(self) -> bool:
        if self.rate is None or self.low is None or self.high is None:
            return False
        return (1 - SETTLED) * self.rate <= self.low and self.high <= (1 + SETTLED) * self.rate

    @property
    def settled(self) -> bool:
        return self.narrow and self.requests >= LONG_RUN


def _highest_that_counts(tests: Iterable[tuple[float, Judgement]], length: int) -> float:
    """Return the highest rate that tests of n = `length` requests may report, leaving a margin below the limit.

    A growing backlog shows only from about 2 / √n above saturation. A test shorter than a long run can also be lucky,
    so its rate must lie 3 / √n below the lowest that failed, or below the highest that was tried and had any miss.
    """
    tests = [(rate, found) for rate, found in tests if not found.too_short]
    growing = min((rate for rate, found in tests if found.backlog_grows), default=math.inf)
    highest = growing / (1 + 2 / math.sqrt(length))
    if length < LONG_RUN:
        strained = max((rate for rate, found in tests if not found.is_flawless), default=math.inf)
        failed = min((rate for rate, found in tests if not found.passes), default=strained)
        highest = min(highest, failed / (1 + 3 / math.sqrt(length)))
    return _tidy(highest, 3) + 1e-9


def capacity(reports: Iterable[Report], targets: Targets) -> Capacity:
    """What the longest of these tests show. The rate is the highest that holds, as did all lower ones.

    A test shorter than a long run can pass by luck, so its rate counts only if it surely holds.
    """
    check_targets(targets)
    reports = sorted(check_reports(reports), key=lambda report: report.rate)
    if not reports:
        return Capacity(None, None, None, 0)
    length = max(len(report.requests) for report in reports)
    tests = [(report.rate, judge(report, targets)) for report in reports if len(report.requests) == length]
    ceiling, limit = next(((rate, found) for rate, found in tests if not found.passes), (math.inf, None))
    highest = _highest_that_counts(tests, length)
    passed = [(rate, found) for rate, found in tests if rate < ceiling and rate <= highest]
    low = max((rate for rate, found in passed if found.surely_passes), default=None)
    high = min((rate for rate, found in tests if found.surely_fails), default=None)
    rate = passed[-1][0] if passed and length >= LONG_RUN else low
    if limit and limit.too_short and not limit.surely_fails:  # the tests' length set the limit, and not the server
        rate = None
    return Capacity(rate and _tidy(rate), low and _tidy(low), high and _tidy(high), length)


def highest_rate(reports: Iterable[Report], targets: Targets) -> float | None:
    """The rate of `capacity`. None if no rate holds, or if the tests were too short to tell."""
    return capacity(reports, targets).rate


def _tidy(rate: float, digits: int = 10) -> float:
    return float(f"{rate:.{digits}g}")


class _OutOfTime(Exception):
    pass


class _Round:
    """Tests of one length at several rates."""

    def __init__(
        self, serve: Server, workload: Workload, targets: Targets, lightest: float, deadline: float, waits: bool
    ) -> None:
        self.reports: dict[float, Report] = {}
        self.judged: dict[float, Judgement] = {}
        self._serve = serve
        self._workload = workload
        self._targets = targets
        self._lightest = lightest
        self._deadline = deadline
        self._waits = waits  # whether a test really waits for its arrivals, so that a light load takes long
        self._resolution = 1 + max(0.02, 1.5 / math.sqrt(len(workload)))  # a finer one would only measure luck

    def test(self, rate: float) -> float:
        """Judge a round rate near this one, and return it."""
        rate = _tidy(max(rate, self._lightest), 3)
        if rate not in self.reports:
            if monotonic() + self._waits * len(self._workload) / rate > self._deadline:
                raise _OutOfTime
            self.reports[rate] = self._serve(self._workload.at_rate(rate))
            self.judged[rate] = judge(self.reports[rate], self._targets)
        return rate

    def _walk(self, start: float, factor: float, until: Callable[[Judgement], bool]) -> None:
        """Test ever further from `start`, until a test gives what is wanted or the load is the lightest."""
        rate = start
        while not any(until(self.judged[own]) for own in self.judged if min(start, rate) <= own <= max(start, rate)):
            if factor < 1 and rate == self._lightest:
                return
            rate = self.test(start * factor)
            factor *= min(max(factor, 1 / 4), 4)

    def search(self, guess: float, step: float) -> float:
        """Bracket the limit, bisect the bracket, and then find a sure rate on either side. Returns the lower end."""
        guess = self.test(guess)
        self._walk(guess, 1 / step, until=lambda found: found.passes)
        if not self.judged[min(self.judged)].passes:
            return self._lightest
        self._walk(guess, step, until=lambda found: not found.passes)
        high = min(rate for rate, found in self.judged.items() if not found.passes)
        low = max(rate for rate in self.judged if rate < high)
        while high / low > self._resolution and low < (middle := self.test(math.sqrt(low * high))) < high:
            low, high = (middle, high) if self.judged[middle].passes else (low, middle)

        limit = low
        if low > (most := _highest_that_counts(self.judged.items(), len(self._workload))):
            low = self.test(most)

        step = max(self._resolution, 1 + 0.45 * SETTLED)  # two of these steps stay within a settled range
        # A lighter load cannot make a test without any miss surer, nor a heavier load a test that is too short.
        self._walk(low, 1 / step, until=lambda found: found.surely_passes or found.is_flawless)
        known = [found for rate, found in self.judged.items() if high <= rate <= low * step]
        if not any(found.surely_fails or found.too_short for found in [self.judged[high], *known]):
            self._walk(low, step, until=lambda found: found.surely_fails or found.too_short)
        return limit

    def add_light_loads(self, limit: float) -> None:
        """So that a chart of the tests shows the knee."""
        for rate in (limit / 2, limit / 4):
            if min(self.reports) > 1.2 * rate:
                self.test(rate)

    def in_order(self) -> list[Report]:
        return [self.reports[rate] for rate in sorted(self.reports)]


def _next_length(length: int, wanted: int) -> int:
    """About GROWTH times as long, on a ladder that has `wanted` as a rung."""
    if length >= wanted:
        return min(GROWTH * length, MOST_REQUESTS)
    rounds_to_go = max(1, round(math.log(wanted / length, GROWTH)))
    return wanted // GROWTH ** (rounds_to_go - 1)


def sweep_rates(
    serve: Server,
    workload: Workload,
    targets: Targets,
    *,
    seconds: float = DEFAULT_SECONDS,
    requests: int | None = None,
) -> list[Report]:
    """Search for the highest rate that holds. Returns the reports of the last round of tests, slowest first.

    The first round has short tests, and each further one starts from the last result with longer tests. The search ends
    when its result is settled, when the workload has no more requests, or when no further round fits in `seconds`.
    A simulation draws more of a random workload. For a quicker and rougher result, give `requests`: the search then
    ends at that length, or at the first longer one that gives a rate.
    """
    if not callable(serve):
        raise WorkbenchError(
            f"sweep_rates takes a function from a workload to a report, such as partial(lab.serve, engine), "
            f"not {serve!r:.40}."
        )
    check_workload(workload)
    check_targets(targets)
    workload.at_rate(1)  # it must have a rate
    deadline = monotonic() + real_number("seconds", seconds, 0)
    if requests is not None:
        workload = workload.extended(whole_number("requests", requests, 2, MOST_REQUESTS)).first(requests)

    def checked(own: Workload) -> Report:
        return instance_of("What the function returns", serve(own), Report, "a report from lab.serve or lab.simulate")

    at_once = checked(workload.first(AT_ONCE).scaled(time=0))
    if not at_once.answered:
        raise WorkbenchError(
            f"All {len(at_once.requests)} requests of a first test failed: {at_once.requests[0].error}."
        )
    waits = at_once.requests[0].over_http is not None
    may_grow = at_once.origin == "estimated" and workload.recipe is not None
    if may_grow and requests is None:
        workload = workload.extended(LONG_RUN)
    saturation = len(at_once.answered) / at_once.seconds
    lightest = _tidy(max(1e-6, LIGHTEST_LOAD * saturation), 3)
    guess = saturation / 1.5
    step = 1.5
    length = len(workload) if len(workload) < 2 * FIRST_LENGTH else FIRST_LENGTH
    while workload.first(length).rate == math.inf:  # a trace may start with a crowd
        length = min(2 * length, len(workload))

    finished = None
    try:
        while True:
            started = monotonic()
            current = _Round(checked, workload.asking(workload.asked).first(length), targets, lightest, deadline, waits)
            guess = current.search(guess, step)
            step = 1 + max(0.04, 1.5 / math.sqrt(length))
            finished = current
            found = capacity(current.in_order(), targets)
            is_enough = found.narrow if requests is None else found.rate is not None
            if length == len(workload) and (is_enough or guess == lightest or not may_grow):
                break
            now = monotonic()
            affordable = 0.8 * length * (deadline - now) / max(now - started, 1e-9)
            following = _next_length(length, len(workload))
            if affordable < min(following, 1.5 * length):
                break
            following = int(min(following, affordable))
            workload = workload.extended(following)
            length = following
        current.add_light_loads(guess)
    except _OutOfTime:
        pass
    return (finished or current).in_order()
