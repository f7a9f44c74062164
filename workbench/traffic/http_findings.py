"""What a load test over HTTP must report beside its latencies, because it would otherwise mislead."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.traffic.driver import HttpDetails, Report

NOTICEABLE = 0.1  # as a fraction: of TTFT that the client was late, or of the prompts' tokens


def _details(reports: Sequence[Report]) -> list[HttpDetails]:
    return [request.over_http for report in reports for request in report.requests if request.over_http]


def http_figures(report: Report) -> Iterator[tuple[str, str, float]]:
    """Yield (metric, unit, value). A report that is not from a URL has none."""
    if details := _details([report]):
        prompt_tokens = sum(own.prompt_tokens for own in details)
        yield "failed", "", len(report.requests) - len(report.answered)
        yield "answers of another length", "", sum(own.surplus_tokens != 0 for own in details)
        yield "sent late, p99", "ms", 1000 * float(np.percentile([own.late for own in details], 99))
        yield "prompt tokens, mean", "", prompt_tokens / max(1, len(report.answered))
        yield (
            "prompt tokens that were cached",
            "%",
            100 * sum(own.cached_tokens for own in details) / max(1, prompt_tokens),
        )


def http_warnings(reports: Sequence[Report]) -> Iterator[str]:
    """Yield a sentence for each thing that went otherwise than the workload planned."""
    details = _details(reports)
    causes = Counter(own.error for own in details if own.error)
    if causes:
        listed = "; ".join(f"{cause} ({count:,})" for cause, count in causes.most_common(3))
        yield f"{causes.total():,} of {len(details):,} requests failed, and count as missed: {listed}."
    if not (answered := [own for own in details if not own.error]):
        return
    if surplus := [own.surplus_tokens for own in answered if own.surplus_tokens]:
        yield (
            f"{len(surplus):,} of {len(answered):,} answers had another length than was asked for, "
            f"by {min(surplus):+,} to {max(surplus):+,} tokens. Perhaps the server lacks ignore_eos."
        )
    ratio = sum(own.prompt_tokens for own in answered) / sum(own.planned_prompt_tokens for own in answered)
    if abs(ratio - 1) > NOTICEABLE:
        yield f"By the server's count, the prompts had {ratio:.2f} times their planned length."
    late = float(np.median([own.late for own in details]))
    if late > max(0.005, NOTICEABLE * float(np.median(np.concatenate([report.times("ttft") for report in reports])))):
        yield f"The client sent the median request {1000 * late:,.0f} ms late, which counts in its TTFT."
