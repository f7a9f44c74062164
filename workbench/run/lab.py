"""`workbench lab`: the reader's own copies of the lessons, opened in JupyterLab."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from workbench.files import announce, child_environment, write_text
from workbench.run.kernel import kernel_home
from workbench.run.notebooks import all_lessons


def copy_lessons(folder: Path) -> None:
    """Copy the lessons that `folder` lacks. One that is there may hold a reader's work, so it stays."""
    for lesson in all_lessons():
        if not os.path.lexists(folder / lesson.name):
            write_text(folder / lesson.name, lesson.read_text("utf-8"))


def open_lab(folder: Path, jupyter_options: list[str]) -> int:
    """Run JupyterLab until it is stopped. Its token and its loopback address stay as Jupyter sets them."""
    announce(f"The lessons are in {folder}. Delete one to get a fresh copy next time.")
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{all_lessons()[0].name}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in jupyter_options:
        command.append("--allow-root")  # in a container there is often no other user
    with kernel_home() as home:
        environment = child_environment()
        environment["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(home), environment.get("JUPYTER_PATH")]))
        with subprocess.Popen([*command, *jupyter_options], env=environment) as server:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to Jupyter too, which asks first
            signal.signal(signal.SIGTERM, lambda *_: server.terminate())
            return server.wait()
