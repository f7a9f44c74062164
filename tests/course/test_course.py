"""Every notebook, once: solved, on the real model, through `workbench run --quick`, and with its controls worked.

The site is built from that same run.
"""

import ast
import re
import shutil
import sys
from urllib.parse import unquote

import nbformat
import pytest

import workbench as wb
from tests.book import built_site
from tests.solutions import solved
from tests.support import CHROMIUM, ROOT, python
from workbench.course.lessons import all_lessons, find_lessons, read_notebook
from workbench.course.track.parts import STAGE_OF, STAGES
from workbench.files import cache_folder
from workbench.results.format import read_file

pytestmark = pytest.mark.slow
each_notebook = pytest.mark.parametrize("path", all_lessons(), ids=lambda path: path.stem)

# In a headless run, an error in a control's callback fails the cell that caused it.
WORK_THE_CONTROLS = """
import ipywidgets.widgets.widget as registry
from ipywidgets import Button, SelectionSlider

worked = 0
for control in list(registry._instances.values()):
    if isinstance(control, SelectionSlider) and len(control.options) > 1:
        control.index = control.index - 1 if control.index else 1
        worked += 1
for control in list(registry._instances.values()):
    if isinstance(control, Button) and not control.disabled:
        control.click()
        worked += 1
"""
REPORT = "print({'worked': worked, 'written': globals().get('written')})"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The results folder, and what the command said. The track's stages run in order, so their parts carry."""
    folder = tmp_path_factory.mktemp("course")
    (folder / "solved").mkdir()
    for path in all_lessons():
        notebook = solved(path)
        notebook.cells += map(nbformat.v4.new_code_cell, (WORK_THE_CONTROLS, REPORT))
        nbformat.write(notebook, folder / "solved" / path.name)
    notebooks = [f"solved/{path.name}" for path in all_lessons()]
    flags = ["--quick", "-p", "engine_dir", folder / "my_engine"]
    return folder / "results", python("-m", "workbench", "run", *notebooks, *flags, cwd=folder, check=False).stderr


@pytest.fixture
def out(run):
    return run[0]


def results_of(out, name):
    return read_file(out / name / f"{name}.json")


def outputs_of(out, path):
    return [output for cell in read_notebook(out / path.stem / path.name).cells for output in cell.get("outputs", [])]


def reported(out, path):
    return ast.literal_eval(outputs_of(out, path)[-1].text)


@each_notebook
def test_a_notebook_runs_to_its_end_and_its_controls_answer(run, path):
    out, said = run
    assert f"{path.stem}: done" in said, said
    assert reported(out, path)["worked"]


@each_notebook
def test_every_solution_passes(out, path):
    verdicts = filter(None, (output.get("metadata", {}).get("workbench_exercise") for output in outputs_of(out, path)))
    cells = [cell for cell in read_notebook(path).cells if "exercise" in cell.metadata.get("tags", [])]
    names = [re.search(r'check\("(\w+)"', cell.source)[1] for cell in cells]
    assert list(verdicts) == [{"name": name, "status": "passed"} for name in names]


@each_notebook
def test_a_notebook_leaves_results_and_charts(out, path):
    results = results_of(out, path.stem)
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
        assert "<script" not in html and "jupyter.widget" not in html and "%|" not in html
        for image in re.findall("<img[^>]*>", html):
            assert re.search('alt="[^"]{10}', image) and "No description" not in image, page
        for link in re.findall('(?:src|href)="(?!data:|#|https://)([^"#]*)', html):
            assert (page.parent / unquote(link)).exists(), (page, link)
        assert not re.search('src="https?:', html)


@pytest.mark.parametrize("stage", range(2, len(STAGES) + 1))
def test_a_stage_builds_on_the_earlier_ones_and_writes_the_engines_tokens(out, stage):
    (path,) = find_lessons([f"build_{stage}"])
    assert all(f"Stage {earlier}: yours" in str(outputs_of(out, path)) for earlier in range(1, stage))
    assert "yours" in results_of(out, path.stem).takeaway
    greedy = wb.SamplingParams(3, repetition_penalty=1)
    expected = list(wb.Generation(wb.Engine(wb.load(), context=16), "The capital of France is", greedy))
    written = reported(out, path)["written"]
    assert len(written) >= 2 and written == expected[: len(written)]


def test_the_tracks_last_chart_has_the_stages_beside_the_workbench(out):
    arms = {row.arm for row in results_of(out, "build_8_serving").rows}
    assert {arm[0] for arm in arms if arm.endswith("(yours)")} == set("2345678") and "workbench" in arms
    assert {path.stem for path in out.with_name("my_engine").glob("*.py")} == set(STAGE_OF)


def test_rows_have_their_true_units(out):
    units = wb.read_results(out).groupby(["lesson", "experiment"])["unit"].first()
    lookups = [("07_kv_index", "lookup alone"), ("07_kv_index", "upkeep"), ("08_soak", "tidy scan")]
    assert set(units[lookups]) == {"µs"} and units["12_prefix_sharing", "first token"] == "ms"


def test_lesson_06_finds_the_sink_and_what_dropping_it_costs(out):
    rows = wb.read_results(out / "06_kv_cache").query("experiment == 'perplexity'").set_index("arm")["median"]
    assert rows["shift, keep = 0"] > 2 * rows["shift, keep = 1"]


def test_lesson_15_finds_that_both_policies_which_keep_the_sink_beat_a_window(out):
    rows = wb.read_results(out / "15_long_context").query("experiment == 'eviction'").set_index("arm")["median"]
    assert rows["window"] > 2 * max(rows["attention sinks"], rows["heavy hitters"])


