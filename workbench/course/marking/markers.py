"""The Jupyter kernel in which one hand-in runs, on a copy of its files."""

import json
import os
import queue
import shutil
import stat
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub.constants import HF_HOME
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from workbench.errors import WorkbenchError
from workbench.lab.kernel import KERNEL_NAME, kernel_home, private_transport

START_SECONDS = 600  # for Python and the workbench to load, on the busiest machine
STOP_SECONDS = 3  # for a cell to end once it has been interrupted
MOST_FILES = 20_000
MOST_BYTES = 2 * 10**9  # of the files that are copied, other than models
LARGE_BYTES = 50 * 10**6
MODEL_SUFFIXES = (".gguf", ".safetensors")
ANSWERS = f"__import__('importlib').import_module('{__package__}.answers')"  # leaves no name in the notebook

Ending = Literal["ended", "interrupted", "stuck", "crashed"]  # after the last two, the kernel is of no more use


def _is_for_tools(folder: Path) -> bool:
    """Say whether a folder belongs to a tool, as .git, .ipynb_checkpoints and virtual environments do."""
    return folder.name.startswith(".") or folder.name == "__pycache__" or os.path.exists(folder / "pyvenv.cfg")


@dataclass(frozen=True)
class Folder:
    """A notebook's folder, and what a kernel gets of it: subfolders, copies of files, and links to files."""

    path: Path
    subfolders: list[Path]
    copied: list[Path]
    linked: list[Path]

    def copy_to(self, target: Path) -> None:
        def place(path: Path) -> Path:
            return target / path.relative_to(os.path.abspath(self.path))

        for folder in [target, *map(place, self.subfolders)]:
            folder.mkdir(parents=True)
        for file in self.linked:
            place(file).symlink_to(file)
        for file in self.copied:
            with suppress(FileNotFoundError):  # another program's temporary file
                shutil.copy2(file, copy := place(file))
                copy.chmod(copy.stat().st_mode | stat.S_IWUSR)  # hand-ins are often kept read-only


def folder_of(notebook: Path, others: Collection[Path], may_link: bool) -> Folder:
    """List a notebook's folder and everything below it, except the files and folders `others` (absolute paths).

    With `may_link`, large files will be linked and not copied. A cell can write through a link, so this is only for the
    teacher's own notebook.
    """
    may_link = may_link and os.name == "posix"  # Windows lets only some users make links
    found = Folder(notebook.parent, [], [], [])
    size = 0
    for parent, folders, names in os.walk(os.path.abspath(notebook.parent), followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if here / name not in others and not _is_for_tools(here / name)]
        found.subfolders.extend(here / name for name in folders)
        readable = [here / name for name in names if here / name not in others and os.access(here / name, os.R_OK)]
        for file in filter(Path.is_file, readable):
            if may_link and file.stat().st_size > LARGE_BYTES:
                found.linked.append(file)
            else:
                found.copied.append(file)
                size += 0 if file.suffix.lower() in MODEL_SUFFIXES else file.stat().st_size
        if len(found.subfolders) + len(found.copied) > MOST_FILES or size > MOST_BYTES:
            raise WorkbenchError(
                f"Marking copies the files beside {notebook}, and they are over {MOST_FILES:,} or over "
                f"{MOST_BYTES / 1e9:g} GB. Move the notebook, with the files that it needs, to a folder of its own."
            )
    return found


class Marker:
    """Runs cells in a kernel, one after another. Their output is discarded, and they get no standard input."""

    def __init__(self, manager: KernelManager, client: Any, scratch: Path) -> None:
        self._manager = manager
        self._client = client
        self._scratch = scratch
        self._journal = scratch / "journal"
        self._bytes_read = 0
        self._journal.touch()

    def _wait(self, seconds: float) -> Ending | None:
        """Wait for the running cell, and return how it ended. Return None if it is still running after `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                self._reply = self._client.get_shell_msg(timeout=0.1)["content"]
                exits = any(item.get("source") == "ask_exit" for item in self._reply.get("payload", []))
                return "crashed" if exits else "ended"
            if not self._manager.is_alive():
                return "crashed"
        return None

    def run(self, source: str, seconds: float, turns: int = 1) -> Ending:
        """Interrupt the cell each time that `seconds` have passed, at most `turns` times."""
        source = source.encode(errors="replace").decode()  # JSON can hold half a character, which no kernel takes
        self._client.execute(source, allow_stdin=False, stop_on_error=False)
        for turn in range(turns):
            if ending := self._wait(seconds):
                return "interrupted" if turn and ending == "ended" else ending
            self._manager.interrupt_kernel()
        return "interrupted" if self._wait(STOP_SECONDS) == "ended" else "stuck"

    def _call(self, call: str) -> None:
        self._client.execute(f"{ANSWERS}.{call}", silent=True, allow_stdin=False)
        if self._wait(START_SECONDS) != "ended":
            raise WorkbenchError("The kernel for marking died or did not answer. Check that memory has not run out.")
        if self._reply["status"] != "ok":
            raise WorkbenchError(f"The kernel for marking failed: {self._reply['ename']}: {self._reply['evalue']}")

    def start(self) -> None:
        self._call(f"start({str(self._journal)!r}, {str(self._scratch / 'home')!r})")

    def begin_key(self, number: int, folder: Folder) -> None:
        folder.copy_to(copy := self._scratch / f"key-{number}")
        self._call(f"recorder.begin_key({str(copy)!r})")

    def end_key(self) -> None:
        self._call("recorder.end_key()")

    def news(self) -> list[dict[str, str]]:
        """Return the entries that have been added to the journal since the last call."""
        with self._journal.open("rb") as journal:
            journal.seek(self._bytes_read)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        return list(map(json.loads, lines))


@contextmanager
def marker(folder: Folder) -> Iterator[Marker]:
    """Start a fresh kernel in a copy of `folder`. However the block ends, the kernel and the copy are removed."""
    with kernel_home() as home:
        scratch = home.resolve()
        folder.copy_to(scratch / "hand-in" / "files")
        for name in ("home", "temporary"):
            (scratch / name).mkdir()
        manager = KernelManager(
            kernel_name=KERNEL_NAME,
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(home / "kernels")]),
            connection_file=str(home / "k.json"),
            **private_transport(home),
        )
        environment = os.environ | {"IPYTHONDIR": str(scratch / "home"), "TMPDIR": str(scratch / "temporary")}
        environment["HF_HOME"] = HF_HOME  # the kernel gets a home folder of its own, but the teacher's downloads
        client = None
        try:
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            manager.start_kernel(cwd=str(scratch / "hand-in" / "files"), env=environment, **silent)
            client = manager.client()
            client.start_channels(iopub=False, stdin=False, hb=False, control=False)
            running = Marker(manager, client, scratch)
            running.start()
            yield running
        finally:
            if client:
                client.stop_channels()
            if manager.has_kernel:
                manager.shutdown_kernel()  # asks first, then terminates, then kills
