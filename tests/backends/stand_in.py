"""Run the kernel tests with another target's sizes, layouts and arithmetic, built from this CPU's instructions.

Usage: python -m tests.backends.stand_in TARGET PYTEST_ARGUMENTS
"""

import sys
from dataclasses import replace

import pytest

from workbench.backends.numba import select_isa, targets

target = targets.TARGETS[sys.argv[1]]
plain = {"dot_bytes": "", "dot_words": "", "dot_bytes_in_halves": "", "look_up": ""}
select_isa.chosen = replace(target, name=f"like-{target.name}", needs=frozenset(), **plain)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
