"""Bad input, interrupts and threads leave an engine whole."""

import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support import tokens

BAD_CALLS = {
    "empty": (lambda e: e.prefill([]), "empty"),
    "too long": (lambda e: e.prefill(tokens(254), batch_size=8), "254 tokens do not fit in 253"),
    "negative id": (lambda e: e.prefill([1, -1], "split"), "one is -1"),
    "id past the vocabulary": (lambda e: e.prefill([1, 517], "split"), "from 0 to 516"),
    "huge id": (lambda e: e.prefill([2**70]), "whole numbers"),
    "floats": (lambda e: e.prefill([1.0]), "whole numbers"),
    "2-D": (lambda e: e.prefill([[1, 2]]), "flat list"),
    "ragged": (lambda e: e.prefill([[1, 2], 3]), "flat list"),
    "text": (lambda e: e.prefill("Hello"), "flat list"),
    "batch size 0": (lambda e: e.prefill([1], batch_size=0), "batch_size"),
    "mode": (lambda e: e.prefill([1], mode="fast"), "naive, split, batched"),
    "sequence": (lambda e: e.prefill([1], seq=256), "seq"),
    "decode id": (lambda e: e.decode(517), "token id"),
    "decode float": (lambda e: e.decode(1.0), "token id"),
    "uneven step": (lambda e: e.step(wb.Step([1, 2], [3], [0, 0], [False, True])), "1 positions"),
    "empty step": (lambda e: e.step(wb.Step([], [], [], [])), "at least one row"),
    "position taken": (lambda e: e.step(wb.Step([1], [2], [0], [True])), "rise from 3"),
    "positions fall": (lambda e: e.step(wb.Step([1, 1], [4, 3], [0, 0], [True, True])), "rise"),
    "position too large": (lambda e: e.step(wb.Step([1], [2**31], [0], [True])), "Positions"),
    "want_logits": (lambda e: e.step(wb.Step([1], [3], [0], ["no"])), "want_logits"),
    "no step": (lambda e: e.step([1]), "Step"),
    "temperature": (lambda e: e.generate("a", temperature=-1), "temperature"),
    "NaN temperature": (lambda e: e.generate("a", temperature=float("nan")), "temperature"),
    "top_p": (lambda e: e.generate("a", top_p=1.5), "top_p"),
    "top_k": (lambda e: e.generate("a", top_k=-1), "top_k"),
    "seed": (lambda e: e.generate("a", seed=-1), "seed"),
    "max_tokens": (lambda e: e.generate("a", max_tokens=-1), "max_tokens"),
    "generate nothing": (lambda e: e.generate(""), "empty"),
    "generate too long": (lambda e: e.generate(tokens(257)), "257 tokens do not fit in 256"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_is_refused_and_changes_nothing(engine, model, case):
    call, cause = BAD_CALLS[case]
    engine.prefill([5, 6, 7])
    with pytest.raises(wb.WorkbenchError, match=cause):
        call(engine)
    assert np.array_equal(engine.decode(8), wb.Engine(model).prefill([5, 6, 7, 8]))


@pytest.mark.parametrize(
    "options",
    [{"context": 0}, {"context": 10**9}, {"context": 2.5}, {"threads": 0}, {"threads": 10**4}, {"backend": "x"}],
)
def test_bad_settings_are_refused(model, options):
    with pytest.raises(wb.WorkbenchError, match=next(iter(options))):
        wb.Engine(model, **options)


def test_the_context_follows_the_model_and_warns_beyond_it(model):
    assert wb.Engine(model).context == 512
    assert wb.Engine(wb.load("synth:tiny")).context == 2048
    with pytest.warns(UserWarning, match="trained on"):
        wb.Engine(model, context=513)


def test_a_prompt_may_fill_the_context(engine, model):
    assert np.array_equal(engine.prefill(tokens(256)), wb.Engine(model).prefill(tokens(256)))
    with pytest.raises(wb.WorkbenchError, match="context is too small"):
        engine.decode(1)


def interrupted_at(line, work):
    """Raise KeyboardInterrupt at the engine's `line`-th line. False if it ended before that."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("workbench."):
            return None
        # Python handles no signal on entering a `try` or leaving a `with`, but it does call a trace function there.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not source.startswith(("with ", "try:")) and (count := count + 1) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()  # a debugger's, or coverage's
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_an_interrupt_at_any_line_leaves_whole_steps(model):
    ids, engine = tokens(9), wb.Engine(model, context=9)
    expected, lengths, line = engine.prefill(ids), set(), 0
    engine.reset()
    while interrupted_at(line := line + 1, lambda: engine.prefill(ids[:8], batch_size=4)):
        lengths.add(engine.length())
        assert np.array_equal(engine.prefill(ids[engine.length() :]), expected)  # needs every cell: none leaked
        engine.reset()
    assert {0, 4} <= lengths <= {0, 4, 8}
    with ThreadPoolExecutor(1) as other:
        assert other.submit(engine.length).result(timeout=60) == 8


def test_threads_may_share_an_engine(engine, model):
    def work(seq):
        engine.prefill(tokens(20, seq), batch_size=3, seq=seq)
        return [engine.decode(token, seq) for token in tokens(20, 9)][-1]

    with ThreadPoolExecutor(4) as pool:
        for seq, logits in enumerate(pool.map(work, range(4))):
            assert np.array_equal(logits, wb.Engine(model).prefill(tokens(20, seq) + tokens(20, 9)))
