"""Before an engine's first step, each Triton kernel runs beside its twin, at the model's own shapes.

That also compiles all that the engine will launch, so nothing is compiled inside a timing or a capture.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.backends.torch import plain
from workbench.backends.torch.attention import GroupAttention
from workbench.backends.torch.experts import Routed
from workbench.backends.torch.inputs import Lists
from workbench.backends.torch.kernels import Kernels
from workbench.backends.torch.layouts import LayerKV
from workbench.backends.torch.matrices import QuantisedMatrix
from workbench.backends.torch.store import empty_cache
from workbench.errors import FallbackWarning, first_line
from workbench.model.config import Config
from workbench.model.layers import Group

ROWS = 3
COMPARED_ROWS = 1024
DEPTH = 800  # cells: enough for several splits, each of which turns its loop several times
TOLERANCE = 0.004  # of the largest value: a few roundings to float16
TOLERANCE_8_BIT = 0.012  # a value on the edge may round to the next of 127 steps

_failures: dict[Hashable, str] = {}  # of all checks so far; "" is a pass


@dataclass(frozen=True)
class Checks:
    """A method for each kernel, which raises if it disagrees with its twin."""

    config: Config
    group: Group  # the layers whose attention is checked
    device: torch.device
    dtype: torch.dtype
    kv_type: str
    depth: int = DEPTH
    _seeded: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0), compare=False)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._seeded).to(self.device)

    def _integers(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(self.device)

    def _cache(self, cells: int) -> LayerKV:
        return empty_cache(self.group, (cells,), self.kv_type, self.device)

    def add_norm(self, kernel: Callable[..., Any]) -> None:
        x, y = self._random(2, ROWS, self.config.width)
        weight = self._random(self.config.width)
        for addend in (None, y.clone()):
            arguments = (x, addend, 0.7, weight, self.config.norm_eps, plain.prepared_type(self.config, self.dtype))
            for got, expected in zip(kernel(*arguments), plain.add_norm(*arguments), strict=True):
                _agree(got, expected)

    def gate(self, kernel: Callable[..., Any]) -> None:
        gate_up = 3 * self._random(ROWS, 2 * self.config.ffn_width)
        arguments = (gate_up, plain.prepared_type(self.config, self.dtype), self.config.family.gelu)
        _agree(kernel(*arguments), plain.gate(*arguments))

    def rope_store(self, kernel: Callable[..., Any]) -> None:
        config = self.config
        size = self.group.head_size
        qkv = self._random(ROWS, self.group.heads + 2 * self.group.kv_heads, size)
        weight = self._random((self.group.heads + self.group.kv_heads) * size) if config.family.qk_norm else None
        turns = plain.rotations(self._integers([0, 5, 70_000]), self._random(size // 2).double())
        results = []
        for store in (kernel, plain.rope_store):
            kv = self._cache(8)
            queries = store(qkv, weight, config.norm_eps, turns, kv, self._integers([6, 1, 4]), self.dtype)
            results.append((queries, plain.gathered(kv, self._integers(range(8)), torch.float32)))
        for got, expected in zip(*results, strict=True):
            _agree(got, expected, TOLERANCE_8_BIT if kv.is_8_bit else TOLERANCE)

    def attend(self, kernel: Callable[..., Any]) -> None:
        """Scattered cells: a whole list, one that a window has cut, and a single cell."""
        config = self.config
        depth = self.depth
        kv = self._cache(depth)
        for array, values in zip(kv, plain.encoded(self._random(*kv.cells.shape), kv), strict=False):
            array.copy_(values)
        cells = self._integers(torch.randperm(depth, generator=self._seeded))
        rows, starts, stops = self._integers([[2, 0, 1], [0, depth // 3, 7], [depth, depth - 5, 8]])
        # Scores spread by 3, whatever the model's scale, so that a few cells stand out and a lost one shows.
        q = self._random(ROWS, self.group.heads, self.group.head_size) * (
            3 / config.attention_scale / self.group.head_size**0.5
        )
        q = q.to(self.dtype)
        got = torch.zeros_like(q)
        expected = torch.zeros_like(q)
        kernel(q, kv, Lists(rows, starts, stops, cells), config.attention_scale, got)
        lists = Lists(rows[None], starts[None], stops[None], cells[None])
        GroupAttention(self.group, config.attention_scale, lists, self.dtype)(q, kv, expected)
        _agree(got, expected, TOLERANCE_8_BIT if kv.is_8_bit else TOLERANCE)

    def widen(self, kernel: Callable[..., Any], matrix: QuantisedMatrix) -> None:
        """On the last slice, which may be ragged. A few rows are compared at a time, to spare the card's memory."""
        weights = matrix.slices[-1]
        got = kernel(weights, self.dtype)
        for first in range(0, len(got), COMPARED_ROWS):
            rows = slice(first, first + COMPARED_ROWS)
            _agree(got[rows], plain.widen(weights.rows(rows), torch.float32))

    def matvec(self, kernel: Callable[..., Any], matrix: QuantisedMatrix) -> None:
        x = self._random(ROWS, matrix.weights.shape[1]).to(self.dtype)
        if matrix.experts == 1:
            _agree(kernel(x, matrix.weights, matrix.bias), matrix.times(x.float(), Kernels()))
            return
        experts = self._integers([matrix.experts - 1, 0, 1])
        _agree(
            kernel(x, matrix.weights, None, experts, matrix.experts),
            Routed(matrix, experts).times(x.float(), Kernels()),
        )


def _agree(got: torch.Tensor, expected: torch.Tensor, tolerance: float = TOLERANCE) -> None:
    """Damaged weights are not the kernel's fault: the sampler reports those."""
    sound = expected.isfinite()
    error = torch.where(sound, got.float() - expected, 0).abs().max().item()
    largest = torch.where(sound, expected, 0).abs().max().item()
    if not error <= tolerance * largest:
        raise ValueError(f"it is off by {error:.3g}, in values up to {largest:.3g}")


def _failure(key: Hashable, check: Callable[[], None]) -> str:
    if key not in _failures:
        try:
            check()
            _failures[key] = ""
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton needs a C compiler and a recent card, and fails in many ways without
            _failures[key] = first_line(error)
    return _failures[key]


def checked(kernels: Kernels, checks: Checks, matrices: Iterable[QuantisedMatrix]) -> Kernels:
    """`kernels`, with its twin in place of each that fails. A process makes each check only once."""
    if kernels == Kernels():
        return kernels
    cases: dict[tuple[str, Hashable], tuple[QuantisedMatrix, ...]]
    cases = {(name, None): () for name in ("add_norm", "gate", "rope_store", "attend")}
    for matrix in matrices:
        shape = (matrix.weights.format, matrix.weights.shape, matrix.bias is None)
        cases |= {(name, shape): (matrix,) for name in ("widen", "matvec")}
    failed: dict[str, str] = {}
    for (name, case), arguments in cases.items():
        kernel = getattr(kernels, name)
        check = functools.partial(getattr(checks, name), kernel, *arguments)
        if (
            kernel is not getattr(Kernels(), name)
            and name not in failed
            and (why := _failure((kernel, checks, case), check))
        ):
            failed[name] = why
    for name, why in failed.items():
        message = f"The Triton kernel {name} failed its check, so slower plain torch runs: {why}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        kernels = kernels.without(name)
    return kernels
