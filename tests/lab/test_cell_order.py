"""Cells in the orders that readers run them in. What is saved must be what the notebook now shows."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.support import ROOT
from workbench.course.lessons import find_lesson, read_notebook

PARAMETERS = "size = 8\nsizes = [1, 2]\nwindow = 64\nthreads = None\nquick = False\noutput_dir = 'results'"
SETUP = """
from matplotlib.figure import Figure
from workbench import lab
run = lab.Experiment('e', output_dir, quick=quick)
size = run.size('size', size, 2)
sizes = run.sizes('sizes', sizes, [1])
engine = (size, window)
"""
MEASURE = "rates = run.record('m', 1, arm='old', size=engine[0], threads=3)"
FINISH = "run.finish(f'At {size}: {len(rates)}.')"


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """Runs cells in an IPython of this process, and returns their errors. A keyword is a cell's id in JupyterLab."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(*sources, **by_id):
        pairs = [*((None, source) for source in sources), *by_id.items()]
        results = [shell.run_cell(source, store_history=True, cell_id=cell) for cell, source in pairs]
        errors = [result.error_in_exec or result.error_before_exec for result in results]
        assert all(isinstance(error, wb.WorkbenchError | None) for error in errors), errors
        return " ".join(str(error) for error in errors if error)

    run.shell = shell
    yield run
    InteractiveShell.clear_instance()


def saved(name="e"):
    return json.loads(Path(f"results/{name}.json").read_text())


def arms(name="e"):
    return [row["arm"] for row in saved(name)["rows"]]


def charts():
    return sorted(path.stem for path in Path("results").glob("*.png"))


def test_run_all_again_leaves_nothing_of_replaced_code(cells):
    for name in ("old", "new"):
        work = MEASURE.replace("old", name) + f"\nrun.show('{name}', Figure((1, 1)))"
        assert not cells(PARAMETERS, SETUP, work, FINISH)
        assert (arms(), charts(), saved()["takeaway"]) == ([name], [f"e-{name}"], "At 8: 1.")
    assert {path.name for path in Path("results").glob("earlier/*/*")} == {"e.json", "e.csv", "e-old.png", "e-old.svg"}


def test_a_cell_that_runs_again_replaces_what_it_kept_and_what_came_of_that(cells):
    first = MEASURE + "\nrun.show('old', Figure((1, 1)))\nabout = {'n': 1}"
    derive = "gain = run.keep('gain', rates)"
    finish = "run.finish(f'{len(gain)}')"
    assert not cells(PARAMETERS, SETUP, a=first, b=derive, c="run.record('other', 1, arm='apart', **about)", d=finish)
    assert not cells(a=MEASURE.replace("old", "new"))
    assert (arms(), charts(), saved()["takeaway"]) == (["apart", "new"], [], None)
    assert "`gain` was computed from results that have since been replaced" in cells(d=finish)
    assert not cells(b=derive, c="pass", d=finish)
    assert arms() == ["new", "new"] and wb.read_results("results/e.csv")["experiment"].tolist() == ["m", "gain"]
    kept = [json.loads(path.read_text()) for path in Path("results").glob("earlier/*/e.json")]
    assert [len(results["rows"]) for results in kept if results["takeaway"]] == [3]


def test_a_deleted_cell_takes_its_rows_along(cells):
    assert not cells(PARAMETERS, SETUP, a=MEASURE, b="run.record('other', 1, arm='gone')")
    cells.shell.parent_header = {"metadata": {"deletedCells": ["b"]}}
    assert not cells(FINISH) and arms() == ["old"]


def test_run_all_into_another_folder_leaves_the_first_alone(cells):
    for folder in ("results", "other"):
        assert not cells(p=PARAMETERS.replace("results", folder), s=SETUP, m=MEASURE, f=FINISH)
    assert arms() == ["old"] and saved()["takeaway"] and not Path("results/earlier").exists()


def test_the_takeaway_of_an_experiment_that_started_afresh_needs_its_measurements(cells):
    assert not cells(PARAMETERS, SETUP, MEASURE + "\ncount = len(rates)", FINISH, SETUP)
    assert "`rates`" in cells(FINISH) and "`count`" in cells("run.finish(str(count))")
    assert arms() == ["old"] and saved()["takeaway"]


