"""A reader's own function in place of one operation, on any backend: `wb.Engine(model, overrides={"swiglu": mine})`.

The function has the name, the arguments and the shapes of its twin in `reference.py`. It gets NumPy arrays, or on torch
tensors on the engine's device. A fusion that contains the operation comes apart into the operations that define it in
`protocol.py`. Everything else still runs in the backend's own kernels.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.backends import reference
from workbench.backends.float_weights import dequantised, float_weights
from workbench.backends.protocol import Arrays, Backend, Batch, Forward, Operations
from workbench.errors import WorkbenchError, one_of
from workbench.model.config import Config
from workbench.model.model import Model
from workbench.model.rope import Rope

Functions = Mapping[str, Callable[..., Any]]
ATTENTION_KEYWORDS = ("layer", "positions")


def gate_name(config: Config) -> str:
    return "geglu" if config.family.gelu else "swiglu"


def checked_overrides(overrides: Functions | None, config: Config) -> Functions:
    """Refuse an override that this model would never call, so that none is silently skipped."""
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping):
        raise WorkbenchError(f'overrides must be a dict, such as {{"swiglu": mine}}, not {overrides!r:.60}.')
    used = ["matmul", "norm", "rope", "attention", gate_name(config), *["route"] * bool(config.experts)]
    for name in overrides:
        one_of("For this model, the name of an override", name, used)
    return reference.checked_functions(overrides)


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    """Return those of ATTENTION_KEYWORDS that `function` names after its five positional parameters."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some compiled functions do not tell
        return []
    named = [p.name for n, p in enumerate(parameters) if n >= 5 or p.kind is p.KEYWORD_ONLY]
    return [name for name in ATTENTION_KEYWORDS if name in named]


