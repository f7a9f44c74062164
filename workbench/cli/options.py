"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from pathlib import Path

from workbench.model.sources import DEFAULT_MODEL
from workbench.model.tensors import WEIGHT_TYPES

AddCommand = Callable[[str, str], argparse.ArgumentParser]

MODEL_HELP = f"a .gguf file, a Hugging Face id or folder, owner/repo:Q8_0, or synth:SHAPE (default: {DEFAULT_MODEL})"


def add_type(parser: argparse.ArgumentParser, default: str | None) -> None:
    meaning = default or "a GGUF file's own, otherwise f16"
    parser.add_argument(
        "--type", type=str.lower, choices=WEIGHT_TYPES, default=default, help=f"weight type (default: {meaning})"
    )


def add_run_options(parser: argparse.ArgumentParser, folder: str) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="for lessons that have it",
    )
    add("--quick", action="store_true", help="smaller sizes, the same code")
    add("--timeout", type=float, default=3600, metavar="S", help="seconds per lesson (default: 3600)")
    add("-o", "--output", type=Path, default=Path(folder), metavar="DIR", help=f"default: {folder}")
