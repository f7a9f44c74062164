"""Where the workbench keeps its files, how it writes them whole or not at all, and how it reads typed ones."""

import atexit
import codecs
import errno
import glob
import io
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
import uuid
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from workbench.errors import WorkbenchError

PACKAGE = Path(__file__).resolve().parent
Stamp = tuple[tuple[str, int, int], ...]  # each file's path, size and time of change
NOTICE_LABELS = ("note: ", "warning: ")
SPARE_CACHE = "_WORKBENCH_SPARE_CACHE"  # in the environment, so that child processes use their parent's
LONGEST_NAME = 220  # in bytes of UTF-8. Disks allow 255, and an extension and a temporary file's ending need the rest.
# On Windows, a virus scanner or an indexer keeps a new file open for a moment, and nobody can replace it meanwhile.
RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.6) if sys.platform == "win32" else ()

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def cache_folder() -> Path:
    """Converted models and compiled kernels live here."""
    if named := os.environ.get("WORKBENCH_CACHE"):
        return Path(named).expanduser().resolve()
    import platformdirs  # a bare GPU host may lack it, and can name the folder instead

    return Path(platformdirs.user_cache_dir("workbench")).resolve()


def _can_write_in(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def in_cache(section: str, name: str) -> Path:
    """The place of one entry. What a read-only cache lacks goes to a folder that lasts as long as this process."""
    path = cache_folder() / section / name
    if os.path.exists(path) or _can_write_in(path.parent):
        return path
    if SPARE_CACHE not in os.environ:
        warnings.warn(
            f"Cannot write to the cache folder {cache_folder()}, so what is compiled or converted now is not kept. "
            "Set WORKBENCH_CACHE to a folder that you can write to.",
            stacklevel=1,
        )
        os.environ[SPARE_CACHE] = tempfile.mkdtemp(prefix="workbench-cache-")
        atexit.register(shutil.rmtree, os.environ[SPARE_CACHE], ignore_errors=True)
    return Path(os.environ[SPARE_CACHE], section, name)


def shipped(name: str) -> Path:
    """The `notebooks` or `data` folder: inside the package when installed, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def file_name(what: str, name: object) -> str:
    """Return `name` if every system takes it as the name of a file."""
    if not isinstance(name, str) or not re.fullmatch(r'(?!\.)[^\x00-\x1f<>:"/\\|?*\ud800-\udfff]+', name):
        raise WorkbenchError(
            f"{what} becomes a file's, so it cannot be {name!r:.60}. Use letters, digits, spaces or dashes."
        )
    if (size := len(name.encode())) > LONGEST_NAME:
        raise WorkbenchError(
            f"{what} becomes a file's, so it cannot be longer than {LONGEST_NAME} bytes. {name!r:.30}… has {size}. "
            "Shorten it."
        )
    return name


def stamp_of(files: Iterable[Path]) -> Stamp:
    """Changes when one of the files is written, replaced or removed."""
    states = {str(file.resolve()): file.stat() for file in files if os.path.isfile(file)}
    return tuple((name, status.st_size, status.st_mtime_ns) for name, status in states.items())


def child_environment() -> dict[str, str]:
    """An environment in which a child Python imports this same workbench, even from an uninstalled checkout."""
    environment = dict(os.environ, WORKBENCH_CACHE=str(cache_folder()))
    if (PACKAGE.parent / "pyproject.toml").exists():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return environment


def _stderr_is_a_notebook() -> bool:
    return type(sys.stderr).__module__ == "ipykernel.iostream"


def notice_stream() -> TextIO:
    """Where notices and progress bars go.

    On the command line that is stderr, because stdout carries results. A notebook paints stderr red like an error,
    so there it is stdout.
    """
    return sys.stdout if _stderr_is_a_notebook() else sys.stderr


def announce(message: str) -> None:
    """Tell the user about slow or surprising work. In a notebook, a label sets the message apart from results."""
    needs_label = _stderr_is_a_notebook() and not message.startswith(NOTICE_LABELS)
    print(f"note: {message}" if needs_label else message, file=notice_stream(), flush=True)


def announce_our_warnings() -> None:
    """In a notebook, show the workbench's warnings as notices. Filters still apply, and others' look as before."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        warner = next(module for module in modules if not module.endswith("warnings"))
        if warner.startswith("workbench.") and issubclass(category, UserWarning):
            announce(f"warning: {message}")
        else:
            show_other(message, category, *place, **more)

    if _stderr_is_a_notebook():
        warnings.showwarning = show


class FileInUse(WorkbenchError):
    """Another program has the file open, and Windows lets nobody replace or move it."""


def move(source: Path, target: Path) -> None:
    """Rename `source`, over `target` if there is one."""
    name = source if source.name == target.name else target  # the one that a reader may have open
    for seconds in (*RETRY_SECONDS, None):
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if seconds is None:
                raise FileInUse(
                    f"Cannot replace {name}: {error.strerror}. If Excel or another program has it open, close it."
                ) from error
            time.sleep(seconds)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block ends well."""
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            move(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
        ) from error


def remove_partials(path: Path) -> None:
    """Delete the temporary files that killed writers of `path`, or of the files in that folder, left behind.

    The caller holds a lock on `path`, so no living writer owns one.
    """
    ending = f".{'[0-9a-f]' * 8}.partial"
    beside = path.parent.glob(f".{glob.escape(path.name)}{ending}")
    inside = path.rglob(f".*{ending}") if os.path.isdir(path) and not path.is_symlink() else ()
    for leftover in (*beside, *inside):
        leftover.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def append_text(path: Path, text: str, before: str = "") -> None:
    """Add `text` to a file, ahead of its ending `before`. A write that fails is undone, and raises OSError."""
    ending = before.encode()
    data = text.encode("utf-8", "backslashreplace") + ending
    with path.open("r+b", buffering=0) as file:
        place = file.seek(-len(ending), os.SEEK_END)
        try:
            if file.write(data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            file.truncate(place + len(ending))
            file.seek(place)
            file.write(ending)
            raise


def _encoding_of(data: bytes, where: str) -> str:
    """Return the encoding that a file's byte-order mark names, or UTF-8 if it has none."""
    encoding = next((encoding for mark, encoding in MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise WorkbenchError(f"{where} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    return encoding


def read_text(name: str) -> str:
    """The text of a file, or of standard input for "-", with plain line ends and without a byte-order mark."""
    where = "Standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {where}: {error.strerror}. Check the path.") from error
    encoding = _encoding_of(data, where)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise WorkbenchError(
            f"{where} is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}; it may be in a "
            "legacy encoding such as Windows-1252. Save it as UTF-8."
        ) from error


def read_lines(name: str) -> Generator[str, None, None]:
    """The lines of what `read_text` would give, one at a time, for a file that may be larger than memory."""
    where = "Standard input" if name == "-" else name
    try:
        with (
            open(sys.stdin.fileno() if name == "-" else Path(name).expanduser(), "rb", closefd=name != "-") as file,
            io.TextIOWrapper(file, _encoding_of(file.peek(4), where)) as text,
        ):
            yield from (line.removesuffix("\n") for line in text)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {where}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise WorkbenchError(
            f"{where} is not valid {error.encoding.upper()}; it may be in a legacy encoding such as Windows-1252. "
            "Save it as UTF-8."
        ) from error


def read_prompt(name: str) -> str:
    """Editors and `echo` leave unseen whitespace at the end, which would change what the model writes next."""
    return read_text(name).rstrip(" \t\n")


def _lock_of_entry(path: Path) -> FileLock:
    return FileLock(path.parent / f".{path.name}.lock")


def remove_abandoned_partials(folder: Path) -> None:
    """Delete what killed writers left in a folder of the cache whose entries are all made under `cache_lock`."""
    for partial in folder.glob(".*.*.partial"):
        path = folder / partial.name[1:].rsplit(".", 2)[0]
        with suppress(OSError), _lock_of_entry(path).acquire(timeout=0):  # a living writer holds the lock
            remove_partials(path)


@contextmanager
def cache_lock(path: Path) -> Iterator[None]:
    """Let one process at a time make `path` in the cache, and sweep up after one that was killed at it."""
    lock = _lock_of_entry(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write to the cache folder {cache_folder()}: {error.strerror}. "
            "Set WORKBENCH_CACHE to a folder that you can write to."
        ) from error
    try:
        remove_partials(path)
        yield
    finally:
        lock.release()
