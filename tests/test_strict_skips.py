import shutil

import pytest

from tests.support import ROOT, python


@pytest.mark.parametrize(
    ("test", "status"),
    [
        ("def test(): pytest.skip('needs an NVIDIA GPU')", 0),
        ("def test(): pytest.importorskip('absent')", 1),
        ("pytest.importorskip('absent')", 2),
    ],
)
def test_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path, test, status):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(f"import pytest\n{test}")
    done = python("-m", "pytest", "--strict-skips", cwd=tmp_path, check=False)
    assert (done.returncode, "Unexpected skip" in done.stdout) == (status, bool(status))
