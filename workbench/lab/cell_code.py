"""Read notebook cells as Python: the names that each reads and writes."""

import ast
import inspect
import linecache
import symtable
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager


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


def running_cell_id(shell: Any) -> str | None:
    """Return the id that JupyterLab or Colab sent with the running cell. Other front ends send none."""
    request = getattr(shell, "parent_header", {}).get("metadata", {})
    return request.get("cellId") or request.get("colab", {}).get("cell_id")


def globals_read(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return own.union(*map(globals_read, table.get_children()))


def table_of(source: str) -> symtable.SymbolTable:
    try:
        return symtable.symtable(source, "<cell>", "exec")
    except SyntaxError:
        return symtable.symtable("", "<cell>", "exec")


def reads_at_top_level(source: str) -> set[str]:
    """The names that a cell reads outside its functions and classes."""
    return {symbol.get_name() for symbol in table_of(source).get_symbols() if symbol.is_referenced()}


def loop_variables(python: str, line: int | None = None) -> set[str]:
    """Return the variables of a cell's `for` loops. With `line`, only the loops around that line count."""
    loops = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.For)]
    if line is not None:
        loops = [loop for loop in loops if loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or 0)]
    return {node.id for loop in loops for node in ast.walk(loop.target) if isinstance(node, ast.Name)}


def running_loop_variables(namespace: dict[str, Any]) -> set[str]:
    """Return the variables of the cell's `for` loops that the caller is running inside."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return loop_variables("".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno) if frame else set()


def reads_and_writes(source: str) -> tuple[set[str], set[str]]:
    table = table_of(source)
    return globals_read(table), {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}
