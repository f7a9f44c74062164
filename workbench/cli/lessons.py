"""`lab` and `run`."""

from argparse import Namespace
from pathlib import Path

from workbench.cli.options import AddCommand
from workbench.errors import WorkbenchError


def lab(arguments: Namespace) -> int:
    from workbench.run.lab import copy_lessons, open_lab

    copy_lessons(arguments.folder)
    return open_lab(arguments.folder, arguments.jupyter_options)


def run(arguments: Namespace) -> None:
    from workbench.run.notebooks import find_lessons, share_out
    from workbench.run.runner import INDEX, run_lessons

    lessons = share_out(find_lessons(arguments.lessons), dict(arguments.parameter), arguments.quick)
    outcomes = run_lessons(lessons, arguments.output, arguments.timeout)
    print(arguments.output / INDEX)
    if failed := [outcome.name for outcome in outcomes if outcome.failure]:
        raise WorkbenchError(f"{len(failed)} of {len(outcomes)} lessons failed: {', '.join(failed)}.")


def add_commands(command: AddCommand) -> None:
    parser = command("lab", "Copy the lessons to a folder, never over your edits, and open JupyterLab there.")
    parser.epilog = "Other options go to JupyterLab. Write them with an equals sign: --no-browser --port=8890."
    parser.add_argument("folder", nargs="?", type=Path, default=Path("lessons"), metavar="DIR", help="default: lessons")
    parser.set_defaults(run=lab, jupyter_options=[])

    parser = command("run", "Execute lessons with papermill, and write their results, charts and an index.html.")
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="a name, a number or a path (default: all)")
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in the lessons that have it",
    )
    parser.add_argument("--quick", action="store_true", help="smaller sizes, the same code")
    parser.add_argument("--timeout", type=float, default=3600, metavar="S", help="seconds per lesson (default: 3600)")
    parser.add_argument("-o", "--output", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    parser.set_defaults(run=run)
