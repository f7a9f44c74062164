"""The parts of the site that need no run. `tests/course/test_course.py` builds and browses the whole."""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import nbformat
import pytest

from tests.support import ROOT
from workbench.book import executed, race
from workbench.book.contents import course_parts, manual_part
from workbench.book.repository import Repository
from workbench.cli import main
from workbench.course.lessons import all_lessons, find_lesson, read_notebook
from workbench.lab.drawing.style import SVG_KEY
from workbench.results.format import Results, write_json
from workbench.run.report import typeset


def test_the_readmes_animation_is_the_recording():
    recorded = race.recording()
    svg = (ROOT / "docs/images/race.svg").read_text("utf-8")
    assert svg == race.animation(recorded) and recorded["machine"] in svg
    naive, batched = recorded["lanes"].values()
    assert "".join(step["text"] for step in naive) == "".join(step["text"] for step in batched) != ""
    for steps, count in ((naive, recorded["prompt_tokens"]), (batched, 1)):
        rows = [step["prompt_tokens"] for step in steps if step["prompt_tokens"]]
        assert (len(rows), sum(rows)) == (count, recorded["prompt_tokens"])
    squares = [rect for rect in ElementTree.fromstring(svg).iter() if rect.tag.endswith("rect") and rect.get("class")]
    assert len(squares) == 2 * recorded["prompt_tokens"]


def test_the_sidebar_has_every_lesson_and_every_page_of_the_manual_once():
    lessons = [executed.Lesson(path.stem, read_notebook(path), None) for path in all_lessons()]
    parts = course_parts((ROOT / "notebooks/README.md").read_text("utf-8"), lessons)
    parts.append(manual_part((ROOT / "README.md").read_text("utf-8")))
    listed = [path for part in parts for _, path in part.pages]
    for path in [*all_lessons(), *ROOT.glob("docs/*.md")]:
        assert listed.count(path.relative_to(ROOT).as_posix()) == 1, path
    assert all(sum("lead" in executed.tags(cell) for cell in own.notebook.cells) == 1 for own in lessons)


@pytest.mark.parametrize("typed", ["https://github.com/o/r", " https://github.com/o/r.git", "https://github.com/o/r/"])
def test_with_an_address_the_colab_cell_installs_from_it_without_asking(typed, monkeypatch):
    cell = Repository.at(typed).with_address(read_notebook(find_lesson("0")).cells[1].source)
    commands = []
    monkeypatch.setitem(sys.modules, "google.colab", object())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", lambda pip, **_: commands.append(pip) or subprocess.CompletedProcess(pip, 0))
    exec(cell, {"input": None})
    assert commands[0][-2:] == ["install", "git+https://github.com/o/r"]


def test_only_github_has_links_to_colab():
    assert Repository.at("https://gitlab.com/group/sub/r").colab("n.ipynb") is None


@pytest.mark.parametrize(
    "typed",
    ["o/r", "git@github.com:o/r.git", "https://me:secret@github.com/o/r", 'https://h/o/r"+x', "https://github.com/o"],
)
def test_another_address_is_refused_before_any_lesson_runs(typed, tmp_path, capsys):
    assert main(["site", "--repository", typed, "-o", str(tmp_path / "site")]) == 1
    said = capsys.readouterr().err
    assert "--repository" in said and "secret" not in said and not (tmp_path / "site").exists()


def test_a_folder_without_a_run_cannot_be_reused(tmp_path, capsys):
    assert main(["site", "--reuse", str(tmp_path), "-o", str(tmp_path / "site")]) == 1
    assert "holds no executed lesson" in capsys.readouterr().err


CHANGES = {
    "prose": lambda ran: ran.cells[0].update(source="Older words"),
    "code": lambda ran: ran.cells[3].update(source="older = 1"),
    "parameter": lambda ran: ran.metadata.update(papermill={"parameters": {"model": "synth:tiny"}}),
    "failure": lambda ran: ran.metadata.update(workbench={"failure": "in cell 3"}),
    "no SVG": lambda ran: ran.cells[5].outputs[0].metadata.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_is_reused_only_if_nothing_but_prose_differs(change, tmp_path, monkeypatch):
    path = find_lesson("1")
    ran = read_notebook(path)
    ran.cells[5].outputs = [nbformat.v4.new_output("display_data", {"image/png": ""}, metadata={SVG_KEY: "<svg/>"})]
    CHANGES[change](ran)
    write_json(tmp_path / path.stem / f"{path.stem}.json", Results(path.stem, "", {}, {}, takeaway="Done."))
    nbformat.write(ran, tmp_path / path.stem / path.name)
    monkeypatch.setattr(executed, "all_lessons", lambda: [path])
    monkeypatch.setattr(executed, "_execute", lambda *_: "executed")
    (lesson,) = executed.executed_lessons(tmp_path / "new", [tmp_path], True, 1)
    if change == "prose":
        assert lesson.notebook.cells[0].source.startswith("# Phase 1") and lesson.notebook.cells[5].outputs
    else:
        assert lesson == "executed"


def test_formulas_become_mathml_and_other_dollar_signs_stay():
    assert "<mfrac>" in typeset("So:\n\n$$\\frac{a}{b}$$\n")
    for text in ("It costs $$ or $5.", "$$\\left( a^$$"):
        assert typeset(text) == text
    for path in all_lessons():
        assert not any("$$" in typeset(cell.source) for cell in read_notebook(path).cells), path


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", ROOT / ".github/workflows/ci.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a CUDA build on PyPI")
@pytest.mark.parametrize("has_driver", [False, True])
def test_make_takes_the_cpu_build_of_torch_unless_there_is_an_nvidia_driver(has_driver, tmp_path):
    for name in ("uname", "sh"):
        (tmp_path / name).symlink_to(shutil.which(name))
    if has_driver:
        (tmp_path / "nvidia-smi").touch(0o755)
    command = [shutil.which("make"), "--dry-run", "--always-make", "lab"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert ("whl/cpu torch" in done.stdout) != has_driver and "-e '.[dev,site]'" in done.stdout
