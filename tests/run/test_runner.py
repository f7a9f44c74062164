"""`workbench run` on small notebooks that go wrong in the ways that real ones do."""

import json
import re
import shlex
from pathlib import Path

import nbformat
import pytest

from tests.support import KEEP_A_ROW, notebook, python
from workbench.cli import main
from workbench.course.lessons import find_lesson, read_notebook
from workbench.outputs import locked
from workbench.run import lesson_runs

FAULTS = {
    "plain": ("1 / 0", "ZeroDivisionError"),
    "interact": ("import ipywidgets as w; w.interact(lambda x: 1 / x, x=0);", "ZeroDivisionError"),
    "output": ("import ipywidgets as w\nwith w.Output(): 1 / 0", "ZeroDivisionError"),
    "button": ("import ipywidgets as w; b = w.Button(); b.on_click(lambda _: 1 / 0); b.click()", "ZeroDivisionError"),
    "thread": (
        "import threading; t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()",
        "ZeroDivisionError",
    ),
    "control": (
        "from workbench.lab import controls as c; s = c.slider('x', [1, 0])\n"
        "c.live(lambda x: str(1 / x), x=s); s.value = 0",
        "ZeroDivisionError",
    ),
    "death": ("import os; os._exit(9)", "the kernel died"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_lesson_by_cell(tmp_path, capsys, fault):
    source, reason = FAULTS[fault]
    assert main(["run", notebook(tmp_path / "bad.ipynb", source, "pass"), "-o", str(tmp_path / "out")]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "FAILED" in line]
    assert line.startswith("bad: FAILED in cell [3]") and reason in line


@pytest.mark.slow
def test_a_hang_keeps_what_was_made_and_the_others_run(tmp_path, capsys):
    hangs = notebook(tmp_path / "hangs.ipynb", KEEP_A_ROW, "import time; time.sleep(999)")
    fine = notebook(tmp_path / "fine {x}.ipynb", "print('went' + ' on')")
    assert main(["run", hangs, fine, "--timeout", "15", "-o", str(tmp_path / "out")]) == 1
    assert "hangs: FAILED in cell [4] (import time; time.sleep(999)): it ran past" in capsys.readouterr().err
    assert "kept-arm" in (tmp_path / "out/results.csv").read_text()
    assert "kept-arm" in (tmp_path / "out/hangs/hangs.ipynb").read_text()
    assert "went on" in (tmp_path / "out/fine {x}/fine {x}.html").read_text()
    index = (tmp_path / "out/index.html").read_text()
    assert "hangs failed" in index and "<script>" not in index


@pytest.mark.usefixtures("without_kernels")
def test_a_lesson_that_cannot_be_saved_fails_by_name(tmp_path, capsys):
    blocks = notebook(tmp_path / "a.ipynb", "open(output_dir, 'w').close()")
    assert main(["run", blocks, notebook(tmp_path / "b.ipynb", "pass"), "-o", str(tmp_path / "out")]) == 1
    report = capsys.readouterr().err
    assert "a: FAILED while saving: Cannot write" in report and "b: done" in report


@pytest.mark.slow
def test_parameters_arrive_typed_in_our_own_kernel(tmp_path, monkeypatch):
    foreign = tmp_path / "jupyter/kernels/python3"
    foreign.mkdir(parents=True)
    (foreign / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    text = '1,2 "é" \\n {x} $HOME 🙂'
    path = notebook(
        tmp_path / "a.ipynb",
        f"assert (a, b, c, text, count, quick) == ([1, 8, 32], [1, 8], [4], {text!r}, 2, True)",
        parameters="a = [1]\nb = [1]\nc = [1]\ntext = ''\ncount = None\nquick = False",
    )
    other = notebook(
        tmp_path / "b.ipynb",
        "assert 'a' not in dir() and (shape, table) == ((3, 4), {1: [(5,)], (2, 3): {'x'}})",
        parameters="shape = (1, 2)\ntable = {}",
    )
    values = {"a": "1,8,32", "b": "[1, 8]", "c": "4", "text": text, "count": "2"}
    values |= {"shape": "(3,4)", "table": "{1: [(5,)], (2, 3): {'x'}}"}
    flags = [word for name, value in values.items() for word in ("-p", name, value)]
    assert main(["run", path, other, "--quick", *flags, "-o", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["3", "-p", "batchsizes", "1"], "Did you mean batch_sizes? The valid names: batch_size,"),
        (["0", "-p", "batch_sizes", "1"], "no parameter 'batch_sizes'"),
        (["0", "-p", "output_dir", "x"], "with -o"),
        (["0", "--timeout", "0"], "--timeout"),
        (["99"], "The lessons: 00_start"),
    ],
)
def test_bad_arguments_stop_before_anything_is_written(tmp_path, capsys, arguments, cause):
    assert main(["run", *arguments, "-o", str(tmp_path / "out")]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_derived_parameter_is_refused(tmp_path, capsys):
    assert main(["run", notebook(tmp_path / "a.ipynb", parameters="a = 1\nb = 2 * a"), "-o", str(tmp_path)]) == 1
    assert "only plain values" in capsys.readouterr().err


@pytest.mark.slow
def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    done = python("-m", "papermill", find_lesson("1"), "out.ipynb", "-p", "repeat", "1", cwd=tmp_path, check=False)
    assert done.returncode != 0 and "Did you mean repeats?" in done.stderr


@pytest.mark.usefixtures("without_kernels")
def test_a_folder_used_again_shows_only_the_new_run_and_loses_nothing(tmp_path):
    out, first = tmp_path / "out", notebook(tmp_path / "first.ipynb", KEEP_A_ROW)
    assert main(["run", first, "-o", str(out)]) == 0
    (out / "notes.txt").write_text("mine")
    assert main(["run", notebook(tmp_path / "first.ipynb", "1 / 0"), "-o", str(out)]) == 1
    assert "kept" not in (out / "index.html").read_text() + (out / "results.csv").read_text()
    assert len(list(out.glob("earlier/*/first/kept.json"))) == 1
    assert (out / "notes.txt").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tmp_path, capsys):
    with locked(tmp_path):
        assert main(["run", "0", "-o", str(tmp_path)]) == 1
    assert "Another run" in capsys.readouterr().err


@pytest.mark.usefixtures("without_kernels")
def test_a_page_that_the_lesson_itself_wrote_is_kept(tmp_path):
    cell = "import pathlib; pathlib.Path(output_dir).mkdir(); pathlib.Path(output_dir, 'a.html').write_text('mine')"
    assert main(["run", notebook(tmp_path / "a.ipynb", cell), "-o", str(tmp_path / "out")]) == 0
    assert [path.read_text() for path in tmp_path.glob("out/a/earlier/*/a.html")] == ["mine"]


def dead_links(folder):
    pages = [page for page in folder.rglob("*.html") if "earlier" not in page.parts]
    links = [(page, link) for page in pages for link in re.findall('href="([^"#]+)', page.read_text())]
    return [link for page, link in links if not (page.parent / link).exists()]


@pytest.mark.usefixtures("without_kernels")
def test_the_rest_of_an_interrupted_run_joins_its_report(tmp_path, monkeypatch, capsys):
    out = tmp_path / "it's out"
    own = {"00_start": "first = 1", "01_cpu_split": "text = ''", "c": ""}
    cells = {"01_cpu_split": KEEP_A_ROW + "assert text == '$a; b'"}
    paths = [
        notebook(tmp_path / f"{name}.ipynb", cells.get(name, KEEP_A_ROW), parameters=f"output_dir = ''\n{line}")
        for name, line in own.items()
    ]
    first = read_notebook(Path(paths[0]))
    first.cells.append(nbformat.v4.new_markdown_cell("[Next](01_cpu_split.ipynb)"))
    nbformat.write(first, paths[0])
    execute = lesson_runs.execute

    def interrupted(path, *arguments):
        if path.stem == "01_cpu_split":
            raise KeyboardInterrupt
        return execute(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(lesson_runs, "execute", interrupted)
        assert main(["run", *paths, "-p", "first", "2", "-p", "text", "$a; b", "-o", str(out)]) == 130
    assert "1 of 3" in (out / "index.html").read_text() and not dead_links(out)
    report, advice, _ = capsys.readouterr().err.splitlines()[-3:]
    assert report.endswith(str(out / "index.html"))
    assert main(shlex.split(advice.partition(": workbench ")[2])) == 0
    assert "00_start: running" not in capsys.readouterr().err
    index = (out / "index.html").read_text()
    assert index.count("Read the lesson") == 3 and "not finished" not in index and not dead_links(out)
    assert "01_cpu_split.html" in (out / "00_start/00_start.html").read_text()
    assert (out / "results.csv").read_text().count("kept-arm") == 3


@pytest.mark.usefixtures("without_kernels")
def test_the_index_and_the_terminal_say_what_was_disturbed(tmp_path, capsys):
    cell = "from workbench import lab\nrun = lab.Experiment('e', output_dir)\nrun.record('m', 1, disturbed=True)"
    assert main(["run", notebook(tmp_path / "a.ipynb", cell, "run.finish('Done.')"), "-o", str(tmp_path / "out")]) == 0
    assert "a: Disturbed" in capsys.readouterr().err and "Disturbed" in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize("name", ["3", "03", "cpu_batching", "03_cpu_batching", "03_cpu_batching.ipynb"])
def test_a_lesson_has_several_names(name):
    assert find_lesson(name).name == "03_cpu_batching.ipynb"
