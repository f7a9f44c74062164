"""The arrays that a reader's own functions get on the torch backend: tensors on the engine's device."""

from typing import Any

import numpy as np
import torch

from workbench.backends.protocol import Arrays, Floats
from workbench.backends.torch.devices import free_bytes


class TorchArrays(Arrays):
    def __init__(self, device: torch.device) -> None:
        self.name = f"torch on {device}"
        self._device = device

    def memory_bytes(self) -> int:
        return free_bytes(self._device)

    def constant(self, values: Floats) -> torch.Tensor:
        return self.floats(values)

    def argument(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.tensor(value, device=self._device)
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    def floats(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(self.argument(values), dtype=torch.float32, device=self._device)

    def to_numpy(self, array: Any) -> Floats:
        return np.asarray(array.cpu().numpy())
