"""What the reader does not have to write: a model's weights as plain arrays, and the containers of later stages."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError
from workbench.hardware import memory_bytes, size_text
from workbench.model.config import Config
from workbench.model.model import Model

Array = NDArray[Any]

# Our name for each tensor of a layer -> its name in a GGUF file.
GAINS = {"attn_norm": "attn_norm", "ffn_norm": "ffn_norm"}
MATRICES = {
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "attn_out": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


@dataclass(frozen=True, repr=False)
class Layer:
    """Each matrix is (outputs, inputs)."""

    attn_norm: Any  # (width,)
    ffn_norm: Any  # (width,)
    q: Any  # (heads × head_size, width)
    k: Any  # (kv_heads × head_size, width)
    v: Any  # (kv_heads × head_size, width)
    attn_out: Any  # (width, heads × head_size)
    gate: Any  # (ffn_width, width)
    up: Any  # (ffn_width, width)
    down: Any  # (width, ffn_width)

    def __repr__(self) -> str:
        return f"<a layer: {', '.join(vars(self))}>"


@dataclass(frozen=True, repr=False)
class Weights:
    config: Config
    embedding: Any  # (vocab_size, width)
    layers: list[Layer]
    output_norm: Any  # (width,)
    output: Any  # (vocab_size, width)
    frequencies: Any  # (head_size / 2,)

    def __repr__(self) -> str:
        sizes = ("layers", "width", "heads", "kv_heads", "head_size", "vocab_size")
        return f"<weights: {', '.join(f'{name}={getattr(self.config, name)}' for name in sizes)}>"

    def matrices(self) -> list[Any]:
        """Return every matrix that a step multiplies by. The output matrix comes last."""
        return [*(getattr(layer, name) for layer in self.layers for name in MATRICES), self.output]

    def with_matrices(self, change: Callable[[Any], Any]) -> "Weights":
        """Return a copy in which each matrix has been replaced by `change(matrix)`."""
        layers = [replace(layer, **{name: change(getattr(layer, name)) for name in MATRICES}) for layer in self.layers]
        return replace(self, layers=layers, output=change(self.output))

    def on(self, device: Any) -> "Weights":
        """A copy in torch tensors on `device`."""
        import torch

        def move(array: Array) -> Any:
            return torch.tensor(array, device=device)

        embedding = move(self.embedding)
        layers = [Layer(*map(move, vars(layer).values())) for layer in self.layers]
        output = embedding if self.output is self.embedding else move(self.output)
        return Weights(self.config, embedding, layers, move(self.output_norm), output, move(self.frequencies))


def arrange(config: Config, read: Callable[[str], Array], frequencies: Array) -> Weights:
    """Collect a model's tensors as `Weights`. `read` returns a tensor by its GGUF name.

    The arrays are read-only, so that a mistake in a reader's part cannot change the model.
    """

    def tensor(name: str) -> Array:
        array = np.ascontiguousarray(read(f"{name}.weight"), np.float32)
        array.flags.writeable = False
        return array

    names = GAINS | MATRICES
    layers = [Layer(**{ours: tensor(f"blk.{i}.{name}") for ours, name in names.items()}) for i in range(config.layers)]
    embedding = tensor("token_embd")
    output = embedding if config.tied else tensor("output")
    return Weights(config, embedding, layers, tensor("output_norm"), output, frequencies.astype(np.float32))


def read_weights(model: Model) -> Weights:
    """The tensors of a model's GGUF file, in float32."""
    if not isinstance(model, Model):
        raise WorkbenchError(f"read_weights takes a model from wb.load(), not {model!r:.60}.")
    config = model.config
    rope = model.rope(1)
    extras = {
        f"the architecture {config.architecture}": config.architecture != "llama",
        "biases": any(name.endswith(".bias") for name in model.tensors),
        "a window": config.window,
        "experts": config.experts,
        "n-gram embeddings": config.ngrams,
        "scales": (rope.gains != 1).any() or config.score_scale or config.embedding_scale != 1,
    }
    if found := [name for name, is_present in extras.items() if is_present]:
        raise WorkbenchError(
            f"The engine that you build runs plain Llama models, and {model.name} has {' and '.join(found)}. "
            "Use the default model, or another such as SmolLM2, TinyLlama or Llama 3.2."
        )
    if 4 * model.parameters > memory_bytes():
        raise WorkbenchError(f"In float32, {model.name} takes {size_text(4 * model.parameters)}. Use a smaller model.")
    return arrange(config, lambda name: model.tensors[name].floats(), rope.frequencies)


class Pool:
    """`size` cells, which all sequences share."""

    def __init__(self, config: Config, size: int) -> None:
        shape = (config.layers, size, config.kv_heads, config.head_size)
        self.size = size
        self.keys = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.tokens = [-1] * size  # by cell
        self.positions = [-1] * size  # by cell; -1 in a free one
        self.owners: list[set[int]] = [set() for _ in range(size)]  # by cell: its sequences
        self.free = list(reversed(range(size)))  # the cells without an owner
        self.index: dict[int, list[int]] = defaultdict(list)  # by sequence: its cells, in position order

    def __repr__(self) -> str:
        if self.size > 12:
            return f"<a pool of {self.size:,} cells, {len(self.free):,} of them free>"
        return f"<a pool: positions={self.positions}, tokens={self.tokens}, index={dict(self.index)}, free={self.free}>"


@dataclass(eq=False)
class Request:
    """One user's prompt, and how far the answer has come."""

    seq: int  # its sequence in the pool
    prompt: list[int]
    count: int  # tokens to generate
    fed: int = 0  # tokens of prompt + output that have been through the model
    output: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        """Tokens that are known, and have not been through the model."""
        return len(self.prompt) + len(self.output) - self.fed
