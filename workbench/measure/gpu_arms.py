"""The measurements of phases 2 and 4, which their lessons and the GPU check share."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.errors import WorkbenchError
from workbench.measure.engine_arms import decode_arm, prefill_arm
from workbench.measure.turns import Arm
from workbench.model.model import Model


def place(engine: Engine) -> str:
    """Where an engine runs, as charts must name it."""
    return "CPU" if checked_engine(engine).backend != "torch" else "torch on CPU" if engine.device == "cpu" else "GPU"


def eager_and_graphs(
    model: Model, context: int, threads: int | None, device: str, kv_type: str | None = None
) -> dict[str, Engine]:
    """An engine without CUDA graphs and one with. On the CPU the second only pads, and is named for that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA graphs need a GPU")
        eager, graphs = (
            Engine(model, "torch", context, threads=threads, device=device, cuda_graphs=g, kv_type=kv_type)
            for g in (False, True)
        )
    if not graphs.cuda_graphs:  # a hybrid has none, and has said so
        return {"eager": eager, "eager again": graphs}
    return {"eager": eager, "padded" if eager.device == "cpu" else "graphs": graphs}


def count_launches(work: Callable[[], object]) -> Counter[str]:
    """The kernels that `work` launches from Python, by name: torch's operations and Triton's kernels."""
    if not callable(work):
        raise WorkbenchError("count_launches needs a function. Write f, or lambda: f(x), and not f(x).")
    from workbench.backends.torch import launches  # torch takes seconds to import

    return launches.count_launches(work)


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
