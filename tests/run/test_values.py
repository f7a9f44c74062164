"""What `-p NAME VALUE` and `--grid NAME=…` give a notebook. Python's own reading of the same text is the oracle."""

import ast
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.lab.parameters import split_list
from workbench.run.values import python_source, typed

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
LITERALS = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(SCALARS, inner, max_size=3)
        | st.sets(st.integers(), max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(LITERALS)
def test_a_python_literal_arrives_as_itself(value):
    for default in (None, value):
        if not isinstance(default, str):
            arrived = ast.literal_eval(python_source(typed("x", repr(value), default)))
            assert arrived == value and type(arrived) is type(value)


@pytest.mark.parametrize(
    ("text", "default", "value"),
    [
        ("1,8,32", [1], [1, 8, 32]),
        ("4", [1], [4]),
        ("4,", [1], [4]),
        ("", [1], []),
        ("3,4", (1, 2), (3, 4)),
        ("(3,4),(5,6)", [(1, 2)], [(3, 4), (5, 6)]),
        ("f16, q8_0", ["a"], ["f16", "q8_0"]),
        ("[f16,'a,b',(it's,true)]", ["a"], ["f16", "a,b", ("it's", True)]),
        ('{"a": [true, null]}', {}, {"a": [True, None]}),
        ("[1,inf]", [1.0], [1, math.inf]),
        ("1,8", None, [1, 8]),
        ("Hello, world", None, "Hello, world"),
        ("q8_0", None, "q8_0"),
        ("false", True, False),
        ("007", 1, 7),
        ("(3,4)", "", "(3,4)"),
    ],
)
def test_the_shorter_spellings(text, default, value):
    assert repr(eval(python_source(typed("x", text, default)))) == repr(value)


@pytest.mark.parametrize(
    ("text", "default"), [("(3,4", (1, 2)), ("{a: 1}", {}), ("[1]", {}), ("[1", None), ("no", True), ("[1],[2]", {1})]
)
def test_what_would_arrive_as_other_text_is_refused_by_name(text, default):
    with pytest.raises(wb.WorkbenchError, match="shape"):
        typed("shape", text, default)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("[8, 32]", ["8", "32"]),
        ("(1,2),(3,4)", ["(1,2)", "(3,4)"]),
        ("[1,2],[3]", ["[1,2]", "[3]"]),
        ("{'a':1,'b':')'},{}", ["{'a':1,'b':')'}", "{}"]),
        ("'a,b',it's,that's", ["a,b", "it's", "that's"]),
        (":(,:|", [":(", ":|"]),
    ],
)
def test_a_grid_is_split_between_its_values(text, items):
    assert split_list(text) == items
