"""`convert`, `synth`, `info` and `prepare`."""

from argparse import Namespace
from pathlib import Path

import numba

from workbench import hardware
from workbench.backends.numba.backend import start_kernels
from workbench.backends.numba.select_isa import active_target
from workbench.backends.numba.threads import start_pool, thread_count
from workbench.cli.options import MODEL_HELP, AddCommand, add_type
from workbench.cost.ladder import matmul_ladder
from workbench.cost.roofs import measure_roofs
from workbench.engine.engine import Engine
from workbench.files import cache_folder
from workbench.measure.machine import describe_machine
from workbench.model.formats import WEIGHT_TYPES, Type
from workbench.model.model import Model
from workbench.outputs import replacing
from workbench.sources import loader as sources
from workbench.sources.synth import NGRAM_SHAPE, SHAPES, synthesize

LESSON_TYPES = ("f16", "q8_0", "q5_0", "q4_0")


def convert(arguments: Namespace) -> None:
    sources.convert(arguments.source, WEIGHT_TYPES[arguments.type], arguments.output)
    print(arguments.output)


def synth(arguments: Namespace) -> None:
    with replacing([arguments.output]):
        synthesize(arguments.shape, WEIGHT_TYPES[arguments.type], arguments.output, arguments.seed)
    print(arguments.output)


def _model_facts(model: Model) -> dict[str, object]:
    config = model.config
    mixture = {"experts": f"{config.experts_used} of {config.experts}; {config.active_weights:,} weights are active"}
    return {
        "model": f"{model.name} ({config.architecture})",
        "file": model.path,
        "weights": f"{model.parameters:,} in {model.weight_type}, {hardware.size_text(model.nbytes)}",
        "shape": f"{config.layers} layers, width {config.width}, feed-forward {config.ffn_width}",
        **(mixture if config.experts else {}),
        "heads": f"{config.heads} of size {config.head_size}, {config.kv_heads} for keys and values",
        "vocabulary": f"{config.vocab_size:,}" + (", tied to the output" if config.tied else ""),
        "context": f"{config.context:,} tokens, {hardware.size_text(config.kv_bytes_per_token())} of KV cache each",
    }


def info(arguments: Namespace) -> None:
    model = _model_facts(sources.load(arguments.model)) if arguments.model else {}
    machine = describe_machine()
    start_pool()
    facts = {
        "cpu": f"{machine['cpu']}, {machine['cores']} cores, {machine['system']}",
        "memory": hardware.size_text(machine["memory_bytes"]),
        "kernels": active_target().name,
        "threads": f"{thread_count(None)} by default, on Numba's {numba.threading_layer()} layer",
        "versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version),
        "cache": cache_folder(),
    }
    for name, fact in (facts | model).items():
        print(f"{name:<11}{fact}")


def prepare(arguments: Namespace) -> None:
    kinds = {Type.F32}
    for source in arguments.models or [None]:
        models = [sources.load(source, weight_type) for weight_type in (None, *LESSON_TYPES)]
        for model in {model.weight_type: model for model in models}.values():
            print(f"{model.name} in {model.weight_type}: {model.path}")
            kinds |= {tensor.kind for tensor in model.tensors.values()}
    for kv_type in ("f16", "q8_0"):
        start_kernels(kinds, kv_type, SHAPES["qwen4exp-small"])  # it has every kind of kernel
    Engine(sources.load("synth:tiny", "f32"), context=1).decode(0)  # the exercises' model
    engine = Engine(sources.load(f"synth:{NGRAM_SHAPE}"), context=8)
    for lookup in ("index", "scan", "tight-scan"):
        engine.cache.lookup = lookup
        engine.decode(0)
    measure_roofs(1, 1)
    for rung in matmul_ladder(1, 32, 32, 1, 0).arms:
        rung.run()
    print(f"The {active_target().name} kernels are compiled. The cache is {cache_folder()}.")


def add_commands(command: AddCommand) -> None:
    converter = command("convert", "Convert a Hugging Face model to GGUF.")
    converter.add_argument("source", metavar="SOURCE", help="a Hugging Face id or folder")
    converter.set_defaults(run=convert)

    maker = command("synth", "Write a seeded random model of a named shape, for speed work.")
    maker.add_argument("shape", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    maker.add_argument("--seed", type=int, default=0, help="default: 0")
    maker.set_defaults(run=synth)

    for parser in (converter, maker):
        add_type(parser, "f16")
        parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")

    parser = command("info", "Describe this machine, the kernels in use and, if one is named, a model.")
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP.partition(" (")[0])
    parser.set_defaults(run=info)

    parser = command("prepare", "Download, convert and compile ahead, for offline use.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=MODEL_HELP)
    parser.set_defaults(run=prepare)
