"""The real lessons on the real model, as `workbench run --quick` runs them."""

import re
from urllib.parse import unquote

import pytest

from tests.support import ROOT, python
from workbench.measure.results import read_results
from workbench.run import parameter_docs
from workbench.run.notebooks import all_lessons, course_pages, defaults, read_notebook

COMMON = {"model", "weight_type", "threads", "seed", "repeats", "quick", "output_dir"}
each_lesson = pytest.mark.parametrize("path", all_lessons(), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    python("-m", "workbench", "run", "--quick", cwd=folder)
    return folder / "results"


@each_lesson
def test_a_lesson_has_its_parts_and_no_outputs(path):
    cells = read_notebook(path).cells
    assert set(defaults(path)) >= COMMON
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    if path.stem == "playground":
        return
    assert any(re.search(r"controls\.(live|buttons)\(", cell.source) for cell in cells)
    assert sum("exercise" in cell.metadata.get("tags", []) for cell in cells) >= 2


@each_lesson
def test_a_lesson_leaves_results_and_charts(out, path):
    results = read_results(out / path.stem / f"{path.stem}.json")
    assert results.takeaway and results.charts and results.machine["cpu"]
    assert any(row.origin == "measured" for row in results.rows)
    for chart in results.charts:
        assert (out / path.stem / f"{chart.stem}.png").read_bytes().startswith(b"\x89PNG")
        assert "<svg" in (out / path.stem / f"{chart.stem}.svg").read_text()
        assert f"{chart.stem}.png" in (out / "index.html").read_text()


def test_the_report_reads_offline(out):
    pages = list(out.rglob("*.html"))
    assert len(pages) == len(all_lessons()) + 3
    for page in pages:
        html = page.read_text()
        assert "<script" not in html and "widget" not in html
        for image in re.findall("<img[^>]*>", html):
            assert re.search('alt="[^"]{10}', image) and "No description" not in image, page
        for link in re.findall('(?:src|href)="(?!data:|#|https://)([^"#]*)', html):
            assert (page.parent / unquote(link)).exists(), (page, link)
        assert not re.search('src="https?:', html)


def test_plain_papermill_runs_a_lesson_from_any_folder(tmp_path):
    values = {"model": "synth:tiny", "quick": "True", "batch_sizes": "1,8,32", "prompt_lengths": "[4,8]"}
    flags = [word for name, value in values.items() for word in ("-p", name, value)]
    (lesson,) = (path for path in all_lessons() if path.stem == "03_cpu_batching")
    python("-m", "papermill", lesson, "out.ipynb", *flags, cwd=tmp_path)
    parameters = read_results(tmp_path / "results/03_cpu_batching.json").parameters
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
