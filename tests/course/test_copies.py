import json
import shutil
from pathlib import Path

import nbformat
import pytest

import workbench as wb
from tests.hand_ins import write_notebook
from workbench.cli import main
from workbench.course import copies
from workbench.course.copies import copy_lessons
from workbench.course.lessons import all_lessons, course_pages, find_lesson, read_notebook
from workbench.outputs import locked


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


def test_a_releases_copies_are_refreshed_unless_edited(tmp_path, monkeypatch, capsys):
    old = [Path(shutil.copy(path, tmp_path)) for path in all_lessons()[:4]]
    for path in old:
        change(path, lambda cell: cell.update(source="older"))
    released = {path.name: copies.current_versions(path) for path in old}
    monkeypatch.setattr(copies, "released_versions", lambda: released)
    edited, ran, stripped, _ = old
    change(edited, lambda cell: cell.update(source=cell.source + "\n# mine"))
    change(ran, lambda cell: cell.outputs.append(nbformat.v4.new_output("stream", text="my output")))
    stripped.write_text(copies.as_copied(stripped, solutions=False), "utf-8")
    mine = edited.read_bytes()
    copy_lessons(tmp_path)
    assert edited.read_bytes() == mine and f"{edited} has your edits, and there is a newer" in capsys.readouterr().err
    assert stripped.read_text("utf-8") == copies.as_copied(all_lessons()[2], solutions=False)
    assert all(typed(tmp_path / path.name) == typed(path) for path in all_lessons()[1:4] if path.name != stripped.name)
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


def test_an_added_notebook_sets_an_edited_file_aside_and_takes_a_lessons_place(tmp_path):
    copy_lessons(folder := tmp_path / "lessons")
    change(copy := folder / all_lessons()[0].name, lambda cell: cell.update(source="mine"))
    copy_lessons(folder, added=[Path(write_notebook(tmp_path / copy.name, "the_teachers = 1"))])
    copy_lessons(folder)
    assert typed(copy) == ["the_teachers = 1"]
    assert ["mine" in typed(path) for path in folder.glob("earlier/*/*")] == [True]


def test_a_folder_is_locked_only_if_there_is_something_to_write(tmp_path):
    with locked(tmp_path), pytest.raises(wb.WorkbenchError, match="Another run"):
        copy_lessons(tmp_path)
    assert not list(tmp_path.iterdir())
    copy_lessons(tmp_path)
    with locked(tmp_path):
        copy_lessons(tmp_path)


def test_a_new_notebook_goes_where_the_lab_shows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "before"]) == main(["lab", "--copy-only"]) == main(["new", "after"]) == 0
    assert main(["new", "./here"]) == 0
    monkeypatch.chdir("lessons")
    assert main(["new", "inside"]) == 0
    monkeypatch.chdir(tmp_path)
    places = [find_lesson(name).parent for name in ("before", "here", "after", "inside")]
    assert places == [tmp_path, tmp_path, tmp_path / "lessons", tmp_path / "lessons"]


def test_in_a_checkout_a_new_notebook_goes_to_the_folder_that_the_lab_will_open(tmp_path, monkeypatch):
    shutil.copytree(all_lessons()[0].parent / "templates", tmp_path / "notebooks/templates")
    monkeypatch.setattr(copies, "shipped", lambda name: tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert main(["new", "idea"]) == 0 and (tmp_path / "lessons/idea.ipynb").exists()


@pytest.mark.slow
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
