"""The server through OpenAI's own SDK. Every answer is compared with what the library gives."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import workbench as wb
from tests.server.clients import Http
from tests.support import ROOT, all_logits, python, rewrite, tokens
from tests.tiny_models import tiny_model
from workbench import lab

HI = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def complete(client, prompt, **options):
    return client.completions.create(model="odd", prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=HI, **options):
    return client.chat.completions.create(model="odd", messages=messages, **{"temperature": 0} | options)


def text_of(engine, prompt, count=16, temperature=0, **options):
    return "".join(engine.generate(prompt, count, temperature, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "seed": 3, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
        {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"stop": ["e", "t"], "temperature": 1, "seed": 1},
        {"regex": "[a-c]{5}", "draft": "grammar"},
        {"draft": "lookup", "guesses": 3},
    ],
)
def test_a_completion_is_the_librarys_whether_streamed_or_not(client, alone, options):
    expected = alone.generate("Once upon", 40, **options)
    text = "".join(expected)
    whole = complete(client, "Once upon", max_tokens=40, extra_body=options)
    *chunks, last = complete(client, "Once upon", max_tokens=40, extra_body=options, **USAGE)
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert last.choices == [] and len({chunk.id for chunk in (*chunks, last)}) == 1
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    at_end_token = expected.finish_reason == "stop" and chunks[-1].choices[0].text == ""
    assert whole.usage.completion_tokens == len(chunks) or "draft" in options
    assert whole.usage.completion_tokens - len(expected.tokens) in {0, at_end_token}  # an end token counts


def test_a_chat_uses_the_template_and_sends_its_role_with_its_first_token(client, alone):
    ids = alone.model.tokenizer.encode_chat(HI)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, HI[1]]
    whole = chat(client, parts, max_completion_tokens=9, logprobs=True, top_logprobs=2)
    chunks = [chunk.choices[0] for chunk in chat(client, max_tokens=9, stream=True)]
    expected = alone.generate(ids, 9, logprobs=2)
    assert whole.choices[0].message.content == "".join(chunk.delta.content for chunk in chunks) == "".join(expected)
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * 8 and whole.usage.prompt_tokens == len(
        ids
    )
    entries = whole.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == expected.logprobs and len(entries[0].top_logprobs) == 2
    assert chat(client, extra_body={"ignore_eos": True}).usage.total_tokens == 512  # by default, all that fits


def test_each_prompt_gets_n_choices_with_consecutive_seeds(client, alone):
    prompts = [tokens(5), tokens(9, 1)]
    whole = complete(client, prompts, n=3, seed=7, temperature=1)
    expected = [text_of(alone, prompt, temperature=1, seed=7 + i) for prompt in prompts for i in range(3)]
    assert [choice.text for choice in whole.choices] == expected and len(set(expected)) == 6
    assert whole.usage.prompt_tokens == 14
    streamed = [""] * 6
    for chunk in complete(client, prompts, n=3, seed=7, temperature=1, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_even_if_the_prompt_is_cached(client, alone, max_tokens):
    ids = tokens(150, 5)
    complete(client, ids)
    (choice,) = complete(client, ids, echo=True, logprobs=1, max_tokens=max_tokens).choices
    rows = log_softmax(all_logits(alone, ids).astype(float), axis=1)
    expected = [*rows[range(149), ids[1:]], rows[-1].max()][: 149 + max_tokens]
    found = choice.logprobs
    assert found.token_logprobs[0] is None and np.allclose(found.token_logprobs[1:], expected, atol=1e-5)
    assert np.allclose([max(top.values()) for top in found.top_logprobs[1:]], rows.max(axis=1)[: len(expected)])
    assert all(found.top_logprobs[i][found.tokens[i]] >= found.token_logprobs[i] for i in range(1, len(expected)))


def test_an_end_token_has_its_log_probability_and_ignore_eos_goes_past_it(client, chat_model):
    ending = {"logit_bias": {str(chat_model.tokenizer.eos): 100}}
    whole = complete(client, "Hi", echo=True, logprobs=0, max_tokens=1, **ending)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, whole.usage.completion_tokens) == ("Hi", "stop", 1)
    assert len(choice.logprobs.token_logprobs) == whole.usage.total_tokens and choice.logprobs.token_logprobs[-1] < -1
    assert complete(client, "Hi", extra_body={"ignore_eos": True}, **ending).usage.completion_tokens == 16


@pytest.mark.parametrize("name", ["mistral3", "qwen35", "gemma4"])
def test_scoring_survives_preemption_in_every_kind_of_model(name):
    engine = wb.Engine(tiny_model(name), context=70)
    scheduler = wb.Scheduler(engine, budget=7, preempt=True, share_prefixes=True)
    prompts = [tokens(20, seed) for seed in (0, 0, 1)]
    requests = [scheduler.submit(ids, 30, answer_tokens=30, score_prompt=True) for ids in prompts]
    scheduler.run()
    assert any(request.preemptions for request in requests)
    for request in requests:
        engine.reset()
        expected = log_softmax(all_logits(engine, request.prompt), axis=1)[range(19), request.prompt[1:]]
        assert np.allclose([own.chosen for own in request.prompt_logprobs], expected, atol=1e-4)


def test_response_format(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    assert json.loads(chat(client, response_format=form).choices[0].message.content).keys() == {"ok"}
    assert chat(client, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


def test_usage_and_metrics_count_cached_tokens(client, http):
    before = http.metrics()
    replies = [complete(client, tokens(40, 9) + tokens(5, seed), max_tokens=4) for seed in (1, 2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 40]
    gained = {name: value - before.get(name, 0) for name, value in http.metrics().items()}
    expected = {"prompt_tokens_total": 90, "prefix_cache_hits_total": 40, "generation_tokens_total": 8}
    expected |= {"request_success_total length": 2, "inter_token_latency_seconds_count": 6}
    expected |= {"time_to_first_token_seconds_count": 2, "iteration_tokens_total_sum": 56}
    assert {name: gained[name] for name in expected} == expected


def test_the_small_routes(client, http, chat_model):
    (listed,) = client.models.list().data
    assert (listed.id, listed.root, listed.max_model_len) == ("odd", "odd", 512) and http("/health")[0] == 200
    ids = http("/tokenize", {"prompt": "Grüße", "add_special_tokens": False})[1]["tokens"]
    assert (
        ids == chat_model.tokenizer.encode("Grüße", False)
        and http("/detokenize", {"tokens": ids})[1]["prompt"] == "Grüße"
    )
    end = http("/tokenizer_info")[1]["eos_token"]
    assert http("/tokenize", {"content": end, "add_special": False})[1]["tokens"] == [chat_model.tokenizer.eos]


def test_what_load_tools_send_is_accepted(http):
    neutral = {"repetition_penalty": 1.0, "logprobs": None, "stop": None, "min_tokens": 0, "user": "u", "top_k": -1}
    streaming = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    status, text = http.raw(
        "/v1/completions", {"prompt": "Hi", "ignore_eos": True, "max_tokens": 3} | neutral | streaming
    )
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]


def test_chats_share_one_process_for_their_template(client, monkeypatch):
    chat(client, max_tokens=1)
    monkeypatch.setattr(subprocess, "Popen", None)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: chat(client, [{"role": "user", "content": "é" * n}], max_tokens=1), range(1, 13))
        assert len(set(np.diff([reply.usage.prompt_tokens for reply in replies]))) == 1


def test_a_failing_step_ends_its_requests_and_the_server_goes_on(chat_model, alone):
    faults = []

    def swiglu(gate, up):
        if faults:
            raise faults.pop()
        return gate * up

    with lab.serving(wb.Engine(chat_model, overrides={"swiglu": swiglu}, context=64)) as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        for stream in (False, True):
            faults.append(MemoryError("no room"))
            with pytest.raises(openai.APIError, match="no room"):
                list(complete(client, "Hi", stream=stream))
        assert complete(client, "Hi").usage.completion_tokens


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_a_token_is_sent_before_the_next_step_ends(chat_model, backend):
    client_has_token = threading.Semaphore(1)
    in_time = []

    def swiglu(gate, up):
        if len(in_time) == engine.steps - 1:  # the first layer of each step but the one that loads the kernels
            in_time.append(client_has_token.acquire(timeout=10))
        return gate * up

    engine = wb.Engine(chat_model, backend, overrides={"swiglu": swiglu}, context=64)
    with lab.serving(engine) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        for _ in complete(client, "Hi", max_tokens=4, stream=True, extra_body={"ignore_eos": True}):
            client_has_token.release()
    assert in_time == [True] * 4


def test_leaving_the_block_ends_open_streams_and_frees_the_engine(chat_model):
    engine = wb.Engine(chat_model, context=512)
    with lab.serving(engine, "one-at-a-time") as url:
        with pytest.raises(wb.WorkbenchError, match="running on this engine already"), lab.serving(engine):
            pass
        body = {"prompt": "Hi", "n": 100, "max_tokens": 500, "ignore_eos": True, "stream": True}
        response = Http(url).send("/v1/completions", body).getresponse()
    assert "shutting down" in response.read().decode() and engine.cache.free == 512


def test_importing_the_workbench_loads_no_web_framework():
    python("-c", "import sys, workbench; assert not {'fastapi', 'starlette', 'uvicorn', 'aiohttp'} & set(sys.modules)")


@pytest.mark.slow
def test_the_command_serves_the_default_model_and_ends_on_a_signal():
    command = [sys.executable, "-m", "workbench", "serve", "--port", "0", "--type", "q8_0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().strip(), api_key="none")
            question = [{"role": "user", "content": "What is the capital of France?"}]
            name = client.models.list().data[0].id
            (choice,) = client.chat.completions.create(model=name, messages=question, temperature=0).choices
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate()[1]
    assert name.startswith("HuggingFaceTB/") and "Paris" in choice.message.content and choice.finish_reason == "stop"


def test_offsets_point_into_the_echoed_text(odd_file, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁hiyo", "▁h", "▁hi", "▁y", "▁yo"]
    keys = {
        "model": "llama",
        "tokens": pieces + [f"▁w{number}" for number in range(517 - len(pieces))],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 258,
        "scores": [0.0] * 517,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    model = wb.load(rewrite(odd_file, tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    body = {"max_tokens": 2, "echo": True, "logprobs": 0, "logit_bias": {"300": 100}, "parse_special": True}
    with lab.serving(wb.Engine(model, context=64)) as url:
        for prompt, expected in [
            ("hi yo", [0, 0, 2, 5, 9]),
            (model.tokenizer.encode("hi yo"), [0, 0, 2, 5, 9]),
            ("hi</s>yo é", [0, 0, 2, 6, 8, 9, 9, 10, 14]),
        ]:
            (choice,) = Http(url)("/v1/completions", body | {"prompt": prompt})[1]["choices"]
            assert choice["logprobs"]["text_offset"] == expected
