"""Weights on the device, and multiplication by them. Products are float32 whatever the weights are."""

import math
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
from workbench.model.blocks import take_apart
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
    """Any float type, held as `dtype`. Several experts' matrices lie one below another."""

    def __init__(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self.bias = _vector(tensor.bias, device)
        self.experts = math.prod(tensor.shape[:-2])
        self.values = torch.empty((tensor.rows, tensor.shape[-1]), dtype=dtype, device=device)
        for first, raw in tensor.converted(Type.F16 if dtype == torch.float16 else Type.F32).chunks():
            self.values[first : first + len(raw)] = torch.from_numpy(raw).view(dtype)

    @staticmethod
    def nbytes(tensor: Tensor, dtype: torch.dtype) -> int:
        return tensor.size * dtype.itemsize

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self.values.index_select(0, indices).float()

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        return _biased(plain.float_matmul(x, self.values), self.bias)

    def of_experts(self, experts: torch.Tensor, dtype: torch.dtype, kernels: Kernels) -> torch.Tensor:
        """Return a copy of these experts' matrices, as (experts, outputs, inputs)."""
        return self.values.unflatten(0, (self.experts, -1)).index_select(0, experts)


def _columns(form: Format, inputs: int) -> list[tuple[int, torch.dtype]]:
    """The width and the type of each array of `Quants`."""
    factors = 1 + form.has_minimum
    sub_scales = form.has_sub_scales * (1 if form.has_nibble_sub_scales else factors)
    return [
        (inputs * form.low.bits // 8, torch.int8 if form.bits == 8 else torch.uint8),
        (inputs * form.high.bits // 8, torch.uint8),
        (inputs // form.block * factors, torch.float16),
        (inputs // form.group * sub_scales, torch.int8),
    ]


def _laid_out(raw: Bytes, form: Format) -> list[NDArray[Any]]:
    """Some rows of a file as the arrays of `Quants`. No value changes."""
    rows = len(raw)
    if form.bits == 8:
        stored = raw.view([("scales", np.float16), ("values", np.int8, form.block)])
        nothing = np.empty((rows, 0))
        return [stored["values"].reshape(rows, -1).copy(), nothing, stored["scales"].copy(), nothing]
    return [array.reshape(rows, -1).copy() for array in take_apart(raw, form.kind)]


class QuantisedMatrix:
    """Q8_0 and the low-bit types, in their own width and with the file's exact values."""

    def __init__(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        form = FORMATS[tensor.kind]
        outputs = tensor.rows
        inputs = tensor.shape[-1]
        self.experts = math.prod(tensor.shape[:-2])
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

    def of_experts(self, experts: torch.Tensor, dtype: torch.dtype, kernels: Kernels) -> torch.Tensor:
        stacks = (array.unflatten(0, (self.experts, -1)) for array in self.weights.arrays)
        chosen = Quants(self.weights.format, *(stack.index_select(0, experts).flatten(0, 1) for stack in stacks))
        return kernels.widen(chosen, dtype).unflatten(0, (len(experts), -1))


MATRICES: dict[Type, type[FloatMatrix | QuantisedMatrix]] = {
    kind: QuantisedMatrix if form.integers else FloatMatrix for kind, form in FORMATS.items()
}


@dataclass(frozen=True)
class MixedMatrix:
    """A fused matrix whose parts differ in type. It is never a table, so it has no `rows`."""

    parts: list[FloatMatrix | QuantisedMatrix]

    def times(self, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        return torch.cat([part.times(x, kernels) for part in self.parts], dim=1)


def packed_bytes(tensor: Tensor, dtype: torch.dtype) -> int:
    if len(tensor.shape) == 1:
        return tensor.size * torch.float32.itemsize
    return sum(MATRICES[part.kind].nbytes(part, dtype) for part in tensor.parts or [tensor])


def pack(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    """Move a tensor to the device, a chunk at a time. Vectors become float32, and float matrices `dtype`."""
    if len(tensor.shape) == 1:
        return _vector(tensor, device)
    if tensor.parts:
        return MixedMatrix([pack(part, device, dtype) for part in tensor.parts])
    return MATRICES[tensor.kind](tensor, device, dtype)


def quantised_factors(weights: Weights[Any]) -> Iterator[QuantisedMatrix]:
    """The quantised matrices that a step multiplies by. A table that is only looked up is not among them."""
    for packed in (
        tensor for name, tensor in weights.named() if name not in ("embedding", "layer_table", "ngram_table")
    ):
        parts = packed.parts if isinstance(packed, MixedMatrix) else [packed]
        yield from (part for part in parts if isinstance(part, QuantisedMatrix))
