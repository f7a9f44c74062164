import csv
import errno
import json
from dataclasses import asdict
from pathlib import Path

import pandas
import pytest

import workbench as wb
from tests.support import STORED, write_results
from workbench.results.format import ORIGINS, Chart, Measurement, Results, read_file


@pytest.fixture
def results():
    row = Measurement(
        arm="-x", model='=1+1,"é"\n', metric="gain", unit="×", samples=[-1.5, 2, 4], threads=2, conditions={"mine": "é"}
    )
    return Results("lesson", "2026-01-01T00:00:00+00:00", {"seed": 0}, {"cpu": "x"}, [row], [Chart("c", "T")], "Done.")


def test_results_come_back_whole(results, tmp_path):
    write_results(tmp_path, results)
    assert read_file(tmp_path / "lesson.json") == results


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
        read_file(tmp_path / "r.json")


def test_a_file_of_format_1_opens_whole():
    """The file stands for what users have stored. Never rewrite it: a new format gets a migration and a new file."""
    path = STORED / "format-1.json"
    stored = json.loads(path.read_text())
    stored["rows"] = [row | {"conditions": {}} for row in stored["rows"]]
    assert {"format": 1, **asdict(read_file(path))} == stored
    frame = wb.read_results(path, origin="all")
    for row, (_, line) in zip(stored["rows"], frame.iterrows(), strict=True):
        assert {name: line[name] for name, value in row.items() if value not in (None, {})}.items() <= row.items()
    assert set(wb.read_results(path)["origin"]) == {"measured"} != set(frame["origin"])


def test_a_file_of_format_2_opens_whole():
    path = STORED / "format-2.json"
    assert {"format": 2, **asdict(read_file(path))} == json.loads(path.read_text())
    assert wb.read_results(path)["window"].tolist() == [64, 64]


def test_a_pivot_of_the_csv_does_not_mix_estimates_with_measurements(results, tmp_path):
    results.rows = [Measurement(arm="a", metric="m", unit="", samples=[n], origin=o) for n, o in enumerate(ORIGINS)]
    write_results(tmp_path, results)
    pivot = pandas.read_csv(tmp_path / "lesson.csv").pivot_table(index="arm", values="median")["median"]
    assert (pivot["a"], pivot["a (estimated)"]) == (0, 3)


@pytest.mark.parametrize("content", ["{", "", "\0" * 9, "{}", "[]", '{"lesson": "x", "takeaway": null}'])
def test_a_damaged_file_is_an_error_unless_it_is_to_be_skipped(results, tmp_path, content):
    for name in ("good", "bad"):
        write_results(tmp_path / name, results)
    (tmp_path / "bad/lesson.json").write_text(content)
    (tmp_path / "mine.json").write_text('{"my": "own"}')
    with pytest.raises(wb.WorkbenchError, match=r"bad.lesson\.json.*skip_damaged=True"):
        wb.read_results(tmp_path)
    with pytest.warns(UserWarning, match=r"bad.lesson\.json") as warned:
        assert wb.read_results(tmp_path, skip_damaged=True)["arm"].tolist() == ["-x"]
    assert len(warned) == 1


def test_a_table_is_read_through_its_json_file(results, tmp_path):
    write_results(tmp_path, results)
    assert wb.read_results(tmp_path / "lesson.csv")["arm"].tolist() == ["-x"]
    (tmp_path / "mine.csv").write_text("a,b\n")
    for name, cause in [("mine.csv", "no mine.json"), ("absent", "does not exist")]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.read_results(tmp_path / name)
