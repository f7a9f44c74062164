"""Judge one exercise of a notebook, by running its cell and only the earlier statements that it needs."""

import __future__

import ast
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from workbench.files import write_text
from workbench.lab.cell_code import Statement, as_python, needed, statements
from workbench.lab.exercises import ADDED, EXERCISES
from workbench.lab.exercises.judge import Exercise, raised, verdict


def _nothing(*_: Any, **__: Any) -> None:
    pass


# What a notebook has without importing it.
SHELL = SimpleNamespace(run_line_magic=_nothing, getoutput=_nothing)
JUPYTERS = {"display": _nothing, "get_ipython": lambda: SHELL}


def calls_in_text(source: str, function: str) -> list[str]:
    """The name in each call, also in a cell with a syntax error."""
    return re.findall(
        rf"""\b{function}\(\s*(?:(?:\w+\s*=[^\n]*?,\s*)?name\s*=\s*)?["'](\w+)["']""",
        re.sub(r"(?m)^\s*#.*", "", source),
    )


def _calls(tree: ast.AST, function: str) -> Iterator[tuple[ast.Call, str]]:
    """Each call of `function` or `lab.function` that names an exercise, with that name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == function:
            yield from ((node, name) for name in calls_in_text(ast.unparse(node), function)[:1])


def _calling(program: Sequence[Statement], function: str, name: str) -> list[Statement]:
    return [statement for statement in program if any(own == name for _, own in _calls(statement.node, function))]


def _run(chosen: Sequence[Statement], namespace: dict[str, Any], folder: Path, essential: int) -> list[str]:
    """As in Jupyter, an error ends only its cell. Returns those errors; one in the cell `essential` is raised.

    `check` is replaced by the namespace's `__check__`, so no cell can change how answers are judged.
    """
    is_postponed = any(statement.text.startswith("from __future__ import annotations") for statement in chosen)
    flags = __future__.annotations.compiler_flag * is_postponed
    errors: dict[int, str] = {}  # by cell
    for number, statement in enumerate(chosen):
        tree = ast.parse(statement.text)
        for call, _ in list(_calls(tree, "check")):
            call.func = ast.copy_location(ast.Name("__check__", ast.Load()), call.func)
        write_text(file := folder / f"statement_{number}.py", statement.text)  # tracebacks and Numba's cache need one
        try:
            if statement.cell not in errors:
                exec(compile(tree, file, "exec", flags), namespace)
        except Exception as error:
            if statement.cell == essential:
                raise
            errors[statement.cell] = raised(error)
    return list(errors.values())


def _syntax_error(cells: Sequence[str], mentioning: str) -> str:
    for source in (source for source in cells if re.search(rf"\b{mentioning}\b", source)):
        try:
            as_python(source)
        except (SyntaxError, ValueError) as error:
            line = (getattr(error, "text", "") or "").strip()
            return f"The cell with `{mentioning}` has a syntax error: {getattr(error, 'msg', error)} (at `{line}`)."
    return ""


def _never_defined(cells: Sequence[str], names: set[str]) -> str:
    if broken := next(filter(None, (_syntax_error(cells, name) for name in sorted(names))), ""):
        return broken
    listed = ", ".join(f"`{name}`" for name in sorted(names))
    cause = " The setup cell is missing." if "check" in names else ""
    return f"No earlier cell defines {listed}.{cause}" if names else ""


def _teachers_checker(name: str, key: Sequence[str], folder: Path) -> Exercise:
    program = statements(key)
    adding = _calling(program, "exercise", name)[-1]
    called_at = max(map(program.index, _calling(program, "check", name)), default=len(program))
    namespace = {"__name__": "__main__", "__check__": _nothing} | JUPYTERS
    for error in _run(needed(program, [adding], called_at)[0], namespace, folder, adding.cell):
        raise RuntimeError(error)
    return ADDED[name]


def judge(name: str, cells: Sequence[str], key: Sequence[str]) -> tuple[str, str]:
    """(status, problem). `key` is the cells of the teacher's notebook that adds this exercise, if one does."""
    if not _calling(statements(cells), "check", name):
        if broken := _syntax_error(cells, name):
            return "failed", broken
        return "not run", f'The exercise\'s cell, with check("{name}", …), is missing, or that call is commented out.'
    if name not in EXERCISES and not key:
        return "not run", "It is no exercise of the course. Name the teacher's notebook, with its checker, with --key."
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch).resolve()
        try:
            checker = EXERCISES.get(name) or _teachers_checker(name, key, folder / "key")
        except Exception as error:
            return "not run", f"The key does not set its checker up: {raised(error)}"
        return _judge_with(checker, name, cells, folder)


def _judge_with(checker: Exercise, name: str, cells: Sequence[str], folder: Path) -> tuple[str, str]:
    program = statements(cells)
    last = _calling(program, "check", name)[-1]
    end = len(program) if isinstance(last.node, ast.FunctionDef) else program.index(last) + 1
    chosen, undefined = needed(program, [statement for statement in program[:end] if statement.cell == last.cell])
    verdicts = []

    def check(name: str, answer: Any, wanted: str = name) -> None:
        if name == wanted:
            verdicts.append(verdict(checker, answer))

    causes = [_never_defined(cells, undefined - JUPYTERS.keys())]
    causes += [_syntax_error(cells, own) for own in sorted(last.reads - {"check"} - undefined)]
    try:
        errors = _run(chosen, {"__name__": "__main__", "__check__": check} | JUPYTERS, folder, last.cell)
        causes += [f"An earlier cell raised {error}" for error in errors]
        status, message = verdicts[-1] if verdicts else ("not run", "The call of check is never reached.")
    except NotImplementedError:
        status = "unsolved"
    except BaseException as error:  # the student's code may even call exit()
        status = "failed"
        message = f"Before the check ended, the notebook raised {raised(error)}"
    if status == "passed":
        return status, ""
    return status, " ".join(filter(None, [*causes, "" if status == "unsolved" else message]))
