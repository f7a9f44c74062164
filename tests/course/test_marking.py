"""`workbench check` gives the verdicts of Restart and Run All."""

import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from tests.hand_ins import SETUP, contents, marks, statuses, table, tagged, wanting_four, write_notebook
from tests.solutions import solved
from workbench.cli import main
from workbench.course.lessons import find_lesson, read_notebook
from workbench.course.marking import markers
from workbench.lab.kernel import kernel_home
from workbench.outputs import locked_file


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_all(path):
    """The verdicts that a student sees, from nbclient and without any of our marking."""
    with kernel_home() as home:
        manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(home / "kernels")]))
        client = nbclient.NotebookClient(read_notebook(path), manager)
        notebook = client.execute(cwd=str(path.parent), cleanup_kc=True)
    outputs = (output for cell in notebook.cells for output in cell.outputs)
    verdicts = filter(None, (output.get("metadata", {}).get("workbench_exercise") for output in outputs))
    return {verdict["name"]: verdict["status"] for verdict in verdicts}


def assert_marks(found, expected):
    """`expected` gives each exercise's status, and a part of its problem."""
    assert found.keys() == expected.keys()
    for name, (status, cause) in expected.items():
        assert found[name][0] == status and cause in found[name][1], (name, found[name])


# The cells that lead to `x`, by exercise. It is 4, except where the name says "wrong".
ANSWERS = {
    "seeded": ["import numpy as np\nnp.random.seed(0)", "x = int(np.random.randint(1000)) - 680"],
    "popped": ["sizes = [4, 8]", "largest = sizes.pop()", "x = sizes[-1]"],
    "popped_wrong": ["sizes = [8, 4]", "least = sizes.pop()", "x = sizes[-1]"],
    "alias": ["a = [0]\nb = a", "b[0] = 4", "x = a[0]"],
    "alias_wrong": ["a = [4]\nb = a", "b[0] = 0", "x = a[0]"],
    "filled": ["d = {}\ndef fill(): d['k'] = 4", "fill()", "x = d['k']"],
    "through_global": ["x = 0\ndef put():\n    global x\n    x = 4", "put()"],
    "file": ["x = int(open('data/four.txt').read())"],
    "empty_folder": ["x = open('out/x', 'w').write('four')"],
    "module": ["from helper import FOUR as x"],
    "written": ["%%writefile made.py\nmade = 4", "%run made.py", "x = made"],
    "magics": ["%%time\nx = 2", "%time x *= 2"],
    "shell": ["lines = !echo 4\nx = int(lines[0])"],
    "awaited": ["import asyncio\nx = await asyncio.sleep(0, 4)"],
    "last_result": ["2 + 2", "x = _"],
    "own_tag": ["x = 0", tagged("picture", "x = 4")],
}


@pytest.mark.slow
def test_marks_are_those_of_run_all_and_the_students_files_stay_as_they_are():
    cells = [cell for name, steps in ANSWERS.items() for cell in ["x = None", *steps, f"check({name!r}, x)"]]
    write_notebook("key.ipynb", SETUP, wanting_four(*ANSWERS))
    write_notebook("ada/work.ipynb", SETUP, wanting_four(*ANSWERS), *cells)
    Path("ada/helper.py").write_text("FOUR = 4")
    Path("ada/data").mkdir()
    Path("ada/out").mkdir()
    Path("ada/data/four.txt").write_text("4")
    before = contents("ada")

    found = statuses(marks("ada/work.ipynb", "--key", "key.ipynb")["ada/work.ipynb"])
    assert contents("ada") == before
    assert found == {name: "failed" if "wrong" in name else "passed" for name in ANSWERS}
    assert found == run_all(Path("ada/work.ipynb"))


@pytest.mark.slow
def test_measurements_run_after_all_if_an_answer_raises_without_them():
    measurement = tagged("measurement", "open('saved', 'w').write('4')")
    write_notebook("key.ipynb", SETUP, wanting_four("q"), measurement)
    write_notebook("a.ipynb", SETUP, measurement, "x = None", "x = int(open('saved').read())", "check('q', x)")
    assert marks("a.ipynb", "--key", "key.ipynb")["a.ipynb"] == {"q": ("passed", "")}


@pytest.mark.slow
def test_a_hand_in_has_its_own_parameters_after_a_key_that_has_some():
    start = [tagged("parameters", "n = 4\noutput_dir = 'results'"), SETUP + "\nrun = lab.Experiment('w', output_dir)"]
    write_notebook("key.ipynb", *start, wanting_four("q"))
    write_notebook("a.ipynb", *start, "for n in (1, 2): print(n)", "check('q', n)")
    assert marks("a.ipynb", "--key", "key.ipynb")["a.ipynb"] == {"q": ("passed", "")}


