"""`wb.estimate`: what a model would need and do on devices that are not here. Nothing is run, and no weight is read."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.cost.blueprint import Blueprint
from workbench.cost.devices import Device, device_named, efficiency
from workbench.cost.estimate_report import LAYER_TABLE, LLAMA_CPP, Estimate
from workbench.cost.precisions import PRECISIONS
from workbench.cost.published_errors import llama_cpp_errors, server_errors
from workbench.cost.request_times import request_times
from workbench.cost.step_model import StepModel
from workbench.cost.subject import Subject, subject
from workbench.cost.tensor_parallel import (
    SERVERS,
    TOKEN_BUDGET,
    USABLE_MEMORY,
    BlueprintSteps,
    Shard,
    server_efficiency,
)
from workbench.cost.work import Cost
from workbench.engine.prefill import DEFAULT_BATCH_SIZE
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.model.config import Config
from workbench.model.formats import DEFAULT_KV_TYPE, kv_type_named
from workbench.model.model import Model
from workbench.sources.loader import Source
from workbench.sources.outline import in_type

ENGINES = (LLAMA_CPP, *SERVERS)
SERVER_KV_TYPES = ("f16", "bf16", "fp8")
CELL_PADDING = 256  # llama.cpp rounds the cells of a window's cache up to a multiple of it
DEFAULT_CONTEXT = 2048
MOST_CONTEXT = 100_000_000
MOST_CONCURRENCY = 100_000
MOST_DEVICES = 64  # that one copy of a model is split over


class Loaded(NamedTuple):
    """A model as an engine would hold it. Sizes are in bytes, of all devices together."""

    weight_type: str
    steps: StepModel
    weight_bytes: int
    table_bytes: int
    working_bytes: int
    usable_bytes: int
    request_cache_bytes: int
    weight_copies: int = 0
    request_cache_copies: int = 0
    shards: int = 1  # `steps` describes one of so many


def _working_bytes(config: Config, rows: int) -> int:
    """Roughly: float32 activations and logits for one step's rows, as llama.cpp reserves them."""
    carried = 2 * config.width * max(1, config.streams) + config.layers * config.layer_input_width
    inner = max([config.ffn_width * max(1, config.experts_used) + config.shared_ffn_width, *config.ffn_widths])
    return 4 * rows * (carried + max(config.vocab_size, 3 * inner))


