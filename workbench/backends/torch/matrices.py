"""Weights on the device, and multiplication by them. Products are float32 whatever the weights are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.backends.torch import plain
from workbench.backends.torch.inputs import FEW_ROWS
from workbench.backends.torch.kernels import Kernels
from workbench.backends.torch.layouts import Quants
from workbench.model.blocks import EACH_BYTE, take_apart
from workbench.model.formats import FORMATS, Format
from workbench.model.tensors import Bytes, Tensor, Type
from workbench.model.weights import Weights

# A quantised matrix is widened so many weights at a time. A CPU wants them to stay in its cache, a GPU few launches.
MOST_WIDENED = {"cpu": 1 << 22, "gpu": 1 << 25}


class Matrix(Protocol):
    """(outputs, inputs) weights on the device."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Some rows, as float32."""

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """x @ self.T + the bias, as float32."""


def _vector(tensor: Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if tensor is None else torch.tensor(tensor.floats(), device=device)


def _biased(product: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return product if bias is None else product + bias


class FloatMatrix:
    """Any float type, held as `dtype`."""

    def __init__(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self.bias = _vector(tensor.bias, device)
        self.values = torch.empty(tensor.shape, dtype=dtype, device=device)
        for first, raw in tensor.converted(Type.F16 if dtype == torch.float16 else Type.F32).chunks():
            self.values[first : first + len(raw)] = torch.from_numpy(raw).view(dtype)

    @staticmethod
    def nbytes(tensor: Tensor, dtype: torch.dtype) -> int:
        return tensor.size * dtype.itemsize

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self.values.index_select(0, indices).float()

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        return _biased(plain.float_matmul(x, self.values), self.bias)


def _columns(form: Format, inputs: int) -> list[tuple[int, torch.dtype]]:
    """The width and the type of each array of `Quants`."""
    factors = 1 + form.has_minimum
    groups = inputs // form.group
    return [
        (inputs, torch.int8) if form.bits == 8 else (inputs // 2, torch.uint8),
        (groups * (4 < form.bits < 8), torch.int32),
        (inputs // form.block * factors, torch.float16),
        (groups * factors * form.has_sub_scales, torch.int8),
    ]


def _laid_out(raw: Bytes, form: Format) -> list[NDArray[Any]]:
    """Some rows of a file as the arrays of `Quants`. No value changes."""
    rows = len(raw)
    if form.bits == 8:
        stored = raw.view([("scales", np.float16), ("values", np.int8, form.block)])
        nothing = np.empty((rows, 0))
        return [stored["values"].reshape(rows, -1).copy(), nothing, stored["scales"].copy(), nothing]
    blocks = take_apart(raw, form.kind)
    halves = (blocks.quants & 15 * EACH_BYTE).reshape(-1, 2, 4, rows)
    low = (halves[:, 0] | halves[:, 1] << 4).reshape(-1, rows)
    high = np.empty((0, rows), np.uint32)
    if form.bits > 4:
        fields = (blocks.quants >> 4 & 15 * EACH_BYTE).reshape(-1, form.group // 4, rows)
        high = np.bitwise_or.reduce(fields << np.arange(0, 8, form.bits - 4, dtype=np.uint32)[:, None], axis=1)
    return [low.T.copy().view(np.uint8), high.T.view(np.int32), blocks.scales.T, blocks.sub_scales.T]


class QuantisedMatrix:
    """Q8_0 and the low-bit types, in their own width and with the file's exact values."""

    def __init__(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        form = FORMATS[tensor.kind]
        outputs, inputs = tensor.shape
        self.bias = _vector(tensor.bias, device)
        arrays = [torch.empty((outputs, width), dtype=kind, device=device) for width, kind in _columns(form, inputs)]
        for first, raw in tensor.chunks():
            for array, values in zip(arrays, _laid_out(raw, form), strict=True):
                array[first : first + len(raw)] = torch.from_numpy(values)
        self.weights = Quants(form, *arrays)
        step = max(1, MOST_WIDENED["cpu" if device.type == "cpu" else "gpu"] // inputs // 16) * 16
        self.slices = [self.weights.rows(slice(first, first + step)) for first in range(0, outputs, step)]

    @staticmethod
    def nbytes(tensor: Tensor, dtype: torch.dtype) -> int:
        columns = _columns(FORMATS[tensor.kind], tensor.shape[-1])
        return tensor.rows * sum(width * kind.itemsize for width, kind in columns)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return plain.widen(self.weights.rows(indices), torch.float32)

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """Few rows are bound by memory, so they read the weights as they are. Many want the tensor cores."""
        if kernels.matvec and len(x) <= FEW_ROWS:
            return kernels.matvec(x, self.weights, self.bias)
        parts = [plain.float_matmul(x, kernels.widen(weights, x.dtype)) for weights in self.slices]
        return _biased(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0], self.bias)


MATRICES: dict[Type, type[FloatMatrix | QuantisedMatrix]] = {
    kind: QuantisedMatrix if form.integers else FloatMatrix for kind, form in FORMATS.items()
}


@dataclass(frozen=True)
class MixedMatrix:
    """A fused matrix whose parts differ in type. It is never a table, so it has no `rows`."""

    parts: list[Matrix]

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        return torch.cat([part.times(x, kernels) for part in self.parts], dim=1)


def packed_bytes(tensor: Tensor, dtype: torch.dtype) -> int:
    if len(tensor.shape) == 1:
        return tensor.size * torch.float32.itemsize
    return sum(MATRICES[part.kind].nbytes(part, dtype) for part in tensor.parts or [tensor])


def pack(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    """Move a tensor to the device, a chunk at a time. Vectors become float32, float matrices `dtype`, and
    experts a list of matrices."""
    if len(tensor.shape) == 1:
        return _vector(tensor, device)
    if len(tensor.shape) == 3:
        return [pack(expert, device, dtype) for expert in tensor.experts()]
    if tensor.parts:
        return MixedMatrix([pack(part, device, dtype) for part in tensor.parts])
    return MATRICES[tensor.kind](tensor, device, dtype)


def quantised_factors(weights: Weights[Any]) -> Iterator[QuantisedMatrix]:
    """The quantised matrices that a step multiplies by. A table that is only looked up is not among them."""
    for packed in (
        tensor for name, tensor in weights.named() if name not in ("embedding", "layer_table", "ngram_table")
    ):
        packed = packed[0] if isinstance(packed, list) else packed  # all experts are alike
        parts = packed.parts if isinstance(packed, MixedMatrix) else [packed]
        yield from (part for part in parts if isinstance(part, QuantisedMatrix))
