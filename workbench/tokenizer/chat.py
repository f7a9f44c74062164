"""Check a conversation, and have a model's own template turn it into text."""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, truth_value

TIME_LIMIT = 5  # seconds
Messages = Sequence[Mapping[str, Any]]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read one of the first two
TOOL_KEYS = ("tool_calls", "tool_responses")  # a message with one of these needs no content
# Arguments of transformers' apply_chat_template that are not for the template. Passed on, they would do nothing.
NOT_FOR_TEMPLATES = ("messages", "chat_template", "continue_final_message", "tokenize", "return_tensors")
SWITCHES = ("add_generation_prompt", "enable_thinking")  # a template would take the text "False" for true
LISTS = ("tools", "documents")


def _message(given: Any) -> dict[str, Any] | None:
    """As transformers hands it to a template: without empty keys, and its reasoning under both usual names."""
    if not isinstance(given, Mapping):
        return None
    message = {key: value for key, value in given.items() if value is not None}
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    content_types = str | list | Mapping if message.get("role") == "tool" else str | list
    says_something = isinstance(message.get("content"), content_types) or any(key in message for key in TOOL_KEYS)
    return message if isinstance(message.get("role"), str) and says_something else None


def variables(messages: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the caller gives a template."""
    checked = list(map(_message, messages)) if isinstance(messages, Sequence) else []
    if not checked or None in checked:
        raise WorkbenchError(f'A chat is a list such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')
    if refused := [name for name in NOT_FOR_TEMPLATES if name in options]:
        raise WorkbenchError(f"A chat template's options cannot include {refused[0]}. Leave it out.")
    for name, value in options.items():
        if name in SWITCHES and value is not None:
            truth_value(name, value)
        if name in LISTS and not isinstance(value, list | tuple | None):
            raise WorkbenchError(f"{name} must be a list, not {value!r:.60}.")
    return {"messages": checked, "add_generation_prompt": True, "tools": None, "documents": None, **options}


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """`value` with every string in it changed, however deep. A template gets JSON, so any other object becomes text."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_text(change, key): map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(change, item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if callable(value):
        raise WorkbenchError(
            "A chat takes a tool as its JSON schema, not as a function: see transformers' get_json_schema."
        )
    return map_text(change, value.item()) if isinstance(value, np.bool_ | np.number) else change(str(value))


class _Renderer:
    """The process that renders templates. It starts with the first chat, and serves all later ones, one at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        atexit.register(self._stop)

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                command = [sys.executable, "-P", str(Path(__file__).with_name("chat_renderer.py"))]
                self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            limit = threading.Timer(TIME_LIMIT, self._process.kill)
            limit.start()
            line = b""
            try:
                with contextlib.suppress(OSError):  # the process has ended
                    self._process.stdin.write(json.dumps(request).encode() + b"\n")
                    self._process.stdin.flush()
                    line = self._process.stdout.readline()
            finally:
                limit.cancel()
                if not line.endswith(b"\n"):  # also after Ctrl-C, or the next chat would get this one's text
                    self._stop()
        if line.endswith(b"\n"):
            return json.loads(line)
        return {"error": f"it ran out of memory, or did not end within {TIME_LIMIT} s"}

    def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(OSError), self._process as process:  # this closes its pipes, and waits for it
                process.kill()
        self._process = None


_renderer = functools.cache(lambda pid: _Renderer())  # a forked process must not share its parent's pipes


def render(template: Any, variables: dict[str, Any]) -> str:
    if not isinstance(template, str) or not template:
        raise WorkbenchError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
    reply = _renderer(os.getpid()).ask({"template": template, "variables": variables})
    if "error" in reply:
        raise WorkbenchError(f"The model's chat template failed: {reply['error']}. A plain prompt still works.")
    return reply["text"]
