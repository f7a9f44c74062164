"""Ctrl-C can land on any line of a step. Wherever it does, other threads can go on using the engine."""

import itertools
import sys
import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import workbench as wb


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
