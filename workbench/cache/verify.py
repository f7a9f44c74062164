"""The statistics of `verify`, which runs scan and index on every lookup. It reports often: silence proves nothing."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from workbench.errors import WorkbenchError
from workbench.files import announce

REPORT_SECONDS = 30


@dataclass
class Verifier:
    calls: int = 0
    mismatches: int = 0
    scan_seconds: float = 0.0
    index_seconds: float = 0.0
    _reported_at: float = 0.0
    _reported_calls: int = -1

    def __str__(self) -> str:
        if not self.calls:
            return "verify: 0 calls, so nothing was checked"
        scan, index = (1e6 * seconds / self.calls for seconds in (self.scan_seconds, self.index_seconds))
        costs = f"per call, scan {scan:,.1f} µs, index {index:,.1f} µs"
        return f"verify: {self.calls:,} calls, {self.mismatches} mismatches; {costs}"

    def report(self) -> None:
        """Say where things stand, unless that has just been said."""
        if self.calls != self._reported_calls:
            self._reported_at = time.monotonic()
            self._reported_calls = self.calls
            announce(str(self))

    def compare(self, question: str, scan: Callable[[], list[int]], index: Callable[[], list[int]]) -> list[int]:
        if not self.calls:
            scan(), index()  # loads their machine code, outside the clock
        start = time.perf_counter()
        scanned = scan()
        middle = time.perf_counter()
        indexed = index()
        self.index_seconds += time.perf_counter() - middle
        self.scan_seconds += middle - start
        self.calls += 1
        self.mismatches += scanned != indexed
        if (
            scanned != indexed
            or math.log10(self.calls).is_integer()
            or time.monotonic() - self._reported_at > REPORT_SECONDS
        ):
            self.report()
        if scanned != indexed:
            raise WorkbenchError(
                f"verify found a mismatch for {question}: the scan gives {scanned} and the index {indexed}. "
                "The index is damaged; reset the cache."
            )
        return scanned