@pytest.mark.parametrize("quick", ["False", "True"])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("size *= 4", "size"),
        ("size = 5\nprint(size)", "size"),
        ("%%time\nsize, other = 5, 6", "size"),
        ("def grow():\n    global size\n    size += 1\ngrow()", "size"),
        ("sizes.append(9)", "sizes"),
        ("window *= 4", "window"),
        ("threads = 1", "threads"),
        (PARAMETERS.replace("8", "max(3, 4)"), "size"),
    ],
)
def test_a_parameter_cannot_be_reassigned(cells, quick, change, name):
    parameters = PARAMETERS.replace("False", quick)
    assert not cells(parameters, SETUP, MEASURE)
    before = saved()
    assert name in cells(change, FINISH) + cells(f"{change}\n{FINISH}")
    assert saved() == before
    assert not cells(parameters, SETUP, MEASURE, FINISH)


def test_a_checked_size_is_fixed_from_its_check_on(cells):
    assert "size cannot become 1" in cells(PARAMETERS, SETUP, MEASURE, "size = run.size('size', 1, 2)")
    assert "size is now 32, but this experiment runs with 8" in cells(PARAMETERS, SETUP + "size *= 4", MEASURE)


def test_saved_parameters_are_those_that_ran(cells):
    others = "\nmodel = 'a.gguf'\nshape = (1, 2)"
    setup = "window = window // 2\n" + SETUP + "model = object()"
    assert not cells(PARAMETERS.replace("False", "True") + others, setup, "shape = (3, 4)", MEASURE, FINISH)
    assert saved()["parameters"] == {
        "size": 2,
        "sizes": [1],
        "window": 32,
        "threads": 3,
        "quick": True,
        "repeats": 2,
        "model": "a.gguf",
        "shape": [3, 4],
    }
    assert not cells("size = 1", SETUP, MEASURE, FINISH) and saved()["parameters"]["size"] == 1


def test_a_loop_over_a_parameter_leaves_it_as_it_was(cells):
    loop = "for size in (1, 2):\n    for window in (3, 4): run.record('b', len(engine), size=size, window=window)"
    assert not cells(PARAMETERS, SETUP, loop, MEASURE, FINISH)
    assert (saved()["takeaway"], saved()["parameters"]["window"], len(arms())) == ("At 8: 1.", 64, 5)
    assert not cells("for window in (5, 6): lab.Experiment(f'w{window}', output_dir).record('m', 1)")
    assert [saved(name)["parameters"]["window"] for name in ("w5", "w6")] == [5, 6]


def test_rows_name_a_looped_parameter_only_inside_the_loop(cells):
    loop = (
        "\nfor window in (16, 64):\n    run.record('in', 1)\n    run.record('own', 1, window=0)\nrun.record('out', 1)"
    )
    assert not cells(PARAMETERS, SETUP, loop, "for sizes in ([3],): run.record('list', 1)")
    rows = wb.read_results("results/e.csv").fillna({"window": -1})
    assert rows["window"].tolist() == [16, 64, 0, -1, -1] and rows["sizes"].iloc[-1] == "[3]"


@pytest.mark.parametrize("header", ["", "# Parameters\n"])
@pytest.mark.parametrize("instead", [{}, {"span": 8}])
def test_a_parameter_or_size_that_is_gone_is_an_ordinary_variable(cells, header, instead):
    setup = "from workbench import lab\nrun = lab.Experiment('e', output_dir)"
    assert not cells(
        header + "window = 64\noutput_dir = 'results'", setup + "\nn = run.size('n', 4, 2)", "span = window"
    )
    parameters = header + "span = 8\n" * len(instead) + "output_dir = 'results'"
    work = ["window = n = 1\nrun.record('a', 1)", "made = n + window", "window = n = 2\nrun.record('b', made)"]
    assert not cells(parameters, setup, *work, *(f"run.record('c', {name})" for name in instead))
    assert saved()["parameters"] == {"repeats": 5, "quick": False} | instead


@pytest.mark.parametrize(
    "folder", ["Path('results')", "f'{Path()}/results'", "'results'\noutput_dir = Path(output_dir)"]
)
@pytest.mark.parametrize("later", ["output_dir = Path(output_dir)\nx = 1", "output_dir = './results'"])
def test_any_code_may_set_the_folder(cells, folder, later):
    parameters = "from pathlib import Path\n" + PARAMETERS.replace("'results'", folder)
    assert not cells(parameters, later, SETUP, MEASURE) and saved()["parameters"]["window"] == 64
    assert "window is now 8" in cells(parameters.replace("64", "8"), FINISH)


