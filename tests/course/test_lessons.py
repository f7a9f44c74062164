"""What every notebook holds, and how it takes parameters. `test_course.py` executes them all."""

import ast
import re

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import ROOT, python, run_cells
from workbench import lab
from workbench.course.lessons import all_lessons, course_pages, find_lessons, is_stage, read_notebook
from workbench.results.format import read_file
from workbench.run import parameter_docs
from workbench.run.notebook_parameters import defaults

COMMON = {"model", "weight_type", "threads", "seed", "repeats", "quick", "output_dir"}
each_lesson = pytest.mark.parametrize("path", all_lessons(), ids=lambda path: path.stem)


@each_lesson
def test_a_lesson_has_its_parts_and_no_outputs(path):
    cells = read_notebook(path).cells
    assert set(defaults(path)) >= COMMON
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    if path.stem == "playground":
        return
    assert any(re.search(r"controls\.(live|buttons)\(", cell.source) for cell in cells)
    assert sum("exercise" in cell.metadata.get("tags", []) for cell in cells) >= 2
    assert is_stage(path) or any("question" in cell.metadata.get("tags", []) for cell in cells)
    assert cells[-2].source.startswith("## Read on") and 2 <= cells[-2].source.count("\n- ") <= 3


@each_lesson
def test_a_reader_meets_the_first_idea_after_a_short_setup_cell(path):
    cells = read_notebook(path).cells
    place = next(place for place, cell in enumerate(cells) if "lab.Experiment(" in cell.source)
    statements = ast.parse(cells[place].source).body
    assert sum(not isinstance(node, ast.Import | ast.ImportFrom) for node in statements) <= 5
    assert "parameters" in cells[place - 1].metadata.tags and cells[place + 1].cell_type == "markdown"


@pytest.mark.slow
def test_plain_papermill_runs_a_lesson_from_any_folder(tmp_path):
    values = {"model": "synth:tiny", "quick": "True", "batch_sizes": "1,8,32", "prompt_lengths": "[4,8]"}
    flags = [word for name, value in values.items() for word in ("-p", name, value)]
    (lesson,) = (path for path in all_lessons() if path.stem == "03_cpu_batching")
    python("-m", "papermill", lesson, "out.ipynb", *flags, cwd=tmp_path)
    parameters = read_file(tmp_path / "results/03_cpu_batching.json").parameters
    assert (parameters["batch_sizes"], parameters["prompt_lengths"], parameters["prompt_tokens"]) == (
        [1, 8, 32],
        [4, 8],
        32,
    )


def test_a_name_means_one_thing_and_the_docs_list_it():
    said = {}
    for path in all_lessons():
        meanings = parameter_docs.meanings(path)
        assert meanings.keys() == defaults(path).keys()
        for name, meaning in meanings.items():
            assert said.setdefault(name, meaning) == meaning, (path.stem, name)
    assert (ROOT / "docs/parameters.md").read_text() == parameter_docs.page()


def test_the_first_page_lists_every_lesson_and_no_link_is_broken():
    assert all(f"({path.name})" in course_pages()[0].read_text() for path in all_lessons())
    for path in [*all_lessons(), *course_pages(), ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png))[#)]", path.read_text()):
            assert (path.parent / link).exists(), (path.name, link)


@pytest.mark.parametrize(
    "path", [*all_lessons(), *ROOT.glob("notebooks/templates/*.ipynb")], ids=lambda path: path.stem
)
def test_a_lesson_uses_only_what_is_documented_for_readers(path):
    code = "\n".join(cell.source for cell in read_notebook(path).cells if cell.cell_type == "code")
    nodes = list(ast.walk(ast.parse(code)))
    imports = {ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)}
    allowed = {"import workbench as wb", "from workbench import lab", "from workbench.lab import check"}
    allowed.add("from workbench.lab import check, mine")
    assert {line for line in imports if "workbench" in line} <= allowed
    assert "wb.load(" in code and re.search(r"wb\.Engine\(|eager_and_graphs\(|Playground\(|mine\.start\(", code)
    assert set(re.findall(r"\bwb\.(\w+)", code)) <= set(wb.__all__)
    assert set(re.findall(r"\blab\.(\w+)", code)) <= set(lab.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]
    documented = (ROOT / "docs/lab.md").read_text()
    for part, name in re.findall(r"\blab\.(charts|controls|pictures|views)\.(\w+)", code):
        assert re.search(rf"`({part}\.)?{name}\b", documented), (part, name)


def test_every_public_name_is_documented():
    for module, page in ((wb, "api.md"), (lab, "lab.md")):
        text = (ROOT / "docs" / page).read_text()
        assert not [name for name in module.__all__ if not re.search(rf"`(wb\.)?{name}\b", text)]


def test_every_part_of_the_source_can_be_shown():
    assert all("<span" in lab.views.source(name).data for name in lab.views.SOURCES)


def tiny_run(tmp_path, lesson, **values):
    return run_cells(lesson, output_dir=tmp_path / "out", **values)["run"].store.results


@pytest.mark.slow
def test_lesson_03_claims_no_plateau_from_two_sizes_and_reads_a_prompt_file(tmp_path):
    (tmp_path / "p.txt").write_text("word " * 20)
    results = tiny_run(tmp_path, "3", batch_sizes=[1, 2], prompt_file=tmp_path / "p.txt")
    assert "No plateau was reached" in results.takeaway and "arithmetic is the limit" not in results.takeaway
    own = len(wb.load_tokenizer("synth:tiny").encode(("word " * 20).strip()))
    assert {row.prompt_tokens for row in results.rows if row.experiment == "batch size"} == {own}


@pytest.mark.slow
def test_lesson_03_with_one_batch_size_measures_that_one(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.lab.sizing.injected_names", lambda: {"batch_size"})  # as -p would
    rows = tiny_run(tmp_path, "3", batch_size=8).rows
    assert {row.batch_size for row in rows if row.arm == "batched"} == {8}


def cell_with(lesson, text):
    (path,) = find_lessons([lesson])
    return next(cell.source for cell in read_notebook(path).cells if text in cell.source)


def test_lesson_00s_five_lines_are_torchs_attention():
    namespace = {"np": np}
    exec(cell_with("0", "def attention("), namespace)
    q, k, v = np.random.default_rng(0).normal(size=(3, 5, 8))
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v)), is_causal=True)
    assert np.allclose(namespace["attention"](q, k, v), expected)


def test_lesson_05s_sliders_can_give_both_published_gains():
    source = cell_with("5", "def request(")
    lengths, speedups = (ast.literal_eval(found) for found in re.findall(r"\[[\d, ]+\]", source))
    gains = {f"{(a + b) / (a / k + b) - 1:+.0%}" for a in lengths for b in lengths for k in speedups}
    assert {"+20%", "+64%"} <= gains
