"""The instruction sets that the kernels are built for. One source serves all; only these numbers differ."""

import os
import platform
from dataclasses import dataclass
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
    group: int  # 8-bit products that one instruction adds into a lane
    float_tile: Tile
    q8_tile: Tile
    attention_width: int  # vectors per query in attention's tile
    q8_offset: int = 0  # added to stored weights, where the instruction wants one side unsigned


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"}

# Fastest first.
TARGETS = {
    target.name: target
    for target in [
        Target("avx512", _AVX512, 16, 4, (6, 4), (4, 2), 4, q8_offset=128),
        Target("avx2", _AVX2, 8, 2, (6, 2), (4, 2), 2),
        Target("neon", frozenset({"neon", "dotprod"}), 4, 4, (6, 4), (4, 2), 4),
        Target("portable", frozenset(), 4, 2, (4, 2), (4, 2), 2),
    ]
}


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
