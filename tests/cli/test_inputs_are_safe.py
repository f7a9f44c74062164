"""No command's output destroys or moves one of its inputs."""

import shutil
from pathlib import Path

import pytest

from tests.hf_models import save_random_model
from tests.support import ROOT, notebook
from workbench.cli import main

RELEASED_RUN = ROOT / "tests/stored/e5f113d/run"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_random_model(folder / "hf")
    shutil.copytree(RELEASED_RUN, folder / "results")
    for name in ("ann.ipynb", "bob.ipynb", "marks.txt", "mine/mine.ipynb", "charts/toy.ipynb"):
        (folder / name).parent.mkdir(exist_ok=True)
        notebook(folder / name, "pass", parameters="model = ''\nsize = 1\noutput_dir = ''")
    notebook(folder / "own.ipynb", "pass", parameters="prompt_file = 'own/prompt.txt'")
    for name in ("ann/m.gguf", "own/prompt.txt", "charts/m.gguf"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "charts/plan.toml").write_text("lessons = ['ann.ipynb']")
    (folder / "link.ipynb").symlink_to("results/01_cpu_split/01_cpu_split.ipynb")
    return folder


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize(
    "command",
    [
        "check -o ann.ipynb bob.ipynb",
        "check ann.ipynb -o ./mine/../ann.ipynb",
        "check marks.txt -o marks.txt",
        "convert hf -o hf/model.safetensors",
        "convert hf -o hf/tokenizer.json",
        "run mine/mine.ipynb -o .",
        "run ann.ipynb -p model ann/m.gguf -o .",
        "run own.ipynb -o .",
        "run results/01_cpu_split/01_cpu_split.ipynb",
        "run link.ipynb",
        "sweep charts/toy.ipynb -o .",
        "sweep charts/plan.toml -o .",
        "sweep ann.ipynb --grid model=charts/m.gguf -o .",
        "sweep results/01_cpu_split/01_cpu_split.ipynb -o results",
        "compare results/01_cpu_split -o results",
        "compare results/01_cpu_split/01_cpu_split.json -o results",
        "compare . -o results",
    ],
)
def test_it_is_refused_and_nothing_changes(files, monkeypatch, capsys, command):
    monkeypatch.chdir(files)
    before = contents()
    assert main(command.split()) == 1
    assert "would replace" in capsys.readouterr().err.splitlines()[-1]
    assert contents() == before


def test_the_folder_that_a_command_runs_in_is_not_moved(files, monkeypatch):
    monkeypatch.chdir(files / "results/01_cpu_split")
    assert main(["run", str(files / "ann.ipynb"), "-o", ".."]) == 1
    assert (files / "results/01_cpu_split").is_dir()


@pytest.mark.slow
def test_an_output_may_stand_beside_its_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook("mine.ipynb", "pass")
    assert main(["run", "mine.ipynb", "-o", "."]) == main(["run", "*.ipynb", "-o", "."]) == 0
    assert (tmp_path / "mine.ipynb").exists() and len(list(tmp_path.glob("earlier/*/mine"))) == 1


@pytest.mark.parametrize(("name", "cause"), [("handed-in/*.ipynb", "Nothing matches"), ("absent.ipynb", "no notebook")])
def test_checking_nothing_is_an_error(tmp_path, monkeypatch, capsys, name, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["check", name]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())
