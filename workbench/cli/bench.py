"""`bench`, with llama-bench's flags. Most take a comma list, and every combination is run."""

import itertools
import math
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.backends.factory import BACKENDS
from workbench.backends.numba.threads import thread_count
from workbench.bench import output
from workbench.bench.peer_race import PEERS, Planned, bench, check_peers, race_settings
from workbench.bench.peers import Setup, Test
from workbench.cache.cells import MAX_SEQS
from workbench.cache.lookups import LOOKUPS
from workbench.cli.llama_bench import MOST_VALUES, add_fixed_flags, counts, layer_counts, words
from workbench.cli.options import MODEL_HELP, AddCommand
from workbench.engine.prefill import DEFAULT_BATCH_SIZE, MODES
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.files import announce
from workbench.measure.prompts import prompt_text
from workbench.measure.turns import MOST_REPEATS
from workbench.model.formats import DEFAULT_KV_TYPE, KV_FORMATS, kv_type_named
from workbench.model.model import Model
from workbench.outputs import replacing
from workbench.sources.loader import load, load_file

LISTS = (
    "model hf_repo type n_depth batch_size ubatch_size threads backend prefill device lookup n_gpu_layers cache_type_k "
    "parallel"
)


def _pair(text: str) -> list[int]:
    if len(sizes := counts(text)) != 2:
        raise ArgumentTypeError(f"{text!r} is no pair of a prompt's and an answer's length, such as 512,128")
    return sizes


def _tests(arguments: Namespace, own_tokens: int = 0) -> list[Test]:
    """With a prompt file, the prompt's default length is the file's. A chart is about prefill unless -n says so."""
    decodes_only = arguments.chart and any(arguments.n_gen)
    prompts = arguments.n_prompt or [0 if decodes_only or (arguments.chart and arguments.pg) else own_tokens or 512]
    answers = arguments.n_gen or [0 if arguments.chart else 128]
    sizes = [(p, 0) for p in prompts] + [(0, n) for n in answers] + arguments.pg
    total = len(sizes) * math.prod(len(getattr(arguments, name)) or 1 for name in LISTS.split())
    if total > MOST_VALUES:
        raise WorkbenchError(f"These lists make {total:,} measurements, and the limit is {MOST_VALUES:,}. Shorten one.")
    if not (tests := [Test(p, n, depth) for depth in arguments.n_depth or [0] for p, n in sizes if p + n]):
        raise WorkbenchError("There is nothing to time. Give -p, -n or -pg a size above 0.")
    return tests


def _sources(arguments: Namespace) -> list[str | None]:
    repos = arguments.hf_repo
    files = arguments.hf_file
    if files and len(files) != len(repos):
        raise WorkbenchError("Each -hff needs its -hf.")
    if files:
        repos = [f"{repo.partition(':')[0]}:{file}" for repo, file in zip(repos, files, strict=True)]
    return [*arguments.model, *(repo if ":" in repo else f"{repo}:" for repo in repos)] or [None]


def _batch_sizes(arguments: Namespace) -> list[int]:
    """llama.cpp cuts a batch again by -ub, so a step has the smaller of the two."""
    batches = [whole_number("-b", size, 1) for size in arguments.batch_size]
    cuts = [whole_number("-ub", size, 1) for size in arguments.ubatch_size]
    if batches and cuts:
        return list(dict.fromkeys(map(min, itertools.product(batches, cuts))))
    return batches or cuts or [DEFAULT_BATCH_SIZE]


def _kv_types(arguments: Namespace) -> list[str | None]:
    """llama-bench's default, f16, stands for each backend's own type."""
    keys = list(dict.fromkeys(map(kv_type_named, arguments.cache_type_k or [DEFAULT_KV_TYPE])))
    values = list(map(kv_type_named, arguments.cache_type_v or [DEFAULT_KV_TYPE]))
    if set(keys) != set(values):
        raise WorkbenchError(
            f"The workbench lacks -ctk {','.join(keys)} with -ctv {','.join(values)}: it keeps K and V in one type. "
            "Give both the same list, such as -ctk q8_0 -ctv q8_0."
        )
    return [None if name == DEFAULT_KV_TYPE else name for name in keys]


