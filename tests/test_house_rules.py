"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
from collections import defaultdict

import grimp

from tests.support import ROOT

SOURCES = {path: list(ast.walk(ast.parse(path.read_bytes()))) for path in sorted(ROOT.glob("workbench/**/*.py"))}


def package(path):
    return path.relative_to(ROOT / "workbench").parts[0]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_nothing_outside_a_package_touches_its_underscored_names():
    owners = defaultdict(set)
    used = []
    for path, nodes in SOURCES.items():
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                owners[node.name].add(package(path))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                owners[node.id].add(package(path))
            elif isinstance(node, ast.Attribute):
                on_self = ast.unparse(node.value) == "self"
                if on_self and isinstance(node.ctx, ast.Store):
                    owners[node.attr].add(package(path))
                used.append((package(path), node.attr))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("workbench"):
                used += [(package(path), alias.name) for alias in node.names]
    ours = [(user, name) for user, name in used if is_private(name) and owners[name] and user != "jit.py"]  # Numba's
    assert len(ours) > 100
    assert not {(user, name) for user, name in ours if user not in owners[name]}


def test_no_modules_import_each_other():
    graph = grimp.build_graph("workbench", cache_dir=None)
    assert not [
        m for m in graph.modules for o in graph.find_modules_directly_imported_by(m) if graph.chain_exists(o, m)
    ]


def test_one_assignment_a_line():
    for path, nodes in SOURCES.items():
        for node in (node for node in nodes if isinstance(node, ast.Assign)):
            assert not all(isinstance(side, ast.Tuple) for side in (node.targets[0], node.value)), (path, node.lineno)
