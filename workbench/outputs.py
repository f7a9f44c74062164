"""The one way to write a user's files: lock the place, set aside whatever would be replaced, then write.

A command that writes single files, such as `convert -o m.gguf`, wraps its work in `replacing`:

    with replacing([output], inputs=[source]):
        write_text(output, text)  # or anything else that is built on `files.atomic`, as often as it likes

A command that fills a folder, such as `run -o results`, holds the folder for as long as it works:

    with locked(folder):
        set_aside(folder, ["index.html", "charts"], inputs)
        write_text(folder / "index.html", page)

`make_room` is `set_aside` for a folder that shows one run at a time: it also moves what the last run there wrote.

What is set aside goes to `earlier/DATE-…/` in the same folder, and the user is told. Setting aside only renames, so it
costs no space, and it moves either everything or nothing. It refuses to move one of the command's `inputs`, and it
deletes the temporary files that a killed write of the same names left behind.

A file's lock is separate from its folder's. So a lesson's `Experiment` can write inside a folder that `run` holds, and
two commands can write different files side by side. The system frees the locks of a process that is killed.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout

from workbench.errors import WorkbenchError
from workbench.files import FileInUse, announce, atomic, move, remove_partials, write_text

EARLIER = "earlier"
MANIFEST = ".workbench-run.json"  # the names that the last run in a folder wrote

Inputs = Iterable[str | Path | None]  # what a command reads; names that are no files, such as hub ids, are ignored


def _identity(path: Path) -> tuple[int, int]:
    """The same for every spelling of one file: through links, or in other capitals where the disk ignores them."""
    status = path.stat()
    return status.st_dev, status.st_ino


def check_inputs_are_safe(outputs: Iterable[Path], inputs: Inputs) -> None:
    """Refuse to go on if one of the files or folders that a command will replace or move is, or holds, an input."""
    at_risk = {_identity(output): output for output in outputs if os.path.exists(output)}
    for name in dict.fromkeys(inputs):
        path = Path(os.path.abspath(os.path.expanduser(name))) if name and "\0" not in str(name) else None
        if path is None or not os.path.exists(path):
            continue
        for place in (path, *path.parents, *path.resolve().parents):
            if output := at_risk.get(_identity(place)):
                raise WorkbenchError(
                    f"Writing {output} would replace or move {name}, which this command reads. Name another output."
                )


def _cannot_write(place: Path, error: OSError) -> WorkbenchError:
    return WorkbenchError(
        f"Cannot write to {place}: {error.strerror or error}. Free some space or choose another place."
    )


@contextmanager
def _holding(lock_file: Path, place: Path, wait_seconds: float) -> Iterator[None]:
    lock = FileLock(lock_file, timeout=wait_seconds)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise WorkbenchError(f"Another run is writing to {place}. Wait for it, or name another output.") from None
    except OSError as error:
        raise _cannot_write(place, error) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there, releasing the lock deletes it
            lock_file.unlink()
        lock.release()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and hold it. Refuse it if another command holds it."""
    with _holding(folder / ".workbench-run.lock", folder, 0):
        yield


