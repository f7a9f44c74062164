"""What Colab's front end needs done differently."""

import sys
from typing import Any

from IPython import get_ipython


def in_colab() -> bool:
    return "google.colab" in sys.modules


def click_is_waiting(button: Any) -> bool:
    """Whether `button` was clicked while the kernel has been busy. The click stays in the kernel's queue.

    This reads the queue of ipykernel 6, which Colab has. With any other kernel the answer is no.
    """
    kernel = getattr(get_ipython(), "kernel", None)
    queue = getattr(getattr(kernel, "msg_queue", None), "_queue", None)
    if kernel is None or queue is None:
        return False
    kernel.shell_stream.flush()  # from the socket into the queue
    frames = (bytes(frame) for _, _, arguments in queue for message in arguments for frame in message)
    return any(button.model_id.encode() in frame and b'"click"' in frame for frame in frames)