def _places(arguments: Namespace, model: Model) -> list[tuple[str, str]]:
    """(backend, device) pairs. -ngl 0 means the CPU, and all layers mean torch on a GPU."""
    backends = [one_of("--backend", name, BACKENDS) for name in arguments.backend]
    if not arguments.n_gpu_layers:
        return list(itertools.product(backends or ["numba"], arguments.device or ["auto"]))
    if arguments.device:
        raise WorkbenchError("-ngl and --device both say where the model runs. Give only one of them.")
    places = []
    for layers in arguments.n_gpu_layers:
        if 0 < layers < model.config.layers:
            raise WorkbenchError(f"The workbench lacks -ngl {layers}: it puts all layers on one device. Use 0 or 99.")
        if layers:
            try:
                from workbench.backends.torch.devices import resolve_device

                resolve_device("cuda")
            except WorkbenchError as error:
                raise WorkbenchError(f"-ngl {layers} needs a GPU; -ngl 0 runs on the CPU. {error}") from error
        places += [("torch", "cuda")] if layers else [(name, "cpu") for name in backends or ["numba"]]
    return list(dict.fromkeys(places))


def _setups(arguments: Namespace) -> list[Planned]:
    _tests(arguments)  # refuses too many before a model is loaded
    threads = [thread_count(count) for count in arguments.threads or [None]]
    batch_sizes = _batch_sizes(arguments)
    modes = [one_of("--prefill", mode, MODES) for mode in arguments.prefill or ["batched"]]
    lookups = [name and one_of("--lookup", name, LOOKUPS) for name in arguments.lookup or [None]]
    kv_types = _kv_types(arguments)
    parallel = [whole_number("-npl", count, 1, MAX_SEQS) for count in arguments.parallel or [1]]
    if max(parallel) > 1 and (modes != ["batched"] or arguments.chart):
        raise WorkbenchError(
            "Several sequences (-npl) run in batched prefill, without a chart. Leave --prefill and --chart out."
        )
    text = prompt_text(arguments.file) if arguments.file else None
    planned = []
    for source, weight_type in itertools.product(_sources(arguments), arguments.type or [None]):
        model = load(source, weight_type) if arguments.chart else load(load_file(source, weight_type))
        prompt = tuple(model.tokenizer.encode(text)) if text else ()
        tests = _tests(arguments, len(prompt))
        context = max(map(sum, tests))
        settings = itertools.product(threads, batch_sizes, _places(arguments, model), modes, lookups, kv_types)
        for count, batch_size, (backend, device), mode, lookup, kv_type in settings:
            path = str(model.path)
            setup = Setup("workbench", path, context, count, batch_size, backend, mode, device, lookup)
            setup = replace(setup, prompt=prompt, kv_type=kv_type)
            planned += [Planned(source or model.name, model, replace(setup, sequences=n), tests) for n in parallel]
    return list({(own.model.weight_type, own.setup): own for own in planned}.values()) if arguments.chart else planned


def _check_chart(arguments: Namespace) -> None:
    if arguments.chart.suffix.lower() not in (".png", ".svg"):
        raise WorkbenchError(f"--chart takes a name that ends in .png or .svg, not {arguments.chart}.")
    if arguments.against or len(_tests(arguments)) > 1:
        raise WorkbenchError(
            "--chart sets the workbench's own settings against each other in one test. "
            "Leave --against out, and give one size: -f FILE, -p 1500, or -n 128."
        )


