import signal

import numpy as np
import pytest

import workbench as wb
from tests.support import python

LOOKUPS = ["index", "scan", "tight-scan", "verify"]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_gaps_and_the_ends_of_the_range(lookup):
    cells = wb.Cells(5000, lookup)
    cells.append(9, np.arange(3000), np.arange(3000))  # so that the cells under test lie in a later block
    for position in (0, 1, 4, 5):
        cells.add(0, position, 10 + position)
    cells.add(0, 2**31 - 2, 7)
    assert cells.prev_tokens(0, 5, 3) == [11, 11, 14]
    assert cells.prev_tokens(0, 1, 3) == [-1, -1, 10]
    assert cells.prev_tokens(0, 2**31 - 1, 2) == [15, 7]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.add(0, 9, 1), "0 free cells"),
        (lambda c: c.seq_add(1, 0, -1, 1), "0 free cells"),
        (lambda c: c.add(256, 0, 1), "seq"),
        (lambda c: c.seq_rm(-2, 0, -1), "seq"),
        (lambda c: c.seq_cp(0, 256, 0, -1), "seq"),
        (lambda c: c.seq_keep(-1), "seq"),
        (lambda c: c.add(0, 2**31, 1), "pos"),
        (lambda c: c.add(0, 0, -1), "token"),
        (lambda c: c.seq_rm(-1, 0, 1.5), "p1"),
        (lambda c: c.seq_add(0, 2, -1, 2**31 - 2), "highest position"),
        (lambda c: c.prev_tokens(0, 3, -1), "n must"),
        (lambda c: setattr(c, "lookup", "fast"), "tight-scan"),
    ],
)
def test_a_refused_operation_changes_nothing(call, cause):
    cells = wb.Cells(3)
    for position in range(3):
        cells.add(0, position, 10 + position)
    cells.seq_cp(0, 1, 0, 2)
    with pytest.raises(wb.WorkbenchError, match=cause):
        call(cells)
    assert [cells.prev_tokens(seq, 4, 4) for seq in (0, 1)] == [[10, 11, 12, 12], [10, 11, 11, 11]]
    assert cells.free == 0


@pytest.mark.parametrize(("setting", "lookup"), [("fast", "index"), ("verify", "verify"), ("off", "scan")])
def test_the_environment_sets_the_default(monkeypatch, setting, lookup):
    monkeypatch.setenv("LLAMA_KV_PREV_TOKENS", setting)
    assert (wb.Cells(1).lookup, wb.Cells(1, "tight-scan").lookup) == (lookup, "tight-scan")
    monkeypatch.setenv("LLAMA_KV_PREV_TOKENS", "on")
    with pytest.raises(wb.WorkbenchError, match="LLAMA_KV_PREV_TOKENS must be one of fast, verify, off"):
        wb.Cells(1)


@pytest.mark.parametrize(("calls", "reported"), [(0, [0]), (3, [1, 3]), (300, [1, 10, 100, 300])])
def test_verify_reports_first_now_and_then_and_at_the_end(calls, reported):
    code = f"import workbench as wb\ncells = wb.Cells(4, 'verify')\nfor _ in range({calls}): cells.prev_tokens(0, 1, 1)"
    lines = python("-c", code).stderr.splitlines()
    assert [int(line.split()[1]) for line in lines] == reported
    assert not calls or all("0 mismatches" in line and "scan" in line and "index" in line for line in lines)


def test_an_interrupt_waits_for_the_end_of_an_operation(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    cells = wb.Cells(4)
    cells.add(0, 0, 10)
    insert = cells._insert
    monkeypatch.setattr(cells, "_insert", lambda *arguments: signal.raise_signal(signal.SIGINT) or insert(*arguments))
    with pytest.raises(KeyboardInterrupt):
        cells.seq_add(0, 0, -1, 2)
    assert cells.prev_tokens(0, 3, 2) == [-1, 10]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_emptied_pool_fills_from_the_front_again():
    cells = wb.Cells(9)
    for position in range(7):
        cells.add(position % 3, position, 1)
    cells.seq_rm(-1, 0, -1)
    assert cells.append(0, np.arange(9), np.arange(9)).tolist() == list(range(9))
