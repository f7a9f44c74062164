"""`estimate`: a model on a device that is not here."""

import argparse
from dataclasses import replace
from typing import Any

from workbench.cli.options import AddCommand, print_table, printable
from workbench.cost.devices import USABLE_MEMORY, Device, device_named, devices
from workbench.cost.estimate import ENGINES, SERVER_KV_TYPES, estimate
from workbench.cost.precisions import PRECISIONS
from workbench.cost.subject import served_shapes
from workbench.errors import WorkbenchError
from workbench.model.formats import DEFAULT_KV_TYPE, KV_FORMATS
from workbench.sources.outline import ALL_SHAPES, MIXES

ALL_KV_TYPES = tuple(dict.fromkeys([*KV_FORMATS, *SERVER_KV_TYPES]))  # the engine's, and those only an estimate knows
FIGURES = {"memory": "memory_gb", "bandwidth": "bandwidth_gb_s", "tflops": "tflops"}  # flag -> field of a Device


def add_figures(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a device's peak figures; beside a name, each replaces that device's").add_argument
    add("--memory", type=float, metavar="GIB", help="as makers count GB")
    add("--bandwidth", type=float, metavar="GB/S")
    add("--tflops", type=float, metavar="T", help="the dense FP16 rate")
    add("--kind", choices=USABLE_MEMORY, help="whose efficiency it is taken to have (default: nvidia)")


def add_deployment(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a deployment on devices that are not here").add_argument
    add("--engine", type=str.lower, choices=ENGINES, help="whose published speeds count (default: llama.cpp)")
    add("--devices", type=int, metavar="N", help="that one copy of the model is split over (default: 1)")


def deployment(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those of `add_deployment`'s flags that were given, as arguments of `estimate`."""
    return {name: value for name in ("engine", "devices") if (value := getattr(arguments, name)) is not None}


def chosen_device(name: str | None, arguments: argparse.Namespace) -> Device | None:
    """None if neither a name nor a figure was given."""
    flags = FIGURES | {"kind": "kind"}
    given = {field: value for flag, field in flags.items() if (value := getattr(arguments, flag)) is not None}
    if name:
        named = device_named(name)
        return replace(named, title=f"{named.title} with your figures", **given) if given else named
    if given and (missing := [f"--{flag}" for flag, field in FIGURES.items() if field not in given]):
        raise WorkbenchError(f"A device of your own also needs {' and '.join(missing)}.")
    return Device(**given) if given else None


def _list() -> None:
    lines = [["device", "", "GiB", "GB/s", "TFLOP/s"]]
    for name, own in devices().items():
        lines.append([name, own.title, *(f"{getattr(own, field):,g}" for field in FIGURES.values())])
    print_table(lines)
    print(f"\nShapes: {', '.join([*ALL_SHAPES, *served_shapes()])}")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list:
        _list()
        return
    device = chosen_device(arguments.device, arguments)
    if device is None:
        raise WorkbenchError("Name a --device (--list shows them), or give --memory, --bandwidth and --tflops.")
    found = estimate(
        arguments.model or arguments.named_model,
        device,
        arguments.type,
        kv_type=arguments.kv_type,
        context=arguments.context,
        concurrency=arguments.concurrency,
        prompt_tokens=arguments.prompt_tokens,
        answer_tokens=arguments.answer_tokens,
        **deployment(arguments),
    )
    print(replace(found, model=printable(found.model)))


def add_commands(command: AddCommand) -> None:
    parser = command("estimate", "Estimate a model's memory, TTFT and TPOT on a device. No weights are read.")
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group()
    meaning = "a .gguf file, a config.json or its folder, a Hugging Face id, or a shape"
    model.add_argument("model", nargs="?", metavar="MODEL", help=meaning)
    model.add_argument("-m", "--model", dest="named_model", metavar="MODEL", help="the same")
    add("--device", metavar="NAME", help="such as rtx-4090 or m4")
    add("--list", action="store_true", help="show the devices and shapes that have names")
    add(
        "--type",
        type=str.lower,
        metavar="TYPE",
        help=f"{', '.join(MIXES)}; with --engine, {', '.join(PRECISIONS)} (default: the model's own, or 16 bits)",
    )
    add(
        "--kv-type",
        type=str.lower,
        choices=ALL_KV_TYPES,
        default=DEFAULT_KV_TYPE,
        help="default: %(default)s",
    )
    add(
        "-c",
        "--context",
        type=int,
        metavar="N",
        help="tokens of each request (default: its prompt and answer, or 2048)",
    )
    add("--concurrency", type=int, default=1, metavar="N", help="requests at once (default: %(default)s)")
    add("--prompt-tokens", type=int, metavar="N", help="for TTFT (default: the context)")
    add("--answer-tokens", type=int, metavar="N", help="with it, TPOT includes the prefill of arriving requests")
    add_deployment(parser)
    add_figures(parser)
    parser.set_defaults(run=run)
