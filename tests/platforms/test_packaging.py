"""Built and installed, the workbench needs nothing from the checkout. Its dependencies come from this environment."""

import pytest

from tests.support import ROOT, python
from workbench.course.lessons import all_lessons

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def test_the_wheel_runs_a_lesson_and_holds_the_course(site, tmp_path):
    def workbench(*arguments):
        return python(*arguments, cwd=tmp_path, PYTHONPATH=site).stdout

    assert workbench("-c", "from workbench.files import shipped; print(shipped('data'))").startswith(str(site))
    workbench("-m", "workbench", "run", "1", "--quick", "-p", "model", "synth:tiny")
    workbench("-m", "workbench", "lab", "--copy-only")
    assert (tmp_path / "results/01_cpu_split/01_cpu_split-speedup.png").exists()
    assert (
        len(list(tmp_path.glob("lessons/*.ipynb"))) == len(all_lessons()) and (tmp_path / "lessons/README.md").exists()
    )
    assert (site / "workbench/data/published/prefill-decode.csv").exists()
