"""`workbench.measure.bench`."""

from workbench.bench.peers import Setup, Test
from workbench.bench.race import PEERS, Timing, bench, check_peers, installed
from workbench.bench.race import race_peers as race_rows
from workbench.bench.worker import SETTLE_SECONDS

__all__ = ["PEERS", "SETTLE_SECONDS", "Setup", "Test", "Timing", "bench", "check_peers", "installed", "race_rows"]
