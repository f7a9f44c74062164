"""The notebooks in an environment with Colab's versions, from their first cell, which installs the workbench."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.platforms.front_end import front_end
from tests.solutions import solved
from tests.support import ROOT, python
from workbench.course.lessons import all_lessons, find_lesson, find_lessons
from workbench.lab.views import TINTS
from workbench.results.format import read_file

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Colab is Linux")]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PINS = Path(__file__).with_name("colab.txt")
# Between them, these use pandas, each kind of control, both backends, the checkers and the track.
SAMPLE = ["02", "06", "16", "build_3"]
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))


def code(path):
    """With every solution filled in. Other tests run all notebooks on the real model; here, two do."""
    sources = [cell.source for cell in solved(path).cells if cell.cell_type == "code"]
    model = DEFAULT_MODEL if path.stem in ("06_kv_cache", "playground") else "synth:tiny"
    return [source.replace("quick = False", "quick = True").replace(DEFAULT_MODEL, model) for source in sources]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """Its Python, after a reader has pasted the repository's address into the first cell."""
    folder = tmp_path_factory.mktemp("colab")
    python("-m", "venv", folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    for pattern in ("torch*", "functorch", "triton*", "nvidia*", "cuda*"):  # Colab comes with torch; ours stands in
        for package in OUR_PACKAGES.glob(pattern):
            (packages / package.name).symlink_to(package)
    call(interpreter := folder / "venv/bin/python", "-I", "-m", "pip", "install", "-r", PINS)

    repository = folder / "repository"
    for name in ("workbench", "notebooks", "data"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m copy"):
        call("git", *command.split(), cwd=repository)
    with front_end(interpreter, folder, answer=f" {repository.as_uri()} ") as page:
        page.run(code(find_lesson("0"))[0])
        page.run("import workbench; assert 'site-packages' in workbench.__file__")
        assert len(page.questions) == 1
    return interpreter


def test_every_notebook_starts_with_the_same_cell():
    (first,) = {code(path)[0] for path in all_lessons()}
    assert "On Colab, run this cell first" in first


def test_installing_replaces_none_of_colabs_packages(colab):
    installed = call(colab, "-I", "-m", "pip", "freeze").lower().replace("-", "_").split()
    assert {line for line in PINS.read_text().splitlines() if "==" in line} <= set(installed)


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        paths = all_lessons() if metafunc.config.getoption("all_on_colab") else find_lessons(SAMPLE)
        metafunc.parametrize("path", paths, ids=lambda path: path.stem)


def test_a_lesson_runs_and_its_controls_answer(colab, tmp_path, path):
    with front_end(colab, tmp_path) as page:
        for source in code(path):
            page.run(source)
        assert read_file(tmp_path / f"results/{path.stem}.json").takeaway and not page.questions
        assert page.images and all(image["alt"] for image in page.images)

        changes = []
        for slider in page.find("SelectionSliderModel"):
            index = page.widgets[slider]["index"]
            update = {"method": "update", "state": {"index": index - 1 if index else 1}, "buffer_paths": []}
            page.until_idle(page.send(slider, update), lambda: changes.append(page.html))
        for button in page.find("ButtonModel", disabled=False):
            page.until_idle(page.click(button), lambda: changes.append(page.html))
        assert any("Working…" in html for html in changes) and "Working…" not in page.html
        assert not any(f"solid rgb({TINTS['wrong']})" in html for html in changes)


def test_the_playground_streams_and_stops(colab, tmp_path):
    with front_end(colab, tmp_path) as page:
        for source in code(find_lesson("playground")):
            page.run(source)
        (race,), (stop,) = (page.find("ButtonModel", description=label) for label in ("Race", "Stop"))
        page.set(*page.find("TextareaModel"), value="A long prompt. " * 300)
        clicks = []

        def stop_in_prefill():
            if "· prefill" in page.html and not clicks:
                assert not page.widgets[stop]["disabled"]
                clicks.append(page.click(stop))

        page.until_idle(page.click(race), stop_in_prefill)
        assert page.html.count("stopped") == 2 and not page.widgets[race]["disabled"]
        page.until_idle(*clicks)
        page.set(*page.find("TextareaModel"), value="Short.")
        page.until_idle(page.click(race))
        assert page.html.count("· done") == 2
