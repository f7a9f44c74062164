"""What the commands' parsers share."""

import argparse
from collections.abc import Callable

from workbench.model.sources import DEFAULT_MODEL
from workbench.model.tensors import WEIGHT_TYPES

AddCommand = Callable[[str, str], argparse.ArgumentParser]

MODEL_HELP = f"a .gguf file, a Hugging Face id or folder, owner/repo:Q8_0, or synth:SHAPE (default: {DEFAULT_MODEL})"


def add_type(parser: argparse.ArgumentParser, default: str | None) -> None:
    meaning = default or "a GGUF file's own, otherwise f16"
    parser.add_argument(
        "--type", type=str.lower, choices=WEIGHT_TYPES, default=default, help=f"weight type (default: {meaning})"
    )
