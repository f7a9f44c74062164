"""`check`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from workbench.cli.options import AddCommand, expanded, print_table
from workbench.errors import WorkbenchError, real_number
from workbench.files import announce
from workbench.outputs import replacing

DEFAULT_SECONDS = 30
TOTALS = ["student", "passed", "out of"]


def _check_outputs(outputs: list[Path]) -> None:
    for output in (output for output in outputs if output.suffix.lower() == ".ipynb"):  # as from `-o in/*.ipynb`
        raise WorkbenchError(f"-o would replace the notebook {output}. Name a file for the marks: -o marks.csv")
    if len({output.resolve() for output in outputs}) < len(outputs):
        raise WorkbenchError("-o and --gradebook name the same file. Give each its own.")


def check(arguments: Namespace) -> None:
    from workbench.course.marking.hand_ins import Mark, Marking, gradebook, read_keys
    from workbench.results.tables import write_csv

    timeout = real_number("--timeout", arguments.timeout, 1, 10**6)
    paths = [Path(name) for name in dict.fromkeys(expanded(arguments.notebooks))]
    key_paths = [Path(name) for name in expanded(arguments.key)]
    outputs = [path for path in (arguments.output, arguments.gradebook) if path]
    _check_outputs(outputs)
    if not any(path.is_file() for path in paths):
        raise WorkbenchError(f"There is no notebook file {paths[0]}. Name files such as handed-in/*.ipynb.")
    keys = read_keys(key_paths)
    marking = Marking(paths, timeout, keys)
    marks: list[Mark] = []
    with replacing(outputs, inputs=paths + key_paths):
        for done, path in enumerate(paths):
            announce(f"Marking {path}")
            try:
                marks += marking.mark(path)
            except KeyboardInterrupt:
                if done:
                    announce(f"{arguments.output} has the marks of the first {done} of {len(paths)} notebooks.")
                raise
            write_csv(arguments.output, ["notebook", "exercise", "status", "problem"], map(asdict, marks))
        students = gradebook(marks, arguments.by_folder, keys)
        if arguments.gradebook:
            exercises = [name for line in students for name in line if name != "problems"]
            columns = list(dict.fromkeys([*TOTALS, *exercises, "problems"]))
            write_csv(arguments.gradebook, columns, (dict.fromkeys(columns, "") | line for line in students))
    shown = [*TOTALS, "problems"]
    print_table([shown, *([str(line[name]) for name in shown] for line in students)])
    announce(f"Wrote {' and '.join(map(str, outputs))}.")


def add_commands(command: AddCommand) -> None:
    parser = command("check", "Mark the exercises of handed-in notebooks. This executes their code.")
    parser.add_argument("notebooks", nargs="+", type=Path, metavar="NOTEBOOK")
    parser.add_argument(
        "--key", action="append", default=[], metavar="NOTEBOOK", help="your own copy, with its checkers; may repeat"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="S",
        help=f"seconds for each exercise (default: {DEFAULT_SECONDS})",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("check.csv"),
        metavar="FILE",
        help="a line for each exercise (check.csv)",
    )
    parser.add_argument("--gradebook", type=Path, metavar="FILE", help="also write a line for each student")
    parser.add_argument("--by-folder", action="store_true", help="a student is a folder, and not a notebook")
    parser.set_defaults(run=check)
