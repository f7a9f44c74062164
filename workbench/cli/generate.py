"""`generate`: text on stdout, timings on stderr."""

import io
import sys
import time
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator

from workbench.backends.choice import BACKENDS
from workbench.cli.options import MODEL_HELP, AddCommand, add_type
from workbench.engine.engine import Engine
from workbench.engine.generation import Generation
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.engine.sampling import Sampler
from workbench.files import announce
from workbench.model.sources import load


def _timed(generation: Generation, arrivals: list[float]) -> Iterator[int]:
    def clock() -> float:  # it stands still while a CUDA graph is captured
        return time.perf_counter() - generation.engine._backend.counts.capture_seconds

    start = clock()
    for token in generation:
        arrivals.append(clock() - start)
        yield token


def _timings(prompt_tokens: int, arrivals: list[float]) -> str:
    if not arrivals:
        return "No token was generated."
    lines = [f"prefill: {prompt_tokens} tokens in {1000 * arrivals[0]:.0f} ms, {prompt_tokens / arrivals[0]:.1f} tok/s"]
    if steps := len(arrivals) - 1:
        seconds = arrivals[-1] - arrivals[0]
        lines.append(f"decode: {steps} steps in {1000 * seconds:.0f} ms, {steps / seconds:.1f} tok/s")
    return "\n".join(lines)


def generate(arguments: Namespace) -> None:
    sampler = Sampler(arguments.temp, arguments.top_k, arguments.top_p, arguments.seed)
    model = load(arguments.model, arguments.type)
    engine = Engine(
        model,
        arguments.backend,
        arguments.context,
        threads=arguments.threads,
        device=arguments.device,
        cuda_graphs=arguments.cuda_graphs,
    )
    generation = Generation(
        engine,
        arguments.prompt,
        arguments.max_tokens,
        sampler,
        arguments.prefill,
        arguments.batch_size,
        keep=arguments.keep,
    )
    engine.decode(0)  # loads the kernels outside the clock
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can show every character
    arrivals: list[float] = []
    for text in model.tokenizer.stream(_timed(generation, arrivals)):
        print(text, end="", flush=True)
    print(flush=True)
    announce(_timings(len(generation.prompt), arrivals))


def add_commands(command: AddCommand) -> None:
    parser = command("generate", "Continue a prompt. The text goes to stdout, the timings to stderr.")
    add = parser.add_argument
    add("-m", "--model", help=MODEL_HELP)
    add_type(parser, None)
    add("-p", "--prompt", required=True, metavar="TEXT")
    add("-n", "--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    add("--temp", type=float, default=0.0, metavar="T", help="temperature (default: 0, which is greedy)")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, no limit")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, no limit")
    add("--seed", type=int, help="default: a new one each time")
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("--cuda-graphs", action=BooleanOptionalAction, help="default: on with a GPU")
    add("--prefill", choices=MODES, default="batched")
    add("-b", "--batch-size", type=int, default=DEFAULT_BATCH_SIZE, metavar="B", help=f"default: {DEFAULT_BATCH_SIZE}")
    add("-c", "--context", type=int, metavar="CELLS", help="default: 2048, or the model's own if that is less")
    add("--keep", type=int, metavar="N", help="when the context is full, keep its first N tokens and roll over")
    add("-t", "--threads", type=int, help="default: one per core")
    parser.set_defaults(run=generate)