def test_the_soak_gives_each_lookups_share_or_a_doubt(out):
    takeaway = results_of(out, "08_soak").takeaway
    assert len(re.findall(r"(no measurable share|\d+%) with the (scan|index)", takeaway)) == 2


@pytest.mark.parametrize("path", [path for path in all_lessons() if path.stem[0].isdigit()], ids=lambda path: path.stem)
def test_a_takeaway_is_two_or_three_sentences_without_intervals(out, path):
    takeaway = results_of(out, path.stem).takeaway.splitlines()[0]  # a caveat has a line of its own
    assert 2 <= len(re.split(r"(?<=\.) ", takeaway)) <= 3
    assert not re.search(r"interval|\de[+-]\d|\bnan\b", takeaway)


def test_the_soak_profiles_the_choice_of_blocks_and_lesson_07_keeps_published_rows_apart(out):
    profile = wb.read_results(out / "08_soak").query("experiment == 'profile'")
    assert set(profile["arm"]) == {"choosing blocks", "attention", "recurrence", "the rest"}
    rows = wb.read_results(out / "07_kv_index", origin="all")
    assert set(rows.query("experiment == 'published'")["origin"]) == {"published"}
    assert all("qwen4exp" in name for name in rows.query("experiment == 'decode'")["model"])


def test_lesson_07_gives_the_published_share_of_the_tighter_scan(out):
    assert "in llama.cpp it gave 86%" in results_of(out, "07_kv_index").takeaway


@pytest.fixture(scope="module")
def site(run):
    """The run, made to look like one of the unsolved notebooks. The build has to execute the one that is left out."""
    unsolved = shutil.copytree(run[0], run[0].with_name("unsolved"), ignore=shutil.ignore_patterns("playground"))
    for path in all_lessons():
        if (copy := unsolved / path.stem / path.name).exists():
            ran = read_notebook(copy)
            ran.cells = [cell for cell in ran.cells[:-2] if "injected-parameters" not in cell.metadata.get("tags", [])]
            for cell, blank in zip(ran.cells, read_notebook(path).cells, strict=True):
                cell.source = blank.source
            ran.metadata.papermill.parameters.pop("engine_dir", None)
            copy.write_text(nbformat.writes(ran).replace(str(run[0].with_name("my_engine")), "my_engine"), "utf-8")
    flags = ["--quick", "--reuse", unsolved, "--repository", "https://github.com/o/r"]
    said = python("-m", "workbench", "site", *flags, cwd=unsolved.parent).stderr
    assert re.findall(r"(\w+): running", said) == ["playground"]
    return unsolved.parent.resolve() / "site/html"


@pytest.fixture(scope="module")
def pages(site):
    return built_site.parsed(site)


def test_the_site_has_no_dead_link_and_no_path_of_this_machine(site, pages):
    assert not list(built_site.dead_links(pages))
    paths = [str(path).encode() for path in (site.parents[1], ROOT, cache_folder(), sys.prefix)]
    for file in (file for file in site.rglob("*") if file.is_file()):
        assert not any(path in file.read_bytes() for path in paths), file


@each_notebook
def test_a_lessons_page_leads_with_its_picture_and_folds_its_plumbing(out, site, pages, path):
    page = pages[site / "notebooks" / f"{path.stem}.html"].select_one("article")
    cpu = results_of(out, path.stem).machine["cpu"]
    first = page.select_one("img, details, h2, pre")
    assert first.name == "img" and cpu in page.select_one("#run-it").text
    assert not page.select("details[open]") and "google.colab" not in page.text
    folded = "".join(fold.text for fold in page.select("details"))
    assert "lab.Experiment(" in folded and "output_dir = " in folded
    assert folded.count("Solution") >= sum("solution" in c.metadata.get("tags", []) for c in read_notebook(path).cells)
    assert page.select(".control .setting") and (path.stem == "playground" or page.select(".control :is(img, .view)"))
    assert page.select_one(f'a[href$="/github/o/r/blob/gh-pages/run-it/{path.name}"]')
    assert "input(" not in read_notebook(site / "run-it" / path.name).cells[1].source


def test_the_gallery_has_every_figure_in_both_formats_with_its_text(site, pages):
    def figures(page):
        return {(image["src"].removeprefix("../"), image["alt"]) for image in page.select("a.figure img")}

    shown = set().union(*(figures(page) for path, page in pages.items() if path.parent.name == "notebooks"))
    assert shown == figures(pages[site / "gallery.html"]) and len(shown) > 4 * len(all_lessons())
    for name, alt in shown:
        assert "<title>" in (svg := (site / name).read_text("utf-8")) and len(alt) > 10
        assert (site / name).with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        assert "just now" not in alt.lower() or "easured here on" in svg, name


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
def test_the_site_in_a_browser(site, pages):
    with built_site.browsing(site) as (page, root, faults):
        assert not list(built_site.layout_faults(page, root, [path.relative_to(site).as_posix() for path in pages]))
        page.goto(f"{root}notebooks/03_cpu_batching.html")
        assert page.locator("math mfrac").first.bounding_box()["height"] > 25
        page.click("a.next-page")
        page.fill("input[name=q]", "prefill")
        page.press("input[name=q]", "Enter")
        for folder in ("notebooks/0", "docs/"):
            page.locator(f'#search-results a[href^="{folder}"]').first.wait_for()
        page.goto(f"{root}slides/index.html")
        page.keyboard.press("ArrowRight")
        page.locator("section.present h1", has_text="Why does the first word").wait_for()
        assert not faults