@contextmanager
def locked_file(path: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Hold one file's name. Refuse it if another writer still holds it after `wait_seconds`."""
    with _holding(path.parent / f".{path.name}.output.lock", path, wait_seconds):
        yield


def spare_table(path: Path) -> Path:
    """Where a table goes while a spreadsheet has the CSV file `path` open."""
    return path.with_suffix(".new.csv")


def new_archive(folder: Path) -> Path:
    """An empty folder under `earlier/`, for what is about to be replaced."""
    try:
        (folder / EARLIER).mkdir(exist_ok=True)
        return Path(mkdtemp(prefix=datetime.now().strftime("%Y-%m-%d-%H%M%S-"), dir=folder / EARLIER))
    except OSError as error:
        raise _cannot_write(folder / EARLIER, error) from error


def _transfer(path: Path, kept: Path) -> None:
    kept.parent.mkdir(parents=True, exist_ok=True)
    try:
        move(path, kept)
    except FileInUse:
        if path.suffix != ".csv":
            raise
        with atomic(kept) as partial:  # an open spreadsheet must not stop a run, so its table is copied
            shutil.copy2(path, partial)
        if (spare := spare_table(path)).exists():
            move(spare, spare_table(kept))


def _put_back(folder: Path, names: Iterable[str], archive: Path) -> None:
    """Undo a setting aside, for the names that nothing has taken since. What cannot go back stays in `archive`."""
    for name in names:
        if not os.path.lexists(folder / name):
            with suppress(OSError, FileInUse):
                move(archive / name, folder / name)
    with suppress(OSError):  # each is removed only if it is empty
        archive.rmdir()
        archive.parent.rmdir()


def _move_to_archive(folder: Path, names: Iterable[str], inputs: Inputs) -> Path | None:
    names = list(dict.fromkeys(names))
    old = [name for name in names if os.path.lexists(folder / name)]
    check_inputs_are_safe([folder / name for name in old], [*inputs, os.curdir])
    archive = None
    try:
        for name in names:
            remove_partials(folder / name)
        for name in old:
            archive = archive or new_archive(folder)
            if os.path.lexists(folder / name):  # where the disk ignores capitals, two names may be one file
                _transfer(folder / name, archive / name)
    except BaseException as error:
        if archive:
            _put_back(folder, old, archive)
        if isinstance(error, OSError):
            raise _cannot_write(folder, error) from error
        raise
    return archive


def _say_what_moved(archive: Path | None) -> None:
    if archive and archive.exists():
        names = sorted(os.listdir(archive))
        shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        announce(f"Kept the earlier {shown} in {archive}.")


def set_aside(folder: Path, names: Iterable[str], inputs: Inputs = ()) -> Path | None:
    """Move the files and folders with these names, in this order, from `folder` to a new folder under its `earlier/`.

    The caller holds the lock. Returns the new folder, or None if none of the names exists.
    """
    archive = _move_to_archive(folder, names, inputs)
    _say_what_moved(archive)
    return archive


@contextmanager
def replacing(paths: Iterable[Path], inputs: Inputs = ()) -> Iterator[None]:
    """Hold these files for the block to write, with the present ones set aside.

    If the block ends without having written one of them, as after an error or Ctrl-C, the earlier file is put back.
    """
    paths = list(dict.fromkeys(paths))
    inputs = list(inputs)
    for path in paths:
        if os.path.exists(path) and not os.path.isfile(path):
            kind = "folder" if os.path.isdir(path) else "device or a pipe"
            raise WorkbenchError(f"{path} is a {kind}. Name a file to write.")
    check_inputs_are_safe(paths, inputs)
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(locked_file(path))
        for folder in dict.fromkeys(path.parent for path in paths):
            names = [path.name for path in paths if path.parent == folder]
            if archive := _move_to_archive(folder, names, inputs):
                stack.callback(_say_what_moved, archive)
                stack.callback(_put_back, folder, names, archive)
        yield


def last_runs_names(folder: Path) -> list[str]:
    """The names that `make_room` last reserved in `folder`."""
    try:
        names = json.loads((folder / MANIFEST).read_bytes())
        return [name for name in names if Path(name).name == name and name not in ("", os.pardir, EARLIER)]
    except (OSError, ValueError, TypeError):
        return []


def make_room(folder: Path, names: list[str], inputs: Inputs = (), staying: Collection[str] = ()) -> None:
    """Reserve `names` in a locked folder. Set aside what has them now and what the last run wrote, except `staying`."""
    set_aside(folder, [name for name in (*names, *last_runs_names(folder)) if name not in staying], inputs)
    remove_partials(folder / MANIFEST)
    write_text(folder / MANIFEST, json.dumps(names))
