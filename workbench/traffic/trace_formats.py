"""The public formats of request traces, and how one line of each becomes a request."""

import csv
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from workbench.errors import plain_spelling
from workbench.traffic.workloads import MOST_TOKENS, Call


class TraceFormat(NamedTuple):
    name: str
    columns: tuple[str, str, str]  # the time, the prompt's tokens and the answer's
    time_unit: str | None  # None: times are dates
    longest_mean_gap: float = 100.0  # in seconds. A longer one suggests that the times have a smaller unit.


AZURE = TraceFormat("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), None)
BURSTGPT = TraceFormat("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), "s", longest_mean_gap=3600.0)
VIDUR = TraceFormat("Vidur", ("arrived_at", "num_prefill_tokens", "num_decode_tokens"), "s")
MOONCAKE = TraceFormat("Mooncake", ("timestamp", "input_length", "output_length"), "ms")
CSV_FORMATS = (AZURE, BURSTGPT, VIDUR)
FORMATS_TEXT = (
    "A trace is a CSV file with the columns "
    + "; or ".join(f"{', '.join(own.columns)} ({own.name})" for own in CSV_FORMATS)
    + f"; or it is JSON lines with {', '.join(MOONCAKE.columns)} ({MOONCAKE.name})"
)

Reader = Callable[[str], Call]  # its time is in the trace's own unit. A bad line raises ValueError.


def _tokens(name: str, value: Any) -> int:
    """1.000 is refused: it may mean a thousand."""
    is_number = re.fullmatch(r"[0-9]+(\.0{1,2})?|[0-9](\.[0-9]+)?[eE]\+?0?[0-9]", str(value).strip())
    if not is_number or not float(value).is_integer() or float(value) > MOST_TOKENS:
        raise ValueError(f"{name} must be a whole number of tokens without separators, not {value!r:.40}")
    return int(float(value))


def _date(name: str, text: str) -> float:
    if not re.match(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d", text):
        raise ValueError(
            f"{name} must look like 2023-11-16 18:15:46.68, not {text!r:.40}. A spreadsheet rewrites times and "
            "drops their seconds, so use the file as it was published"
        )
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _time(name: str, value: Any) -> float:
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", str(value)) or float(value) > 1e20:
        raise ValueError(
            f"{name} must be a number of at least 0, with a decimal point and no other separator, not {value!r:.40}"
        )
    return float(value)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def csv_reader(line: str) -> tuple[TraceFormat, Reader] | None:
    """For the lines under this one, if it is a header. A header that lacks one of its format's columns is refused."""

    def known(form: TraceFormat, delimiter: str) -> int:
        return len(set(map(plain_spelling, form.columns)) & set(map(plain_spelling, _cells(line, delimiter))))

    form, delimiter = max(((own, mark) for own in CSV_FORMATS for mark in ",;\t"), key=lambda pair: known(*pair))
    if known(form, delimiter) < 2:
        return None
    header = _cells(line, delimiter)
    names = list(map(plain_spelling, header))
    for column in form.columns:
        if (count := names.count(plain_spelling(column))) != 1:
            raise ValueError(
                f"{form.name}'s format needs one column called {column}, and this header has {count or 'none'} among "
                f"{header!r:.200}. Rename the column"
            )
    places = [names.index(plain_spelling(column)) for column in form.columns]
    parsers = (_time if form.time_unit else _date, _tokens, _tokens)

    def read(row: str) -> Call:
        cells = _cells(row, delimiter)
        if any(cells[len(names) :]) or len(cells) <= max(places):
            raise ValueError(f"it has {len(cells)} columns, and the header {len(names)}")
        values: list[Any] = [
            parse(name, cells[place]) for parse, name, place in zip(parsers, form.columns, places, strict=True)
        ]
        return Call(*values)

    return form, read


def read_mooncake(line: str) -> Call:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one whole JSON object ({error.msg}). Give each request one line") from None
    if not isinstance(record, dict):
        raise ValueError("it is not one whole JSON object. Give each request one line")
    for name in MOONCAKE.columns:
        if name not in record:
            raise ValueError(f"Mooncake's format needs the key {name}, and this line has {list(record)!r:.200}")
    blocks = record.get("hash_ids") or []
    if not isinstance(blocks, list) or not all(type(block) is int for block in blocks):
        raise ValueError(f"hash_ids must be a list of whole numbers, not {blocks!r:.40}")
    prompt, answer = (_tokens(name, record[name]) for name in MOONCAKE.columns[1:])
    return Call(_time("timestamp", record["timestamp"]), prompt, answer, tuple(blocks))
