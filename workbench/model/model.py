"""A loaded model: config, tokenizer, and weights that each backend packs once for all its engines."""

import copy
import hashlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from workbench.errors import WorkbenchError, whole_number
from workbench.files import notice_stream, stamp_of
from workbench.hardware import memory_bytes, size_text
from workbench.model.arrange import arrange
from workbench.model.config import Config
from workbench.model.mixes import commonest_type
from workbench.model.rope import Rope, make_rope, ropes_by_layer
from workbench.model.tensors import Tensor, decodable
from workbench.model.weights import Weights
from workbench.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")


def check_tensors(source: object, config: Config, tensors: dict[str, Tensor]) -> None:
    """Every tensor must be expected, present and of the right shape: the kernels trust the config."""
    shapes = config.tensor_shapes()
    if missing := [name for name in shapes if name not in tensors]:
        raise WorkbenchError(f"{source} lacks the tensor {missing[0]}, so it is not a whole model.")
    shapes |= config.optional_shapes()
    for name, tensor in tensors.items():
        if name not in shapes:
            raise WorkbenchError(f"{source} has the tensor {name}, which the engine does not use. See docs/models.md.")
        if tensor.shape != shapes[name]:
            raise WorkbenchError(
                f"{source}: tensor {name} has shape {tensor.shape}, but the config implies {shapes[name]}. "
                "Convert the model again."
            )
        if not decodable(tensor.kind):
            raise WorkbenchError(
                f"{source}: tensor {name} has type {tensor.kind.name}, which the gguf package cannot decode. "
                "Use another quantisation, such as Q8_0 or Q4_K_M."
            )


def check_fits(source: object, size: int) -> None:
    if size > memory_bytes():
        raise WorkbenchError(
            f"{source} needs {size_text(size)} for its weights, and this machine has {size_text(memory_bytes())}. "
            "Use a smaller model, or one with fewer bits, such as Q4_K_M. Types below Q4_0 are widened to Q8_0."
        )


class Model:
    """What `load` returns. The weights stay on disk until the first engine needs them."""

    def __init__(
        self,
        name: str,
        path: Path,
        files: list[Path],
        config: Config,
        tensors: dict[str, Tensor],
        tokenizer: Tokenizer,
        mix: str | None = None,
        stored_type: str | None = None,
        repetition_penalty: float = 1.0,
    ) -> None:
        self.name = name
        self.path = path
        self.config = config
        self.tensors = tensors  # by GGUF name, in the types that they run in
        self.tokenizer = tokenizer
        self.repetition_penalty = repetition_penalty  # its publisher's, which is the default when it generates
        self.weights = arrange(config, tensors)
        check_fits(self.path, self.nbytes)
        # What runs: a low-bit file's name for its mix, such as "q4_k_m", or else the type of most weights.
        self.weight_type = mix or commonest_type(tensors.values())
        self.stored_type = stored_type or self.weight_type  # what the file holds, and so what llama.cpp would run
        self._files = files  # all parts of a split file
        self._stamp = stamp_of(files)
        self._packed: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.parameters / 1e6:,.1f}M parameters in {self.weight_type}>"

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def nbytes(self) -> int:
        """Of the weights, in memory."""
        return sum(tensor.nbytes for tensor in self.weights)

    def check_unchanged(self) -> None:
        """For whoever opens `path` again, and takes it for this model."""
        if stamp_of(self._files) != self._stamp:
            raise WorkbenchError(f"{self.path} has changed on disk since it was opened. Load the model again.")

    def with_window(self, window: int) -> "Model":
        """The same weights, with attention that sees only the latest `window` positions; 0 is all."""
        window = whole_number("window", window, 0, 2**31 - 1)
        changed = copy.copy(self)
        changed.config = replace(self.config, window=window, global_window=window if self.config.global_layers else 0)
        return changed

    def rope(self, max_model_len: int) -> Rope:
        """Return the model's RoPE. Where layers differ, it is that of the global layers."""
        return make_rope(self.config, self.tensors, max_model_len)

    def ropes(self, max_model_len: int) -> list[Rope]:
        return ropes_by_layer(self.config, self.tensors, max_model_len)

    def weights_digest(self) -> str:
        """Return a SHA-256 of all tensors as they run. The first call reads them all from the file again."""
        with self._lock:
            if "digest" not in self._packed:
                digest = hashlib.sha256()
                for name, tensor in sorted(self.tensors.items()):
                    digest.update(f"{name} {tensor.kind.name}".encode())
                    for _, rows in tensor.chunks():
                        digest.update(rows.tobytes())
                self._packed["digest"] = digest.hexdigest()
            return str(self._packed["digest"])

    def is_packed(self, key: Hashable) -> bool:
        return key in self._packed

    def packed(self, key: Hashable, pack: Callable[[Tensor], T], threads: int = 1) -> Weights[T]:
        """The weights in one backend's layout, made on the first call with this `key`, so many tensors at a time."""
        with self._lock:
            if key not in self._packed:
                self._packed[key] = self._pack(pack, threads)
            return self._packed[key]

    def _pack(self, pack: Callable[[Tensor], T], threads: int) -> Weights[Any]:
        tensors = list(self.weights)
        in_bytes: dict[str, Any] = {"total": self.nbytes, "unit": "B", "unit_scale": True}
        done = {}
        with ExitStack() as stack:
            progress = stack.enter_context(
                tqdm(desc="Loading", delay=3, mininterval=1, file=notice_stream(), **in_bytes)
            )
            pool = ThreadPoolExecutor(threads)
            stack.callback(pool.shutdown, cancel_futures=True)
            for tensor, packed in zip(tensors, (pool.map if threads > 1 else map)(pack, tensors), strict=True):
                done[id(tensor)] = packed
                progress.update(tensor.nbytes)
        return self.weights.map(lambda tensor: done[id(tensor)])
