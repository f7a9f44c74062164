"""Timings under llama-bench's column names, in its output formats."""

import json
import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from tabulate import tabulate

from workbench.bench.peer_race import Timing
from workbench.hardware import cpu_name
from workbench.model.model import Model
from workbench.results.statistics import interval
from workbench.results.tables import csv_text

FORMATS = ("md", "csv", "json", "jsonl")
Record = dict[str, Any]


def _deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def record(timing: Timing, ours: Timing, model: Model) -> Record:
    """llama-bench's columns, with its defaults for settings that we lack, and then our own."""
    setup = timing.setup
    test = timing.test
    nanoseconds = [round(seconds * 1e9) for seconds in timing.seconds]
    ratios = [theirs / own for theirs, own in zip(timing.seconds, ours.seconds, strict=True)]
    weight_type = model.stored_type if setup.name == "llama.cpp" else model.weight_type  # it widens no type
    ci_low, ci_high = interval(ratios) or (None, None)
    return {
        "build_commit": timing.version,
        "build_number": 0,
        "cpu_info": cpu_name(),
        "gpu_info": timing.gpu or "",
        "backends": "CUDA" if timing.gpu else "CPU",
        "model_filename": setup.path,
        "model_type": f"{model.config.architecture} {model.parameters / 1e6:.0f}M {weight_type.upper()}",
        "model_size": model.nbytes,
        "model_n_params": model.parameters,
        "n_batch": setup.batch_size,
        "n_ubatch": setup.batch_size,
        "n_threads": setup.threads,
        "cpu_mask": "0x0",
        "cpu_strict": False,
        "poll": 50,
        "type_k": timing.kv_type,
        "type_v": timing.kv_type,
        "n_gpu_layers": model.config.layers if timing.gpu else 0,
        "n_cpu_moe": 0,
        "split_mode": "none",
        "main_gpu": int(timing.device.partition(":")[2] or 0),
        "no_kv_offload": False,
        "flash_attn": setup.flash_attention,
        "devices": "auto",
        "tensor_split": "0.00",
        "tensor_buft_overrides": "none",
        "use_mmap": setup.name == "llama.cpp",
        "use_direct_io": False,
        "embeddings": False,
        "no_op_offload": 0,
        "no_host": False,
        "fit_target": 0,
        "fit_min_ctx": 0,
        "n_prompt": test.prompt,
        "n_gen": test.generated,
        "n_depth": test.depth,
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": round(statistics.mean(nanoseconds)),
        "stddev_ns": round(_deviation(nanoseconds)),
        "avg_ts": statistics.mean(timing.rates),
        "stddev_ts": _deviation(timing.rates),
        "samples_ns": nanoseconds,
        "samples_ts": timing.rates,
        "engine": setup.name,
        "features": timing.features,
        "test": test.name + (f" × {setup.sequences}" if setup.sequences > 1 else ""),
        "backend": setup.backend if timing is ours else None,
        "prefill": setup.prefill if timing is ours else None,
        "lookup": setup.lookup,
        "ratio": statistics.median(ratios),  # the workbench's speed over this engine's, round by round
        "ratio_low": min(ratios),
        "ratio_high": max(ratios),
        "ratio_ci_low": ci_low,
        "ratio_ci_high": ci_high,
        "disturbed": timing.disturbed,
        # Newer llama-bench has these in place of use_mmap and use_direct_io.
        "load_mode": "mmap" if setup.name == "llama.cpp" else "none",
        "lazy_mode": "auto" if setup.name == "llama.cpp" else "off",
        "repack": setup.name == "llama.cpp" or (timing is ours and setup.backend == "numba"),
        "n_pl": setup.sequences,  # llama-batched-bench's
    }


def _markdown(records: Sequence[Record]) -> str:
    header = ["model", "engine", "threads", "n_batch", "test", "t/s", "workbench ÷ this (range; 95% interval)"]
    lines = [header]
    names_caches = any(r["type_k"] == "q8_0" or (r["backend"], r["type_k"]) == ("numba", "f32") for r in records)
    cards = list(dict.fromkeys(r["gpu_info"] for r in records if r["gpu_info"]))
    for r in records:
        own = r["engine"] == "workbench"
        flash = f", flash attention {'on' if r['flash_attn'] else 'off'}" if r["engine"] == "llama.cpp" else ""
        engine = r["engine"] + (
            "".join(f", {r[name]}" for name in ("backend", "prefill", "lookup") if r[name]) if own else flash
        )
        if names_caches:
            engine += f", {r['type_k']} cache"
        if cards:
            engine += ", on the GPU" if r["gpu_info"] else ", on the CPU"
        rate = f"{r['avg_ts']:.2f} ± {r['stddev_ts']:.2f}" + (" (disturbed)" if r["disturbed"] else "")
        bounds = f"{r['ratio_ci_low']:.2f} to {r['ratio_ci_high']:.2f}" if r["ratio_ci_low"] else "unknown"
        ratio = "" if own else f"{r['ratio']:.2f}× ({r['ratio_low']:.2f} to {r['ratio_high']:.2f}; {bounds})"
        lines.append([r["model_type"], engine, str(r["n_threads"]), str(r["n_batch"]), r["test"], rate, ratio])
    has_ratios = any(line[-1] for line in lines[1:])
    cells = [line if has_ratios else line[:-1] for line in lines]
    table = tabulate(cells, "firstrow", "github", disable_numparse=True)
    builds = dict.fromkeys(f"{r['engine']} {r['build_commit']}: {r['features']}" for r in records)
    return "\n".join([table, "", records[0]["cpu_info"], *cards, *builds]) + "\n"


def formatted(records: Sequence[Record], kind: str) -> str:
    if kind == "md":
        return _markdown(records)
    if kind == "csv":  # llama-bench writes truth values as 0 and 1, and samples only to JSON
        plain = [{name: int(value) if isinstance(value, bool) else value for name, value in r.items()} for r in records]
        columns = [name for name in records[0] if not name.startswith("samples_")]
        return csv_text(columns, plain, line_end="\n")  # standard output adds the \r on Windows
    return json.dumps(records, indent=2) + "\n" if kind == "json" else "".join(json.dumps(r) + "\n" for r in records)
