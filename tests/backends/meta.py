"""A GPU's step without a GPU. Meta tensors have shapes and no values, so a model of any size runs at once."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton

from workbench.backends.protocol import Batch
from workbench.backends.torch import backend
from workbench.backends.torch.inputs import FEW_ROWS, Plan
from workbench.cache.views import SequenceView, View
from workbench.cache.windows import first_slots
from workbench.engine.forward import forward
from workbench.model.model import Model
from workbench.model.tensors import Tensor, Type, from_floats
from workbench.sources.gguf_writer import converted_matrices

META = torch.device("meta")


class Launch(NamedTuple):
    kernel: triton.JITFunction
    grid: tuple
    arguments: tuple
    sizes: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.sizes


@contextmanager
def launches():
    """Triton's launches go into a list, and do not run."""
    found = []

    def note(kernel, *arguments, grid, warmup, **sizes):
        found.append(Launch(kernel, grid, arguments, sizes))

    with mock.patch.object(triton.JITFunction, "run", note):
        yield found


def backend_for(config, kind=Type.F16, kv_type=None, context=20_000, checked=lambda kernels, *_: kernels):
    """In half precision and with Triton's kernels, as on a card. No weight is ever read."""
    tensors = [
        Tensor(name, shape, kind, None) if len(shape) > 1 else from_floats(name, np.ones(shape))
        for name, shape in config.tensor_shapes().items()
    ]
    patches = [
        mock.patch("workbench.model.model.check_fits"),
        mock.patch.object(Tensor, "chunks", lambda *_: ()),
        mock.patch.multiple(backend, resolve_device=lambda _: META, free_bytes=lambda _: 1 << 50, checked=checked),
        mock.patch.dict(backend.PRECISION, meta=torch.float16),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        model = Model("meta", None, [], config, {t.name: t for t in converted_matrices(tensors, kind)}, None)
        return backend.TorchBackend(
            model, model.ropes(context), first_slots(config, context), 0, 1, "meta", False, kv_type
        )


def run_step(on_meta, sequences, padded=True):
    """Each sequence is (cached tokens, new rows). Its last row wants a token."""
    ends = np.cumsum([count for _, count in sequences])

    def view(depth, count, end, window):
        starts = np.maximum(0, np.arange(depth, depth + count) - window + 1) if window else np.zeros(count, int)
        past, new = np.zeros(depth - starts[0], np.int32), np.zeros(count, np.int32)
        return SequenceView(np.arange(end - count, end), past, new, starts - starts[0], starts[0], None)

    views = [
        View.of([view(*sequence, end, group.window) for sequence, end in zip(sequences, ends, strict=True)])
        for group in on_meta.config.groups
    ]
    batch = Batch(np.zeros(ends[-1], int), np.zeros(ends[-1], int), ends - 1, views)
    shape = Plan(batch, FEW_ROWS).shape
    shape = shape.padded() if padded else shape
    return on_meta.compute(
        forward, batch, torch.empty(sum(shape.field_sizes), dtype=torch.int64, device=META), shape, True
    )
