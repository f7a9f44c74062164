"""Marking leaves out measurements and pictures, but never one that a student's answer could depend on."""

from dataclasses import replace

import pytest

from tests.hand_ins import write_notebook
from tests.solutions import solved
from tests.support import STORED
from workbench.course.lessons import all_lessons
from workbench.course.marking.marked_cells import (
    LEFT_OUT_TAGS,
    Cell,
    code_cells,
    is_from_course,
    measurements,
    to_run,
    up_to_last_check,
)

SETUP = "import numpy as np\nsizes = [1]"
FIRST = "engine = np.ones(3)"
SECOND = "rate = engine.sum()\nsizes.append(rate)"
CHECK = "check('q', answer)"


def chosen(*sources):
    """The sources that run of a student's notebook. In the key, FIRST and SECOND are measurements."""
    key = [Cell(1, source, frozenset(["measurement"])) for source in (FIRST, SECOND)]
    cells = [Cell(number, source) for number, source in enumerate(sources, 1)]
    return [cell.source for cell in to_run(up_to_last_check(cells), measurements([key]))]


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("path", all_lessons(), ids=lambda path: path.stem)
def test_of_a_solved_lesson_every_exercise_runs_and_no_measurement(path, has_tags, tmp_path):
    cells = code_cells(write_notebook(tmp_path / path.name, *solved(path).cells))
    handed_in = cells if has_tags else [replace(cell, tags=frozenset()) for cell in cells]
    numbers = {cell.number for cell in to_run(up_to_last_check(handed_in), measurements())}
    assert numbers >= {cell.number for cell in cells if "exercise" in cell.tags}
    assert not numbers & {cell.number for cell in cells if cell.tags & LEFT_OUT_TAGS}


@pytest.mark.parametrize(
    "answer",
    [
        "answer = np.sqrt(16)",
        "rate = 2\nanswer = rate",
        "def answer(engine): return engine",
        "%time answer = 4",
        "a = (",
    ],
)
def test_measurements_that_nothing_needs_are_left_out(answer):
    assert chosen(SETUP, FIRST, SECOND, answer, CHECK) == [SETUP, answer, CHECK]


@pytest.mark.parametrize(
    "answer",
    [
        "answer = rate",
        "answer = len(sizes)",
        "def answer(): return rate",
        "%time answer = rate",
        "answer = eval('rate')",
        "answer = len(wb.read_results(folder))",
        "def answer(): return open('results/w.csv').read()",
    ],
)
def test_measurements_run_for_an_answer_that_uses_them(answer):
    cells = [SETUP, FIRST, SECOND, answer, CHECK]
    assert chosen(*cells) == cells


def test_a_measurement_runs_if_it_overwrites_the_answer():
    cells = [SETUP, "rate = 4", FIRST, SECOND, "check('q', rate)"]
    assert chosen(*cells) == cells


def test_a_measurement_runs_for_a_function_that_was_defined_before_it():
    cells = [SETUP, "def answer(): return rate", FIRST, SECOND, CHECK]
    assert chosen(*cells) == cells


@pytest.mark.parametrize("measurement", ["table['a'] = 4", "fill()", "fill_all()"])
def test_a_measurement_runs_if_it_or_its_functions_could_change_the_answer(measurement):
    sources = ["import os  # no table", "table = {}", "def fill(): table['a'] = 4", "fill_all = lambda: fill()"]
    cells = [Cell(1, "rows = 4  # of the table", frozenset(["parameters"]))]
    cells += [Cell(number, source) for number, source in enumerate(sources, 2)]
    cells += [Cell(6, measurement, frozenset(["measurement"])), Cell(7, "check('q', len(table))")]
    assert to_run(cells, measurements([cells])) == cells


def test_an_edited_measurement_runs_with_those_that_it_needs():
    cells = [SETUP, FIRST, SECOND + "\nanswer = 4", CHECK]
    assert chosen(*cells) == cells


def test_a_students_own_tag_leaves_nothing_out():
    cells = [Cell(1, "answer = 4", frozenset(["picture"])), Cell(2, CHECK)]
    assert to_run(cells, measurements()) == cells


def test_a_teachers_tag_does_not_leave_out_an_exercise():
    cells = [Cell(1, CHECK, frozenset(["measurement"]))]
    assert to_run(cells, measurements([cells])) == cells


def test_work_after_the_last_check_does_not_run():
    assert chosen(SETUP, FIRST, "answer = 4", CHECK, "engine.sum()") == [SETUP, "answer = 4", CHECK]


@pytest.mark.parametrize(
    "cells", [["def test():\n    check('q', 4)", "test()"], ["c = check", "c('q', 4)"], ["%run answers.py"]]
)
def test_a_roundabout_check_runs(cells):
    assert chosen(*cells) == cells


def test_a_released_setup_cell_still_counts_as_the_courses_own():
    cells = code_cells(STORED / "6032991/run/01_cpu_split/01_cpu_split.ipynb")
    (setup,) = (cell for cell in cells if "wb.load(model, weight_type)" in cell.source)
    assert is_from_course(setup) and not is_from_course(replace(setup, source=setup.source + "\nx = 1"))