def run(arguments: Namespace) -> None:
    repeats = whole_number("-r", arguments.repetitions, 1, MOST_REPEATS)
    check_peers(peers := list(dict.fromkeys(arguments.against)))
    if arguments.chart:
        _check_chart(arguments)
    planned = _setups(arguments)
    records = []
    try:
        if arguments.chart:
            from workbench.cli.bench_chart import draw  # matplotlib is slow to import

            with replacing([arguments.chart], inputs=[*arguments.model, arguments.file]):
                timings = race_settings(planned, repeats)
                for own, timing in zip(planned, timings, strict=True):
                    records.append(output.record(timing, timing, own.model))
                announce(draw(planned, timings, arguments.chart))
            return
        for own in planned:
            own.model.check_unchanged()  # its workers open the file by name
            for timings in bench(own.setup, own.tests, peers, repeats):
                records += [output.record(timing, timings[0], own.model) for timing in timings]
    finally:  # a failure or Ctrl-C should not lose what was measured before it
        for stream, kind in ((sys.stdout, arguments.output), (sys.stderr, arguments.output_err)):
            if records and kind:
                stream.write(output.formatted(records, kind))


def add_commands(command: AddCommand) -> None:
    parser = command("bench", "Time prefill and decode, with llama-bench's flags and columns.")
    parser.epilog = (
        "Flags shown with LIST take a comma list and may be repeated; numbers may be ranges: 1-4, 0-512+128, 1-64*2. "
        "Every combination is run. llama-bench's other flags work where they ask for what the workbench does anyway."
    )

    def add_list(*flags: str, of: Callable[[str], list[Any]] = counts, help: str) -> None:
        parser.add_argument(*flags, type=of, action="extend", default=[], metavar="LIST", help=help)

    add_list("-m", "--model", of=words, help=MODEL_HELP)
    add_list("-hf", "-hfr", "--hf-repo", of=words, help="GGUF repositories: owner/repo[:TYPE]")
    add_list("-hff", "--hf-file", of=words, help="a file in each of them")
    add_list("--type", of=words, help="weight types (default: a GGUF file's own, otherwise f16)")
    add_list("-p", "--n-prompt", help="tokens to prefill (default: 512, or all of -f)")
    parser.add_argument("-f", "--file", metavar="FILE", help="prefill this text, and not random tokens")
    add_list("-n", "--n-gen", help="tokens to decode (default: 128)")
    parser.add_argument(
        "-pg", type=_pair, action="append", default=[], metavar="P,N", help="prefill, then decode, timed together"
    )
    add_list("-d", "--n-depth", help="tokens in the cache beforehand (default: 0)")
    add_list("-npl", "--parallel", help="sequences side by side, as in llama-batched-bench (default: 1)")
    add_list("-b", "--batch-size", help=f"default: {DEFAULT_BATCH_SIZE}")
    add_list("-ub", "--ubatch-size", help="the same; with both, the smaller counts")
    add_list("-ctk", "--cache-type-k", of=words, help=f"{', '.join(KV_FORMATS)} (default: {DEFAULT_KV_TYPE})")
    add_list("-ctv", "--cache-type-v", of=words, help="the same list as -ctk")
    add_list("-t", "--threads", help="default: one per core")
    add_list("-ngl", "--n-gpu-layers", of=layer_counts, help="0: the CPU; all layers, such as 99: torch on a GPU")
    add_list("--backend", of=words, help=f"{', '.join(BACKENDS)} (default: numba)")
    add_list("--prefill", of=words, help=f"{', '.join(MODES)} (default: batched)")
    add_list("--device", of=words, help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add_list("--lookup", of=words, help=f"{', '.join(LOOKUPS)} (default: index)")
    add_list("--against", of=words, help=f"peers to race: {', '.join(PEERS)}")
    parser.add_argument("-r", "--repetitions", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("-o", "--output", choices=output.FORMATS, default="md")
    parser.add_argument("-oe", "--output-err", choices=output.FORMATS, help="also print this form on stderr")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="let all combinations take turns, draw them, and name the winner"
    )
    add_fixed_flags(parser)
    parser.set_defaults(run=run)