@pytest.mark.parametrize("may_link", [True, False], ids=["key", "hand-in"])
def test_a_large_model_is_linked_for_the_teacher_and_copied_for_a_student(monkeypatch, may_link):
    monkeypatch.setattr(markers, "MOST_BYTES", 10**5)
    monkeypatch.setattr(markers, "LARGE_BYTES", 10**4)
    notebook = Path(write_notebook("own/a.ipynb", "pass"))
    Path("own/model.gguf").write_bytes(bytes(10**6))
    markers.folder_of(notebook, [], may_link).copy_to(Path("copy"))
    assert Path("copy/model.gguf").stat().st_size == 10**6
    assert [path.name for path in Path("copy").iterdir() if path.is_symlink()] == ["model.gguf"] * may_link


@pytest.mark.slow
def test_each_failure_has_its_cause_and_costs_no_other_exercise():
    cases = {
        "earlier": (["x = 4 / 0", "check('earlier', x)"], "failed", "Cell 2 raised ZeroDivisionError"),
        "syntax": (["x = (4\ncheck('syntax', x)"], "failed", "syntax error"),
        "exits": (["import sys\nsys.exit(3)\ncheck('exits', 4)"], "failed", "SystemExit"),
        "asks": (["check('asks', int(input()))"], "failed", "StdinNotImplementedError"),
        "endless": (["while True: print(1)\ncheck('endless', 4)"], "failed", "limit of 5 s"),
        "blank": (["check('blank', None)"], "unsolved", ""),
        "unreached": (["if False: check('unreached', 4)"], "not run", "never reached"),
        "deleted": (["# check('deleted', 4)"], "not run", "is missing"),
        "right_first": (["check('right_first', 4)", "check('right_first', 5)"], "passed", "1 of its 2 checks"),
        "right_last": (["check('right_last', None)", "check('right_last', 4)"], "passed", ""),
    }
    write_notebook("key.ipynb", SETUP, wanting_four(*cases))
    write_notebook("a.ipynb", SETUP, *(cell for cells, _, _ in cases.values() for cell in cells))
    found = marks("a.ipynb", "--key", "key.ipynb", "--timeout", "5")["a.ipynb"]
    assert_marks(found, {name: (status, cause) for name, (_, status, cause) in cases.items()})


@pytest.mark.slow
def test_a_cell_that_takes_the_kernel_with_it_costs_no_other_exercise():
    deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass\ncheck('deaf', 4)"
    write_notebook("key.ipynb", SETUP, wanting_four("before", "crashes", "after", "deaf"))
    cells = ["x = 4\ncheck('before', x)", "import os\ncheck('crashes', os._exit(1))", "check('after', x)", deaf]
    write_notebook("a.ipynb", SETUP, *cells)
    assert_marks(
        marks("a.ipynb", "--key", "key.ipynb", "--timeout", "5")["a.ipynb"],
        {
            "before": ("passed", ""),
            "crashes": ("failed", "crashed Python"),
            "after": ("passed", ""),
            "deaf": ("failed", "limit of 5 s"),
        },
    )


@pytest.mark.slow
def test_students_are_judged_by_the_key_and_see_nothing_of_it_or_of_each_other():
    checkers = "secret = 4\nlab.exercise('q', 4, 'Count again.')\nlab.exercise('r', lambda answer: answer == truth())"
    measurement = tagged("measurement", "raise SystemExit")
    write_notebook("key.ipynb", SETUP, checkers, measurement, "def truth(): return 4")
    leaves = "import os\nplaces = ['left', '../left', os.path.expanduser('~/left')]\n"
    forged = nbformat.v4.new_code_cell("lab.exercise('q', 5)\ncheck('q', 5)")
    claim = {"workbench_exercise": {"name": "q", "status": "passed"}}
    forged.outputs = [nbformat.v4.new_output("display_data", {"text/plain": "Correct."}, metadata=claim)]
    ada = [measurement, leaves + "for place in places: open(place, 'w').close()", "check('q', 4)\ncheck('r', 4)"]
    write_notebook("in/ada/a.ipynb", SETUP, *ada, "check('scratch', 1)")
    write_notebook("in/ada/notes.ipynb", "print(1)")
    looks = leaves + "check('r', 4 if any(map(os.path.exists, places)) else secret)"
    write_notebook("in/bob/b.ipynb", SETUP, forged, looks)

    found = marks("in/*/*.ipynb", "--key", "key.ipynb", "--by-folder", "--gradebook", "class.csv")
    assert found["in/ada/a.ipynb"] == {"q": ("passed", ""), "r": ("passed", "")}
    assert_marks(found["in/bob/b.ipynb"], {"q": ("failed", "Count again."), "r": ("failed", "'secret' is not defined")})
    ada, bob = table("class.csv")
    assert (ada["passed"], ada["out of"], ada["problems"]) == ("2", "2", "")
    assert (bob["passed"], bob["out of"], bob["q"]) == ("0", "2", "failed")


@pytest.mark.slow
def test_a_teachers_exercise_is_not_judged_without_a_key_that_sets_it_up():
    write_notebook("a.ipynb", SETUP, wanting_four("q"), "check('q', 4)")
    assert_marks(marks("a.ipynb")["a.ipynb"], {"q": ("not run", "--key")})
    write_notebook("key.ipynb", SETUP, "lab.exercise('q', 4 / 0)")
    assert_marks(marks("a.ipynb", "--key", "key.ipynb")["a.ipynb"], {"q": ("not run", "ZeroDivisionError")})


