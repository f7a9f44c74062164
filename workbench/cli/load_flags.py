"""`load`: the flags of a load test, and what they ask for."""

import argparse
from pathlib import Path

from workbench.backends.factory import BACKENDS
from workbench.cli.estimate import ALL_KV_TYPES, add_deployment, add_figures
from workbench.cli.options import MODEL_HELP, AddCommand
from workbench.serving.policies import POLICIES
from workbench.traffic.trace_files import TIME_UNITS

REQUESTS_HELP = (
    "in each test. A simulated search takes at least 5000, and a real one by default as many as --seconds allow. "
    "With --rates or --time-scale, the default is 100; simulated, 5000 or a whole trace"
)


def run(arguments: argparse.Namespace) -> None:
    from workbench.cli.load_test import load_test

    load_test(arguments)


def _rates(text: str) -> list[float]:
    try:
        return sorted({float(rate) for rate in text.split(",")})
    except ValueError:
        raise argparse.ArgumentTypeError(f"give numbers between commas, such as 0.5,1,2; not {text!r}") from None


def _add_workload(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the workload").add_argument
    add("--trace", metavar="FILE", help="from Azure, BurstGPT, Mooncake or Vidur (default: random requests)")
    add("--time-unit", choices=TIME_UNITS, help="of a trace's times (default: its format's)")
    add("--block-tokens", type=int, metavar="N", help="that each of a trace's hash_ids stands for (default: 512)")
    add("--requests", type=int, metavar="N", help=REQUESTS_HELP)
    add("--prompt-tokens", type=int, metavar="N", help="the mean of random prompts (default: 128)")
    add("--answer-tokens", type=int, metavar="N", help="the mean of random answers (default: 32)")
    add("--burstiness", type=float, metavar="B", help="of random arrivals: 1 is Poisson, less is burstier (default: 1)")
    add("--prefix-tokens", type=int, metavar="N", help="a common text before each random prompt (default: 0)")
    add("--prefixes", type=int, metavar="N", help="how many such texts there are (default: 1)")
    add("--seed", type=int, help="default: 0")
    add("--length-scale", type=float, default=1.0, metavar="F", help="multiplies every length")
    add("--max-tokens", type=int, metavar="N", help="what each request asks for (default: the longest answer)")


def _add_targets(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("targets and rates; without any limit, --ttft 1000 --tpot 100")
    for name in ("--ttft", "--tpot", "--latency"):
        group.add_argument(name, type=float, metavar="MS")
    group.add_argument("--share", type=float, default=90, metavar="PERCENT", help="that must meet them (default: 90)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--seconds", type=float, metavar="S", help="after which the search starts no further test (default: 600)")
    add("--rates", type=_rates, metavar="A,B", help="requests a second (default: search for the highest)")
    add("--time-scale", type=float, metavar="F", help="play a trace once, with its arrival times multiplied")
    add("--size-for", type=float, metavar="RATE", help="with --simulate DEVICE: find the fewest devices for this rate")


def _add_server(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the server")
    add = group.add_argument
    add("--url", help="measure this OpenAI-compatible server; its API key comes from WORKBENCH_API_KEY")
    add(
        "--timeout",
        type=float,
        metavar="S",
        help="with --url: a request fails after this long a silence (default: 120)",
    )
    add("-m", "--model", help=f"{MODEL_HELP}; with --url, the server's name for it")
    add("--type", type=str.lower, metavar="TYPE", help="weight type (default: a GGUF file's own, otherwise f16)")
    add("--kv-type", type=str.lower, choices=ALL_KV_TYPES, help="the KV cache's type (default: the backend's own)")
    add("--backend", choices=BACKENDS, default="numba")
    add("--device", default="auto", metavar="D", help="for torch: auto, cpu, cuda or cuda:N (default: auto)")
    add("-t", "--threads", type=int, help="default: one per core")
    add("-c", "--context", type=int, metavar="N", help="cells (default: for about 16 requests; or a named device's)")
    add("--policy", choices=POLICIES, default="chunked")
    add("--budget", type=int, metavar="N", help="most rows in a step (default: 64; on a named device, its engine's)")
    add("--preempt", action="store_true", help="admit a request when its prompt fits, and preempt when cells run out")
    add("--share-prefixes", action="store_true")
    add(
        "--simulate",
        nargs="?",
        const="",
        metavar="DEVICE",
        help="on a virtual clock: this machine as calibrated, or a device as `estimate` knows it",
    )


def add_commands(command: AddCommand) -> None:
    parser = command("load", "Find how many requests a second are served within latency targets in a long run.")
    _add_workload(parser)
    _add_targets(parser)
    _add_server(parser)
    add_deployment(parser)
    add_figures(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    parser.set_defaults(run=run)
