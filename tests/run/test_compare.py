import csv
import json
import re
from xml.etree import ElementTree

from tests.support import write_results
from workbench.cli import main
from workbench.results.format import Measurement, Results


def hand_in(folder, small, large, threads=2):
    rows = [
        Measurement(
            lesson="l", experiment="e", arm="a", batch_size=size, threads=threads, metric="m", unit="u", samples=samples
        )
        for size, samples in ((1, small), (8, large))
    ]
    write_results(folder, Results("l", "2026", {}, {"cpu": "<script>$x$"}, rows, takeaway="Done."))
    return folder / "l.json"


def test_single_runs_get_a_ratio_and_no_verdict_and_bad_files_are_named(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hand_in(tmp_path / "a/results/l", [9, 10, 11], [50, 51])
    hand_in(tmp_path / "a/results/earlier/old", [1, 1], [1, 1])
    hand_in(tmp_path / "b/results/l", [10.5, 12], [100, 104], threads=4)
    hand_in(tmp_path / "_c/results", [10], [20, 30])
    for name, change in {"newer": {"format": 99}, "odd": {"lesson": ["x"]}, "empty": {"rows": [{}]}}.items():
        file = hand_in(tmp_path / "d" / name, [1], [1])
        file.write_text(json.dumps(json.loads(file.read_text()) | change))

    assert main(["compare", "a/results", "b/results", "_c/results", "d", "absent"]) == 0
    out, err = capsys.readouterr()
    warnings = err.splitlines()
    assert re.search(r"b/results +2\.02 +noise unknown +threads", out)
    assert len(warnings) == 4 and all(
        any(name in line for line in warnings) for name in ("newer", "odd", "empty", "absent")
    )
    rows = list(csv.DictReader((tmp_path / "comparison/comparison.csv").read_text().splitlines()))
    assert [(r["run"], r["case"], r["verdict"], r["differs_in"]) for r in rows] == [
        ("a/results", "a, batch_size=1", "baseline", ""),
        ("a/results", "a, batch_size=8", "baseline", ""),
        ("b/results", "a, batch_size=1", "noise unknown", "threads"),
        ("b/results", "a, batch_size=8", "noise unknown", "threads"),
        ("_c/results", "a, batch_size=1", "noise unknown", ""),
        ("_c/results", "a, batch_size=8", "noise unknown", ""),
    ]
    page = (tmp_path / "comparison/index.html").read_text()
    assert "<script>" not in page and "exceed the noise" not in page and "<td>2.02×</td>" in page
    assert [float(r["ratio"]) for r in rows[2:]] == [11.25 / 10, 102 / 50.5, 1, 25 / 50.5]
    assert not any(r["ratio_low"] for r in rows)


def test_nothing_readable_is_an_error(tmp_path):
    assert main(["compare", str(tmp_path), "-o", str(tmp_path / "out")]) == 1


def test_folders_whose_names_are_not_utf_8_or_hold_control_characters(tmp_path):
    for name in ("Ann\x1b", "Jos\udce9"):
        hand_in(tmp_path / "class" / name, [1, 2], [3, 4])
    assert main(["compare", str(tmp_path / "class"), "-o", str(tmp_path / "out")]) == 0
    assert "Jos\\udce9" in (tmp_path / "out/comparison.csv").read_text()
    assert ElementTree.parse(tmp_path / "out/charts/01.svg").getroot().tag.endswith("svg")


def test_the_terminal_says_that_runs_were_disturbed_and_how_they_differ(tmp_path, capsys):
    for name, threads, rate in (("a", 1, 1), ("b", 2, 25)):
        row = Measurement(arm="a", metric="m", unit="tok/s", samples=[rate] * 2, threads=threads, disturbed=True)
        write_results(tmp_path / name, Results("l", "2026", {}, {}, [row]))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "-o", str(tmp_path / "out")]) == 0
    out, err = capsys.readouterr()
    assert "cannot tell: disturbed" in out and "threads" in out and "higher" not in out and "Disturbed" in err
