"""The real JupyterLab in a real browser. The page is the subject, so the notebooks use a tiny model."""

import contextlib
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request

import nbformat
import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect, sync_playwright

from tests.support import CHROMIUM
from workbench.cli import main
from workbench.course.copies import copy_lessons
from workbench.lab.controls import NOT_LIVE
from workbench.sources.loader import DEFAULT_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]
PATIENCE = 120_000  # ms
QUIET = ["--no-browser", "--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
RED = '[data-mime-type="application/vnd.jupyter.stderr"]'
CELLS = [
    "import workbench as wb\nfrom workbench import lab",
    "lab.controls.live(lab.pictures.tiles, rows=lab.controls.slider('rows', [1, 2, 3]), "
    "outputs=lab.controls.choice('outputs', [2]))",
    "clicks = []\nlab.controls.buttons(lambda: f'<b>$1$ clicks: {len(clicks)}', {'Count': lambda: clicks.append(1)})",
    "engine = wb.Engine(wb.load('synth:tiny'), 'reference', context=20_000)",
    "wb.Cells(-1)",
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The server's address, the query with its token, and its folder."""
    home = tmp_path_factory.mktemp("lab")
    lessons = home / "lessons"
    copy_lessons(lessons)
    own = nbformat.read(lessons / "playground.ipynb", 4)  # for the name of its kernel
    own.cells = list(map(nbformat.v4.new_code_cell, CELLS))
    nbformat.write(own, lessons / "controls.ipynb")
    playground = (lessons / "playground.ipynb").read_text().replace(DEFAULT_MODEL, "synth:tiny")
    (lessons / "race.ipynb").write_text(playground.replace("(model, prompt,", "(model, prompt * 300,"))
    private = {name: str(home / name) for name in ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")}
    command = [sys.executable, "-m", "workbench", "lab", lessons, *QUIET]
    with (home / "log").open("w") as log, subprocess.Popen(command, stderr=log, env=os.environ | private) as server:
        try:
            for _ in range(600):
                if found := re.search(r"(http://127\.0\.0\.1:\d+)\S*(\?token=\w+)", (home / "log").read_text()):
                    break
                time.sleep(0.2)
            assert found, (home / "log").read_text()
            yield found[1], found[2], lessons
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1200, "height": 2600}) as page:  # every cell is in view, and so is drawn
        page.set_default_timeout(PATIENCE)
        page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
        yield page


def choose(page, menu, item):
    page.click(f'.lm-MenuBar-itemLabel:text-is("{menu}")')
    page.click(f'.lm-Menu-itemLabel:text-is("{item}")')


def run_all(page):
    """JupyterLab shows a kernel as idle before it takes cells, and drops a Run All that comes that early."""
    has_run = page.locator(".jp-InputPrompt:visible", has_text=re.compile(r"\[\d+\]"))
    for _ in range(5):
        page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]:visible").wait_for()
        page.wait_for_timeout(2000)
        choose(page, "Run", "Run All Cells")
        with contextlib.suppress(PlaywrightTimeout):
            return has_run.first.wait_for(timeout=20_000)
        page.keyboard.press("Escape")  # closes the dialog that says so
    pytest.fail("no cell ran")


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def redraw_chart(page):
    chart = page.locator("img.widget-image:visible")
    source = chart.get_attribute("src")
    page.locator(".noUi-handle").press("ArrowRight")
    expect(chart).not_to_have_attribute("src", source)


def test_the_server_wants_its_token(lab):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab[0]}/api/contents")


def test_the_first_page_leads_to_a_lesson(lab, page):
    page.goto(f"{lab[0]}/{lab[1]}")
    page.get_by_role("link", name="01 CPU split").click()
    expect(page.locator(".jp-Notebook:visible")).to_contain_text("output_dir")


def test_errors_notices_and_controls_also_after_a_reload(lab, page):
    address, token, folder = lab
    page.goto(f"{address}/doc/tree/controls.ipynb{token}")
    run_all(page)
    outputs = page.locator(".jp-OutputArea-output:visible")
    expect(outputs.filter(has_text="WorkbenchError")).to_have_text(re.compile(r"^WorkbenchError: .*not -1\.\s*$"))
    expect(outputs.filter(has_text="warning: ")).to_have_attribute("data-mime-type", "application/vnd.jupyter.stdout")
    expect(page.locator(RED)).to_have_count(1)  # the error alone
    redraw_chart(page)
    press(page, "Count")
    expect(page.get_by_text("<b>$1$ clicks: 1")).to_be_visible()

    with page.expect_response(lambda response: response.request.method == "PUT" and "ipynb" in response.url):
        page.keyboard.press("Control+s")
    saved = (folder / "controls.ipynb").read_text()
    assert NOT_LIVE in saved and "widget-view" not in saved

    page.reload()
    press(page, "Count")
    expect(page.get_by_text("clicks: 2")).to_be_visible()
    redraw_chart(page)

    page.goto("about:blank")
    authorised = {"Authorization": f"token {token.partition('=')[2]}"}
    for session in page.request.get(f"{address}/api/sessions", headers=authorised).json():
        assert page.request.delete(f"{address}/api/sessions/{session['id']}", headers=authorised).ok
    page.goto(f"{address}/doc/tree/controls.ipynb{token}")
    page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]:visible").wait_for()
    expect(outputs.filter(has_text=NOT_LIVE)).to_have_count(2)


def test_the_playground_stops_its_first_race_and_then_runs_a_whole_one(lab, page):
    page.goto(f"{lab[0]}/doc/tree/race.ipynb{lab[1]}")
    run_all(page)
    panel = page.locator(".widget-html-content", has_text="A: numba")
    expect(page.get_by_text("a race can take minutes")).to_be_visible()
    expect(panel).to_contain_text("prefill")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Race", exact=True)).to_be_enabled()
    expect(panel).to_contain_text("not finished")
    assert panel.inner_text().count("stopped") == 2 and panel.bounding_box()["height"] < 500
    assert not list(lab[2].glob("results/playground*"))

    page.locator(".widget-textarea textarea").fill("A short prompt")
    press(page, "Race")
    expect(panel).to_contain_text(re.compile("wins|Too close"))
    expect(page.locator(RED)).to_have_count(0)


def test_a_report_fits_a_phone(page, tmp_path):
    assert main(["run", "1", "--quick", "-p", "model", "synth:tiny", "-o", str(tmp_path)]) == 0
    page.set_viewport_size({"width": 390, "height": 800})
    for path in tmp_path.rglob("*.html"):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
