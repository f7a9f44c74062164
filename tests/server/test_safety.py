"""What the server refuses, and that nothing is left behind. Every request goes to the test's own server."""

import contextlib
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import workbench as wb
from tests.server.clients import Http
from tests.support import tokens
from workbench import lab
from workbench.cli import main
from workbench.server import answering
from workbench.server.grammar_size import written_out_size
from workbench.server.refusal import MOST_BODY_BYTES
from workbench.serving.request import Request

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "Hi", "max_tokens": 2}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
IDLE = {"num_requests_running": 0, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}
BAD = [
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"min_tokens": 5}, "min_tokens"),
    (COMPLETIONS, {"mirostat": 2}, "mirostat"),
    (COMPLETIONS, {"temperature": -1}, "temperature"),
    (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
    (COMPLETIONS, {"max_tokens": "5"}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 10**30}, "maximum context length"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": [1, 99999]}, "prompt"),
    (COMPLETIONS, {"prompt": ["Hi", {}]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [1.5]]}, "prompt"),
    (COMPLETIONS, {"prompt": "x" * 100_000}, "maximum context length"),
    (COMPLETIONS, {"prompt": ["Hi"] * 65, "n": 2}, "at most 128"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"stop": ["a"] * 17}, "stop"),
    (COMPLETIONS, {"logit_bias": {"-1": 1}}, "logit_bias"),
    (COMPLETIONS, {"draft": "synth:tiny"}, "draft"),
    (COMPLETIONS, {"regex": "("}, "regex"),
    (COMPLETIONS, {"regex": "a", "ignore_eos": True}, "ignore_eos"),
    (COMPLETIONS, {"json_schema": {"enum": ["x" * 70_000]}}, "65,536"),
    (COMPLETIONS, {"json_schema": {"type": "no such type"}, "stream": True}, "json_schema"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "end", "content": "Hi"}]}, "role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
]


@pytest.mark.parametrize(("path", "fields", "named"), BAD, ids=[own[2] for own in BAD])
def test_a_bad_field_gets_a_400_that_names_it(http, path, fields, named):
    status, reply = http(path, GOOD[path] | fields)
    assert status == 400 and named in reply["error"]["message"] and len(reply["error"]["message"]) < 600
    http.wait_for(**IDLE)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "\\ud800"}'], ids=len)
def test_a_body_that_is_no_json_object_gets_a_400(http, body):
    assert http(COMPLETIONS, body)[0] == 400


def test_an_offer_to_upgrade_is_ignored_and_endless_headers_are_refused(http):
    assert http(COMPLETIONS, GOOD[COMPLETIONS], Connection="Upgrade", Upgrade="h2c")[0] == 200
    with contextlib.suppress(ConnectionError):  # the server may close the connection before all is sent
        assert http.raw("/health", Padding="x" * (1 << 20))[0] == 400


@pytest.mark.parametrize(
    ("regex", "added"), [("(a{30}){40}", 1200), ("(a{30})b{40}", 70), ("(a){30}(b){40}", 70), (r"(\d{1,3}\.){3}", 3)]
)
def test_only_nested_repetitions_multiply(regex, added):
    assert written_out_size(regex) == len(regex) + added


def test_other_refusals(http):
    assert http(COMPLETIONS, GOOD[COMPLETIONS] | {"model": "gpt-4"})[1]["error"]["code"] == 404
    assert http("/v1/embeddings", {})[1]["error"]["code"] == http("/docs")[0] == 404
    assert http(COMPLETIONS, b"", Content_Length=str(MOST_BODY_BYTES + 1))[0] == 413  # before any of it is sent
    assert http(COMPLETIONS, iter([b" " * (1 << 20)] * 5))[0] == 413  # with no length to go by


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
        ({"Host": "example.org:8000"}, 403),
        ({"Host": "127.0.0.1.example.org"}, 403),
        ({"Content_Type": "text/plain"}, 415),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_web_page_cannot_use_the_server(http, headers, status):
    assert http(COMPLETIONS, GOOD[COMPLETIONS], **headers)[0] == status
    assert http.raw("/metrics", **headers)[0] == (403 if status == 403 else 200)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_another_address_is_refused_without_a_key_before_anything_listens(host, capsys):
    assert main(["serve", "-m", "missing.gguf", "--host", host]) == 1
    assert "WORKBENCH_API_KEY" in capsys.readouterr().err


def test_with_a_key_every_route_but_health_needs_it(alone, monkeypatch):
    monkeypatch.setenv("WORKBENCH_API_KEY", "s3cret")
    with lab.serving(alone) as url:
        http = Http(url)
        for key, status in [("", 401), ("Bearer s3cre", 401), ("Bearer é", 401), ("Bearer s3cret", 200)]:
            assert {http.raw(path, Authorization=key)[0] for path in ("/v1/models", "/metrics")} == {status}
            assert http(COMPLETIONS, GOOD[COMPLETIONS], Authorization=key)[0] == status
        assert http("/health")[0] == 200 and http("/health", Origin="null")[0] == 403


