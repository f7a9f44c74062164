"""`workbench lab`: JupyterLab on the reader's copies of the lessons."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from workbench.course.lessons import course_pages
from workbench.files import announce, child_environment, write_text
from workbench.lab.kernel import kernel_home
from workbench.signals import TERMINATING

# Markdown files open as pages, not in the editor.
SETTINGS = {"@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}}}


def open_lab(folder: Path, jupyter_options: list[str]) -> int:
    """Run JupyterLab until it is stopped. Its token and its loopback address stay as Jupyter sets them."""
    announce(f"The lessons are in {folder}. Delete one to get a fresh copy next time.")
    if metadata.version("ipywidgets").startswith("7."):  # allowed only because Colab has it
        announce("warning: JupyterLab needs ipywidgets 8 to show the controls: pip install --upgrade ipywidgets")
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{course_pages()[0].name}")
    command.append("--ServerApp.contents_manager_class=workbench.run.saved_controls.Contents")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in jupyter_options:
        command.append("--allow-root")  # in a container there is often no other user
    if sys.platform != "win32":  # Jupyter may otherwise start a login shell, whose profile sets the PATH anew
        terminal = {"shell_command": [os.environ.get("SHELL") or "sh"]}
        command.append(f"--ServerApp.terminado_settings={terminal!r}")
    with kernel_home() as home:
        write_text(home / "settings" / "overrides.json", json.dumps(SETTINGS))
        command.append(f"--LabApp.app_settings_dir={home / 'settings'}")
        environment = child_environment()
        environment["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(home), environment.get("JUPYTER_PATH")]))
        # `make lab` activates no environment, and terminals and `!workbench` must find the command all the same.
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), environment.get("PATH", os.defpath)])
        with subprocess.Popen([*command, *jupyter_options], env=environment) as server:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to Jupyter too, which asks first
            for number in TERMINATING:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda *_: server.terminate())
            return server.wait()
