import csv
import errno
import json
from dataclasses import asdict
from pathlib import Path

import pytest

import workbench as wb
from workbench.measure.results import Chart, Results, Row, read_results, write_results


@pytest.fixture
def results():
    row = Row(arm="-x", model='=1+1,"é"\n', metric="gain", unit="×", samples=[-1.5, 2, 4], threads=2)
    return Results("lesson", "2026-01-01T00:00:00+00:00", {"seed": 0}, {"cpu": "x"}, [row], [Chart("c", "T")], "Done.")


def test_results_come_back_whole(results, tmp_path):
    write_results(tmp_path, results)
    assert read_results(tmp_path / "lesson.json") == results


def test_text_stays_text_in_a_spreadsheet(results, tmp_path):
    write_results(tmp_path, results)
    with (tmp_path / "lesson.csv").open(encoding="utf-8", newline="") as file:
        (record,) = csv.DictReader(file)
    assert (record["model"], record["arm"], record["low"], record["median"]) == ('\'=1+1,"é"\n', "'-x", "-1.5", "2.0")


def test_a_full_disk_leaves_the_earlier_file_whole(results, tmp_path, monkeypatch):
    write_results(tmp_path, results)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    write_bytes = Path.write_bytes

    def fill_up(path, *_, **__):
        write_bytes(path, b"{half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        write_results(tmp_path, results)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("content", "cause"), [("{half", "damaged"), ("[]", "damaged"), (json.dumps({"format": 99}), "Upgrade")]
)
def test_an_unreadable_file_is_named(tmp_path, content, cause):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(wb.WorkbenchError, match=f"r.json.*{cause}"):
        read_results(tmp_path / "r.json")


def test_a_file_of_format_1_opens_whole():
    """The file stands for what users have stored. Never rewrite it: a new format gets a migration and a new file."""
    path = Path(__file__).with_name("format-1.json")
    assert {"format": 1, **asdict(read_results(path))} == json.loads(path.read_text())
