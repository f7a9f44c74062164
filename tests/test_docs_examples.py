"""The Python examples of each page, as they are printed. A reader runs them, and then runs them all again."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import workbench as wb
from tests.support import ROOT
from workbench.sources.loader import DEFAULT_MODEL

pytestmark = pytest.mark.slow


def examples(page):
    """The Colab example is left out, since it needs Colab and a GPU. The smaller SmolLM2 spares a download."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [b.replace("HuggingFaceTB/SmolLM2-360M-Instruct", DEFAULT_MODEL) for b in blocks if "google.colab" not in b]


def run_twice(page, folder):
    cells = [nbformat.v4.new_code_cell(source) for source in 2 * examples(page)]
    NotebookClient(
        nbformat.v4.new_notebook(cells=cells), timeout=600, resources={"metadata": {"path": folder}}
    ).execute()
    return ["".join(output.get("text", "") for output in cell.outputs) for cell in cells]


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if examples(page) and page.name != "experiments.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_twice_in_one_kernel(page, tmp_path):
    run_twice(page, tmp_path)


def test_the_readme_prints_the_same_answer_twice(tmp_path):
    first, second = run_twice(ROOT / "README.md", tmp_path)
    assert first == second and "Paris" in first


def test_the_walkthrough_leaves_the_results_of_one_run(tmp_path):
    run_twice(ROOT / "docs/experiments.md", tmp_path)
    rows = wb.read_results(tmp_path / "results")
    assert rows["metric"].value_counts().to_dict() == {"perplexity": 8, "throughput": 2, "speedup": 1}
    assert len(list(tmp_path.glob("results/*.png"))) == 2