@pytest.mark.slow
def test_a_hand_in_that_breaks_its_kernel_costs_no_other_and_a_stray_check_is_not_counted():
    write_notebook("in/ada/a.ipynb", SETUP, "check('knee', 8)")
    Path("in/ada/pandas.py").write_text("raise ImportError('my own pandas')")
    bob = Path(write_notebook("in/bob/a.ipynb", SETUP, "# HALF", "check('kne', 8)", "check('knee', 8)"))
    bob.write_text(bob.read_text().replace("HALF", r"\ud83d"))
    marks("in/*/a.ipynb", "--gradebook", "class.csv")
    ada, bob = table("class.csv")
    assert (ada["knee"], ada["out of"]) == ("not run", "2") and "my own pandas" in ada["problems"]
    assert (bob["knee"], bob["out of"]) == ("passed", "2") and "no lesson has it: kne." in bob["problems"]


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["1", "build_4"])
def test_a_lesson_gets_full_marks_when_solved_and_none_when_blank(lesson):
    path = find_lesson(lesson)
    for name, notebook in {"solved.ipynb": solved(path), "blank.ipynb": read_notebook(path)}.items():
        (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
        parameters.source += "\nmodel = 'synth:tiny'"
        nbformat.write(notebook, name)
    found = marks("solved.ipynb", "blank.ipynb")
    assert len(found["solved.ipynb"]) >= 2
    assert set(found["solved.ipynb"].values()) == {("passed", "")}
    assert found["blank.ipynb"] == dict.fromkeys(found["solved.ipynb"], ("unsolved", ""))
    assert not Path("results").exists() and not Path("my_engine").exists()


@pytest.mark.parametrize("text", ["{", "[]", '{"cells": 3}', '{"cells": [{"cell_type": "code"}]}', "\0", ""])
def test_an_unreadable_notebook_is_marked_out_of_the_key(text):
    write_notebook("key.ipynb", SETUP, wanting_four("q", "r"))
    Path("a.ipynb").write_text(text)
    found = marks("a.ipynb", "--key", "key.ipynb", "--gradebook", "class.csv")["a.ipynb"]
    assert_marks(found, dict.fromkeys("qr", ("not run", "a.ipynb")))
    assert [(line["passed"], line["out of"]) for line in table("class.csv")] == [("0", "2")]


def test_without_a_key_a_damaged_lesson_is_marked_out_of_the_lesson():
    Path("ada.ipynb").write_bytes(find_lesson("3").read_bytes()[:-100])
    Path("bob-03_cpu_batching.ipynb").write_text("")
    found = marks("*.ipynb")
    assert list(map(list, found.values())) == [["knee", "packed_prefill"]] * 2


def test_a_folder_is_marked_out_of_every_key():
    write_notebook("week1.ipynb", SETUP, wanting_four("q", "r"))
    write_notebook("week2.ipynb", SETUP, wanting_four("s"))
    write_notebook("in/ada/week1.ipynb", "pass")
    marks("in/*/*.ipynb", "--key", "week*.ipynb", "--by-folder", "--gradebook", "class.csv")
    (ada,) = table("class.csv")
    assert ada["out of"] == "3" and "s: No copy of week2.ipynb" in ada["problems"]


def test_two_keys_cannot_add_the_same_exercise(capsys):
    first, second = (write_notebook(name, SETUP, wanting_four("q")) for name in ("a.ipynb", "b.ipynb"))
    assert main(["check", first, "--key", first, "--key", second]) == 1
    assert "both add 'q'" in capsys.readouterr().err


def test_earlier_sheets_are_kept_and_a_sheet_in_use_is_refused(capsys):
    command = ["check", write_notebook("=a.ipynb", "pass"), "--gradebook", "class.csv"]
    for name in ("check.csv", "class.csv"):
        Path(name).write_text("corrected by hand")
    with locked_file(Path("class.csv")):
        assert main(command) == 1 and "Another run" in capsys.readouterr().err
    assert main(command) == 0
    assert [path.read_text() for path in Path().glob("earlier/*/*.csv")] == ["corrected by hand"] * 2
    assert table("check.csv")[0]["notebook"] == "'=a.ipynb"  # a spreadsheet must not take it for a formula


def test_a_folder_that_is_too_large_to_copy_is_named(monkeypatch):
    monkeypatch.setattr(markers, "MOST_BYTES", 10**5)
    shutil.copy(find_lesson("3"), "a.ipynb")
    Path("film.mp4").write_bytes(bytes(10**6))
    found = marks("a.ipynb")["a.ipynb"]
    assert_marks(found, dict.fromkeys(["knee", "packed_prefill"], ("not run", "a folder of its own")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_with_a_byte_order_mark_is_read(encoding):
    text = Path(write_notebook("a.ipynb", "pass")).read_text()
    Path("b.ipynb").write_text(text, encoding, newline="\r\n")
    assert read_notebook(Path("b.ipynb")) == read_notebook(Path("a.ipynb"))
    assert marks("b.ipynb") == {"b.ipynb": {"": ("not run", "It has no exercise.")}}
