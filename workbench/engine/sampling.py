"""From logits to the next token."""

import numpy as np
from numpy.typing import NDArray

from workbench.backends.protocol import Floats, Ints
from workbench.errors import WorkbenchError, real_number, whole_number


def broken_logits() -> WorkbenchError:
    return WorkbenchError(
        "The logits hold NaN or inf, so the weights are damaged. Download or convert the model again."
    )


class Sampler:
    """Temperature first, then the `top_k` likeliest tokens, then the fewest of those that add up to `top_p`."""

    def __init__(self, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None) -> None:
        self.temperature = real_number("temperature", temperature, 0)
        self.top_k = whole_number("top_k", top_k, 0)
        self.top_p = real_number("top_p", top_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))

    def distribution(self, logits: Floats) -> tuple[Ints, NDArray[np.float64]]:
        """The tokens that can be drawn, and the probability of each."""
        if not np.isfinite(logits).all():
            raise broken_logits()
        if self.temperature == 0:
            return np.array([logits.argmax()]), np.ones(1)
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k - 1)[: self.top_k]
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, as it should
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * weights.sum()) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()

    def __call__(self, logits: Floats) -> int:
        tokens, probabilities = self.distribution(logits)
        return int(tokens[0] if len(tokens) == 1 else self._random.choice(tokens, p=probabilities))
