"""Run the kernel tests with another target's vector and tile sizes, built from this CPU's instructions.

Usage: python -m tests.backends.stand_in TARGET
"""

import sys
from dataclasses import replace

import pytest

from workbench.backends.numba import select_isa, targets

target = targets.TARGETS[sys.argv[1]]
select_isa.chosen = replace(target, name=f"like-{target.name}", needs=frozenset(), group=2, q8_offset=0)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/backends/test_kernels.py"]))
