import csv

import nbformat
import pytest

from tests.support import notebook
from workbench.cli import main
from workbench.run.notebooks import all_lessons, find_lesson, read_notebook

IMPORT = "from workbench.lab.exercises import check"


def test_students_copies_have_hints_but_no_solutions(tmp_path, capsys):
    (tmp_path / "00_start.ipynb").write_bytes(find_lesson("0").read_bytes())
    assert main(["lab", str(tmp_path), "--no-solutions", "--copy-only"]) == 0
    assert "00_start.ipynb was there already, and holds solutions" in capsys.readouterr().err
    for path in all_lessons()[1:]:
        text = (tmp_path / path.name).read_text()
        assert "<summary>Solution" not in text and text.count("<summary>Hint") == path.read_text().count(
            "<summary>Hint"
        )


def test_handed_in_notebooks_are_marked_whatever_they_do(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real = read_notebook(find_lesson("1"))
    for cell in real.cells:
        cell.source = cell.source.replace("speedup = None", "speedup = 4 / 3.25").replace(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "synth:tiny"
        )
    nbformat.write(real, "=real.ipynb")
    notebook("wrong.ipynb", IMPORT, "1 / 0", "check('knee', 16)")
    notebook("hangs.ipynb", IMPORT, "check('answer_time', 2.5)", "while True: pass", "check('greedy_loop', None)")
    stale = read_notebook("hangs.ipynb")
    verdict = {"workbench_exercise": {"name": "greedy_loop", "status": "passed"}}
    stale.cells[-1].outputs = [nbformat.v4.new_output("display_data", {"text/plain": "Correct."}, metadata=verdict)]
    nbformat.write(stale, "hangs.ipynb")
    (tmp_path / "broken.ipynb").write_text("{")

    assert main(["check", "hangs.ipynb", "--timeout", "12", "-o", "first.csv"]) == 0
    assert main(["check", "=real.ipynb", "wrong.ipynb", "broken.ipynb"]) == 0
    marks = [
        row for name in ("first.csv", "check.csv") for row in csv.DictReader((tmp_path / name).read_text().splitlines())
    ]
    assert [(m["notebook"], m["exercise"], m["status"]) for m in marks] == [
        ("hangs.ipynb", "answer_time", "passed"),
        ("hangs.ipynb", "greedy_loop", "not run"),
        ("'=real.ipynb", "split_gain", "passed"),
        ("'=real.ipynb", "split_prefill", "unsolved"),
        ("wrong.ipynb", "knee", "failed"),
        ("wrong.ipynb", "chunked_prefill", "not run"),
        ("broken.ipynb", "", "not run"),
    ]
    assert "limit of 12 s" in marks[0]["problem"] and not marks[2]["problem"] and "1 / 0" in marks[4]["problem"]
    assert "split_gain" in capsys.readouterr().out and not (tmp_path / "results").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_with_a_byte_order_mark_is_read(tmp_path, encoding):
    (tmp_path / "a.ipynb").write_text(find_lesson("1").read_text("utf-8"), encoding, newline="\r\n")
    assert read_notebook(tmp_path / "a.ipynb") == read_notebook(find_lesson("1"))
