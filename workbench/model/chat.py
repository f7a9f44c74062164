"""Check a conversation, and have a model's own template turn it into text."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

TIME_LIMIT = 5  # seconds
Messages = Sequence[Mapping[str, str]]


def check_messages(messages: Any) -> None:
    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    if not isinstance(messages, Sequence) or not messages or not all(map(is_message, messages)):
        raise WorkbenchError(f'A chat is a list such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')


def render(template: Any, variables: dict[str, Any]) -> str:
    if not isinstance(template, str) or not template:
        raise WorkbenchError("This model has no chat template. Use an instruction-tuned model, or a plain prompt.")
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_renderer.py"))]
    request = json.dumps({"template": template, "variables": variables})
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=TIME_LIMIT)
        reply = (
            {"error": f"its process ended with status {done.returncode}"}
            if done.returncode
            else json.loads(done.stdout)
        )
    except subprocess.TimeoutExpired:
        reply = {"error": f"it did not end within {TIME_LIMIT} s"}
    if "error" in reply:
        raise WorkbenchError(f"The model's chat template failed: {reply['error']}. A plain prompt still works.")
    return reply["text"]
