"""The statements of a notebook's cells, with the global names that each reads, binds and changes."""

import ast
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.lab.cell_code import globals_read, python_or_nothing, table_of

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom
# Calls of these change nothing that a part could need, and some take minutes.
ONLY_LOOKING = {"check", "display", "print", "measure", "record", "keep", "show", "finish"}


@dataclass(eq=False)
class Statement:
    """One statement at the top level of a cell."""

    cell: int
    node: ast.stmt
    text: str
    reads: set[str]  # when it runs
    reads_later: set[str]  # when a function that it makes is called
    writes: set[str]
    changes: set[str]  # in place, or through the notebook's functions that it calls
    changes_later: set[str]

    @property
    def always_writes(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign | DEFINITIONS | IMPORTS)


def _root(node: ast.expr | None) -> str:
    """`a`, for `a.b[c].d` or `a.b()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _running_now(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with a statement: not the bodies of its definitions, and not the calls that only look."""
    match node:
        case ast.Expr(ast.Call(func=ast.Name(name) | ast.Attribute(attr=name))) if name in ONLY_LOOKING:
            return
    yield node
    if isinstance(node, DEFINITIONS):
        yield from (ast.Call(decorator, [], []) for decorator in node.decorator_list)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _running_now(child)


def _changed(nodes: Iterable[ast.AST], functions: set[str]) -> Iterator[str]:
    """A call whose result is not used is taken to change its object and its arguments, unless they are `functions`."""
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _root(node)
            case ast.AugAssign(target=target):
                yield _root(target)
            case ast.Global(names=names):
                yield from names
            case ast.Expr(ast.Call(func=function, args=arguments)):
                yield from set(map(_root, [getattr(function, "value", None), *arguments])) - functions
            case ast.For(target=target, iter=items) if _root(target) in _changed(list(ast.walk(node))[1:], functions):
                yield _root(items)


def _declared_global(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_declared_global()}
    return own.union(*map(_declared_global, table.get_children()))


def _statement(cell: int, python: str, node: ast.stmt, functions: set[str]) -> Statement:
    text = ast.get_source_segment(python, node) or ""
    if isinstance(node, DEFINITIONS):
        text = "".join(f"@{ast.get_source_segment(python, item)}\n" for item in node.decorator_list) + text
    table = table_of(text)
    symbols = table.get_symbols()
    changes = set(_changed(_running_now(node), functions)) - {""}
    inner: set[str] = set().union(*map(globals_read, table.get_children()))
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()} | changes
    if not isinstance(node, FUNCTIONS):
        reads |= inner
    makes_function = any(isinstance(part, DEFINITIONS | ast.Lambda) for part in ast.walk(node))
    reads_later = inner if makes_function else set()
    changes_later = set(_changed(ast.walk(node), functions)) & (reads_later | _declared_global(table))
    writes = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        writes = {"*"}
    return Statement(cell, node, text, reads, reads_later, writes, changes, changes_later)


def _changed_by_helpers(statement: Statement, latest: dict[str, Statement]) -> Iterator[str]:
    called = [_root(node) for node in _running_now(statement.node) if isinstance(node, ast.Call)]
    for name in called:  # the list grows by the names that each helper uses
        if helper := latest.get(name):
            yield from helper.changes_later
            called += helper.reads_later.difference(called)


def statements(cells: Iterable[str]) -> list[Statement]:
    """Return the top-level statements of all cells, in order. A cell that is not valid Python is skipped."""
    found = []
    latest: dict[str, Statement] = {}  # the one that last bound each name
    for cell, python in enumerate(map(python_or_nothing, cells)):
        for node in ast.parse(python).body:
            functions = {name for name, own in latest.items() if isinstance(own.node, FUNCTIONS)}
            statement = _statement(cell, python, node, functions)
            statement.changes.update(_changed_by_helpers(statement, latest))
            statement.changes -= {name for name, own in latest.items() if isinstance(own.node, IMPORTS)}
            latest |= dict.fromkeys(statement.writes, statement)
            found.append(statement)
    return found
