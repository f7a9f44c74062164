"""A Jupyter kernel in this very environment, whatever other `python3` kernels are installed."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import zmq
from jupyter_client.manager import KernelManager

from workbench.files import child_environment

KERNEL_NAME = "python3"  # the name that the notebooks ask for, so that they also run on any other Jupyter
LONGEST_SOCKET_FOLDER = 95  # bytes; a socket's whole path may have 103 on macOS


def _has_socket_files(home: str | Path) -> bool:
    return sys.platform != "win32" and len(os.fsencode(home)) <= LONGEST_SOCKET_FOLDER


def private_transport(home: Path) -> dict[str, str]:
    """A socket file in a private folder, which no other user can reach; or else loopback, encrypted if Jupyter can."""
    if _has_socket_files(home):
        return {"transport": "ipc", "ip": str(home / "k")}
    can_encrypt = hasattr(KernelManager, "transport_encryption") and zmq.has("curve")
    return {"transport_encryption": "auto"} if can_encrypt else {}


@contextmanager
def kernel_home() -> Iterator[Path]:
    """A Jupyter data folder whose `kernels/python3` is this Python, with the headless guard loaded."""
    environment = child_environment()
    spec: dict[str, object] = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "--ext=workbench.lab.guard", "-f", "{connection_file}"],
        "display_name": "Python 3 (workbench)",
        "language": "python",
        # Jupyter expands $NAME in these.
        "env": {n: environment[n].replace("$", "$$") for n in ("PYTHONPATH", "WORKBENCH_CACHE") if n in environment},
    }
    # Windows cannot delete a folder until the killed kernel has let go of it.
    with TemporaryDirectory(prefix="workbench-kernel-", ignore_cleanup_errors=True) as home:
        if not _has_socket_files(home):
            from ipykernel.kernelspec import get_kernel_dict  # slow to import

            spec["metadata"] = get_kernel_dict()["metadata"]  # says whether the kernel can encrypt
        folder = Path(home, "kernels", KERNEL_NAME)
        folder.mkdir(parents=True)
        (folder / "kernel.json").write_text(json.dumps(spec))
        yield Path(home)
