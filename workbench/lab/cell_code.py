"""Read notebook cells as Python: what each statement reads and writes, and which statements another one needs."""

import ast
import builtins
import symtable
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom
# These methods of an experiment change nothing that a later statement could need, and some take minutes.
KEEPING = {"measure", "record", "keep", "show", "finish"}
ONLY_LOOKING = {"check", "display", "print"}


class _WithoutMagics(ast.NodeTransformer):
    """IPython turns `%%time` and its like into a call with the code as text. This puts the code back."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        match node.value:
            case ast.Call(
                func=ast.Attribute(attr="run_cell_magic" | "run_line_magic"),
                args=[ast.Constant("time" | "capture"), *_, ast.Constant(str(code))],
            ):
                return ast.parse(as_python(code)).body or ast.Pass()
            case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name("get_ipython")))):
                return ast.Pass()
        return node


def as_python(source: str) -> str:
    """A cell without its magics. Raises SyntaxError if it is no Python."""
    python = TransformerManager().transform_cell(source)
    tree = ast.parse(python)
    return ast.unparse(_WithoutMagics().visit(tree)) if "get_ipython()" in python else python


def python_or_nothing(source: str) -> str:
    try:
        return as_python(source)
    except (SyntaxError, ValueError):
        return ""


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return own.union(*map(_globals_read, table.get_children()))


def _table(source: str) -> symtable.SymbolTable:
    try:
        return symtable.symtable(source, "<cell>", "exec")
    except SyntaxError:
        return symtable.symtable("", "<cell>", "exec")


def reads_at_top_level(source: str) -> set[str]:
    """The names that a cell reads outside its functions and classes."""
    return {symbol.get_name() for symbol in _table(source).get_symbols() if symbol.is_referenced()}


def reads_and_writes(source: str) -> tuple[set[str], set[str]]:
    table = _table(source)
    return _globals_read(table), {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}


def _root(node: ast.expr | None) -> str:
    """`a`, for `a.b[c].d`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _changed_in_place(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield _root(node)
        case ast.AugAssign(target=target):
            yield _root(target)
        case ast.Expr(ast.Call(func=function, args=arguments)):
            if ast.unparse(function).rpartition(".")[2] not in KEEPING | ONLY_LOOKING:
                yield from map(_root, [getattr(function, "value", None), *arguments])
        case ast.For(target=target, iter=items, body=body):
            if _root(target) in {name for inner in body for name in _changed_in_place(inner)}:
                yield _root(items)
    for child in ast.iter_child_nodes(node):
        yield from _changed_in_place(child)


@dataclass(frozen=True, eq=False)
class Statement:
    """One statement at the top level of a cell."""

    cell: int
    node: ast.stmt
    text: str
    reads: set[str]  # when it runs
    reads_later: set[str]  # when a function that it makes is called
    writes: set[str]
    changes: set[str]  # in place

    @property
    def always_writes(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign | DEFINITIONS | IMPORTS)


def _statement(cell: int, python: str, node: ast.stmt) -> Statement:
    text = ast.get_source_segment(python, node) or ""
    if isinstance(node, DEFINITIONS):
        text = "".join(f"@{ast.get_source_segment(python, item)}\n" for item in node.decorator_list) + text
    table = _table(text)
    symbols = table.get_symbols()
    changes = set(_changed_in_place(node))
    inner: set[str] = set().union(*map(_globals_read, table.get_children()))
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()} | (changes - {""})
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        reads |= inner
    makes_function = any(isinstance(part, DEFINITIONS | ast.Lambda) for part in ast.walk(node))
    writes = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        writes = {"*"}
    return Statement(cell, node, text, reads, inner if makes_function else set(), writes, changes)


def statements(cells: Iterable[str]) -> list[Statement]:
    """Those of all cells, in order. A cell that is no Python has none."""
    pythons = enumerate(map(python_or_nothing, cells))
    return [_statement(cell, python, node) for cell, python in pythons for node in ast.parse(python).body]


def needed(
    program: Sequence[Statement], wanted: Iterable[Statement], called_at: int = 0
) -> tuple[list[Statement], set[str]]:
    """The wanted statements and all that they need, in order; and the names that they use but nothing defines.

    `called_at` is the place of a later statement that calls the functions which they hand on.
    """
    fixed = {name for own in program if isinstance(own.node, IMPORTS | ast.FunctionDef) for name in own.writes}
    stars = {place for place, own in enumerate(program) if "*" in own.writes}
    chosen = stars | {place for place, own in enumerate(program) if own.text.startswith("from __future__")}
    undefined = set()
    seen = set()
    # (a statement's place, the place of the statement that may call the functions which it makes)
    todo = [(place, max(place, called_at)) for place in map(program.index, wanted)]
    while todo:
        place, caller = item = todo.pop()
        if item in seen:
            continue
        seen.add(item)
        chosen.add(place)
        statement = program[place]
        uses = [(name, place) for name in statement.reads] + [(name, caller) for name in statement.reads_later]
        for name, before in uses:
            is_defined = name in statement.writes or hasattr(builtins, name)
            for earlier in reversed(range(before)):
                other = program[earlier]
                if name in other.writes or name in other.changes - fixed:
                    todo += [(earlier, before), (earlier, caller)]
                is_defined |= name in other.writes
                if name in other.writes and other.always_writes:
                    break
            if not is_defined and not stars and not any(name in other.writes for other in program[:caller]):
                undefined.add(name)
    return [program[place] for place in sorted(chosen)], undefined
