"""`lab`, `new` and `run`."""

import importlib.util
import shlex
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from workbench.cli.options import AddCommand, add_execution_options, add_run_options, expanded
from workbench.errors import WorkbenchError


def lab(arguments: Namespace) -> int:
    from workbench.course.copies import check_added, copy_lessons
    from workbench.course.handouts import check_hand_out
    from workbench.run.lab import open_lab

    own = [Path(name) for name in dict.fromkeys(expanded(arguments.add))]
    check_added(own, arguments.folder)
    if arguments.no_solutions:
        check_hand_out(arguments.folder, own)
    copy_lessons(arguments.folder, not arguments.no_solutions, own)
    return 0 if arguments.copy_only else open_lab(arguments.folder, arguments.jupyter_options)


def new(arguments: Namespace) -> None:
    from workbench.course.copies import new_notebook

    print(new_notebook(arguments.name))


def _run_command(arguments: Namespace, lessons: list[Path]) -> str:
    """The command that was typed, for only these lessons."""
    from workbench.course.lessons import all_lessons
    from workbench.run.notebook_parameters import defaults

    known = {name for path in lessons for name in defaults(path)}
    words = ["workbench", "run", *(path.stem if path in all_lessons() else str(path) for path in lessons)]
    words += [word for name, value in arguments.parameter if name in known for word in ("-p", name, value)]
    words += ["--quick"] * arguments.quick + ["--timeout", f"{arguments.timeout:g}", "-o", str(arguments.output)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def run(arguments: Namespace) -> None:
    from workbench.course.lessons import find_lessons
    from workbench.run.lesson_runs import INDEX, run_lessons
    from workbench.run.notebook_parameters import share_out

    lessons = share_out(find_lessons(expanded(arguments.lessons)), dict(arguments.parameter), arguments.quick)
    outcomes = run_lessons(lessons, arguments.output, arguments.timeout, partial(_run_command, arguments))
    print(arguments.output / INDEX)
    if failed := [outcome.name for outcome in outcomes if outcome.failure]:
        raise WorkbenchError(f"{len(failed)} of {len(outcomes)} lessons failed: {', '.join(failed)}.")


def site(arguments: Namespace) -> None:
    for package in ("myst_nb", "furo", "sphinx_revealjs"):
        if importlib.util.find_spec(package) is None:
            raise WorkbenchError(f"The site needs {package}. In the checkout, run: pip install -e '.[site]'")
    from workbench.book.build import build_site

    print(build_site(arguments.output, arguments.quick, arguments.reuse, arguments.repository, arguments.timeout))


def add_commands(command: AddCommand) -> None:
    parser = command(
        "lab", "Copy or refresh the lessons in a folder, never over your edits, and open JupyterLab there."
    )
    parser.epilog = "Other options go to JupyterLab. Write them with an equals sign: --no-browser --port=8890."
    parser.add_argument("folder", nargs="?", type=Path, default=Path("lessons"), metavar="DIR", help="default: lessons")
    parser.add_argument(
        "--no-solutions", action="store_true", help="make a hand-out: no solution or answer, or else a refusal"
    )
    parser.add_argument("--add", nargs="+", action="extend", default=[], metavar="NOTEBOOK", help="also copy your own")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.set_defaults(run=lab, jupyter_options=[])

    parser = command("new", "Write a short notebook to start an experiment of your own from.")
    parser.add_argument("name", metavar="NAME", help="it becomes NAME.ipynb, in lessons/ if the lab's folder is there")
    parser.set_defaults(run=new)

    parser = command("run", "Execute lessons with papermill, and write their results, charts and an index.html.")
    parser.add_argument(
        "lessons", nargs="*", metavar="LESSON", help="a name, a number, a path, or build (default: the lessons)"
    )
    add_run_options(parser, "results")
    parser.set_defaults(run=run)

    parser = command("site", "Execute the lessons, and build the course, its slides and the manual as a static site.")
    add = parser.add_argument
    add(
        "--reuse",
        nargs="?",
        const=True,
        default=False,
        type=Path,
        metavar="DIR",
        help="execute only the lessons whose code has changed since the last build, or since `workbench run -o DIR`",
    )
    add("--repository", metavar="URL", help="the repository's public address, for links to Colab and to the source")
    add_execution_options(parser, "site")
    parser.set_defaults(run=site)
