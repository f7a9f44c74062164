"""A loaded model: config, tokenizer, and weights that each backend packs once for all its engines."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError
from workbench.model.config import Config, read_config
from workbench.model.gguf_reader import GGUFFile
from workbench.model.tensors import WEIGHT_TYPES, Tensor, Type
from workbench.model.tokenizer import Tokenizer
from workbench.model.weights import Weights, arrange

T = TypeVar("T")
ROPE_FACTORS = "rope_freqs.weight"


def check_tensors(source: object, config: Config, tensors: dict[str, Tensor]) -> None:
    """Every tensor must be expected, present and of the right shape: the kernels trust the config."""
    shapes = config.tensor_shapes()
    if missing := [name for name in shapes if name not in tensors]:
        raise WorkbenchError(f"{source} lacks the tensor {missing[0]}. It must hold a whole model, in one file.")
    shapes[ROPE_FACTORS] = (config.head_size // 2,)
    for name, tensor in tensors.items():
        if name not in shapes:
            raise WorkbenchError(f"{source} has the tensor {name}, which the engine does not use. See docs/models.md.")
        if tensor.shape != shapes[name]:
            raise WorkbenchError(
                f"{source}: tensor {name} has shape {tensor.shape}, but the config implies {shapes[name]}. "
                "Convert the model again."
            )
        if tensor.kind not in WEIGHT_TYPES.values():
            raise WorkbenchError(
                f"{source}: tensor {name} has type {tensor.kind.name}. Use a file in F32, F16, BF16 or Q8_0."
            )


class Model:
    """What `load` returns. The weights stay on disk until the first engine needs them."""

    def __init__(self, file: GGUFFile, kind: Type | None = None) -> None:
        self.path = file.path
        self.name: str = file.get("general.name", str, file.path.stem)
        self.config = read_config(file)
        check_tensors(file.path, self.config, file.tensors)
        self.tokenizer = Tokenizer(file)
        self.tensors = {
            name: tensor.converted(kind) if kind is not None and len(tensor.shape) == 2 else tensor
            for name, tensor in file.tensors.items()
        }
        self.weights = arrange(self.config, self.tensors)
        self._packed: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.parameters / 1e6:,.1f}M parameters in {self.weight_type}>"

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def weight_type(self) -> str:
        """The type that most of the weights have, such as "f16"."""
        counts: Counter[Type] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.kind] += tensor.size
        return counts.most_common(1)[0][0].name.lower()

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Radians per position for each pair of values in a head: (head_size / 2,)."""
        config = self.config
        factors = self.tensors[ROPE_FACTORS].floats() if ROPE_FACTORS in self.tensors else 1.0
        return config.rope_base ** (-np.arange(0, config.head_size, 2) / config.head_size) / factors / config.rope_scale

    def is_packed(self, key: Hashable) -> bool:
        return key in self._packed

    def packed(self, key: Hashable, pack: Callable[[Tensor], T]) -> Weights[T]:
        """The weights in one backend's layout, made on the first call with this `key`."""
        with self._lock:
            if key not in self._packed:
                self._packed[key] = self.weights.map(pack)
            return self._packed[key]
