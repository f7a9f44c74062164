"""Which device to use, and whether things fit on it."""

import re

import torch

from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text


def resolve_device(name: object) -> torch.device:
    """Only "auto" falls back to the CPU."""
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise WorkbenchError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if not count:
        cause = (
            "torch finds no CUDA device" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        )
        raise WorkbenchError(f"The device {name} was asked for, but {cause}. Use the device auto, or see docs/gpu.md.")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= count:
        raise WorkbenchError(f"There is no {name}: this machine has cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", index)


def free_bytes(device: torch.device) -> int:
    """What the driver has left, plus what torch holds but does not use."""
    if device.type == "cpu":
        return memory_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def out_of_memory(device: torch.device, needs: dict[str, int], advice: str) -> WorkbenchError:
    parts = " and ".join(f"{size_text(size)} for {what}" for what, size in needs.items() if size)
    return WorkbenchError(
        f"Out of memory on {device}: this needs {parts}, and {size_text(free_bytes(device))} is free. {advice}"
    )
