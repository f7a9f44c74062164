"""Check the server and the load client against other people's tools, on loopback and with the default model.

guidellm and lm-eval are commands on the PATH. They bring many packages, so give them an environment of their own:
pip install guidellm "lm-eval[api]" transformers accelerate. llama-server is llama.cpp's.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from server_costs import own_server, spread

from workbench import lab
from workbench.sources.loader import DEFAULT_MODEL
from workbench.traffic.endpoint import Stream

PROMPT_TOKENS = 128
ANSWER_TOKENS = 32
REQUESTS = 10
RATE = 1
TASK = """task: local_choices
dataset_path: json
dataset_kwargs: {data_files: {test: task.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{start}}"
doc_to_choice: "{{endings}}"
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def call(folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:] + done.stderr[-4000:])


def guidellm(folder: Path, arguments: argparse.Namespace) -> None:
    """Both clients send requests of the same lengths at a constant rate, in turns."""
    workload = lab.Workload([lab.Call(number / RATE, PROMPT_TOKENS, ANSWER_TOKENS) for number in range(REQUESTS)])
    ratios: dict[str, list[float]] = {"ttft": [], "tpot": []}
    # GuideLLM repeats its prompts from run to run, so the server must not cache them. With one thread, the
    # server leaves a core to GuideLLM, whose own work would otherwise slow it down in GuideLLM's turns only.
    with own_server("--type", "q8_0", "--no-share-prefixes", "--threads", "1") as url:
        for _ in range(arguments.rounds):
            call(
                folder,
                *("guidellm", "run", "--profile", f"kind=constant,rate={RATE}"),
                *("--backend", f"kind=openai_http,target={url.removesuffix('/v1')},request_format={arguments.route}"),
                *("--constraint", f"kind=max_requests,count={REQUESTS}", "--output", "kind=json,path=guidellm.json"),
                *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={ANSWER_TOKENS}"),
            )
            theirs = json.loads((folder / "guidellm.json").read_bytes())["benchmarks"][0]["metrics"]
            ours = lab.serve(url, workload)
            print(f"GuideLLM's requests: {theirs['request_totals']}")
            # What we and vLLM call TPOT, GuideLLM calls inter-token latency.
            for name, their_name in (("ttft", "time_to_first_token_ms"), ("tpot", "inter_token_latency_ms")):
                ratios[name].append(1000 * np.median(ours.times(name)) / theirs[their_name]["successful"]["median"])
    for name, found in ratios.items():
        print(f"Median {name.upper()}, ours ÷ GuideLLM's: {spread(found)}")


def lm_eval(folder: Path, _: argparse.Namespace) -> None:
    """The task is to choose among three endings of a stretch of the course's text."""
    words = lab.shipped_prompt("long").split()
    stretches = [words[start : start + 24] for start in range(0, 20 * 24, 24)]
    with (folder / "task.jsonl").open("w") as file:
        for number, stretch in enumerate(stretches):
            endings = [" ".join(stretches[number - back][20 : 21 + number % 4]) for back in range(3)]
            print(json.dumps({"start": " ".join(stretch[:20]), "endings": endings}), file=file)
    (folder / "task.yaml").write_text(TASK)

    def scored(kind: str, settings: str) -> Any:
        flags = ("--tasks", "local_choices", "--include_path", ".", "--log_samples", "--batch_size", "4")
        call(folder, "lm-eval", "run", "--model", kind, "--model_args", settings, "--device", "cpu", "-o", kind, *flags)
        (log,) = (folder / kind).rglob("samples_*.jsonl")
        samples = [json.loads(line) for line in log.read_text().splitlines()]
        print(f"{kind}: accuracy {np.mean([sample['acc'] for sample in samples]):.2f} on {len(samples)} questions")
        return np.array([answer for sample in samples for answer in sample["filtered_resps"]])

    with own_server("--type", "f32") as url:
        ours = scored("local-completions", f"base_url={url}/completions,model={DEFAULT_MODEL},tokenizer_backend=remote")
    theirs = scored("hf", f"pretrained={DEFAULT_MODEL},dtype=float32")
    difference = np.abs(ours[:, 0].astype(float) - theirs[:, 0].astype(float)).max()
    print(f"{len(ours)} log-likelihoods differ by at most {difference:.4f}.")
    print(f"Greedy by both: {np.sum((ours[:, 1] == 'True') & (theirs[:, 1] == 'True'))}.", end=" ")
    print(f"Greedy by only one: {np.sum(ours[:, 1] != theirs[:, 1])}.")


def llama_server(_: Path, arguments: argparse.Namespace) -> None:
    """llama-server puts its own timings into a stream's last chunk. They leave out the queue, so the load is light."""
    timings = []
    add = Stream.add

    def add_and_note(stream: Stream, event: Any, second: float) -> None:
        add(stream, event, second)
        timings.extend([event["timings"]] if "timings" in event else [])

    Stream.add = add_and_note
    calls = [lab.Call(4 * number, PROMPT_TOKENS, ANSWER_TOKENS) for number in range(REQUESTS)]
    report = lab.serve(arguments.url, lab.Workload(calls))
    own = timings[-REQUESTS:]
    theirs = {
        "ttft": [timing["prompt_ms"] for timing in own],
        "tpot": [timing["predicted_ms"] / (timing["predicted_n"] - 1) for timing in own],
    }
    for name, times in theirs.items():
        print(f"{name.upper()}, ours ÷ llama-server's own: {spread((1000 * report.times(name) / times).tolist())}")


def main() -> None:
    checks = {"guidellm": guidellm, "lm-eval": lm_eval, "llama-server": llama_server}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=checks)
    parser.add_argument("--rounds", type=int, default=3, help="for guidellm")
    parser.add_argument("--route", default="/v1/completions", help="for guidellm")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="of a llama-server that you have started")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks[arguments.tool](Path(folder), arguments)


if __name__ == "__main__":
    main()
