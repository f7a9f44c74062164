"""A Jupyter kernel in this very environment, whatever other `python3` kernels are installed."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ipykernel.kernelspec import get_kernel_dict

from workbench.files import child_environment

KERNEL_NAME = "python3"  # the name that the notebooks ask for, so that they also run on any other Jupyter


@contextmanager
def kernel_home() -> Iterator[Path]:
    """A Jupyter data folder whose `kernels/python3` is this Python, with the headless guard loaded."""
    environment = child_environment()
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "--ext=workbench.teach.guard", "-f", "{connection_file}"],
        "display_name": "Python 3 (workbench)",
        "language": "python",
        "metadata": {"supported_encryption": get_kernel_dict()["metadata"].get("supported_encryption", [])},
        # Jupyter expands $NAME in these.
        "env": {n: environment[n].replace("$", "$$") for n in ("PYTHONPATH", "WORKBENCH_CACHE") if n in environment},
    }
    # Windows cannot delete a folder until the killed kernel has let go of it.
    with TemporaryDirectory(prefix="workbench-kernel-", ignore_cleanup_errors=True) as home:
        folder = Path(home, "kernels", KERNEL_NAME)
        folder.mkdir(parents=True)
        (folder / "kernel.json").write_text(json.dumps(spec))
        yield Path(home)
