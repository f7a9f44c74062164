"""Judge one exercise of a notebook, by running its cell and only the earlier statements that it needs."""

import ast
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.lab.cell_code import Statement, as_python, needed, statements
from workbench.lab.exercises import ADDED, EXERCISES
from workbench.lab.exercises.judge import Exercise, raised, verdict

# What a notebook has without importing it.
JUPYTERS = {"display": lambda *_, **__: None, "get_ipython": lambda: None}


def calls_in_text(source: str, function: str) -> list[str]:
    """The first argument of each call, also in a cell with a syntax error."""
    return re.findall(rf"""\b{function}\(\s*(?:name\s*=\s*)?["'](\w+)["']""", re.sub(r"(?m)^\s*#.*", "", source))


def _calls(tree: ast.AST, function: str) -> Iterator[tuple[ast.Call, str]]:
    """Each call of `function` or `lab.function` that names an exercise, with that name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == function:
            yield from ((node, name) for name in calls_in_text(ast.unparse(node), function)[:1])


def _calling(program: Sequence[Statement], function: str, name: str) -> list[Statement]:
    return [statement for statement in program if any(own == name for _, own in _calls(statement.node, function))]


def _run(chosen: Sequence[Statement], namespace: dict[str, Any], whose: str) -> None:
    """`check` is replaced by the namespace's `__check__`, so no cell can change how answers are judged."""
    for number, statement in enumerate(chosen):
        tree = ast.parse(statement.text)
        for call, _ in list(_calls(tree, "check")):
            call.func = ast.copy_location(ast.Name("__check__", ast.Load()), call.func)
        file = f"<{whose}, statement {number}>"
        linecache.cache[file] = (0, None, statement.text.splitlines(True), file)
        exec(compile(tree, file, "exec"), namespace)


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


def _teachers_checker(name: str, key: Sequence[str]) -> Exercise:
    program = statements(key)
    namespace = {"__name__": "__main__", "__check__": lambda *_, **__: None} | JUPYTERS
    _run(needed(program, _calling(program, "exercise", name)[-1:])[0], namespace, "key")
    return ADDED[name]


def enter(folder: str) -> None:
    """Prepare the process in which answers run: nobody reads what they print, or types for them."""
    os.chdir(folder)
    os.environ["MPLBACKEND"] = "agg"
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)


def judge(name: str, cells: Sequence[str], key: Sequence[str]) -> tuple[str, str]:
    """(status, problem). `key` is the cells of the teacher's notebook that adds this exercise, if one does."""
    program = statements(cells)
    if not (checks := _calling(program, "check", name)):
        broken = _syntax_error(cells, name)
        return (
            ("failed", broken) if broken else ("not run", f'The exercise\'s cell, with check("{name}", …), is missing.')
        )
    if name not in EXERCISES and not key:
        return "not run", "It is no exercise of the course. Name the teacher's notebook, with its checker, with --key."
    try:
        checker = EXERCISES.get(name) or _teachers_checker(name, key)
    except Exception as error:
        return "not run", f"The key does not set its checker up: {raised(error)}"

    last = checks[-1]
    cell = [statement for statement in program[: program.index(last) + 1] if statement.cell == last.cell]
    chosen, undefined = needed(program, cell)
    missing = _never_defined(cells, undefined - JUPYTERS.keys())
    verdicts = []

    def check(name: str, answer: Any, wanted: str = name) -> None:
        if name == wanted:
            verdicts.append(verdict(checker, answer))

    try:
        _run(chosen, {"__name__": "__main__", "__check__": check} | JUPYTERS, "notebook")
    except NotImplementedError:
        return "unsolved", missing
    except BaseException as error:  # the student's code may even call exit()
        return "failed", f"{missing} Before the check ended, the notebook raised {raised(error)}".strip()
    status, message = verdicts[-1] if verdicts else ("not run", "The call of check is never reached.")
    return status, f"{missing} {'' if status in ('passed', 'unsolved') else message}".strip()
