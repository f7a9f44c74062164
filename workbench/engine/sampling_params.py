"""From logits to the next token."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.backends.protocol import Floats, Ints
from workbench.engine.speculation import DRAFTS
from workbench.errors import WorkbenchError, one_of, real_number, whole_number


def non_finite_logits() -> WorkbenchError:
    return WorkbenchError(
        "The logits hold NaN or inf, so the weights are damaged. Download or convert the model again. "
        "If you replaced one of the reference's functions, look there first: a row that may see no cell gives NaN."
    )


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen.

    Temperature first, then the `top_k` likeliest tokens, then the fewest of those that add up to `top_p`.
    """

    max_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    seed: int | None = None
    draft: str | None = None  # where guesses for speculation come from

    def __post_init__(self) -> None:
        whole_number("max_tokens", self.max_tokens, 0)
        real_number("temperature", self.temperature, 0)
        whole_number("top_k", self.top_k, 0)
        real_number("top_p", self.top_p, 0, 1)
        if self.seed is not None:
            whole_number("seed", self.seed, 0)
        if self.draft is not None:
            one_of("draft", self.draft, DRAFTS)

    def distribution(self, logits: Floats) -> tuple[Ints, NDArray[np.float64]]:
        """The tokens that can be drawn, and the probability of each."""
        if not np.isfinite(logits).all():
            raise non_finite_logits()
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
            tokens = tokens[kept]
            weights = weights[kept]
        return tokens, weights / weights.sum()

    def sample(self, logits: Floats, random: np.random.Generator) -> int:
        tokens, probabilities = self.distribution(logits)
        return int(tokens[0] if len(tokens) == 1 else random.choice(tokens, p=probabilities))
