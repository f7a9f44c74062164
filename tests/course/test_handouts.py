"""A hand-out holds no solution or answer, or else the command refuses and changes nothing."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest

from tests.hand_ins import SETUP, contents, tagged, wanting_four, write_notebook
from tests.solutions import solved
from workbench.cli import main
from workbench.course.copies import COPIED, as_added
from workbench.course.exercises.judge import verdict
from workbench.course.exercises.own import from_checker
from workbench.course.lessons import all_lessons, find_lesson, read_notebook

COPY = ["lab", "out", "--copy-only"]
HAND_OUT = [*COPY, "--no-solutions"]
LESSON = find_lesson("3")
SOLUTION = nbformat.v4.new_markdown_cell("It is 4.", metadata={"tags": ["solution"]})


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything():
    return b"".join(filter(None, contents("out").values())).decode()


def assert_refused(capsys, cause, *more):
    before = contents(".")
    assert main([*HAND_OUT, *more]) == 1
    assert cause in capsys.readouterr().err and contents(".") == before


@pytest.mark.parametrize("before", [None, COPY, HAND_OUT], ids=["new", "with solutions", "a hand-out"])
def test_copies_have_hints_but_no_solutions(before):
    assert not before or main(before) == 0
    assert main(HAND_OUT) == 0
    assert "<summary>Solution" not in everything() and not Path("out/earlier").exists()
    for path in all_lessons():
        kept = [cell for cell in read_notebook(path).cells if "solution" not in cell.metadata.get("tags", [])]
        assert read_notebook(Path("out", path.name)).cells == kept


def test_a_student_who_opens_a_hand_out_gets_no_solutions():
    assert main(HAND_OUT) == 0
    before = contents("out")
    assert main(COPY) == 0 and contents("out") == before


@pytest.mark.parametrize("is_recorded", [True, False], ids=["deleted", "new"])
@pytest.mark.parametrize("made_by", [COPY, HAND_OUT], ids=["with solutions", "a hand-out"])
def test_a_missing_lesson_has_solutions_only_if_the_folder_had_them(made_by, is_recorded):
    assert main(made_by) == main(COPY) == 0
    before = (copy := Path("out", LESSON.name)).read_bytes()
    copy.unlink()
    if not is_recorded:
        Path("out", COPIED).unlink()
    assert main(COPY) == 0 and copy.read_bytes() == before


def with_outputs():
    notebook = read_notebook(LESSON)
    next(cell for cell in notebook.cells if cell.cell_type == "code").outputs = [nbformat.v4.new_output("stream")]
    return nbformat.writes(notebook)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (LESSON.name, lambda: nbformat.writes(solved(LESSON))),
        (LESSON.name, with_outputs),
        (LESSON.name, lambda: "{"),
        ("renamed.ipynb", lambda: LESSON.read_text("utf-8")),
        (f".ipynb_checkpoints/{LESSON.stem}-checkpoint.ipynb", lambda: LESSON.read_text("utf-8")),
        (f"earlier/2026-01-01/{LESSON.name}", lambda: LESSON.read_text("utf-8")),
        ("my_engine/embed.py", lambda: "def embed(): ..."),
        ("results/index.html", lambda: "8"),
        ("README.md", lambda: "The knee is at 8."),
        (".git/objects/pack", lambda: "x"),
    ],
)
def test_a_folder_that_was_worked_in_is_refused(capsys, name, text):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text(text(), "utf-8")
    assert_refused(capsys, name.partition("/")[0])


def test_a_link_is_refused(capsys):
    Path("out").mkdir()
    Path("out", LESSON.name).symlink_to(Path(shutil.copy(LESSON, "mine.ipynb")).resolve())
    assert_refused(capsys, LESSON.name)


def test_a_teachers_notebooks_lose_solutions_and_outputs_week_after_week():
    ran = nbformat.v4.new_code_cell("2 + 2", outputs=[nbformat.v4.new_output("stream", text="It is 4.")])
    untagged = nbformat.v4.new_markdown_cell("<details><summary>Solution</summary>It is 4.</details>")
    assert main([*COPY, "--add", write_notebook("week1.ipynb", ran, SOLUTION, untagged)]) == 0
    assert Path("out/week1.ipynb").read_text().count("It is 4.") == 2
    assert main([*HAND_OUT, "--add", write_notebook("week1.ipynb", "revised = 1", ran, SOLUTION, untagged)]) == 0
    assert main([*HAND_OUT, "--add", write_notebook("week2.ipynb", SOLUTION)]) == 0
    assert "revised" in everything() and "It is 4." not in everything()


def test_a_teachers_notebook_with_solutions_from_an_earlier_week_is_refused(capsys):
    assert main([*COPY, "--add", write_notebook("week1.ipynb", SOLUTION)]) == 0
    assert_refused(capsys, "week1.ipynb")


def test_an_answered_question_is_refused(capsys):
    assert_refused(capsys, "the question in cell 1", "--add", write_notebook("a.ipynb", tagged("question", "2 + 2")))


@pytest.mark.slow
def test_a_filled_in_exercise_is_refused(capsys):
    cells = ["x = 4", "check('q', x)", "check('r', None)", "check('knee', 16)"]
    write_notebook("a.ipynb", SETUP, tagged("solution", wanting_four("q", "r")), *cells)
    assert_refused(capsys, "outside its solution cells: q, knee.", "--add", "a.ipynb")


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells",
    [["x = None", "x = math.sqrt(16)", "check('q', x)"], ["def f(): return math.sqrt(16)", "check('q', f)"]],
    ids=["in a cell", "in the checker"],
)
def test_an_answer_that_raises_without_the_solution_cells_is_refused(capsys, cells):
    write_notebook("a.ipynb", SETUP, tagged("solution", "import math\nlab.exercise('q', lambda f: f() == 4)"), *cells)
    assert_refused(capsys, "Cannot tell whether q is blank", "--add", "a.ipynb")


@pytest.mark.slow
def test_a_right_number_that_cannot_be_hidden_is_refused(capsys):
    checkers = "n = 4\nf = bool\nlab.exercise('q', n)\nlab.exercise('r', f)\nlab.exercise('s', 4)"
    write_notebook("a.ipynb", SETUP, checkers + "\nlab.exercise('t', abs(-4))")
    assert_refused(capsys, "the right number of q, t in", "--add", "a.ipynb")


@pytest.mark.slow
def test_blank_exercises_and_starting_code_are_handed_out(capsys):
    checkers = [tagged("solution", wanting_four("q")), wanting_four("r")]
    cells = ["x = None", tagged("solution", "x = 2 + 2"), "check('q', x)", tagged("exercise", "check('r', 0)")]
    assert main([*HAND_OUT, "--add", write_notebook("a.ipynb", SETUP, *checkers, *cells)]) == 0
    text = Path("out/a.ipynb").read_text()
    assert "2 + 2" not in text and re.findall(r"exercise\('(\w)'", text) == ["r"]
    assert "'r', 4" not in text
    assert "a verdict on r at once" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        "exercise('q', 1234.5)",
        'exercise("q", 1234.5, hint="Count (again).")  # µ',
        "exercise(name='q', checker=1.2345e3)",
        "exercise(\n    'q',\n    (2000 + 469) / 2,\n)",
        "exercise('q', 2469 / (1 + 1))",
        "exercise(\n    'q',\n    1234.5  # bytes (µ)\n)",
        "exercise('q', hint='µ)', checker=1234.5)",
        "%time exercise('q', (2469 << 1) / 4);",
    ],
)
def test_a_right_number_is_hidden_and_still_judges(call):
    (cell,) = nbformat.reads(as_added(Path(write_notebook("a.ipynb", call)), solutions=False), 4).cells
    assert not re.search("234|469", cell.source)
    judge = eval(
        cell.source.removeprefix("%time ").rstrip(";"),
        {"exercise": lambda name, checker, hint="": from_checker(checker, hint, 0)},
    )
    assert [verdict(judge, answer)[0] for answer in (1234.5, 1234)] == ["passed", "failed"]
