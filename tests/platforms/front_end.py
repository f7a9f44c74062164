"""Stands where Colab's page would: it runs cells, answers questions and works controls, over Jupyter's protocol.

Like Colab, it sees only what the kernel sends while it is busy with one of its requests.
"""

import json
from contextlib import contextmanager
from queue import Empty

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

PATIENCE = 600  # seconds


class FrontEnd:
    def __init__(self, client, answer):
        self.client, self.answer = client, answer
        self.widgets, self.images, self.questions = {}, [], []

    def until_idle(self, request, watch=lambda: None):
        """`watch` is called after each change of a widget."""
        for _ in range(20 * PATIENCE):
            if self.client.stdin_channel.msg_ready():
                self.questions.append(self.client.get_stdin_msg()["content"]["prompt"])
                self.client.input(self.answer)
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except Empty:
                continue
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            assert kind != "error", "\n".join(content["traceback"])
            assert "Traceback" not in content.get("text", ""), content["text"]
            if kind in ("comm_open", "comm_msg"):
                self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
                watch()
            elif kind == "comm_close":
                self.widgets.pop(content["comm_id"], None)
            elif "image/png" in content.get("data", {}):
                self.images.append(content["metadata"]["image/png"])
            elif content.get("execution_state") == "idle":
                return
        raise TimeoutError

    def run(self, source):
        self.until_idle(self.client.execute(source, allow_stdin=True))

    def send(self, widget, data):
        message = self.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def click(self, widget):
        return self.send(widget, {"method": "custom", "content": {"event": "click"}})

    def set(self, widget, **state):
        self.widgets[widget].update(state)
        self.until_idle(self.send(widget, {"method": "update", "state": state, "buffer_paths": []}))

    def find(self, *models, **state):
        return [
            widget
            for widget, own in self.widgets.items()
            if own.get("_model_name") in models and state.items() <= own.items()
        ]

    @property
    def html(self):
        return "".join(self.widgets[widget]["value"] for widget in self.find("HTMLModel"))


@contextmanager
def front_end(python, folder, answer=""):
    """A kernel of `python` in `folder`, in which `google.colab` has been imported."""
    (spec := folder / "kernels/colab").mkdir(parents=True, exist_ok=True)
    argv = [str(python), "-I", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "colab", "language": "python"}))
    manager = KernelManager(kernel_name="colab", kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]))
    manager.start_kernel(cwd=str(folder))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        page = FrontEnd(client, answer)
        page.run("import sys, types; sys.modules['google.colab'] = types.ModuleType('google.colab')")
        yield page
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
