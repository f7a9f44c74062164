"""An open weights file. Plain reads, not a memory map, so packed weights are the only copy in memory."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.tensors import Bytes, Tensor, Type


class Storage:
    """Stays open as long as one of its tensors lives, so another file may take its name. Overwriting is noticed."""

    def __init__(self, path: Path) -> None:
        if os.path.isdir(path):
            raise WorkbenchError(f"{path} is a folder, not a model file. Name a file inside it.")
        try:
            self.file = path.open("rb")
        except OSError as error:
            raise WorkbenchError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
        weakref.finalize(self, self.file.close)
        self.path = path
        self._as_opened = self._state()
        self.size = self._as_opened[0]
        self._lock = threading.Lock()

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # forked processes share the file's position, so it must not be used
            count = 0
            while count < len(buffer) and (more := os.preadv(self.file.fileno(), [buffer[count:]], offset + count)):
                count += more
            return count
        with self._lock:
            self.file.seek(offset)
            return self.file.readinto(buffer)

    def truncated(self, where: str) -> WorkbenchError:
        return WorkbenchError(f"{self.path} is truncated: it ends inside {where}. Download or convert it again.")

    def tensor(self, name: str, shape: tuple[int, ...], kind: Type, offset: int) -> Tensor:
        """The tensor whose rows lie one after another from byte `offset` on."""

        def read(start: int, stop: int) -> Bytes:
            raw = np.empty((stop - start, tensor.row_bytes), np.uint8)
            count = self._read_into(raw.reshape(-1).data, offset + start * tensor.row_bytes)
            if self._state() != self._as_opened:
                raise WorkbenchError(f"{self.path} has changed on disk since it was opened. Load the model again.")
            if count != raw.nbytes:
                raise self.truncated(f"tensor {name}")
            return raw

        tensor = Tensor(name, shape, kind, read)
        if offset + tensor.nbytes > self.size:
            raise self.truncated(f"tensor {name}")
        return tensor
