"""`sweep` and `compare`."""

from argparse import Namespace
from pathlib import Path

from workbench.cli.options import AddCommand, add_run_options, expanded, print_table, printable
from workbench.errors import WorkbenchError
from workbench.files import announce

DEFAULT_PASSES = 7


def sweep(arguments: Namespace) -> None:
    from workbench.run import plan as plans
    from workbench.run.sweep import sweep

    names = expanded(arguments.lessons)
    files = [name for name in names if name.lower().endswith(".toml")]
    if len(files) > 1:
        raise WorkbenchError("Name only one sweep file.")
    plan = plans.read_plan(files[0]) if files else plans.Plan()
    grid = plans.grid_flags(arguments.grid)
    fixed = dict(arguments.parameter)
    plan.lessons += [name for name in names if name not in files]
    plan.grid = {name: values for name, values in plan.grid.items() if name not in fixed} | grid
    plan.parameters = {name: value for name, value in plan.parameters.items() if name not in grid} | fixed
    plan.quick |= arguments.quick
    points = plans.points(plan)
    if arguments.dry_run:
        print_table([[point.lesson, repr(point.parameters)] for point in points])
        return
    inputs = [*files, *plan.lessons]
    failures, compared = sweep(
        points, arguments.output, arguments.timeout, arguments.scheduler, inputs, arguments.passes
    )
    for line in [*compared.findings, *(f"warning: {warning}" for warning in compared.warnings)]:
        announce(printable(line))
    print(arguments.output / "index.html")
    if failures:
        raise WorkbenchError(
            f"{len(failures)} of {len(points)} points failed. The same command tries only those again."
        )


def compare(arguments: Namespace) -> None:
    from workbench.run.compare import compare_folders

    compared = compare_folders([Path(name) for name in expanded(arguments.folders)], arguments.output)
    lines = [["lesson", "experiment", "case", "run", "ratio", "verdict", "95% interval", "differs in"]]
    for entry in (entry for entry in compared.entries if entry.baseline):
        ratio = "" if entry.ratio is None else f"{entry.ratio:.2f}"
        bounds = f"{entry.difference.low:.2f} to {entry.difference.high:.2f}" if entry.difference else ""
        where = [entry.row.lesson, entry.row.experiment, entry.case, entry.run.label]
        lines.append([*where, ratio, entry.verdict, bounds, entry.differs_in])
    print_table(lines)
    for warning in compared.warnings:
        announce(f"warning: {printable(warning)}")
    print(arguments.output / "index.html")


def add_commands(command: AddCommand) -> None:
    parser = command("sweep", "Run lessons at every point of a grid. Run it again to resume.")
    parser.add_argument("lessons", nargs="+", metavar="LESSON", help="a name, a number, a notebook or a .toml file")
    parser.add_argument("--grid", action="append", default=[], metavar="NAME=A,B", help="one run for each item")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the points on this Dask scheduler's workers")
    parser.add_argument("--dry-run", action="store_true", help="only list the points")
    parser.add_argument(
        "--passes",
        type=int,
        default=DEFAULT_PASSES,
        metavar="N",
        help=f"the most runs of each point, to tell differences from drift (default: {DEFAULT_PASSES})",
    )
    add_run_options(parser, "sweep")
    parser.set_defaults(run=sweep)

    parser = command("compare", "Overlay the results of several runs or machines, against the first.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("comparison"), metavar="DIR", help="default: comparison"
    )
    parser.set_defaults(run=compare)
