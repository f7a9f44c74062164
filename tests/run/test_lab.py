"""The server that `workbench lab` starts."""

import json
import os
import subprocess
import sys
import time
import urllib.request

import pytest
import websocket

from workbench.version import __version__


@pytest.mark.slow
def test_a_terminal_of_the_lab_finds_the_command_though_no_environment_is_active(tmp_path):
    command = [sys.executable, "-m", "workbench", "lab", tmp_path / "lessons", "--no-browser"]
    environment = os.environ | {"PATH": os.defpath, "HOME": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stderr=log, env=environment) as lab:
        try:
            while "is running at" not in (tmp_path / "log").read_text():
                assert lab.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.1)
            server = json.loads(next(tmp_path.glob("jpserver-*.json")).read_bytes())
            address = f"127.0.0.1:{server['port']}"
            token = f"?token={server['token']}"
            with urllib.request.urlopen(f"http://{address}/api/terminals{token}", b"", timeout=120) as reply:
                name = json.load(reply)["name"]
            terminal = websocket.create_connection(f"ws://{address}/terminals/websocket/{name}{token}", timeout=120)
            terminal.send(json.dumps(["stdin", "workbench --version; echo $((6 * 7))done\r"]))
            screen = ""
            while "42done" not in screen:
                screen += terminal.recv()
            terminal.close()
        finally:
            lab.terminate()
    assert f"workbench {__version__}" in screen