def test_what_came_of_a_fetched_frame_goes_with_its_rows(cells):
    derive = "run.keep('gain', run.frame({}))\nrun.show('gain', Figure((1, 1)))"
    other = "run.record('other', 1, arm='apart')"
    assert not cells(PARAMETERS, SETUP, a=MEASURE, b=derive.format(""), c="count = len(run.frame())")
    assert not cells(a=MEASURE.replace("old", "new"))
    assert (arms(), charts()) == (["new"], []) and "`count`" in cells("run.finish(str(count))")
    assert not cells(o=other, b=derive.format("'m'")) and not cells(o=other)
    assert (arms(), charts()) == (["new", "new", "apart"], ["e-gain"])
    assert "The names with rows: m, gain, other." in cells("run.frame('n')")
    assert "`count`" in cells("count = len(run.frame())", SETUP, "run.finish(str(count))")


def test_a_function_may_use_a_variable_of_a_later_cell(cells):
    for _ in range(2):
        assert not cells(PARAMETERS, SETUP, "def count(): return len(rates)", MEASURE, "run.finish(str(count()))")


def test_a_parameters_cell_may_begin_with_the_comment_that_papermill_writes(cells):
    own = "# Parameters\n" + PARAMETERS.replace("False", "True")
    assert not cells(own, own, SETUP, MEASURE) and saved()["parameters"]["size"] == 2
    assert not cells(own[13:], "# Parameters\nsize = 9", SETUP, MEASURE) and saved()["parameters"]["size"] == 9


def test_ordinary_work_raises_no_alarm(cells):
    work = ["other = 1", "other = 2", "%time run.record('c', other)", "run.record('d', 1, arm=str(other))"]
    second = "lab.Experiment('second', output_dir).size('size', 5, 5)"
    assert not cells(PARAMETERS, SETUP, MEASURE, *work, second, "other = 3", work[-1], PARAMETERS, FINISH)
    assert arms() == ["old", "", "2", "3"]


@pytest.mark.parametrize("before_the_first_experiment", [False, True])
def test_a_value_from_an_earlier_parameter_is_named(cells, before_the_first_experiment):
    made = ["%%time\nhalf = window // 2", "made = half"]
    start = [PARAMETERS, *made] if before_the_first_experiment else [PARAMETERS, SETUP, *made]
    errors = cells(*start, PARAMETERS.replace("64", "32"), SETUP, "run.record('m', made)")
    assert "`made` was computed before window changed" in errors
    assert not cells(*made, "run.record('m', made)") and saved()["rows"][0]["samples"] == [16]


def test_a_prompt_file_that_grew_outdates_what_was_measured(cells):
    setup = SETUP.replace("size, 2)", "size, 2, own={})")
    assert "`made`" in cells(PARAMETERS, setup.format(5), "made = size", setup.format(9), "run.record('m', made)")


@pytest.mark.slow
def test_lesson_00_never_labels_an_old_measurement_with_a_new_size(cells):
    code = [cell for cell in read_notebook(find_lesson("00")).cells[2:] if cell.cell_type == "code"]
    parameters, setup, *rest = (c.source for c in code if not {"picture", "exercise"} & {*c.metadata.get("tags", [])})
    parameters += "\nmodel = 'synth:tiny'\nprompt_tokens = 40\nprompt_lengths = [4, 8]\ngenerated_tokens = 4"
    assert not cells(parameters, setup, *rest)
    assert "prompt_tokens is now 160" in cells("prompt_tokens *= 4", rest[-1])
    assert "before prompt_tokens changed" in cells(setup, rest[-1])
    assert saved("00_start")["parameters"]["prompt_tokens"] == 40 and "40" in saved("00_start")["takeaway"]


@pytest.mark.slow
def test_the_walkthrough_runs_twice_in_the_notebook_that_new_writes(cells):
    template = read_notebook(ROOT / "notebooks/templates/experiment.ipynb")
    (parameters,) = (cell.source for cell in template.cells if "parameters" in cell.metadata.get("tags", []))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/experiments.md").read_text("utf-8"), re.DOTALL)
    steps = {f"step{n}": block.replace("wb.load()", "wb.load('synth:tiny')") for n, block in enumerate(blocks)}
    for _ in range(2):
        assert not cells(parameters, **steps)
        assert len(arms("sinks")) == 11 and charts() == ["sinks-attention", "sinks-perplexity"]
    assert not cells(step3=steps["step3"], step4=steps["step4"]) and len(arms("sinks")) == 11
