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

from workbench.backends.numba import attention, quants, tiles  # noqa: E402
from workbench.model.formats import WEIGHT_FORMATS  # noqa: E402


def array(dtype):
    return np.zeros((1, 1), dtype)


def densest(function, *arguments):
    signature = tuple(map(numba.typeof, arguments))
    function.compile(signature)
    blocks = re.split(r"^\.?LBB\w+:", function.inspect_asm(signature), flags=re.MULTILINE)
    patterns = ("vfmadd", "fmla", "vpdpbusd", "vpmaddwd", "vpmaddubsw", "sdot")
    return {
        pattern: max(len(re.findall(rf"^\s+(?:{{vex}}\s+)?{pattern}", block, re.MULTILINE)) for block in blocks)
        for pattern in patterns
    }


f32, f16, bytes_ = array("f4"), array("u2"), array("i1")
place = ((f32, 0, f32, f32, 0.0), (0, 0, 0, 0), (0, 1))


def quantised(name):
    weights = WEIGHT_FORMATS[name]
    x = (bytes_ if quants.Arithmetic.of(weights).inputs == 4 else array("i2"), f32, array("i4"), f32)
    return densest(tiles.quantised_tile(weights, *target.integer_tile), (bytes_, f16, bytes_), bytes_, x, *place)


counts = {
    "float": densest(
        tiles.float_tile(WEIGHT_FORMATS["f16"], *target.float_tile), (f16, f16, bytes_), bytes_, f32, *place
    ),
    "q8_0": quantised("q8_0"),
    "q4_k": quantised("q4_k"),
    "attention": densest(attention.tall_product, f32, 0, 0, f32, 0, 0, f32, True),
}
print(json.dumps(counts))
