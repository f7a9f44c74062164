"""The real JupyterLab in a real browser."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect, sync_playwright

from workbench.cli import main
from workbench.run.copies import copy_lessons

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
PATIENCE = 240_000  # ms
QUIET = ["--no-browser", "--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    copy_lessons(home / "lessons")
    for path in home.glob("lessons/*.ipynb"):
        path.write_text(path.read_text().replace("quick = False", "quick = True"))
    playground = (home / "lessons/playground.ipynb").read_text()
    (home / "lessons/long_race.ipynb").write_text(playground.replace("(model, prompt,", "(model, prompt * 100,"))
    private = {name: str(home / name) for name in ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")}
    command = [sys.executable, "-m", "workbench", "lab", home / "lessons", *QUIET]
    with (home / "log").open("w") as log, subprocess.Popen(command, stderr=log, env=os.environ | private) as server:
        try:
            for _ in range(600):
                if found := re.search(r"(http://127\.0\.0\.1:\d+)\S*(\?token=\w+)", (home / "log").read_text()):
                    break
                time.sleep(0.2)
            assert found, (home / "log").read_text()
            yield found[1], found[2]
        finally:
            server.terminate()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1200, "height": 9000})  # every cell is in view, and so is drawn
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


def start_all_cells(page):
    """JupyterLab shows a kernel as idle before it takes cells, and drops a Run All that comes that early."""
    has_run = page.locator(".jp-InputPrompt:visible", has_text=re.compile(r"\[\d+\]"))
    for _ in range(5):
        page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]:visible").wait_for()
        page.wait_for_timeout(3000)
        page.click('.lm-MenuBar-itemLabel:text-is("Run")')
        page.click('.lm-Menu-itemLabel:text-is("Run All Cells")')
        with contextlib.suppress(PlaywrightTimeout):
            return has_run.first.wait_for(timeout=20_000)
        page.keyboard.press("Escape")  # closes the dialog that says so
    pytest.fail("no cell ran")


def run_all(page, last_words):
    start_all_cells(page)
    errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]', has_text="Traceback")
    page.locator(".jp-OutputArea-output", has_text=last_words).or_(errors).first.wait_for()
    expect(errors).to_have_count(0)


def test_the_server_wants_its_token(address):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address[0]}/api/contents")


def test_from_the_first_page_to_a_lesson_whose_control_redraws_its_chart(address, page):
    page.goto("/".join(address))
    page.get_by_role("link", name="01 CPU split").click()
    run_all(page, "Batching goes after that")
    chart = page.locator("img.widget-image")
    before = chart.screenshot(), chart.get_attribute("src")
    page.locator(".noUi-handle").first.press("ArrowRight")
    expect(chart).not_to_have_attribute("src", before[1], timeout=PATIENCE)
    expect(page.get_by_text("Working…")).to_have_count(0, timeout=PATIENCE)
    assert chart.screenshot() != before[0]
    expect(page.locator(".jp-OutputArea-output", has_text="Error")).to_have_count(0)


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def test_the_playground_streams_keeps_text_as_text_and_stops(address, page):
    page.goto(f"{address[0]}/doc/tree/playground.ipynb{address[1]}")
    run_all(page, re.compile("the first token took|The race is still running"))
    panel = page.locator(".widget-html-content", has_text="A: numba")
    expect(panel).to_contain_text("wins", timeout=PATIENCE)
    page.locator(".widget-textarea textarea").fill("<script>$1+1$ " * 1500)
    press(page, "Race")
    expect(page.get_by_text("a race can take minutes")).to_be_visible(timeout=PATIENCE)
    expect(panel).to_contain_text("prefill", timeout=PATIENCE)
    press(page, "Stop")
    expect(page.get_by_role("button", name="Race", exact=True)).to_be_enabled(timeout=PATIENCE)
    assert panel.inner_text().count("stopped") == 2 and panel.bounding_box()["height"] < 500

    page.get_by_label("A: model").fill("absent.gguf")
    press(page, "Race")
    expect(panel).to_contain_text("failed", timeout=PATIENCE)
    expect(page.get_by_text("Pick a model from the list")).to_be_visible()


def test_the_playgrounds_first_race_stops_too(address, page):
    page.goto(f"{address[0]}/doc/tree/long_race.ipynb{address[1]}")
    start_all_cells(page)
    panel = page.locator(".widget-html-content", has_text="A: numba")
    expect(panel).to_contain_text("prefill", timeout=PATIENCE)
    press(page, "Stop")
    expect(page.get_by_role("button", name="Race", exact=True)).to_be_enabled(timeout=PATIENCE)
    assert panel.inner_text().count("stopped") == 2


def test_lesson_06s_buttons_refuse_without_a_change_and_a_saved_control_says_how_to_revive_it(address, page):
    page.set_viewport_size({"width": 1200, "height": 14000})
    page.goto(f"{address[0]}/doc/tree/06_kv_cache.ipynb{address[1]}")
    run_all(page, "The cache costs")
    pool = page.locator(".widget-html-content", has_text="sequence 0")

    def refused(label, words):
        before = pool.inner_text()
        press(page, label)
        expect(page.locator(".widget-html-content", has_text=words)).to_be_visible(timeout=PATIENCE)
        assert pool.inner_text() == before

    page.get_by_role("combobox", name="sequence").select_option(index=2)
    refused("Fork", "Sequence 2 is empty")
    page.get_by_role("combobox", name="sequence").select_option(index=0)
    for position in range(5, 32):
        press(page, "Next token")
        expect(pool).to_contain_text(f"pos {position} ", timeout=PATIENCE)
    press(page, "Fork")
    expect(pool).to_contain_text("sequence 1", timeout=PATIENCE)
    refused("Next token", "The pool is too full")
    press(page, "Defragment")
    expect(page.locator(".widget-html-content", has_text="too full")).to_have_count(0, timeout=PATIENCE)
    refused("Drop the first, shift", "The pool is too full")
    press(page, "Keep only this")
    expect(pool).not_to_contain_text("sequence 1", timeout=PATIENCE)

    with page.expect_response(lambda response: response.request.method == "PUT" and "ipynb" in response.url):
        page.keyboard.press("Control+s")
    saved = page.request.get(f"{address[0]}/api/contents/06_kv_cache.ipynb{address[1]}").text()
    assert "Run the cells to use this control" in saved and "widget-view" not in saved


def test_a_report_fits_a_phone(page, tmp_path):
    assert main(["run", "1", "--quick", "-p", "model", "synth:tiny", "-o", str(tmp_path)]) == 0
    page.set_viewport_size({"width": 390, "height": 800})
    for path in tmp_path.rglob("*.html"):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
