"""`bench`, with llama-bench's flags. Most take a comma list, and every combination is run."""

import itertools
import sys
from argparse import ArgumentTypeError, Namespace

from workbench.backends.choice import BACKENDS
from workbench.backends.numba.threads import thread_count
from workbench.cache.cells import LOOKUPS
from workbench.cli.options import MODEL_HELP, AddCommand
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.measure import bench_output
from workbench.measure.bench import PEERS, Test, bench, check_peers
from workbench.measure.contestants import Setup
from workbench.model.sources import load, load_file


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _counts(text: str) -> list[int]:
    if not all(word.isdecimal() for word in _words(text)):
        raise ArgumentTypeError(f"{text!r} is no list of whole numbers, such as 0,4096")
    return [int(word) for word in _words(text)]


def _pair(text: str) -> list[int]:
    if len(counts := _counts(text)) != 2:
        raise ArgumentTypeError(f"{text!r} is no pair of a prompt's and an answer's length, such as 512,128")
    return counts


def _tests(arguments: Namespace) -> list[Test]:
    sizes = [(p, 0) for p in arguments.n_prompt or [512]] + [(0, n) for n in arguments.n_gen or [128]] + arguments.pg
    if not (tests := [Test(p, n, depth) for depth in arguments.n_depth or [0] for p, n in sizes if p + n]):
        raise WorkbenchError("There is nothing to time. Give -p, -n or -pg a size above 0.")
    return tests


def run(arguments: Namespace) -> None:
    tests, repeats = _tests(arguments), whole_number("-r", arguments.repetitions, 1)
    check_peers(peers := list(dict.fromkeys(arguments.against)))
    settings = list(
        itertools.product(
            [thread_count(threads) for threads in arguments.threads or [None]],
            [whole_number("-b", size, 1) for size in arguments.batch_size or [DEFAULT_BATCH_SIZE]],
            [one_of("--backend", name, BACKENDS) for name in arguments.backend or ["numba"]],
            [one_of("--prefill", mode, MODES) for mode in arguments.prefill or ["batched"]],
            arguments.device or ["auto"],
            [name and one_of("--lookup", name, LOOKUPS) for name in arguments.lookup or [None]],
        )
    )
    sources = itertools.product(arguments.model or [None], arguments.type or [None])
    models, records = [load(load_file(source, weight_type)) for source, weight_type in sources], []
    try:
        for model, setting in itertools.product(models, settings):
            for timings in bench(
                Setup("workbench", str(model.path), max(map(sum, tests)), *setting), tests, peers, repeats
            ):
                records += [bench_output.record(timing, timings[0], model) for timing in timings]
    finally:  # a failure or Ctrl-C should not lose what was measured before it
        if records:
            sys.stdout.write(bench_output.formatted(records, arguments.output))


def add_commands(command: AddCommand) -> None:
    parser = command("bench", "Time prefill and decode, with llama-bench's flags and columns.")
    parser.epilog = "Flags shown with LIST take a comma list and may be repeated. Every combination is run."

    def add_list(*flags: str, words: bool = False, help: str) -> None:
        parser.add_argument(
            *flags, type=_words if words else _counts, action="extend", default=[], metavar="LIST", help=help
        )

    add_list("-m", "--model", words=True, help=MODEL_HELP)
    add_list("--type", words=True, help="weight types (default: a GGUF file's own, otherwise f16)")
    add_list("-p", "--n-prompt", help="tokens to prefill (default: 512)")
    add_list("-n", "--n-gen", help="tokens to decode (default: 128)")
    parser.add_argument(
        "-pg", type=_pair, action="append", default=[], metavar="P,N", help="prefill, then decode, timed together"
    )
    add_list("-d", "--n-depth", help="tokens in the cache beforehand (default: 0)")
    add_list("-b", "--batch-size", help=f"default: {DEFAULT_BATCH_SIZE}")
    add_list("-t", "--threads", help="default: one per core")
    add_list("--backend", words=True, help=f"{', '.join(BACKENDS)} (default: numba)")
    add_list("--prefill", words=True, help=f"{', '.join(MODES)} (default: batched)")
    add_list("--device", words=True, help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add_list("--lookup", words=True, help=f"{', '.join(LOOKUPS)} (default: index)")
    add_list("--against", words=True, help=f"peers to race: {', '.join(PEERS)}")
    parser.add_argument("-r", "--repetitions", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("-o", "--output", choices=bench_output.FORMATS, default="md")
    parser.set_defaults(run=run)
