"""Where the workbench keeps its files, how it writes them whole or not at all, and how it reads typed ones."""

import codecs
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from workbench.errors import WorkbenchError

PACKAGE = Path(__file__).resolve().parent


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


def shipped(name: str) -> Path:
    """The `notebooks` or `data` folder: inside the package when installed, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def child_environment() -> dict[str, str]:
    """An environment in which a child Python imports this same workbench, even from an uninstalled checkout."""
    environment = dict(os.environ, WORKBENCH_CACHE=str(cache_folder()))
    if (PACKAGE.parent / "pyproject.toml").exists():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return environment


def announce(message: str) -> None:
    """Tell the user about slow or surprising work. It goes to stderr, because stdout carries results."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block ends well."""
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def read_text(name: str) -> str:
    """The text of a file, or of standard input for "-", with plain line ends and without a byte-order mark."""
    where = "Standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {where}: {error.strerror}. Check the path.") from error
    encoding = next((encoding for mark, encoding in MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise WorkbenchError(f"{where} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise WorkbenchError(
            f"{where} is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}; it may be in a "
            "legacy encoding such as Windows-1252. Save it as UTF-8."
        ) from error


@contextmanager
def cache_lock(path: Path) -> Iterator[None]:
    """Let one process at a time make `path` in the cache, and sweep up after one that was killed at it."""
    lock = FileLock(path.parent / f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise WorkbenchError(
            f"Cannot write to the cache folder {cache_folder()}: {error.strerror}. "
            "Set WORKBENCH_CACHE to a folder that you can write to."
        ) from error
    try:
        for leftover in path.parent.glob(f".{path.name}.*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()
