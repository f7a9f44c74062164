"""`workbench lab`: the reader's own copies of the lessons, opened in JupyterLab."""

import json
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat

from workbench.files import announce, child_environment, write_text
from workbench.run.kernel import kernel_home
from workbench.run.notebooks import all_lessons, course_pages, read_notebook
from workbench.signals import TERMINATING

# Markdown files open as pages, not in the editor.
SETTINGS = {"@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}}}


def _without_solutions(path: Path) -> str:
    notebook = read_notebook(path)
    notebook.cells = [cell for cell in notebook.cells if "solution" not in cell.metadata.get("tags", [])]
    return nbformat.writes(notebook) + "\n"


def copy_lessons(folder: Path, solutions: bool = True) -> None:
    """Copy the lessons and pages that `folder` lacks. One that is there may hold a reader's work, so it stays."""
    for path in [*course_pages(), *all_lessons()]:
        target, strip = folder / path.name, not solutions and path.suffix == ".ipynb"
        if not os.path.lexists(target):
            write_text(target, _without_solutions(path) if strip else path.read_text("utf-8"))
        elif strip and b"<summary>Solution" in target.read_bytes():
            announce(f"warning: {target} was there already, and holds solutions. Delete it to get a copy without.")


def open_lab(folder: Path, jupyter_options: list[str]) -> int:
    """Run JupyterLab until it is stopped. Its token and its loopback address stay as Jupyter sets them."""
    announce(f"The lessons are in {folder}. Delete one to get a fresh copy next time.")
    if metadata.version("ipywidgets").startswith("7."):  # allowed only because Colab has it
        announce("warning: JupyterLab needs ipywidgets 8 to show the controls: pip install --upgrade ipywidgets")
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{course_pages()[0].name}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in jupyter_options:
        command.append("--allow-root")  # in a container there is often no other user
    with kernel_home() as home:
        write_text(home / "settings" / "overrides.json", json.dumps(SETTINGS))
        command.append(f"--LabApp.app_settings_dir={home / 'settings'}")
        environment = child_environment()
        environment["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(home), environment.get("JUPYTER_PATH")]))
        with subprocess.Popen([*command, *jupyter_options], env=environment) as server:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to Jupyter too, which asks first
            for number in TERMINATING:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda *_: server.terminate())
            return server.wait()
