"""The measurements of phases 2 and 4, which their lessons and `make test-gpu` share."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import workbench.backends.torch  # noqa: F401  (without torch, it says what to do)

# isort: split
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.engine.engine import Engine
from workbench.measure.arms import decode_arm, prefill_arm
from workbench.measure.timing import Arm
from workbench.model.model import Model


def place(engine: Engine) -> str:
    """Where an engine runs, as charts must name it."""
    return "CPU" if engine.backend == "numba" else "torch on CPU" if engine.device == "cpu" else "GPU"


def eager_and_graphs(model: Model, context: int, threads: int | None, device: str) -> dict[str, Engine]:
    """An engine without CUDA graphs and one with. On the CPU the second only pads, and is named for that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA graphs need a GPU")
        eager, graphs = (
            Engine(model, "torch", context, threads=threads, device=device, cuda_graphs=g) for g in (False, True)
        )
    return {"eager": eager, "padded" if eager.device == "cpu" else "graphs": graphs}


def split_arms(engines: dict[str, Engine], prompt: Sequence[int], generated_tokens: int) -> list[Arm]:
    """Phase 2: naive prefill, split prefill and decode on each engine."""
    arms = [
        prefill_arm(e, prompt, mode, name=f"{mode}, {how}") for mode in ("naive", "split") for how, e in engines.items()
    ]
    return arms + [decode_arm(e, prompt, generated_tokens, name=f"decode, {how}") for how, e in engines.items()]


def batching_arms(engines: dict[str, Engine], prompt: Sequence[int], batch_sizes: Sequence[int]) -> list[Arm]:
    """Phase 4: each batch size on each engine. Batch size 1 is split prefill."""
    sizes = sorted({1, *(min(size, len(prompt)) for size in batch_sizes)})
    return [prefill_arm(e, prompt, "batched", size, name=how) for size in sizes for how, e in engines.items()]


def count_operations(work: Callable[[], object]) -> Counter[str]:
    """The torch operations that `work` calls, by name. Views launch no kernel, so they are left out."""
    counts: Counter[str] = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not operation.is_view and (name := operation.overloadpacket.__name__) != "_unsafe_view":
                counts[name.strip("_")] += 1
            return operation(*args, **kwargs or {})

    with Counting():
        work()
    return counts


def wait_for(device: str) -> None:
    """Return once the device has done all that it was asked to."""
    if device != "cpu":
        torch.cuda.synchronize(device)


def launch_seconds(device: str, count: int = 2000) -> float:
    """The price of one operation that has next to nothing to compute."""
    x, seconds = torch.ones(8, device=device), []
    for _ in range(3):
        wait_for(device)
        start = time.perf_counter()
        for _ in range(count):
            torch.mul(x, x)
        wait_for(device)
        seconds.append((time.perf_counter() - start) / count)
    return min(seconds)
