"""An output folder belongs to one run at a time, and shows only that run's results."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import WorkbenchError
from workbench.files import announce, move, write_text
from workbench.outputs import EARLIER, check_inputs_are_safe, new_archive

MANIFEST = ".workbench-run.json"  # the names that the last run wrote


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and refuse it if another run is writing there."""
    lock = FileLock(folder / ".workbench-run.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise WorkbenchError(
            f"Another run is writing to {folder}. Wait for it, or name another folder with -o."
        ) from None
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}. Name another folder with -o.") from error
    try:
        yield
    finally:
        lock.release()


def last_runs_names(folder: Path) -> list[str]:
    try:
        return [name for name in json.loads((folder / MANIFEST).read_bytes()) if Path(name).name == name]
    except (OSError, ValueError, TypeError):
        return []


def make_room(folder: Path, names: list[str], inputs: Iterable[str | Path] = (), staying: Collection[str] = ()) -> None:
    """Move the last run, and whatever else has one of these names, into `earlier/`; but not `staying`.

    Nothing is deleted. If that would take one of the command's `inputs`, or the folder that it runs in,
    nothing is moved.
    """
    present = os.listdir(folder)
    last = [name for name in last_runs_names(folder) if name in present and name != EARLIER]
    leaving = [name for name in dict.fromkeys([*names, *last]) if name not in staying]
    if old := [folder / name for name in leaving if os.path.lexists(folder / name)]:
        check_inputs_are_safe(old, [*inputs, Path.cwd()])
        archive = new_archive(folder)
        for path in filter(os.path.lexists, old):  # where the disk ignores capitals, two names may be one file
            move(path, archive / path.name)
        announce(f"Moved earlier results to {archive}.")
    write_text(folder / MANIFEST, json.dumps(names))
