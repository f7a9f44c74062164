"""Ctrl-C can land on any line of a step. Wherever it does, the engine and the generation can go on."""

import itertools
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import workbench as wb
from tests.support import ROOT, tokens


def interrupted_step(engine, call):
    """Raise KeyboardInterrupt as the step enters its `call`th __enter__ or __exit__. Returns the interrupt, if any."""
    calls = itertools.count()

    def trace(frame, *_):
        if frame.f_code.co_name in ("__enter__", "__exit__") and next(calls) == call:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        engine.decode(1)
    except KeyboardInterrupt as interrupt:
        return interrupt  # Jupyter keeps it too, and with it every frame that it passed through
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_no_lock_stays_held(model, backend):
    engine = wb.Engine(model, backend, 64, device="cpu")
    engine.decode(1)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # both restore what an interrupt may leave switched off
        for call in itertools.count():
            engine.reset()
            interrupt = interrupted_step(engine, call)
            length = engine.length()
            other = threading.Thread(target=engine.decode, args=(1,), daemon=True)
            other.start()
            other.join(60)
            assert not other.is_alive() and engine.length() == length + 1, call
            if interrupt is None:
                break


@pytest.fixture
def ctrl_c():
    """`ctrl_c(line, work)` runs `work`, with a real SIGINT at its `line`th line in the cache and the engine."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    folders = tuple(str(ROOT / "workbench" / name) for name in ("cache", "engine", "tokenizer"))

    def run(line, work):
        lines = itertools.count()

        def trace(frame, event, _):
            name = frame.f_code.co_filename
            if not name.startswith(folders) or name.endswith(("forward.py", "uninterruptible.py")):
                return None
            if event == "line" and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        return False

    yield run
    signal.signal(signal.SIGINT, before)


def test_a_step_with_a_window_happens_whole_or_not_at_all(model, ctrl_c):
    engine = wb.Engine(model.with_window(4), context=16, threads=1)
    step = wb.Step([1, 2, 3], [2, 0, 3], [0, 1, 0], [False, True, True])
    engine.prefill([5, 6])
    expected = engine.step(step)
    for line in itertools.count():
        engine.reset()
        engine.prefill([5, 6])
        if not ctrl_c(line, lambda: engine.step(step)):
            break
        assert (engine.length(0), engine.length(1), engine.cache.free) in {(2, 0, 14), (4, 1, 11)}, line
        if engine.length(0) == 2:
            assert np.array_equal(engine.step(step), expected), line
    assert line > 100 and engine.cache.nbytes == 16 * model.config.kv_bytes_per_token()


@pytest.mark.slow
def test_a_generation_goes_on_with_its_seeds_tokens(model, ctrl_c):
    engine = wb.Engine(model, context=32, threads=1)
    options = {"seed": 1, "draft": "lookup", "frequency_penalty": 0.1, "regex": "[a-z ]+", "logprobs": 1, "stop": "zz"}
    params = wb.SamplingParams(4, 1.0, **options)
    whole = wb.Generation(engine, tokens(3) * 2, params, batch_size=4)
    list(whole)
    for line in itertools.count(step=3):
        generation = wb.Generation(engine, whole.prompt, params, batch_size=4)
        if not ctrl_c(line, lambda generation=generation: list(generation)):
            break
        list(generation)
        assert (generation.tokens, generation.text, generation.logprobs) == (whole.tokens, whole.text, whole.logprobs)
    assert line > 500
