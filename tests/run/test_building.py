"""The track's notebooks, solved, in real kernels: work carries from stage to stage, up to the real model's text."""

import ast

import nbformat
import pytest
from nbclient import NotebookClient

import workbench as wb
from tests.solutions import solved
from workbench.lab.track.parts import STAGE_OF, STAGES
from workbench.results.format import read_file
from workbench.run.notebooks import find_lessons

NOTEBOOKS = find_lessons(["build"])
SETUP = "import numpy as np\nfrom workbench.lab import check, mine"


def outputs(folder, notebook, **options):
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}, **options).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def said(folder, *cells, **options):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in (SETUP, *cells)])
    shown = outputs(folder, notebook, **options)
    return "".join(output.get("text") or output.get("data", {}).get("text/html", "") for output in shown)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("track")


@pytest.fixture(scope="module")
def expected():
    engine = wb.Engine(wb.load(), context=16)
    return list(wb.Generation(engine, "The capital of France is", wb.SamplingParams(3)))


@pytest.fixture(scope="module")
def runs(folder):
    """Each stage's outputs. They run in order, in one folder."""
    found = []
    for path in NOTEBOOKS:
        notebook = solved(path)
        notebook.cells.append(nbformat.v4.new_code_cell("print(globals().get('written'))"))
        for cell in notebook.cells:
            cell.source = cell.source.replace("quick = False", "quick = True").replace("repeats = 3", "repeats = 1")
        found.append(outputs(folder, notebook))
    return found


@pytest.mark.parametrize("stage", range(1, len(STAGES) + 1))
def test_a_solved_stage_passes_builds_on_the_earlier_ones_and_writes_the_engines_tokens(folder, runs, expected, stage):
    shown = runs[stage - 1]
    verdicts = [output.get("metadata", {}).get("workbench_exercise") for output in shown]
    parts = [part for part in STAGE_OF if STAGE_OF[part] == stage]
    assert list(filter(None, verdicts)) == [{"name": f"build_{part}", "status": "passed"} for part in parts]
    assert all(f"Stage {earlier}: yours" in str(shown) for earlier in range(1, stage))
    results = read_file(folder / "results" / f"{NOTEBOOKS[stage - 1].stem}.json")
    assert ": yours" in results.takeaway and results.charts
    if stage > 1:
        written = ast.literal_eval(shown[-1].text)
        assert len(written) >= 2 and written == expected[: len(written)]


def test_the_last_chart_has_the_stages_beside_the_workbench(folder, runs):
    arms = {row.arm for row in read_file(folder / "results/build_8_serving.json").rows}
    assert {arm[0] for arm in arms if arm.endswith("(yours)")} == set("2345678") and "workbench" in arms


def test_a_part_carries_with_its_helpers_and_nothing_that_was_edited_is_lost(tmp_path):
    start = "mine.start(1, 'engine')\nHALF = 0.5\nunrelated = print('ran once')"
    helper = "def root(x):\n    return x**HALF"
    norm = "def own(x, gain, eps):\n    return gain * x / root(np.mean(x * x, -1, keepdims=True) + eps)"
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/norm.py").write_text("# my notes")
    (tmp_path / "engine/embed.py").write_text("def embed(:")
    first = said(tmp_path, start, helper, norm, "check('build_norm', own)", "check('build_norm', lambda *_: 0)")
    assert "Saved as norm.py" in first and "✗" in first
    assert [path.read_text() for path in tmp_path.glob("engine/earlier/*/norm.py")] == ["# my notes"]

    look = "print(mine.norm.__name__, mine.norm(np.full(2, 3.0), 2, 0), mine.whose(1))"
    second = said(tmp_path, "mine.start(2, 'engine')", look, "mine.start(2, 'engine', use_reference=True)", look)
    assert "own [2. 2.] partly yours" in second and "norm [2. 2.] reference" in second
    assert "embed.py does not give `embed` (SyntaxError" in second and "ran once" not in second


def test_only_code_that_passes_is_saved(tmp_path):
    norm = "def norm(x: Rows, gain, eps):\n    return gain * x / root(np.mean(x * x, -1, keepdims=True) + eps)"
    cells = ["from __future__ import annotations", "mine.start(1, 'engine')\nroot = np.sqrt"]
    cells.append(f"{norm}\ncheck('build_norm', norm)\nkept = norm\ndef norm(): pass")
    cells += ["1 / 0\nroot = abs", "check('build_norm', kept)"]
    shown = said(tmp_path, *cells, allow_errors=True)
    assert shown.count("Saved as") == shown.count("Restart the kernel") == 1
    assert "[1. 1.] partly" in said(
        tmp_path, "mine.start(2, 'engine')", "print(mine.norm(np.full(2, 3.0), 1, 0), mine.whose(1))"
    )
