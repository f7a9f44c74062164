"""Rotary positions, reduced to what a backend needs: an angle per position and a gain, for each adjacent pair."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workbench.model.config import ROPE_FACTORS, Config
from workbench.model.layers import Attention
from workbench.model.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """Both are (head_size / 2,). A pair that is not rotated has frequency 0 and gain 1."""

    frequencies: NDArray[np.float64]
    gains: NDArray[np.float64]

    def frequencies_for(self, head_size: int) -> NDArray[np.float64]:
        """Return the frequencies for heads of another size, whose first values are rotated in the same way."""
        return np.pad(self.frequencies, (0, head_size // 2))[: head_size // 2]


def plain_frequencies(config: Config) -> NDArray[np.float64]:
    return config.rope_base ** (-np.arange(0, config.rotated, 2) / max(config.rotated, 1))


def proportional_factors(pairs: int, turning: int) -> NDArray[np.float32]:
    """Return Gemma 4's `rope_freqs`. Frequencies are divided by them, so only the first `turning` pairs turn."""
    return np.where(np.arange(pairs) < turning, 1, 1e30).astype(np.float32)


def _yarn_shares(config: Config, original: int) -> NDArray[np.float64]:
    """How much of the scaling each pair gets: none if it turns 32 times in the original context, all if only once."""
    fast, slow = (
        config.rotated * math.log(original / (2 * math.pi * n)) / (2 * math.log(config.rope_base)) for n in (32, 1)
    )
    low = max(0, math.floor(fast))
    high = min(config.rotated - 1, math.ceil(slow))
    return np.clip((np.arange(config.rotated // 2) - low) / max(high - low, 1e-3), 0, 1)


def uses_long_factors(config: Config, max_model_len: int) -> bool:
    """Phi has two sets of RoPE factors. As in vLLM, an engine chooses one for good, so cached keys stay valid."""
    return max_model_len > (config.original_context or config.context)


def make_rope(config: Config, tensors: dict[str, Tensor], max_model_len: int) -> Rope:
    general, short, long = map(tensors.get, ROPE_FACTORS)
    original = config.original_context or config.context
    factors = general or (long if uses_long_factors(config, max_model_len) else short)
    shares = _yarn_shares(config, original) if config.yarn else 1.0
    frequencies = (
        plain_frequencies(config) / (factors.floats() if factors else 1) * (1 - shares + shares / config.rope_scale)
    )
    growth = 0.1 * math.log(max(config.rope_scale, 1)) if config.yarn else 0
    gain = config.rope_gain * (1 + growth) / (1 + config.yarn_log_multiplier * growth)
    rest = (0, config.unrotated // 2)
    return Rope(np.pad(frequencies, rest), np.pad(np.full(len(frequencies), gain), rest, constant_values=1))


def ropes_by_layer(config: Config, tensors: dict[str, Tensor], max_model_len: int) -> list[Rope]:
    """Return each layer's RoPE. Layers with the same kind get the same object, so a step computes its angles once."""
    of_global_layers = replace(config, head_size=config.global_head_size or config.head_size)
    ropes = {"usual": make_rope(of_global_layers, tensors, max_model_len)}
    if config.family.no_rope_every:
        ropes["none"] = make_rope(replace(config, unrotated=config.head_size), {}, max_model_len)
    if base := config.local_rope_base:
        unscaled = replace(config, rope_base=base, rope_scale=1.0, yarn=False, rope_gain=1.0)
        ropes["local"] = make_rope(unscaled, {}, max_model_len)
    return [ropes[layer.rope if isinstance(layer, Attention) else "usual"] for layer in config.layer_descriptions]


def adjacent_order(head_size: int, rotated: int, heads: int, rows: int) -> NDArray[np.intp]:
    """Return the order of `rows` rows that puts each rotated pair side by side, in the first `heads` heads.

    Q·K does not care about the order within a head, so weights that pair halves are simply reordered once.
    """
    order = np.arange(rows)
    turned = order[: heads * head_size].reshape(heads, -1)[:, :rotated]
    turned[:] = turned.reshape(heads, 2, rotated // 2).swapaxes(1, 2).reshape(heads, -1).copy()
    return order
