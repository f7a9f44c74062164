"""`make test-gpu`: the CUDA tests, phases 2 and 4, and a race against transformers, into one results file.

It needs neither Jupyter, nor the network, nor an installed workbench: `python -m workbench.bench.gpu_check`.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from workbench.backends.torch.backend import PRECISION
from workbench.backends.torch.devices import resolve_device
from workbench.bench.hf_model import hf_model
from workbench.engine.engine import Engine
from workbench.errors import WorkbenchError, whole_number
from workbench.files import PACKAGE, announce
from workbench.measure import gpu_arms
from workbench.measure.engine_arms import conditions, decode_greedily
from workbench.measure.machine import describe_machine
from workbench.measure.turns import MOST_REPEATS, Arm, time_arms
from workbench.outputs import check_inputs_are_safe
from workbench.results.format import Measurement, Results, now, write_json
from workbench.results.statistics import ratio
from workbench.signals import exit_status, terminate_as_interrupt
from workbench.sources.load import load, stamp

NAME = "gpu_check"
CUDA_TESTS = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/cuda"]


def _against_transformers(engine: Engine, tokens: int, repeats: int) -> Iterator[Measurement]:
    """Both generate greedily from a prompt of one token, so every step is a decode step."""
    peer = hf_model(engine.model, engine.context, engine.device, PRECISION[torch.device(engine.device).type])
    prompt = torch.ones((1, 1), dtype=torch.long, device=engine.device)
    sizes = conditions(engine, generated_tokens=tokens)

    def theirs() -> None:
        peer.generate(prompt, attention_mask=prompt, max_new_tokens=tokens, do_sample=False).tolist()

    arms = [
        Arm("workbench", lambda: decode_greedily(engine, tokens, token=1), tokens, "tok/s", sizes, engine.reset),
        Arm("transformers", theirs, tokens, "tok/s", sizes | {"backend": "transformers"}),
    ]
    yield from (rows := time_arms(arms, repeats))
    yield ratio(*rows)
    engine.reset()
    with torch.no_grad():
        error = np.abs(
            peer(torch.arange(8, device=engine.device)[None]).logits[0, -1].float().cpu().numpy()
            - engine.prefill(range(8))
        )
    yield Measurement(
        arm="workbench", metric="largest logit difference", unit="", samples=[float(error.max())], **conditions(engine)
    )


def _experiments(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Measurement]]]:
    prompt = list(range(arguments.prompt_tokens))
    generated = arguments.generated_tokens
    repeats = arguments.repeats
    path = load(arguments.model).path  # one file serves both types
    for weight_type in ("f16", "q8_0"):
        model = load(path, weight_type)
        engines = gpu_arms.eager_and_graphs(model, len(prompt) + generated + 8, None, arguments.device)
        yield "modes", time_arms(gpu_arms.split_arms(engines, prompt[:128], generated), repeats)
        yield "batch size", time_arms(gpu_arms.batching_arms(engines, prompt, [8, 32, 128, 512]), repeats)
        if weight_type == "f16":
            yield "transformers", list(_against_transformers([*engines.values()][-1], generated, repeats))


def _summary(rows: list[Measurement]) -> str:
    sweep = [row for row in rows if (row.experiment, row.weight_type) == ("batch size", "f16") and row.arm != "eager"]
    batching = ratio(sweep[-1], sweep[0])
    (decode,) = (row for row in rows if (row.experiment, row.metric) == ("transformers", "speedup"))
    return (
        f"In F16, batched prefill is {batching.median:.1f}× split, "
        f"and decode {decode.median:.1f}× transformers' generate."
    )


def check(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "torch on CPU"
    path = arguments.output or Path("data", "recorded", re.sub(r"\W+", "-", card.lower()) + ".json")
    check_inputs_are_safe([path], [arguments.model, *(name for name, _, _ in stamp(arguments.model))])
    whole_number("--repeats", arguments.repeats, 1, MOST_REPEATS)
    tests = subprocess.run(CUDA_TESTS, cwd=PACKAGE.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    announce(tests.stdout)
    parameters = {name: value for name, value in vars(arguments).items() if name != "output"}
    parameters["tests"] = tests.stdout.strip().rpartition("\n")[2]
    results = Results(NAME, now(), parameters, describe_machine() | {"gpu": card})
    for experiment, rows in _experiments(arguments):
        results.rows += [replace(row, lesson=NAME, experiment=experiment) for row in rows]
        write_json(path, results)
    results.takeaway = f"{card}. Tests: {parameters['tests']}. {_summary(results.rows)}"
    write_json(path, results)
    print(f"{results.takeaway}\n{path}")
    return tests.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m workbench.bench.gpu_check", description=__doc__)
    parser.add_argument("--model", default="synth:llama-3.2-1b")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the measurements without a GPU")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--generated-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("-o", "--output", type=Path, help="default: data/recorded/CARD.json")
    try:
        with terminate_as_interrupt():
            sys.exit(check(parser.parse_args()))
    except KeyboardInterrupt as interrupt:
        sys.exit(exit_status(interrupt))
    except WorkbenchError as error:
        sys.exit(f"error: {error}")
