"""A loaded model: config, tokenizer, and weights that each backend packs once for all its engines."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tqdm import tqdm

from workbench.errors import WorkbenchError
from workbench.files import announce, stamp_of
from workbench.hardware import memory_bytes, size_text
from workbench.model.config import Config
from workbench.model.config_keys import read_config
from workbench.model.gguf_reader import GGUFFile
from workbench.model.gguf_split import part_paths
from workbench.model.rope import Rope, make_rope
from workbench.model.tensors import WEIGHT_TYPES, Tensor, Type, decodable
from workbench.model.tokenizer import Tokenizer
from workbench.model.weights import Weights, arrange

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
            "Use a smaller model, or Q8_0 weights: narrower types are widened to that."
        )


class Model:
    """What `load` returns. The weights stay on disk until the first engine needs them."""

    def __init__(self, file: GGUFFile, kind: Type | None = None) -> None:
        self.path = file.path
        self._stamp = stamp_of(part_paths(file.path))
        self.name: str = file.get("general.name", str, file.path.stem)
        self.config = read_config(file)
        check_tensors(file.path, self.config, file.tensors)
        foreign = {tensor.kind for tensor in file.tensors.values()} - set(WEIGHT_TYPES.values())

        def as_run(tensor: Tensor) -> Tensor:
            own = Type.Q8_0 if tensor.kind in foreign else tensor.kind
            return tensor.converted(own if kind is None else kind) if len(tensor.shape) == 2 else tensor

        self.tensors = {name: as_run(tensor) for name, tensor in file.tensors.items()}
        self.tokenizer = Tokenizer(file)
        self.weights = arrange(self.config, self.tensors)
        check_fits(file.path, self.nbytes)
        self._packed: dict[Hashable, Any] = {}
        self._lock = threading.Lock()
        if foreign:
            names = ", ".join(sorted(other.name for other in foreign))
            target = (Type.Q8_0 if kind is None else kind).name
            announce(f"{self.name}: {names} weights are converted to {target} and will take {size_text(self.nbytes)}.")

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.parameters / 1e6:,.1f}M parameters in {self.weight_type}>"

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def nbytes(self) -> int:
        """In memory. A stack of matrices whose types differ is wider there than in the file."""
        return sum(tensor.nbytes for tensor in self.weights)

    @property
    def weight_type(self) -> str:
        """The type that most of the weights run in, such as "f16"."""
        counts: Counter[Type] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.kind] += tensor.size
        return counts.most_common(1)[0][0].name.lower()

    def check_unchanged(self) -> None:
        """For whoever opens `path` again, and takes it for this model."""
        if stamp_of(part_paths(self.path)) != self._stamp:
            raise WorkbenchError(f"{self.path} has changed on disk since it was opened. Load the model again.")

    def rope(self, context: int) -> Rope:
        return make_rope(self.config, self.tensors, context)

    def is_packed(self, key: Hashable) -> bool:
        return key in self._packed

    def packed(self, key: Hashable, pack: Callable[[Tensor], T]) -> Weights[T]:
        """The weights in one backend's layout, made on the first call with this `key`."""
        with self._lock:
            if key not in self._packed:
                with tqdm(
                    total=self.nbytes, desc="Loading", unit="B", unit_scale=True, delay=3, mininterval=1
                ) as progress:
                    self._packed[key] = self.weights.map(
                        lambda tensor: (pack(tensor), progress.update(tensor.nbytes))[0]
                    )
            return self._packed[key]
