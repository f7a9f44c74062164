"""Locking, setting aside and writing, as every command does it."""

import errno
import os
from pathlib import Path

import pytest

from workbench import WorkbenchError, files
from workbench.files import write_text
from workbench.outputs import MANIFEST, locked, make_room, replacing, set_aside


def contents(folder):
    """Each file's text by its path, with the date of an archive left out."""
    found = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        parts = path.relative_to(folder).parts
        found["/".join(parts[:1] + parts[2:] if parts[0] == "earlier" else parts)] = path.read_text()
    return found


def test_a_replaced_file_is_kept_and_a_killed_write_leaves_nothing(tmp_path, capsys):
    path = tmp_path / "m[1].gguf"
    for name in (path.name, f".{path.name}.0123abcd.partial", f".{path.name}.output.lock", ".other.0123abcd.partial"):
        (tmp_path / name).write_text("old")
    with replacing([path]):
        write_text(path, "first")
        write_text(path, "new")
    assert contents(tmp_path) == {path.name: "new", f"earlier/{path.name}": "old", ".other.0123abcd.partial": "old"}
    assert str(tmp_path / "earlier") in capsys.readouterr().err


@pytest.mark.parametrize("failure", [WorkbenchError, KeyboardInterrupt])
def test_a_command_that_fails_before_it_writes_changes_nothing(tmp_path, capsys, failure):
    write_text(tmp_path / "a", "old")
    with pytest.raises(failure), replacing([tmp_path / "a", tmp_path / "b"]):
        raise failure
    assert os.listdir(tmp_path) == ["a"] and contents(tmp_path) == {"a": "old"} and not capsys.readouterr().err


def test_an_input_a_folder_and_a_file_that_is_being_written_are_refused(tmp_path):
    write_text(path := tmp_path / "a", "old")
    for output, inputs, cause in [
        (path, [None, "org/model", path], "which this command reads"),
        (tmp_path, [], "folder"),
    ]:
        with pytest.raises(WorkbenchError, match=cause), replacing([output], inputs):
            pass
    assert contents(tmp_path) == {"a": "old"}
    with locked(tmp_path), replacing([path]), replacing([tmp_path / "b"]):
        for second in (locked(tmp_path), replacing([path])):
            with pytest.raises(WorkbenchError, match="Another run"), second:
                pass


def test_setting_aside_moves_everything_or_nothing(tmp_path, monkeypatch):
    def full_at_b(source, target, replace=Path.replace):
        if source.name == "b":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    for name in "ab":
        write_text(tmp_path / name, name)
    monkeypatch.setattr(Path, "replace", full_at_b)
    with pytest.raises(WorkbenchError, match="No space"):
        set_aside(tmp_path, ["a", "b"])
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_table_that_a_spreadsheet_holds_is_copied(tmp_path, monkeypatch):
    def held(source, target, replace=Path.replace):
        if source == tmp_path / "a.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    write_text(tmp_path / "a.csv", "open")
    write_text(tmp_path / "a.new.csv", "spare")
    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr(files, "RETRY_SECONDS", ())
    set_aside(tmp_path, ["a.csv"])
    assert contents(tmp_path) == {"a.csv": "open", "earlier/a.csv": "open", "earlier/a.new.csv": "spare"}


def test_a_folder_shows_one_run_at_a_time(tmp_path):
    make_room(tmp_path, ["first"])
    for name in ("first/rows", "first/.rows.0123abcd.partial", "second", "notes"):
        write_text(tmp_path / name, name)
    make_room(tmp_path, ["second"])
    assert contents(tmp_path).keys() == {MANIFEST, "notes", "earlier/first/rows", "earlier/second"}
