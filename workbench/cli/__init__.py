"""The `workbench` command. It parses arguments and calls the rest; slow imports wait until a command needs them."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from workbench.cli import (
    batch,
    bench,
    estimate,
    generate,
    gpu_check,
    lessons,
    load_flags,
    marks,
    models,
    perplexity,
    serve,
)
from workbench.cli.llama_bench import Parser, with_layer_lists_joined
from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.signals import exit_status, terminate_as_interrupt
from workbench.version import __version__


def parser() -> argparse.ArgumentParser:
    top = Parser(prog="workbench", description="Learn and measure how an LLM engine runs.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"workbench {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a later release adds a flag.
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    for module in (lessons, marks, batch, generate, serve, bench, load_flags, estimate, gpu_check, perplexity, models):
        module.add_commands(command)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. What a user can cause ends as one message, without a traceback."""
    # Redirected on Windows, output would be in the local code page, which lacks most characters.
    encoding = "utf-8" if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING") else None
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=errors)  # not every console can show every character
    arguments, unknown = parser().parse_known_args(with_layer_lists_joined(sys.argv[1:] if argv is None else argv))
    arguments.jupyter_options = unknown
    try:
        with terminate_as_interrupt(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
            return arguments.run(arguments) or 0
    except BrokenPipeError:  # whoever read our output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (WorkbenchError, OSError) as error:
        announce(f"error: {error}")
        return 1
    except KeyboardInterrupt as interrupt:
        announce("Interrupted.")
        return exit_status(interrupt)
