"""Choose tokens on the device, so that a few bytes come down in place of the logits. Nothing here needs the host."""

import torch

from workbench.backends.protocol import NON_FINITE, Draw


def _drawn(logits: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """The twin of `sample` in `engine/sampler.py`, for all rows at once."""
    settings = draws.view(torch.float64).view(-1, len(Draw._fields), 1)
    temperature, top_k, top_p, min_p, uniform = settings.unbind(1)  # each (rows, 1)
    ordered, tokens = logits.sort(dim=1, descending=True, stable=True)
    weights = ((ordered.double() - ordered[:, :1]) / temperature).exp()
    sums = weights.cumsum(dim=1)
    last = top_k.long() - 1  # the rank of the last token that is kept
    last = torch.where(top_p < 1, torch.searchsorted(sums, top_p * sums.gather(1, last)).minimum(last), last)
    is_kept = (torch.arange(logits.shape[1], device=logits.device) <= last) & (weights >= min_p)
    sums = torch.empty_like(weights).scatter_(1, tokens, weights * is_kept).cumsum(dim=1)  # in the vocabulary's order
    # A parallel sum may round unevenly, so the search alone could land on a token that was not kept.
    kept = torch.empty_like(is_kept).scatter_(1, tokens, is_kept & (weights > 0))
    reached = kept & (sums > uniform * sums[:, -1:])
    return torch.where(reached.any(dim=1), reached.byte().argmax(dim=1), tokens[:, 0])


def chosen_tokens(logits: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Turn logits (rows, vocabulary) into tokens (rows,). Without draws, each row gets its best token."""
    tokens = _drawn(logits, draws) if len(draws) else logits.argmax(dim=1)
    return torch.where(logits.isfinite().all(dim=1), tokens, NON_FINITE)
