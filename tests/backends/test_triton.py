"""The Triton kernels without a GPU: run by the interpreter, and compiled for real cards."""

import sys

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

INTERPRETED = """
import numpy as np, torch
from workbench.backends.torch.matrices import checked, pack
from workbench.backends.torch.q8_kernels import q8_matmul
from workbench.model.tensors import Type, from_floats

rng, cpu = np.random.default_rng(0), torch.device("cpu")
assert checked(q8_matmul, cpu) is q8_matmul
for rows, outputs, inputs in [(1, 3, 32), (1, 21, 576), (2, 64, 64), (17, 70, 96), (65, 130, 160)]:
    tensor = from_floats("w", rng.standard_normal((outputs, inputs)) / inputs**0.5).converted(Type.Q8_0)
    matrix, x = pack(tensor, cpu, torch.float16), rng.standard_normal((rows, inputs)).astype(np.float16)
    got = q8_matmul(torch.from_numpy(x), matrix.values, matrix.scales)
    np.testing.assert_allclose(got, x.astype(np.float64) @ tensor.floats().T, atol=3e-3)
print("agreed")
"""


def test_kernels_match_the_reference_in_the_interpreter():
    assert python("-c", INTERPRETED, TRITON_INTERPRET=1).stdout == "agreed\n"


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_ahead_of_time(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from workbench.backends.torch import q8_kernels as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    arguments = {"x": "*fp16", "quants": "*i8", "scales": "*fp16", "out": "*fp32", "rows": "i32"}
    for kernel, tile in [
        (kernels.one_row, kernels.ONE_ROW_TILE),
        *((kernels.many_rows, t) for t in kernels.MANY_ROWS_TILES),
    ]:
        signature = {name: arguments.get(name, "constexpr") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, {"N": 960, "K": 576, **tile})
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
        assert ("mma" in compiled.asm["ptx"]) == (kernel is kernels.many_rows)  # tensor cores