def _call(arrays: Arrays, name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The function gets copies, so that it can spoil neither the cache nor the activations."""
    expected = (len(arguments[0]), len(arguments[1])) if name == "matmul" else tuple(arguments[0].shape)
    result = function(*map(arrays.argument, arguments), **{key: arrays.argument(a) for key, a in keywords.items()})
    if (shape := tuple(np.shape(result))) != expected:
        got = "None" if result is None else f"the shape {shape}"
        raise WorkbenchError(f"Your {name} must return an array of shape {expected}, but it returned {got}.")
    return arrays.floats(result)


class Overrides:
    """One engine's replaced functions, and the float32 weights that they take."""

    def __init__(self, functions: Functions, model: Model, ropes: list[Rope], backend: Backend) -> None:
        self.functions = functions
        self.ropes = ropes
        self.arrays = arrays = backend.arrays
        self.gate = gate_name(model.config)
        self.splits_experts = bool(model.config.experts and functions.keys() & {"matmul", "route", self.gate})
        self._keywords = _keywords_of(functions["attention"]) if "attention" in functions else []
        if "matmul" in functions or self.splits_experts:
            floats = list(float_weights(model, arrays))
        else:
            floats = [dequantised(tensor, arrays) if len(tensor.shape) == 1 else None for tensor in model.weights]
        self._floats = dict(zip(map(id, backend.weights), floats, strict=True))
        if "rope" in functions:  # a shift must rotate the cached keys in the reader's way too
            for store in backend.stores:
                store.rope = functools.partial(_call, arrays, "rope", functions["rope"])

    def around(self, forward: Forward, batch: Batch) -> Forward:
        """Return a forward pass that calls the reader's functions."""
        return lambda ops, weights: forward(OverriddenOperations(ops, self, batch), weights)

    def floats_of(self, packed: Any) -> Any:
        """Return the float32 twin of one of the backend's packed weights."""
        return self._floats[id(packed)]

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Call the reader's function, with those of the keywords that it names."""
        named = {keyword: value for keyword, value in keywords.items() if keyword in self._keywords}
        return _call(self.arrays, name, self.functions[name], *arguments, **named)


def _of_backend(name: str) -> Any:
    return lambda self, *arguments: getattr(self._ops, name)(*arguments)


class OverriddenOperations(Operations):
    """One step's operations: the reader's function where there is one, and otherwise the backend's `ops`."""

    def __init__(self, ops: Operations, overrides: Overrides, batch: Batch) -> None:
        self.config = ops.config
        self._ops = ops
        self._overrides = overrides
        self._replaced = overrides.functions.keys()
        self._arrays = overrides.arrays
        self._call = overrides.call
        self._batch = batch

    def _heads(self, layer: int, qkv: Any) -> tuple[Any, ...]:
        """Return `qkv` as an array (rows, all heads, size), and where the queries and the keys are among its heads."""
        shape = self.config.attention_layers[layer]
        rows = self._ops.to_array(qkv)
        keys = [slice(shape.heads, shape.rotated_heads)] * (shape.kv_from is None)
        return rows.reshape(len(rows), -1, shape.head_size), slice(shape.heads), *keys

    def _from_heads(self, heads: Any) -> Any:
        return self._ops.from_array(heads.reshape(len(heads), -1))

    # The operations that can be replaced

    def norm(self, x: Any, weight: Any) -> Any:
        if "norm" not in self._replaced:
            return self._ops.norm(x, weight)
        floats = self._overrides.floats_of(weight)
        return self._ops.from_array(self._call("norm", self._ops.to_array(x), floats, self.config.norm_eps))

    def norm_heads(self, layer: int, qkv: Any, weight: Any) -> Any:
        if "norm" not in self._replaced:
            return self._ops.norm_heads(layer, qkv, weight)
        heads, *parts = self._heads(layer, qkv)
        weights = self._overrides.floats_of(weight).reshape(-1, heads.shape[2])
        for part in parts:
            heads[:, part] = self._call("norm", heads[:, part], weights[part], self.config.norm_eps)
        return self._from_heads(heads)

    def norm_parts(self, x: Any, weight: Any, size: int) -> Any:
        if "norm" not in self._replaced:
            return self._ops.norm_parts(x, weight, size)
        rows = self._ops.to_array(x)
        weights = self._overrides.floats_of(weight).reshape(-1, size)
        return self._from_heads(self._call("norm", rows.reshape(len(rows), -1, size), weights, self.config.norm_eps))

    def matmul(self, x: Any, matrix: Any) -> Any:
        if "matmul" not in self._replaced:
            return self._ops.matmul(x, matrix)
        weights, bias = self._overrides.floats_of(matrix)
        return self._ops.from_array(self._call("matmul", self._ops.to_array(x), weights) + bias)

    def rope(self, layer: int, qkv: Any) -> Any:
        if "rope" not in self._replaced:
            return self._ops.rope(layer, qkv)
        rope = self._overrides.ropes[layer]
        gains = self._arrays.floats(rope.gains.repeat(2))
        heads, *parts = self._heads(layer, qkv)
        positions = self._batch.positions_in(layer, self.config)
        for part in parts:
            heads[:, part] = self._call("rope", heads[:, part], positions, rope.frequencies) * gains
        return self._from_heads(heads)

    def attend(self, layer: int, qkv: Any, chosen: Any = None) -> Any:
        if "attention" not in self._replaced:
            return self._ops.attend(layer, qkv, chosen)
        heads, queries, *_ = self._heads(layer, qkv)
        q = heads[:, queries]
        views = self._batch.views[self.config.view_of(layer)].sequences
        masks = [view.mask for view in views] if chosen is None else self.chosen_masks(layer, chosen)
        for view, visible in zip(views, masks, strict=True):
            k, v = self._ops.read_kv(layer, view.slots)
            arguments = (q[view.rows], k, v, visible, self.config.attention_scale)
            q[view.rows] = self._call("attention", *arguments, layer=layer, positions=view.positions())
        return self._from_heads(q)

    def swiglu(self, gate_up: Any) -> Any:
        if self._overrides.gate not in self._replaced:
            return self._ops.swiglu(gate_up)
        both = self._ops.to_array(gate_up)
        half = both.shape[1] // 2
        return self._ops.from_array(self._call(self._overrides.gate, both[:, :half], both[:, half:]))

    def experts_add(self, x: Any, scores: Any, gate_up: Any, down: Any, residual: Any, scales: Any = None) -> Any:
        """The backends' kernels for experts cannot come apart, so here the experts run one by one, in float32."""
        if not self._overrides.splits_experts:
            return self._ops.experts_add(x, scores, gate_up, down, residual, scales)
        if "route" in self._replaced:
            weights = self._arrays.to_numpy(self._call("route", self._ops.to_array(scores), self.config.experts_used))
        else:
            weights = reference.route(self._ops.to_numpy(scores), self.config.experts_used)
        if scales is not None:
            weights = weights * self._arrays.to_numpy(self._overrides.floats_of(scales))
        inputs = self._ops.to_array(x)
        mixed = self._arrays.floats(np.zeros(inputs.shape))
        for expert in np.flatnonzero(weights.any(axis=0)).tolist():
            rows = np.flatnonzero(weights[:, expert])
            hidden = self.swiglu(self._ops.from_array(self._expert_matmul(inputs[rows], gate_up, expert)))
            result = self._expert_matmul(self._ops.to_array(hidden), down, expert)
            mixed[rows] += self._arrays.floats(weights[rows, expert, None]) * result
        return self.add(residual, self._ops.from_array(mixed), self.config.residual_scale)

    def _expert_matmul(self, x: Any, matrices: Any, expert: int) -> Any:
        weights = self._overrides.floats_of(matrices).values[expert]
        return self._call("matmul", x, weights) if "matmul" in self._replaced else x @ weights.T

    # The fusions. `super()` has the definition of each, in the operations above.

    def norm_matmul(self, x: Any, weight: Any, matrix: Any) -> Any:
        if self._replaced & {"norm", "matmul"}:
            return super().norm_matmul(x, weight, matrix)
        return self._ops.norm_matmul(x, weight, matrix)

    def matmul_add(self, x: Any, matrix: Any, residual: Any, post_norm: Any = None) -> Any:
        if "matmul" in self._replaced or post_norm is not None:
            return super().matmul_add(x, matrix, residual, post_norm)
        return self._ops.matmul_add(x, matrix, residual)

    def swiglu_matmul_add(self, gate_up: Any, matrix: Any, residual: Any, post_norm: Any = None) -> Any:
        if self._replaced & {self._overrides.gate, "matmul"} or (post_norm is not None and "norm" in self._replaced):
            return super().swiglu_matmul_add(gate_up, matrix, residual, post_norm)
        return self._ops.swiglu_matmul_add(gate_up, matrix, residual, post_norm)

    # The rest is always the backend's.

    embed = _of_backend("embed")
    embed_ngrams = _of_backend("embed_ngrams")
    add = _of_backend("add")
    store_kv = _of_backend("store_kv")
    read_kv = _of_backend("read_kv")
    wanted_rows = _of_backend("wanted_rows")
    from_numpy = _of_backend("from_numpy")
    to_numpy = _of_backend("to_numpy")
    then = _of_backend("then")
    columns = _of_backend("columns")
    scaled = _of_backend("scaled")
    gated = _of_backend("gated")
    repeated = _of_backend("repeated")
    spread = _of_backend("spread")
    mean_of_parts = _of_backend("mean_of_parts")
    match_parts = _of_backend("match_parts")
    capped = _of_backend("capped")
    grow_queries = _of_backend("grow_queries")
    convolve = _of_backend("convolve")
    delta_rule = _of_backend("delta_rule")
    choose_blocks = _of_backend("choose_blocks")
    chosen_masks = _of_backend("chosen_masks")