def test_a_message_never_becomes_a_control_token(chat_model):
    end = chat_model.tokenizer.decode([chat_model.tokenizer.eos], special=True)
    prompts = []
    with lab.serving(
        wb.Engine(chat_model, context=512), admission=lambda waiting: prompts.extend(waiting) or waiting
    ) as url:
        for content in (end, f"a < b, {end[:-1]}", [{"type": "text", "text": text} for text in (end[:2], end[2:])]):
            assert Http(url)(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 1})[0] == 200
        status, reply = Http(url)(CHAT, {"messages": [{"role": "user", "content": f"{end[0]}/quiet{end[1:]}"}]})
    assert status == 400 and "control token" in reply["error"]["message"]  # the template deletes "/quiet"
    assert [request.prompt.count(chat_model.tokenizer.eos) for request in prompts] == [1, 1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_a_429_and_clients_that_leave_free_their_places(chat_model, monkeypatch, stream):
    monkeypatch.setattr(answering, "MOST_OPEN_CHOICES", 3)

    def slowly(running, budget):
        threading.Event().wait(0.02)
        return [(running[0], 1)]

    with lab.serving(wb.Engine(chat_model, context=512), slowly, preempt=False) as url:
        http = Http(url)
        long = {"prompt": tokens(400), "max_tokens": 100, "ignore_eos": True, "stream": stream}
        connections = [http.send(COMPLETIONS, long) for _ in range(3)]
        assert http.wait_for(num_requests_running=1, num_requests_waiting=2)
        assert http(COMPLETIONS, GOOD[COMPLETIONS])[0] == 429
        for connection in connections:
            connection.close()
        assert http.wait_for(**IDLE, **{"request_success_total abort": 3})["generation_tokens_total"] == 0
        assert http(COMPLETIONS, GOOD[COMPLETIONS])[0] == 200


@pytest.mark.slow
def test_ten_thousand_requests_with_disconnects_and_bad_bodies(chat_model, alone, caplog):
    random = np.random.default_rng(0)
    good = []
    for seed in range(200):
        prompt = tokens(24, seed % 5)[: random.integers(25)] + tokens(random.integers(1, 9), seed)
        options = {"temperature": seed % 2, "seed": seed, "stop": ["e"] if seed % 7 == 0 else []}
        count = int(random.integers(1, 9))
        good.append(
            (options | {"prompt": prompt, "max_tokens": count}, "".join(alone.generate(prompt, count, **options)))
        )
    engine = wb.Engine(chat_model, context=96)  # so small that requests are preempted, and prefixes evicted

    def one(number):
        body, expected = good[number * 7 % len(good)]
        if number % 10 == 3:
            path, fields, _ = BAD[number // 10 % len(BAD)]
            assert http(path, GOOD[path] | fields)[0] == 400
        elif number % 10 == 6:  # it leaves at once, or after its first chunk
            connection = http.send(COMPLETIONS, body | {"max_tokens": 60, "ignore_eos": True, "stream": number % 3 > 0})
            if number % 3 == 1:
                with connection.getresponse() as response:
                    response.readline()
            connection.close()
        elif number % 3:
            assert http(COMPLETIONS, body)[1]["choices"][0]["text"] == expected
        else:
            events = http.raw(COMPLETIONS, body | {"stream": True})[1].split("\n\n")[:-2]
            assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == expected

    sizes = []
    with lab.serving(engine) as url, ThreadPoolExecutor(12) as pool:
        http = Http(url)
        for start in range(0, 10_000, 2000):
            list(pool.map(one, range(start, start + 2000)))
            metrics = http.wait_for(**IDLE)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
        assert metrics["num_preemptions_total"] and metrics["request_success_total abort"] > 500
        assert sum(type(own) is Request and own.params.max_tokens == 60 for own in gc.get_objects()) <= 2
        whole_cache = {"prompt": tokens(90, 999), "max_tokens": 6, "ignore_eos": True}
        assert http(COMPLETIONS, whole_cache)[1]["usage"]["total_tokens"] == 96
    print([size >> 20 for size in sizes])
    assert sizes[-1] - sizes[1] < 8 << 20 and not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "a{100000}"},
        {"regex": "(a{300}){300}"},
        {"regex": "((a{50}[)]\\)){50}b){50}"},
        {"json_schema": {"anyOf": [{"type": "string", "pattern": "(a{300}){300}"}]}},
        {"regex": "a{2000}", "n": 64},
        {"json_schema": {"type": "object", "properties": {f"k{i}": {"type": "string"} for i in range(600)}}},
        {"response_format": {"type": "json_object", "regex": "x+"}},
        {"frequency_penalty": -1e39},
    ],
)
@pytest.mark.filterwarnings("ignore:A request failed")
def test_a_costly_or_faulty_option_is_the_clients_error(http, fields):
    assert http("/v1/completions", {"prompt": "Hi", "max_tokens": 8, "temperature": 0} | fields)[0] == 400


def test_many_short_messages_fit(http):
    assert (
        http("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}] * 65, "max_tokens": 1})[0] == 200
    )
