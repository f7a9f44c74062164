"""The Triton kernels without a GPU: run by the interpreter, counted on meta tensors, and compiled for real cards."""

import math
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import python
from workbench.backends.torch import operations, selfcheck
from workbench.backends.torch.launches import ONLY_ALLOCATE, count_launches
from workbench.model.formats import WEIGHT_FORMATS, Type
from workbench.sources.synth import SHAPES

if sys.platform != "linux":
    pytest.skip("Triton is built for Linux only", allow_module_level=True)

from tests.backends.ahead_of_time import compiled, resources
from tests.backends.meta import backend_for, launches, run_step

pytestmark = pytest.mark.slow

LLAMA = SHAPES["llama-3.2-1b"]
# Every quantised format and cache type; head sizes of 64, 96 and 128, with 1 to 8 heads on one K and V.
CASES = [
    ("llama-3.2-1b", Type.Q4_0, "f16"),
    ("qwen3-0.6b", Type.Q4_K, "q8_0"),
    ("qwen2.5-0.5b", Type.Q5_0, "f32"),
    ("phi-3-mini", Type.Q6_K, "q8_0"),
    ("tinyllama-1.1b", Type.Q5_K, "f16"),
    ("deepseek-r1-distill-qwen-1.5b", Type.Q4_1, "q8_0"),
    ("smollm2-135m", Type.Q5_1, "f16"),
    ("mistral-7b", Type.Q8_0, "f16"),
]
MORE_FORMATS = [("llama-3.2-1b", kind, "f16") for kind in (Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.IQ4_NL)]
MIXTURE = ("granite-3.1-1b-a400m", Type.Q4_K, "f16")


@pytest.fixture(scope="module", autouse=True)
def compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def test_kernels_match_the_reference_in_the_interpreter():
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/backends/interpreted.py"]
    done = python(*arguments, check=False, TRITON_INTERPRET=1)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_every_kernel_compiles_without_spills_and_without_tensor_cores(capability, tmp_path):
    with launches() as found:
        for shape, kind, kv_type in [*CASES, *MORE_FORMATS, MIXTURE]:
            run_step(on_meta := backend_for(replace(SHAPES[shape], layers=1), kind, kv_type), [(4000, 1)])
            run_step(on_meta, [(0, 64)])
    last_of_each = {(own.name, *map(own.sizes.get, ("FORMAT", "SIZE", "HEADS", "STAGES"))): own for own in found}
    kernels = compiled(last_of_each.values(), capability).values()
    names = {kernel.name.removesuffix("_kernel") for kernel in kernels}
    assert names == {"add_norm", "rope_store", "gate", "attend", "merge", "matvec", "widen"}
    formats = {own.sizes["FORMAT"] for own in found if "FORMAT" in own.sizes}
    assert len(formats) == sum(weights.integers for weights in WEIGHT_FORMATS.values())
    for kernel in kernels:
        used = resources(kernel, tmp_path)
        assert used["REG"] > 0 and used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        assert f"sm_{capability}" in kernel.asm["ptx"] and "mma." not in kernel.asm["ptx"]


def test_threads_do_not_pass_weights_to_each_other():
    """With an unlucky tile, Triton sends every weight through shared memory, and the threads wait at each turn."""
    with launches() as found:
        run_step(backend_for(replace(LLAMA, layers=1), Type.Q4_0), [(0, 1)])
    for kernel in compiled([own for own in found if own.name == "matvec_kernel"], 75).values():
        assert kernel.metadata.shared <= 64  # bytes: the last sum of each output


@pytest.mark.parametrize(("shape", "kind", "kv_type"), [CASES[1], CASES[6], MIXTURE])
def test_no_step_compiles_what_the_self_check_has_not(shape, kind, kv_type, monkeypatch):
    monkeypatch.setattr(selfcheck, "_agree", lambda *_: None)  # meta tensors have no values
    with launches() as in_checks:
        on_meta = backend_for(replace(SHAPES[shape], layers=1), kind, kv_type, checked=selfcheck.checked)
    steps = [[(0, 1)], [(16, 16)], [(8191, 1)], [(5, 7)], [(0, 513)], [(40, 1)] * 32, [(9, 1), (300, 3), (2, 77)]]
    with launches() as in_steps:
        for sequences in steps:
            for padded in (False, True):
                run_step(on_meta, sequences, padded)
    assert compiled(in_steps, 75).keys() <= compiled(in_checks, 75).keys()


@pytest.mark.parametrize("sequences", [[(0, 1)], [(8191, 1)], [(100, 1)] * 8])
@pytest.mark.parametrize(("shape", "kind", "kv_type"), [("llama-3.2-1b", Type.F16, "f16"), *CASES])
def test_a_layer_of_decode_is_at_most_12_launches(shape, kind, kv_type, sequences):
    def total(layers):
        on_meta = backend_for(replace(SHAPES[shape], layers=layers), kind, kv_type)
        with launches():
            return count_launches(lambda: run_step(on_meta, sequences)).total()

    assert 7 <= total(2) - total(1) <= 12


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_K])
def test_a_mixture_of_experts_never_reads_from_the_device(kind):
    """A meta tensor has no values, so any read would raise an error."""
    on_meta = backend_for(replace(SHAPES[MIXTURE[0]], layers=1), kind)
    with launches():
        assert [len(run_step(on_meta, sequences, False)) for sequences in ([(9, 1)] * 3, [(0, 200)])] == [3, 1]


def attention_bytes(on_meta, sequences, monkeypatch):
    """At most. torch's operations count with all that they take and give; `interpreted.py` counts real loads."""
    moved = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if not operation.is_view and operation.overloadpacket.__name__ not in ONLY_ALLOCATE:
                moved.extend(own.nbytes for own in (*args, result) if isinstance(own, torch.Tensor))
            return result

    def attend(*arguments, inner=operations.TorchOperations.attend):
        with Counting():
            return inner(*arguments)

    monkeypatch.setattr(operations.TorchOperations, "attend", attend)
    with launches() as found:
        run_step(on_meta, sequences)
    cells = sum(depth + 1 for depth, _ in sequences)
    for own in (own for own in found if own.name == "attend_kernel"):
        named = own.named
        _, programs, splits = own.grid
        head = sum(named[name][0, 0].nbytes for name in ("numbers", "scales") if named[name] is not None)
        moved.append(programs * cells * (2 * head + named["cells"].itemsize))
        used = sum(min(splits, math.ceil((depth + 1) / named["FEWEST"])) for depth, _ in sequences)
        moved.append(used * (named["queries"][0].nbytes + 2 * named["part_values"][0, :, 0].nbytes))
        moved.append(2 * named["part_weights"].nbytes + named["queries"].nbytes)  # the second: as much as the output
    return sum(moved)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("sequences", [[(1023, 1)], [(4100, 1)], [(8191, 1)], [(500, 1)] * 32])
def test_attention_moves_little_more_than_the_k_and_v_that_it_needs(sequences, kv_type, monkeypatch):
    needed = LLAMA.kv_bytes_per_token(kv_type) * sum(depth + 1 for depth, _ in sequences)
    assert 1 <= attention_bytes(backend_for(LLAMA, kv_type=kv_type), sequences, monkeypatch) / needed <= 1.2
