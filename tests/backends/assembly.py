"""Compile the hot loops for some CPU, without running them, and count an instruction in each one's densest block.

Usage: python -m tests.backends.assembly TARGET TRIPLE, with NUMBA_CPU_NAME and NUMBA_CPU_FEATURES set to match.
"""

import json
import re
import sys

from llvmlite import binding

name, triple = sys.argv[1:]
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.get_process_triple = binding.get_default_triple = lambda: triple

import numba  # noqa: E402
import numpy as np  # noqa: E402

from workbench.backends.numba import select_isa, targets  # noqa: E402

select_isa.chosen = target = targets.TARGETS[name]
targets.converts_float16 = lambda _: True

from workbench.backends.numba import attention, matmul  # noqa: E402


def array(dtype):
    return np.zeros((1, 1), dtype)


def densest(function, *arguments):
    signature = tuple(map(numba.typeof, arguments))
    function.compile(signature)
    blocks = re.split(r"^\.?LBB\w+:", function.inspect_asm(signature), flags=re.MULTILINE)
    patterns = ("vfmadd", "fmla", "vpdpbusd", "vpmaddwd", "sdot")
    return {
        pattern: max(len(re.findall(rf"^\s+{pattern}", block, re.MULTILINE)) for block in blocks)
        for pattern in patterns
    }


f32, f16, cells = array("f4"), array("u2"), np.zeros(1, "i4")
x = (f32, array("i1" if target.group == 4 else "i2"), f32, array("i4"))
print(
    json.dumps(
        {
            "float": densest(matmul.float_tile(*target.float_tile), (f16, f16, f32), x, f32, 0, 0, 0, 0, 0.0),
            "q8": densest(matmul.q8_tile(*target.q8_tile), (array("i1"), f16, f32), x, f32, 0, 0, 0, 0, 0.0),
            "score": densest(attention.score, f32, 0, 0, f32, 0, f32),
            "accumulate_values": densest(attention.accumulate_values, f32, f16, f16, 0, 0, cells, f32, f32, 0),
        }
    )
)
