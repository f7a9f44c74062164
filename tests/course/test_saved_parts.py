"""A part that passes is saved, with all that it uses, and a later stage loads it."""

import builtins
import sys

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from workbench.course import exercises
from workbench.course.track import parts, saving
from workbench.course.track.part_code import literal
from workbench.lab import mine

NORM = "def norm(x, gain, eps):\n    return gain * x / {}"
MEAN = "(np.mean(x * x, -1, keepdims=True) + eps)"
CHECK = "check('build_norm', norm)"
POWER = NORM.format(MEAN + " ** TABLE['power']")
ROOT = NORM.format("TABLE['root']" + MEAN)


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """Runs cells in IPython, in this process, and returns what their checks said."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    monkeypatch.setattr(builtins, "display", None, raising=False)  # ... and adds this
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}), user_ns={})
    said = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(saving, "get_ipython", lambda: shell)
    monkeypatch.setattr(exercises, "display", lambda html, **_: said.append(html.data))
    monkeypatch.setattr(parts, "threadpool_limits", lambda *_: None)
    for name in ("_own", "_folder"):
        monkeypatch.setattr(mine, name, getattr(mine, name))

    def run(*sources):
        for source in ("import numpy as np\nfrom workbench.lab import check, mine\nmine.start(1, 'engine');", *sources):
            shell.run_cell(source, store_history=True)
        return "\n".join(said)

    return run


def later_norm():
    mine.start(2, "engine")
    assert mine.whose(1) == "partly yours"
    return mine.norm(np.full(2, 3.0), 2, 0).tolist()


@pytest.mark.parametrize(
    "sources",
    [
        ["TABLE = {}", "def fill():\n    TABLE['power'] = 0.5", "fill()", POWER],
        ["TABLE = {}\ndef fill(into):\n    into['power'] = 0.5\n    return 1", "count = fill(TABLE)", POWER],
        ["def fill():\n    global TABLE\n    TABLE = {'power': 0.5}", POWER, "fill()"],
        ["TABLE = {'power': 2}\nalias = TABLE", "alias['power'] = np.float32(0.5)", POWER],
        ["powers = [0.5, 2]\nwrong = powers.pop()\nTABLE = {'power': powers.pop()}", POWER],
        ["TABLE = {'power': 0.5}", "1 / 0\nTABLE = {}", POWER],
        ["import os\nopen('p', 'w').write('0.5')\nTABLE = {'power': float(open('p').read())}\nos.remove('p')", POWER],
        [
            "TABLE = {}\ndef fill():\n    TABLE['root'] = lambda x: x**0.5\ndef prepare():\n    fill()",
            "prepare()",
            ROOT,
        ],
        ["TABLE = {}\ndef known(f):\n    TABLE[f.__name__] = f", "@known\ndef root(x):\n    return x**0.5", ROOT],
        [
            "import collections\nTABLE = collections.Counter()\ndef fill():\n    TABLE.update(power=0.5)",
            "fill()",
            POWER,
        ],
        [
            "class Own: pass\nown = Own()\ndef fill():\n    own.power = 0.5",
            "fill()",
            NORM.format(MEAN + " ** own.power"),
        ],
        ["HALF = 0.5\ndef root(x, power=HALF):\n    return x**power", "HALF = 7", NORM.format("root" + MEAN)],
        [NORM.format(MEAN + " ** norm.power"), "norm.power = 0.5"],
        ["%%time\nfrom numpy import *", "def broken(:", NORM.format("sqrt" + MEAN)],
        ["from __future__ import annotations", NORM.format("np.sqrt" + MEAN).replace("(x,", "(x: Rows,")],
    ],
)
def test_a_right_part_is_saved_however_its_helpers_and_data_were_made(cells, sources, capsys):
    assert "Saved as norm.py" in cells("unrelated = print('ran once')", *sources, CHECK)
    assert later_norm() == [2, 2] and capsys.readouterr().out.count("ran once") == 1


def test_the_advice_for_a_part_that_cannot_be_saved_works(cells, tmp_path):
    said = cells("root = np.sqrt", "1 / 0\nroot = abs", NORM.format("root" + MEAN), CHECK)
    assert "first difference" in said and "into one cell" in said and not list(tmp_path.glob("engine/*.py"))
    assert "Saved as" in cells("\n".join(["root = np.sqrt", NORM.format("root" + MEAN), CHECK]))


def test_nothing_that_was_edited_is_lost_and_a_broken_file_is_named(cells, tmp_path, capsys):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/norm.py").write_text("# my notes")
    (tmp_path / "engine/embed.py").write_text("def embed(:")
    own = NORM.format("np.sqrt" + MEAN).replace("def norm", "def own")
    said = cells(f"{own}\ncheck('build_norm', own)\ndef own(): pass", "check('build_norm', own)")
    assert "Saved as norm.py" in said and "✗" in said
    assert [path.read_text() for path in tmp_path.glob("engine/earlier/*/norm.py")] == ["# my notes"]
    assert later_norm() == [2, 2] and mine.norm.__name__ == "own"
    assert "embed.py does not give `embed` (SyntaxError" in capsys.readouterr().err
    mine.start(2, "engine", use_reference=True)
    assert mine.whose(1) == "reference"


@pytest.mark.parametrize(
    "value",
    [
        {(1,): [None, b"a", {"b"}], "": -np.inf},
        np.float32(0.1),
        np.array([[np.nan, 0.1]], np.float32),
        np.ones((0, 2), bool),
    ],
    ids=repr,
)
def test_data_is_written_exactly(value):
    assert repr(eval(literal(value), {"numpy": np})) == repr(value)
