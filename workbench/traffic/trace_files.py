"""Read a request trace as a stream, and check that its content agrees with its time unit and block size."""

import csv
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter

from workbench.errors import WorkbenchError, one_of, path_of, whole_number
from workbench.files import announce, read_lines
from workbench.traffic.trace_formats import (
    BURSTGPT,
    FORMATS_TEXT,
    MOONCAKE,
    Reader,
    TraceFormat,
    csv_reader,
    read_mooncake,
)
from workbench.traffic.workloads import MOST_TOKENS, Call, Workload

MOONCAKE_BLOCK = 512  # tokens for each of a line's hash_ids
TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
UNIX_TIMES = (1.4e9, 4e9)  # in seconds, the years 2014 to 2096
HIGHEST_RATE = 1000  # requests a second. The public traces have 0.1 to 50.
HIGHEST_RATE_WITH_FRACTIONS = 100  # for a trace in ms, whose times are usually whole
FEWEST_FOR_A_RATE = 10
MOST_TITLE_LINES = 100

Lines = Iterator[tuple[int, str]]  # each with its number


def _format(path: str, lines: Lines) -> tuple[TraceFormat, Reader, Lines]:
    """Pass over a title, and read the header. Also returns the lines that hold requests."""
    first = ""
    for number, line in itertools.islice(lines, MOST_TITLE_LINES):
        if line.lstrip().startswith("{"):
            return MOONCAKE, read_mooncake, itertools.chain([(number, line)], lines)
        try:
            if found := csv_reader(line):
                return *found, lines
        except (ValueError, csv.Error) as error:
            raise WorkbenchError(f"{path}, line {number:,}: {error}.") from None
        first = first or line
    problem = f"has no known header, and starts with {first!r:.120}" if first else "has no requests"
    raise WorkbenchError(f"{path} {problem}. {FORMATS_TEXT}.")


def _check_blocks(call: Call, block_tokens: int) -> None:
    """A last block that is not full may have an id or not."""

    def fits(size: int) -> bool:
        return call.prompt_tokens // size <= len(call.blocks) <= -(-call.prompt_tokens // size)

    if call.blocks and not fits(block_tokens):
        example = next((f", perhaps {2**power}" for power in range(24) if fits(2**power)), "")
        raise ValueError(
            f"a prompt of {call.prompt_tokens:,} tokens cannot have {len(call.blocks):,} hash_ids if each stands for "
            f"{block_tokens:,} tokens. Give the trace's block size with --block-tokens (in Python, block_tokens=)"
            f"{example}"
        )


def _calls(path: str, form: TraceFormat, read: Reader, lines: Lines, block_tokens: int) -> Iterator[Call]:
    """A request has at least one token in and one out, whatever was logged. BurstGPT's failed ones are left out."""
    for number, line in lines:
        try:
            call = read(line)
            _check_blocks(call, block_tokens)
        except (ValueError, csv.Error, RecursionError) as error:
            raise WorkbenchError(f"{path}, line {number:,}: {error}.") from None
        if call.answer_tokens or form is not BURSTGPT:
            yield Call(call.second, max(1, call.prompt_tokens), max(1, call.answer_tokens), call.blocks)


def _earliest(path: str, calls: Iterable[Call], count: int | None) -> list[Call]:
    """In order of arrival. If the file starts in that order, the rest of it is not read."""
    calls = iter(calls)
    start = list(itertools.islice(calls, count and count + 1))
    in_order = sorted(start, key=attrgetter("second"))
    if count is None or len(start) <= count or start == in_order:
        return in_order[:count]
    announce(f"{path} is not in order of time, so all of it is searched for the first {count:,} requests.")
    return heapq.nsmallest(count, itertools.chain(start, calls), key=attrgetter("second"))


def _against_unit(form: TraceFormat, unit: str, times: Sequence[float]) -> str | None:
    """What speaks against the format's usual unit, if anything."""
    for other, in_a_second in TIME_UNITS.items():
        if UNIX_TIMES[0] <= times[0] / in_a_second <= UNIX_TIMES[1]:
            return None if other == unit else f"{times[0]:.0f} looks like a Unix time in {other}"
    if times[-1] == times[0]:
        return None
    rate = (len(times) - 1) * TIME_UNITS[unit] / (times[-1] - times[0])
    if unit == "ms" and rate > HIGHEST_RATE_WITH_FRACTIONS and not all(time.is_integer() for time in times):
        return f"they have fractions, and {rate:,.0f} requests would arrive each second"
    if len(times) >= FEWEST_FOR_A_RATE and unit == "ms" and rate > HIGHEST_RATE:
        return f"{rate:,.0f} requests would arrive each second"
    if len(times) >= FEWEST_FOR_A_RATE and 1 / rate > form.longest_mean_gap:
        return f"a request would arrive only every {1 / rate:,.0f} s"
    return None


def _units_in_a_second(path: str, form: TraceFormat, given: str | None, times: Sequence[float]) -> int:
    if form.time_unit is None:
        if given:
            raise WorkbenchError(f"The times in {path} are dates. Leave out --time-unit (in Python, time_unit=).")
        return 1
    if not given and (reason := _against_unit(form, form.time_unit, times)):
        raise WorkbenchError(
            f"{path}: {form.name}'s times are in {form.time_unit}, but these seem not to be: {reason}. "
            f"Give their unit with --time-unit (in Python, time_unit=): {', '.join(TIME_UNITS)}."
        )
    return TIME_UNITS[given or form.time_unit]


def read_trace(
    path: str | os.PathLike[str],
    requests: int | None = None,
    *,
    time_unit: str | None = None,
    block_tokens: int = MOONCAKE_BLOCK,
) -> Workload:
    """The trace's first `requests`, or all of them, in order of arrival. The first arrives at second 0."""
    name = str(path_of("A trace", path))
    count = None if requests is None else whole_number("requests", requests, 1, 2**62)
    unit = None if time_unit is None else one_of("time_unit", time_unit, TIME_UNITS)
    block_tokens = whole_number("The block size", block_tokens, 1, MOST_TOKENS)
    with closing(read_lines(name)) as text:
        filled = ((number, line) for number, line in enumerate(text, 1) if line.strip(',;\t "'))
        form, read, lines = _format(name, filled)
        calls = _earliest(name, _calls(name, form, read, lines, block_tokens), count)
    if not calls:
        raise WorkbenchError(f"{name} has no requests under its header.")
    in_a_second = _units_in_a_second(name, form, unit, [call.second for call in calls])
    start = calls[0].second
    calls = [call._replace(second=(call.second - start) / in_a_second) for call in calls]
    return Workload(calls, block_tokens if any(call.blocks for call in calls) else 0)
