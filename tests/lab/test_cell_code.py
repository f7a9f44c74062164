import pytest

from workbench.lab.cell_code import needed, statements


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a = 1", "b = 2", "a = 3", "a"], ["a = 3", "a"]),
        (["a = [1]", "a.append(2)", "a[0] = 5", "b = a", "a"], ["a = [1]", "a.append(2)", "a[0] = 5", "a"]),
        (["a = 1", "a += 1", "a"], ["a = 1", "a += 1", "a"]),
        (["def f(): return g", "g = 1", "f()"], ["def f(): return g", "g = 1", "f()"]),
        (["x = slow()", "def f(x): return x", "f(1)"], ["def f(x): return x", "f(1)"]),
        (["import os", "os.remove('a')", "os.sep"], ["import os", "os.sep"]),
        (["%%time\na = 1", "!ls", "def broken(:", "a"], ["a = 1", "a"]),
    ],
)
def test_the_last_statement_needs_only_what_leads_to_it(cells, expected):
    program = statements(cells)
    chosen, undefined = needed(program, program[-1:])
    assert [statement.text for statement in chosen] == expected and not undefined


def test_a_name_that_nothing_defines_is_reported():
    program = statements(["def f(): return np.pi + len('')", "f()"])
    assert needed(program, program[-1:])[1] == {"np"}
