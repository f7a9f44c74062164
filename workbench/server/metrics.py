"""Prometheus metrics under vLLM's names, so that its dashboards and load tools read them."""

import itertools
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from workbench.serving.request import Output, Request
from workbench.serving.scheduler import Scheduler

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]  # the histograms' buckets
TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
GAUGES = {
    "num_requests_running": "Requests that have cells in the KV cache.",
    "num_requests_waiting": "Requests that wait to be admitted.",
    "kv_cache_usage_perc": "The fraction of the KV cache that running requests hold. 1 means all.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have got their first token.",
    "prompt_tokens_cached": "Those of them that were in the KV cache already.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Preemptions of the requests that have ended.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found in the prefix cache.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "The gap between two tokens of an answer.",
    "request_time_per_output_token_seconds": "A request's mean gap between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From a request's arrival to its admission.",
    "request_prefill_time_seconds": "From a request's admission to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_prompt_tokens": "The length of a request's prompt.",
    "request_generation_tokens": "The length of a request's answer.",
    "iteration_tokens_total": "The rows of a step.",
}


class Metrics:
    """Each server has its own registry, so that a notebook can start several."""

    def __init__(self, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._model_name = model_name

        def made(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return kind(f"vllm:{name}", meaning, ["model_name"], registry=self._registry, **options).labels(model_name)

        self._by_name = {name: made(Gauge, name, meaning) for name, meaning in GAUGES.items()}
        self._by_name |= {name: made(Counter, name, meaning) for name, meaning in COUNTERS.items()}
        for name, meaning in HISTOGRAMS.items():
            self._by_name[name] = made(Histogram, name, meaning, buckets=SECONDS if "seconds" in name else TOKENS)
        labels = ["model_name", "finished_reason"]
        self._ended = Counter("vllm:request_success", "Requests that have ended.", labels, registry=self._registry)

    def stepped(self, rows: int) -> None:
        self._by_name["iteration_tokens_total"].observe(rows)

    def gained(self, output: Output) -> None:
        request = output.request
        named = self._by_name
        if len(output.tokens) == len(request.tokens):  # this is its first output
            for name in ("prompt_tokens", "prefix_cache_queries"):
                named[name].inc(len(request.prompt))
            for name in ("prompt_tokens_cached", "prefix_cache_hits"):
                named[name].inc(request.cached_tokens)
            if request.tokens:
                named["time_to_first_token_seconds"].observe(request.ttft)
        named["generation_tokens"].inc(len(output.tokens) + (request.end_token is not None))
        for earlier, later in itertools.pairwise(request.token_times[-len(output.tokens) - 1 :]):
            named["inter_token_latency_seconds"].observe(later - earlier)

    def ended(self, request: Request) -> None:
        self._ended.labels(self._model_name, request.finish_reason).inc()
        self._by_name["num_preemptions"].inc(request.preemptions)
        if request.state != "done" or request.admitted is None or not (times := request.token_times):
            return
        values = {
            "request_time_per_output_token_seconds": request.tpot,
            "e2e_request_latency_seconds": request.latency,
            "request_queue_time_seconds": request.admitted - request.arrival,
            "request_prefill_time_seconds": times[0] - request.admitted,
            "request_decode_time_seconds": times[-1] - times[0],
            "request_prompt_tokens": len(request.prompt),
            "request_generation_tokens": len(request.tokens) + (request.end_token is not None),
        }
        for name, value in values.items():
            if value is not None:
                self._by_name[name].observe(value)

    def exposition(self, scheduler: Scheduler) -> bytes:
        load = scheduler.load()
        self._by_name["num_requests_running"].set(load.running)
        self._by_name["num_requests_waiting"].set(load.waiting)
        self._by_name["kv_cache_usage_perc"].set(load.cells / scheduler.engine.context)
        return generate_latest(self._registry)
