"""What the commands' parsers share."""

import argparse
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from workbench.errors import WorkbenchError
from workbench.model.formats import KV_FORMATS, WEIGHT_TYPES
from workbench.sources.loader import DEFAULT_MODEL

AddCommand = Callable[[str, str], argparse.ArgumentParser]

MODEL_HELP = f"a .gguf file, a Hugging Face id or folder, owner/repo:Q8_0, or synth:SHAPE (default: {DEFAULT_MODEL})"


def expanded(names: Iterable[str | Path]) -> list[str]:
    """With wildcards replaced by what they match, which Windows' shells leave to the program."""
    found = []
    for name in map(str, names):
        if os.path.lexists(name) or not re.search("[*?]", name):
            found.append(name)
        elif matches := sorted(glob.glob(name.replace("[", "[[]"))):
            found += matches
        else:
            raise WorkbenchError(f"Nothing matches {name}. Check the folder that the command runs in.")
    return found


def printable(text: str) -> str:
    """Text from handed-in files must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def print_table(lines: Sequence[Sequence[str]]) -> None:
    plain = [list(map(printable, line)) for line in lines]
    print(tabulate(plain, tablefmt="plain", disable_numparse=True))


def add_type(parser: argparse.ArgumentParser, default: str | None) -> None:
    meaning = default or "a GGUF file's own, otherwise f16"
    parser.add_argument(
        "--type", type=str.lower, choices=WEIGHT_TYPES, default=default, help=f"weight type (default: {meaning})"
    )


def add_kv_type(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-type", type=str.lower, choices=KV_FORMATS, help="the KV cache's type (default: the backend's own)"
    )


def add_run_options(parser: argparse.ArgumentParser, folder: str) -> None:
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="for lessons that have it",
    )
    add_execution_options(parser, folder)


def add_execution_options(parser: argparse.ArgumentParser, folder: str) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="smaller sizes, the same code")
    add("--timeout", type=float, default=3600, metavar="S", help="seconds per lesson (default: 3600)")
    add("-o", "--output", type=Path, default=Path(folder), metavar="DIR", help=f"default: {folder}")
