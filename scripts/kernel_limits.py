"""How near the CPU kernels come to this machine's roofs, and how soon they start. All arms take turns."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import workbench as wb
from workbench import lab
from workbench.backends.numba.free_cores import AllThreads
from workbench.measure.fill import fill
from workbench.model.model import Model

DEPTH = 4096
SEQUENCES = 16
MATMULS = ("Q, K, V", "attention output", "gate and up", "down")
FIRST_TOKEN = (
    "import sys, workbench as wb; print(*wb.Engine(wb.load(sys.argv[1]), context=512).generate('Hi', 1))",
    "import sys, llama_cpp; print(llama_cpp.Llama(sys.argv[1], n_threads=2, verbose=False)('Hi', max_tokens=1))",
)


def report(name: str, ratios: np.ndarray, form: str = ".0%") -> None:
    print(f"{name}: {np.median(ratios):{form}} ({ratios.min():{form}} to {ratios.max():{form}})", flush=True)


def in_turns(arms: list[Callable[[], float]], rounds: int) -> np.ndarray:
    """Return (arms, rounds) results. A first round warms up."""
    with AllThreads():
        return np.array(lab.take_turns(arms, 1 + rounds))[:, 1:]


def roof(name: str) -> float:
    return getattr(lab.measure_roofs(None, 1)[0], name)


def decoder(model: Model, depth: int, kv_type: str) -> Callable[[], float]:
    """Return a function that gives the median seconds of a decode step at this depth."""
    engine = wb.Engine(model, context=depth + 16, kv_type=kv_type)
    fill(engine, depth, np.random.default_rng(0))

    def seconds() -> float:
        times = [time.perf_counter()]
        for token in range(9):
            engine.decode(token)
            times.append(time.perf_counter())
        engine.cache.seq_rm(0, depth, -1)
        return float(np.median(np.diff(times)))

    return seconds


def attention(model: Model, rounds: int) -> None:
    arms = [decoder(model, 1, "f16"), decoder(model, DEPTH, "f16"), decoder(model, DEPTH, "q8_0")]
    empty, deep, in_8_bits, bandwidth = in_turns([*arms, partial(roof, "bandwidth")], rounds)
    print(f"A step takes {np.median(empty) * 1e3:.1f} ms, and {np.median(deep) * 1e3:.1f} ms at depth {DEPTH:,}.")
    print(f"The memory roof is {np.median(bandwidth) / 1e9:.1f} GB/s.")
    rate = DEPTH * model.config.kv_bytes_per_token() / (deep - empty)
    report("Bytes of K and V ÷ the time that they add ÷ the memory roof", rate / bandwidth)
    report("Speed with the 8-bit cache ÷ F16", deep / in_8_bits, ".2f")


def matmuls(model: Model, rounds: int) -> None:
    engine = wb.Engine(model, context=512)
    flops = 2 * (lab.Cost.of(model).layer_weights + model.weights.output.size)

    def prefill() -> float:
        parts = lab.profile_step(engine, 512)
        return sum(parts[name].flops for name in MATMULS) / sum(parts[name].seconds for name in MATMULS)

    def batch() -> float:
        times = []
        for _ in range(5):
            begin = time.perf_counter()
            engine.step(wb.Step(range(SEQUENCES), [0] * SEQUENCES, range(SEQUENCES), [True] * SEQUENCES))
            times.append(time.perf_counter() - begin)
            engine.reset()
        return SEQUENCES * flops / np.median(times)

    kind = "integer_rate" if "q" in model.weight_type else "float_rate"
    in_prefill, in_batch, best = in_turns([prefill, batch, partial(roof, kind)], rounds)
    print(f"The arithmetic roof is {np.median(best) / 1e9:,.0f} GFLOP/s.")
    report("Matmuls in a prefill of 512 tokens ÷ the roof", in_prefill / best)
    report(f"A whole step of {SEQUENCES} sequences ÷ the roof", in_batch / best)


def start(model: Model, rounds: int) -> None:
    """Each engine starts in a new process, and prints its first token. The file is in the system's file cache."""

    def seconds(code: str) -> float:
        begin = time.perf_counter()
        with subprocess.Popen([sys.executable, "-u", "-c", code, model.path], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            return time.perf_counter() - begin

    ours, theirs = in_turns([partial(seconds, code) for code in FIRST_TOKEN], rounds)
    print(
        f"The first token comes after {np.median(ours):.2f} s, and llama-cpp-python's after {np.median(theirs):.2f} s."
    )
    report("Ours ÷ theirs", ours / theirs, ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["attention", "matmuls", "start"])
    parser.add_argument("--model")
    parser.add_argument("--type")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    measure = {"attention": attention, "matmuls": matmuls, "start": start}[arguments.what]
    measure(wb.load(arguments.model, arguments.type), arguments.rounds)


if __name__ == "__main__":
    main()
