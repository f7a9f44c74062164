"""The instruction sets that the kernels are built for. One source serves all; only these numbers differ."""

import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

import numba
from llvmlite import binding

from workbench.errors import WorkbenchError, one_of

Tile = tuple[int, int]  # (tokens, panels) whose sums are held in registers together


@dataclass(frozen=True)
class Target:
    """A tile should fill most of the registers, and leave one for each panel's weights."""

    name: str
    needs: frozenset[str]  # CPU features, by LLVM's names
    lanes: int  # float32 values in a vector, and outputs in a panel of weights
    float_tile: Tile
    attention_tile: Tile  # (queries, vectors)
    integer_tile: Tile = (4, 2)  # it has two sums for each place: the exact one of a group, and a float
    products: int = 2  # that one instruction adds into a 32-bit lane: 4 of bytes, or 2 of 16-bit words
    q8_offset: int = 0  # added to stored weights, where the instruction wants one side unsigned
    # LLVM's names for the instructions of `dots.py`.
    dot_bytes: str = ""
    dot_words: str = ""
    dot_bytes_in_halves: str = ""
    look_up: str = ""


_AVX2 = Target(
    "avx2",
    frozenset({"avx2", "fma", "f16c"}),
    lanes=8,
    float_tile=(6, 2),
    attention_tile=(6, 2),
    dot_words="llvm.x86.avx2.pmadd.wd",
    dot_bytes_in_halves="llvm.x86.avx2.pmadd.ub.sw",
    look_up="llvm.x86.avx2.pshuf.b",
)
_AVX512BW = Target(
    "avx512bw",
    _AVX2.needs | {"avx512f", "avx512bw", "avx512vl", "avx512dq"},
    lanes=16,
    float_tile=(6, 4),
    attention_tile=(6, 4),
    dot_words="llvm.x86.avx512.pmaddw.d.512",
    dot_bytes_in_halves="llvm.x86.avx512.pmaddubs.w.512",
    look_up="llvm.x86.avx512.pshuf.b.512",
)
_AVX_VNNI = replace(
    _AVX2,
    name="avxvnni",
    needs=_AVX2.needs | {"avxvnni"},
    products=4,
    q8_offset=128,
    dot_bytes="llvm.x86.avx512.vpdpbusd.256",
)
_AVX512 = replace(
    _AVX512BW,
    name="avx512",
    needs=_AVX512BW.needs | {"avx512vnni"},
    products=4,
    q8_offset=128,
    integer_tile=(6, 2),
    dot_bytes="llvm.x86.avx512.vpdpbusd.512",
)
_NEON = Target(
    "neon",
    frozenset({"neon", "dotprod"}),
    lanes=4,
    float_tile=(6, 4),
    attention_tile=(4, 4),
    products=4,
    dot_bytes="llvm.aarch64.neon.sdot.v4i32.v16i8",
    look_up="llvm.aarch64.neon.tbl1.v16i8",
)
_PORTABLE = Target("portable", frozenset(), lanes=4, float_tile=(4, 2), attention_tile=(4, 2))

# Fastest first.
TARGETS = {target.name: target for target in (_AVX512, _AVX512BW, _AVX_VNNI, _AVX2, _NEON, _PORTABLE)}


def _enabled(features: str) -> set[str]:
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def _cpu_flags() -> list[str]:
    """Linux's own list, which on Arm names more than LLVM asks for."""
    try:
        return Path("/proc/cpuinfo").read_text().split() if platform.machine() == "aarch64" else []
    except OSError:
        return []


def host_features() -> set[str]:
    """What this CPU can execute."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return {"neon", "dotprod"}  # every Apple CPU has them, and LLVM cannot ask there
    try:
        features = _enabled(binding.get_host_cpu_features().flatten())
        return features | {"dotprod"} if "asimddp" in _cpu_flags() else features
    except RuntimeError:  # LLVM cannot ask on every platform
        return set()


def compiler_features() -> set[str]:
    """What the compiler may use, which NUMBA_CPU_FEATURES can narrow."""
    features = numba.config.CPU_FEATURES
    return host_features() if features is None else host_features() & _enabled(features)


def converts_float16(target: Target) -> bool:
    """Old and virtual x86 CPUs have no instruction between float16 and float32."""
    return platform.machine().lower() not in ("x86_64", "amd64") or "f16c" in compiler_features() | target.needs


def candidates() -> list[Target]:
    """The targets to try, in order. The last is always the portable one."""
    if not (name := os.environ.get("WORKBENCH_KERNELS")):
        return [target for target in TARGETS.values() if target.needs <= compiler_features()]
    target = TARGETS[one_of("WORKBENCH_KERNELS", name.lower(), TARGETS)]
    if missing := target.needs - host_features():
        raise WorkbenchError(
            f"WORKBENCH_KERNELS={name} needs {', '.join(sorted(missing))}; this CPU lacks it. Unset it."
        )
    return list(dict.fromkeys([target, TARGETS["portable"]]))
