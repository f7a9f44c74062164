import json
import shutil

import nbformat
import pytest

import workbench as wb
from tests.support import ROOT
from workbench.cli import main
from workbench.run import copies
from workbench.run.copies import copy_lessons
from workbench.run.notebooks import all_lessons, course_pages, read_notebook

RELEASED = sorted(ROOT.glob("tests/released/e5f113d/notebooks/*.ipynb"))


def typed(path):
    return [cell.source for cell in read_notebook(path).cells]


def change(path, edit):
    notebook = read_notebook(path)
    edit(next(cell for cell in notebook.cells if cell.cell_type == "code"))
    nbformat.write(notebook, path)


def test_only_missing_lessons_are_copied(tmp_path):
    (tmp_path / "00_start.ipynb").write_text("my work")
    copy_lessons(tmp_path)
    assert (tmp_path / "00_start.ipynb").read_text() == "my work"
    assert {path.name for path in tmp_path.glob("[!.]*")} == {path.name for path in [*all_lessons(), *course_pages()]}


def test_a_releases_copies_are_refreshed_unless_edited(tmp_path, capsys):
    edited, ran, stripped, *_ = [shutil.copy(path, tmp_path / path.name) for path in RELEASED]
    change(edited, lambda cell: cell.update(source=cell.source + "\n# mine"))
    change(ran, lambda cell: cell.outputs.append(nbformat.v4.new_output("stream", text="my output")))
    stripped.write_text(copies.as_copied(stripped, solutions=False))
    mine = edited.read_bytes()
    copy_lessons(tmp_path)
    assert edited.read_bytes() == mine and f"{edited} has your edits, and there is a newer" in capsys.readouterr().err
    assert stripped.read_text() == copies.as_copied(all_lessons()[2], solutions=False)
    assert all(typed(tmp_path / path.name) == typed(path) for path in all_lessons()[1:] if path.name != stripped.name)
    assert ["my output" in path.read_text() for path in tmp_path.glob("earlier/*/*")] == [True]


def test_a_later_version_refreshes_todays_copies(tmp_path, monkeypatch, capsys):
    copy_lessons(folder := tmp_path / "lessons")
    newer = [shutil.copy(path, tmp_path / path.name) for path in all_lessons()[:2]]
    change(folder / newer[0].name, lambda cell: cell.update(source="mine"))
    copy_lessons(folder)
    assert capsys.readouterr().err == ""  # edited, but of the current version
    for path in newer:
        change(path, lambda cell: cell.update(source="newer"))
    monkeypatch.setattr(copies, "all_lessons", lambda: newer)
    copy_lessons(folder)
    assert "mine" in typed(folder / newer[0].name) and "newer" in typed(folder / newer[1].name)
    assert "newer version" in capsys.readouterr().err


def test_a_new_notebook_works_under_run_sweep_and_compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("My own prompt, which is short.")
    flags = ["--quick", "-p", "model", "synth:tiny"]
    assert main(["new", "my idea"]) == 0
    assert main(["run", "my idea", *flags, "-p", "prompt_file", "p.txt"]) == 0
    results = json.loads((tmp_path / "results/my idea/my idea.json").read_text())
    assert results["takeaway"] and results["charts"]
    own = len(wb.load_tokenizer("synth:tiny").encode("My own prompt, which is short."))
    assert set(wb.read_results("results")["depth"]) == {own}
    assert main(["sweep", "my idea.ipynb", *flags, "--grid", "window=4,16", "--passes", "1"]) == 0
    assert "perplexity, windowed: lowest with window=" in capsys.readouterr().err
    frame = (
        wb.read_results("sweep").query("metric == 'perplexity'").pivot(index="window", columns="arm", values="median")
    )
    assert frame.index.tolist() == [4, 16] and frame.nunique().to_dict() == {"full": 1, "windowed": 2}
    assert main(["compare", "results", "sweep"]) == 0


@pytest.mark.parametrize(("name", "cause"), [("taken", "there already"), ('a"b', "cannot be"), ("", "cannot be")])
def test_new_replaces_nothing_and_refuses_a_bad_name(tmp_path, monkeypatch, capsys, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.ipynb").write_text("mine")
    assert main(["new", name]) == 1 and cause in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
