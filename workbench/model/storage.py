"""An open weights file. Plain reads, not a memory map, so packed weights are the only copy in memory."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.model.tensors import Bytes, Tensor, Type


class Storage:
    """Stays open as long as one of its tensors lives, so replacing the file on disk does no harm."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise WorkbenchError(f"{path} is a folder, not a model file. Name a file inside it.")
        try:
            self.file = path.open("rb")
        except OSError as error:
            raise WorkbenchError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
        weakref.finalize(self, self.file.close)
        self.path = path
        self.size = os.fstat(self.file.fileno()).st_size
        self._lock = threading.Lock()

    def truncated(self, where: str) -> WorkbenchError:
        return WorkbenchError(f"{self.path} is truncated: it ends inside {where}. Download or convert it again.")

    def tensor(self, name: str, shape: tuple[int, ...], kind: Type, offset: int) -> Tensor:
        """The tensor whose rows lie one after another from byte `offset` on."""

        def read(start: int, stop: int) -> Bytes:
            raw = np.empty((stop - start, tensor.row_bytes), np.uint8)
            with self._lock:
                self.file.seek(offset + start * tensor.row_bytes)
                if self.file.readinto(raw.data) != raw.nbytes:
                    raise self.truncated(f"tensor {name}")
            return raw

        tensor = Tensor(name, shape, kind, read)
        if offset + tensor.nbytes > self.size:
            raise self.truncated(f"tensor {name}")
        return tensor
