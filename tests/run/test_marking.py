import csv

import nbformat
import pytest

from tests.solutions import exercises, solved
from tests.support import ROOT, notebook
from workbench.cli import main
from workbench.lab.cell_code import needed, statements
from workbench.run import answers
from workbench.run.notebooks import all_lessons, find_lesson, read_notebook

IMPORT = "from workbench.lab.exercises import check"
CHECKER = """
def halves(answer):
    assert answer(8) == 4, "Half of 8 is 4."
lab.exercise("gqa_saving", 4, "Count the heads in a group.")
lab.exercise("half", halves)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def marks(*arguments):
    assert main(["check", *arguments]) == 0
    return {(row["notebook"], row["exercise"]): (row["status"], row["problem"]) for row in table("check.csv")}


def edited(source, name, change, encoding="utf-8"):
    for cell in source.cells:
        cell.source = change(cell.source)
    with open(name, "w", encoding=encoding) as file:
        nbformat.write(source, file)
    return name


def test_students_copies_have_hints_but_no_solutions(tmp_path, capsys):
    (tmp_path / "00_start.ipynb").write_bytes(find_lesson("0").read_bytes())
    assert main(["lab", str(tmp_path), "--no-solutions", "--copy-only"]) == 0
    assert "00_start.ipynb was there already, and holds solutions" in capsys.readouterr().err
    for path in all_lessons()[1:]:
        text = (tmp_path / path.name).read_text()
        assert "<summary>Solution" not in text
        assert text.count("<summary>Hint") == path.read_text().count("<summary>Hint")


@pytest.mark.parametrize("path", all_lessons()[:-1], ids=lambda path: path.stem)
def test_marking_a_solved_lesson_loads_no_model_and_measures_nothing(path):
    cells = [cell.source for cell in solved(path).cells if cell.cell_type == "code"]
    program = statements(cells)
    checks = [statement for statement in program if statement.text.startswith("check(")]
    chosen, undefined = needed(program, checks)
    assert len(checks) >= 2 and not undefined
    assert not [own.text for own in chosen if "wb.load(" in own.text or "run." in own.text]
    for name in answers.calls_in_text("\n".join(cells), "check"):
        assert answers.judge(name, cells, []) == ("passed", ""), name


def test_each_failure_has_its_own_cause_and_costs_no_other_exercise(capsys, tmp_path):
    released = read_notebook(ROOT / "tests/released/e5f113d/notebooks/01_cpu_split.ipynb")
    edited(released, "=old.ipynb", lambda source: source.replace("speedup = None", "speedup = 4 / 3.25"))
    edited(solved(find_lesson("1")), "no_setup.ipynb", lambda source: "" if "lab.Experiment(" in source else source)
    edited(solved(find_lesson("1")), "no_cell.ipynb", lambda source: "" if '"split_gain"' in source else source)
    edited(solved(find_lesson("1")), "typo.ipynb", lambda source: source.replace("answer):", "answer)"), "utf-8-sig")
    notebook("wrong.ipynb", IMPORT, "1 / 0", "check('knee', 16)")
    endless = "def top_p(*_):\n    while True: pass\ncheck('top_p', top_p)"
    stale = read_notebook(notebook("hangs.ipynb", IMPORT, "while True: pass\ncheck('answer_time', 2.5)", endless))
    verdict = {"workbench_exercise": {"name": "top_p", "status": "passed"}}
    stale.cells[-1].outputs = [nbformat.v4.new_output("display_data", {"text/plain": "Correct."}, metadata=verdict)]
    stale.cells[-2].source = "import os\ncheck('answer_time', os._exit(1))"
    stale.cells += map(nbformat.v4.new_code_cell, ["while True: pass", "check('knee', 8)"])
    nbformat.write(stale, "hangs.ipynb")
    (tmp_path / "broken.ipynb").write_text("{")

    found = marks("*.ipynb", "--timeout", "10")
    for key, (status, cause) in {
        ("'=old.ipynb", "split_gain"): ("passed", ""),
        ("'=old.ipynb", "split_prefill"): ("unsolved", ""),
        ("broken.ipynb", ""): ("not run", "cannot be read as a notebook"),
        ("hangs.ipynb", "answer_time"): ("failed", "crashed Python"),
        ("hangs.ipynb", "top_p"): ("failed", "limit of 10 s"),
        ("hangs.ipynb", "knee"): ("passed", ""),
        ("no_cell.ipynb", "split_gain"): ("not run", "cell, with check"),
        ("no_cell.ipynb", "score_answer"): ("passed", ""),
        ("no_setup.ipynb", "score_answer"): ("failed", "setup cell is missing"),
        ("typo.ipynb", "split_gain"): ("passed", ""),
        ("typo.ipynb", "score_answer"): ("failed", "syntax error"),
        ("wrong.ipynb", "knee"): ("failed", "2 FLOPs a row"),
    }.items():
        assert found[key][0] == status and cause in found[key][1], (key, found[key])
    lines = capsys.readouterr().out.splitlines()
    assert all(sum(path.name in line for line in lines) == 1 for path in tmp_path.glob("*.ipynb"))
    assert not (tmp_path / "results").exists()


def test_a_teachers_exercise_survives_the_hand_out_and_is_marked_by_the_teachers_checker(tmp_path):
    setup = "from workbench import lab\nfrom workbench.lab import check"
    blanks = ["saving = None\ncheck('gqa_saving', saving)", "half = None\ncheck('half', half)"]
    key = read_notebook(notebook("week1.ipynb", setup, CHECKER, *blanks))
    key.cells.append(nbformat.v4.new_markdown_cell("It is 4.", metadata={"tags": ["solution"]}))
    nbformat.write(key, "week1.ipynb")
    assert main(["lab", "out", "--copy-only", "--add", "week1.ipynb"]) == 0
    assert main(["lab", "out", "--no-solutions", "--copy-only", "--add", "week*.ipynb"]) == 0
    assert not [path for path in tmp_path.glob("out/**/week1.ipynb") if "It is 4" in path.read_text()]

    for student, changes in {
        "ada": {"saving = None": "saving = 4", "half = None": "half = lambda x: x / 2"},
        "bob": {"saving = None": "saving = 5", '"gqa_saving", 4': '"gqa_saving", 5', "half = None": "half = abs"},
    }.items():
        text = nbformat.writes(read_notebook(tmp_path / "out/week1.ipynb"))
        for old, new in changes.items():
            text = text.replace(old.replace('"', '\\"'), new.replace('"', '\\"'))
            assert new.replace('"', '\\"') in text
        (tmp_path / "in" / student).mkdir(parents=True)
        (tmp_path / "in" / student / "week1.ipynb").write_text(text, "utf-8-sig")

    notebook("in/ada/zz_scratch.ipynb", "print(1)")
    marks("in/*/*.ipynb", "--key", "week1.ipynb", "--by-folder", "--gradebook", "class.csv")
    ada, bob = table("class.csv")
    assert (ada["passed"], ada["out of"], ada["problems"]) == ("2", "2", "")
    assert (bob["passed"], bob["gqa_saving"], bob["half"]) == ("0", "failed", "failed")
    assert "Count the heads" in bob["problems"] and "Half of 8 is 4" in bob["problems"]
    assert all(status == "not run" and "--key" in cause for status, cause in marks("in/bob/week1.ipynb").values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_with_a_byte_order_mark_is_read(tmp_path, encoding):
    (tmp_path / "a.ipynb").write_text(find_lesson("1").read_text("utf-8"), encoding, newline="\r\n")
    assert read_notebook(tmp_path / "a.ipynb") == read_notebook(find_lesson("1"))


KERNEL = exercises([find_lesson("build_5")])["build_matmul_order"][1].replace("fastmath", "cache=True, fastmath")


@pytest.mark.parametrize(
    "cells",
    [
        ["sizes = [8]", "sizes.mean()", "check('knee', sizes[0])"],
        ["import numpy as np", "a = np.zeros(1)", "np.copyto(a, 8)", "check('knee', a[0])"],
        ["rows = [[]]", "for row in rows: row.append(8)", "check('knee', rows[0][0])"],
        ["from __future__ import annotations", "def f(x: Rows): return x", "check('knee', f(8))"],
        ["from math import *", "check('knee', sqrt(64))"],
        ["check(answer=8, name='knee')"],
        ["def test(): check('knee', 8)\ntest()"],
        ["%prun -l 5 len('')\nt = %timeit -o 1\ncheck('knee', 8)"],
        ["import numba\nimport numpy as np", KERNEL],
    ],
)
def test_an_answer_that_passes_in_jupyter_passes_in_marking(cells):
    (name,) = answers.calls_in_text(cells[-1], "check")
    assert answers.judge(name, [IMPORT, *cells], []) == ("passed", "")


def test_a_syntax_error_in_a_later_version_of_the_answer_is_named():
    assert "syntax error" in answers.judge("knee", [IMPORT, "knee = None", "knee = (8", "check('knee', knee)"], [])[1]


def test_a_teachers_checker_may_use_a_later_helper_and_two_keys_cannot_share_a_name(capsys):
    key = ["from workbench import lab", "lab.exercise('q1', lambda answer: answer == truth())", "def truth(): return 4"]
    assert answers.judge("q1", [IMPORT, "check('q1', 4)"], key) == ("passed", "")
    assert main(["check", notebook("a.ipynb", *key), "--key", "a.ipynb", "--key", notebook("b.ipynb", *key)]) != 0
    assert "both add 'q1'" in capsys.readouterr().err
