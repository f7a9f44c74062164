import shutil
from dataclasses import replace

from tests.support import ROOT, python
from workbench.files import cache_folder
from workbench.results import published
from workbench.results.format import read_file, write_json

ABSENT = ["IPython", "ipywidgets", "ipykernel", "jupyter_client", "nbformat", "papermill", "platformdirs", "pandas"]


def test_the_gpu_check_runs_from_a_bare_checkout_and_lessons_can_show_its_file(tmp_path, monkeypatch):
    for name in ("workbench", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    flags = "--device cpu --model synth:tiny --prompt-tokens 8 --generated-tokens 4 --repeats 1"
    python(
        "-m",
        "workbench.measure.gpu_check",  # its name in release 0.1
        *flags.split(),
        cwd=tmp_path,
        PYTHONPATH=tmp_path,
        HF_HUB_OFFLINE=1,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        WORKBENCH_CACHE=cache_folder(),
    )
    (path,) = (tmp_path / "data/recorded").iterdir()
    results = read_file(path)
    assert results.takeaway.startswith("torch on CPU")
    assert [row.median < 1e-3 for row in results.rows if row.metric == "largest logit difference"] == [True]

    monkeypatch.setattr(published, "shipped", lambda name: tmp_path / name)
    assert published.recorded_on_gpus("modes") == []  # a rehearsal is no GPU figure
    write_json(path, replace(results, rows=[replace(row, device="cuda:0") for row in results.rows]))
    (rows,) = published.recorded_on_gpus("modes")
    assert [row.origin for row in rows] == ["recorded"] * 6