def _request_cache_bytes(config: Config, context: int, kv_type: str) -> int:
    """As llama.cpp sizes the cache. Beside global layers, a local one holds only its window and a step's rows."""
    local_cells = min(context, CELL_PADDING * math.ceil((config.window + DEFAULT_BATCH_SIZE) / CELL_PADDING))
    return sum(
        (local_cells if config.global_layers and layer not in config.global_layers else context)
        * (group.slot_bytes(kv_type) // len(group.layers))
        for group in config.groups
        for layer in group.layers
    )


def _blueprint_working_bytes(model: Blueprint, rows: int, logit_rows: int) -> int:
    """Roughly: 16-bit activations of one step's rows in the widest feed-forward part, and float32 logits."""
    up = (shape for name, shape in model.shapes.items() if "ffn_up" in name and len(shape) > 1)
    widest = max((3 * shape[-2] + model.width) * (model.experts_used if len(shape) == 3 else 1) for shape in up)
    return 2 * rows * (4 * model.width + widest) + 4 * logit_rows * model.vocab_size


def _in_llama_cpp(
    found: Subject, weight_type: str | None, device: Device, devices: int, kv_type: str, context: int, concurrency: int
) -> Loaded:
    if weight_type in ("fp8", "fp4") or kv_type == "fp8":
        raise WorkbenchError(
            'llama.cpp has no FP8 or FP4. Name another engine, such as engine="vllm" or --engine vllm.'
        )
    kv_type = kv_type_named(kv_type)
    rows = max(DEFAULT_BATCH_SIZE, concurrency)
    model = found.blueprint
    if found.outline:
        outline = in_type(found.outline, weight_type)
        weight_type = outline.weight_type
        sizes = outline.sizes()
        rates = efficiency(device.kind).rates(device, model.layers, weight_type)
        steps = StepModel("", outline.config, Cost.of_outline(outline), kv_type, rates, budget=DEFAULT_BATCH_SIZE)
        memory = (sum(sizes.values()), sizes.get(LAYER_TABLE, 0), _working_bytes(outline.config, rows))
        cache_bytes = _request_cache_bytes(outline.config, context, kv_type)
    else:
        # llama.cpp's converter keeps MXFP4, and turns FP8 and FP4 back into 16 bits.
        weight_type = weight_type or ("mxfp4" if found.quantised(None).name == "mxfp4" else "f16")
        one_of(f"With llama.cpp, the weight_type of {found.name}", weight_type, ("f16", "bf16", "mxfp4"))
        per_weight = found.quantised(weight_type).bytes_per_weight(model)
        rates = efficiency(device.kind).rates(device, model.layers, weight_type)
        steps = BlueprintSteps("", model, model.cost(per_weight), kv_type, rates, budget=DEFAULT_BATCH_SIZE)
        memory = (model.nbytes(per_weight), 0, _blueprint_working_bytes(model, rows, rows))
        cache_bytes = int(steps.kv_bytes([context])[0])
    return Loaded(weight_type, steps, *memory, devices * device.usable_bytes, cache_bytes)


def _in_server(
    found: Subject, weight_type: str | None, device: Device, devices: int, engine: str, kv_type: str, context: int
) -> Loaded:
    if device.kind != "nvidia":
        raise WorkbenchError(f"{SERVERS[engine]} is fitted only on NVIDIA's GPUs. For {device.title}, take llama.cpp.")
    if found.outline and found.outline.config.sparse_budget:
        raise WorkbenchError(f"{found.name} has sparse attention, which an estimate counts only for llama.cpp.")
    if weight_type is None and found.outline and not found.quantisation and "q" in found.outline.weight_type:
        weight_type = found.outline.weight_type  # a GGUF file's type is refused, and not silently replaced
    quantisation = found.quantised(
        weight_type and one_of(f"With {SERVERS[engine]}, weight_type", weight_type, PRECISIONS)
    )
    kv_type = one_of(f"With {SERVERS[engine]}, kv_type", kv_type, SERVER_KV_TYPES).replace("bf16", "f16")
    whole, shard = (Shard.of(found.blueprint, quantisation, count) for count in (1, devices))
    alone, steps = (own.steps(device, engine, kv_type, server_efficiency()) for own in (whole, shard))
    cache_bytes, own_cache_bytes = (int(own.kv_bytes([context])[0]) for own in (alone, steps))
    return Loaded(
        quantisation.name,
        steps,
        weight_bytes=whole.nbytes,
        table_bytes=2 * math.prod(found.blueprint.shapes.get(LAYER_TABLE, [0])),
        working_bytes=devices * _blueprint_working_bytes(shard.blueprint, TOKEN_BUDGET, steps.max_sequences),
        usable_bytes=int(devices * USABLE_MEMORY * device.memory_gb * 2**30),
        request_cache_bytes=cache_bytes,
        weight_copies=devices * shard.nbytes - whole.nbytes,
        request_cache_copies=devices * own_cache_bytes - cache_bytes,
        shards=devices,
    )


def _in_lower_case(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


def _lengths(context: int | None, prompt: int | None, answer: int | None) -> tuple[int, int]:
    """Return the context and the prompt's length. One that is left out follows from the others."""
    answer = 0 if answer is None else whole_number("answer_tokens", answer, 1, MOST_CONTEXT)
    if context is None and answer:
        prompt = whole_number("prompt_tokens", DEFAULT_CONTEXT // 2 if prompt is None else prompt, 1, MOST_CONTEXT)
        return prompt + answer, prompt
    context = whole_number("context", DEFAULT_CONTEXT if context is None else context, 1 + answer, MOST_CONTEXT)
    return context, whole_number("prompt_tokens", context - answer if prompt is None else prompt, 1, context - answer)


def estimate(
    model: Source | Model | Config | Subject | None,
    device: str | Device,
    weight_type: str | None = None,
    *,
    kv_type: str = DEFAULT_KV_TYPE,
    context: int | None = None,
    concurrency: int = 1,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    devices: int = 1,
    engine: str = LLAMA_CPP,
) -> Estimate:
    """Estimate the memory, TTFT and TPOT of a server that runs `concurrency` requests of `context` tokens each.

    TPOT is the time of one decode step for the whole batch. TTFT is the prefill time of one prompt of `prompt_tokens`,
    while the other requests go on decoding. With `answer_tokens`, a new request replaces each one that ends, and TPOT
    includes the prefill of those new requests.
    """
    hardware = device_named(device)
    context, prompt = _lengths(context, prompt_tokens, answer_tokens)
    concurrency = whole_number("concurrency", concurrency, 1, MOST_CONCURRENCY)
    devices = whole_number("devices", devices, 1, MOST_DEVICES)
    kv_type = _in_lower_case(kv_type)
    weight_type = _in_lower_case(weight_type)
    engine = one_of("engine", _in_lower_case(engine), ENGINES)
    found = model if isinstance(model, Subject) else subject(model)
    blueprint = found.blueprint
    if context > blueprint.context:
        warnings.warn(
            f"The context exceeds the {blueprint.context:,} tokens that {found.name} was made for.", stacklevel=2
        )

    if engine == LLAMA_CPP:
        loaded = _in_llama_cpp(found, weight_type, hardware, devices, kv_type, context, concurrency)
        errors = llama_cpp_errors(hardware)
    else:
        loaded = _in_server(found, weight_type, hardware, devices, engine, kv_type, context)
        sizes = {"devices": devices, "concurrency": concurrency, "prompt_tokens": prompt}
        errors = server_errors(hardware, engine, blueprint.experts > 0, blueprint.total_weights, **sizes)

    # These cells hold every layer, and fill all the memory that is left. The simulator adds what sliding windows save,
    # and takes off what recurrent states need, since both depend on its workload.
    spare = max(0, loaded.usable_bytes - loaded.weight_bytes - loaded.weight_copies - loaded.working_bytes)
    steps = replace(
        loaded.steps,
        name=f"{found.name} in {loaded.weight_type} on {f'{devices} × ' * (devices > 1)}{hardware.title}",
        error=max(own.median for own in errors.values()) if engine == LLAMA_CPP else errors["decode"].median,
        cells=spare // loaded.shards // loaded.steps.cell_bytes,
    )
    depth = prompt + answer_tokens // 2 if answer_tokens else context - 1
    times = request_times(steps, concurrency, prompt, depth, answer_tokens)
    return Estimate(
        model=found.name,
        weight_type=loaded.weight_type,
        device=hardware,
        context=context,
        prompt_tokens=prompt,
        concurrency=concurrency,
        weight_bytes=loaded.weight_bytes,
        cache_bytes=concurrency * loaded.request_cache_bytes,
        working_bytes=loaded.working_bytes,
        room=spare // (loaded.request_cache_bytes + loaded.request_cache_copies + blueprint.state_bytes),
        prefill=times.prefill,
        decode=times.decode,
        steps=steps,
        errors=errors,
        parameters=blueprint.total_weights,
        usable_bytes=loaded.usable_bytes,
        engine=engine,
        devices=devices,
        answer_tokens=answer_tokens,
        interruptions=times.interruptions,
        copied_bytes=loaded.weight_copies + concurrency * loaded.request_cache_copies,
        state_bytes=concurrency * blueprint.state_bytes,
        table_bytes=loaded.table_bytes,
    )
