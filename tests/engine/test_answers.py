"""Stop strings, log-probabilities, logits processors, grammars and limits, in a generation and in the scheduler."""

import json
import re

import numpy as np
import pytest
from scipy.special import log_softmax

import workbench as wb
from tests.sources.folders import save_llama, sentencepiece_tokenizer
from tests.support import all_logits, rewrite, streamed, tokens
from workbench.engine.grammar import Grammar
from workbench.tokenizer.detokenizer import Detokenizer

PROMPT = tokens(6) * 3
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "grün"]}, "size": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["colour", "size"],
    "additionalProperties": False,
}


def generated(engine, count=40, prompt=PROMPT, **options):
    generation = wb.Generation(engine, prompt, wb.SamplingParams(count, **options))
    list(generation)
    return generation


def writing(model, text, prompt=PROMPT):
    """A logits processor that makes the model write `text`, a byte a token, and then end."""
    by_bytes = {model.tokenizer.token_bytes(token): token for token in range(len(model.tokenizer))}
    ids = [by_bytes[bytes([byte])] for byte in text.encode()] + [model.tokenizer.eos]

    def force(token_ids, logits):
        logits[ids[len(token_ids) - len(prompt)]] = 1e4
        return logits

    return force


@pytest.mark.parametrize(
    ("stop", "count", "text", "reason"),
    [
        ([], 40, "abcabd€ab", "stop"),
        ("abd", 40, "abc", "stop"),
        (["abcab", "ca"], 40, "ab", "stop"),
        (["bd", "abd"], 40, "abc", "stop"),
        (["€a"], 40, "abcabd", "stop"),
        (["abx"], 40, "abcabd€ab", "stop"),
        (["abx"], 5, "abcab", "length"),
        (["abd"], 6, "abc", "stop"),
        ([], 8, "abcabd", "length"),
        ([], 0, "", "length"),
    ],
)
def test_streamed_text_ends_before_a_stop_string(engine, model, stop, count, text, reason):
    options = {"stop": stop, "logits_processors": [writing(model, "abcabd€ab")]}
    stream = engine.generate(PROMPT, count, **options)
    assert ("".join(stream), stream.text, stream.finish_reason) == (text, text, reason)
    if count:
        engine.reset()
        scheduler = wb.Scheduler(engine)
        request = scheduler.submit(PROMPT, count, **options)
        outputs = list(scheduler.stream())
        assert "".join(output.text for output in outputs) == request.text == text and request.tokens == stream.tokens
        assert [output.finish_reason for output in outputs] == [None] * (len(outputs) - 1) + [reason]


def test_the_detokenizer_agrees_with_searching_the_whole_text(model):
    random = np.random.default_rng(0)
    for _ in range(300):
        ids = random.choice(random.integers(517, size=6), 25).tolist()
        texts = ["".join(streamed(model.tokenizer, ids[:count])) for count in range(len(ids) + 1)]
        starts = random.integers(len(texts[-1]) + 1, size=2)
        stop = [texts[-1][start : start + random.integers(1, 6)] + random.choice(["", "!"]) or "?" for start in starts]
        first = next((text for text in texts if any(string in text for string in stop)), texts[-1])
        expected = first[: min((first.find(string) for string in stop if string in first), default=None)]
        detokenizer = Detokenizer(model.tokenizer, stop)
        any(map(detokenizer.add, ids))
        detokenizer.flush()
        assert "".join(detokenizer.pieces) == expected


def test_logprobs_are_the_models_own_before_any_processor(engine, model):
    generation = generated(engine, temperature=0.7, seed=0, logprobs=3, repetition_penalty=2, regex="[a-m]+")
    expected = log_softmax(all_logits(wb.Engine(model), PROMPT + generation.tokens)[len(PROMPT) - 1 : -1], axis=1)
    np.testing.assert_allclose(generation.logprobs, expected[range(len(expected)), generation.tokens], atol=1e-5)
    for top, row in zip(generation.top_logprobs, expected, strict=True):
        assert list(top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-5)
    assert generated(engine, 2).logprobs is None and len(generated(engine, 1, logprobs=999).top_logprobs[0]) == 517


def no_even_token_after_an_odd_one(token_ids, logits):
    logits[:: 2 if token_ids[-1] % 2 else len(logits)] = -np.inf
    return logits


OPTIONS = [
    {"repetition_penalty": 0.5, "logprobs": 2},
    {"presence_penalty": -2, "frequency_penalty": -0.2, "temperature": 0.8, "min_p": 0.1},
    {"logits_processors": [no_even_token_after_an_odd_one], "repetition_penalty": 0.3},
    {"json_schema": SCHEMA, "temperature": 1.0},
    {"regex": "(abc-){3,}", "stop": "c-abc-abc-ab", "logprobs": 0},
]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("options", OPTIONS)
def test_speculation_and_company_change_no_answer(model, backend, options):
    def is_plain(other):
        same_answer = (other.tokens, other.text, other.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
        return same_answer and other.logprobs == pytest.approx(plain.logprobs, abs=1e-4)

    engine = wb.Engine(model, backend, 100, device="cpu")
    plain = generated(engine, seed=1, **options)
    length = engine.length()
    drafts = ["lookup", *["grammar"] * plain.params.has_grammar, *[model] * ("temperature" not in options)]
    for draft in drafts:
        drafted = generated(engine, seed=1, draft=draft, **options)
        assert is_plain(drafted) and engine.length() == length
        assert sum(accepted for _, accepted in drafted.checks) > 0
    engine.reset()
    scheduler = wb.Scheduler(engine, budget=12, preempt=True)
    requests = [scheduler.submit(PROMPT, 40, seed=1, draft=draft, **options) for draft in [None, *drafts] * 2]
    scheduler.submit([1], 40, 1.0)
    scheduler.run()
    assert all(map(is_plain, requests)) and requests[-1].preemptions


def test_a_processor_sees_only_the_answers_own_history(engine, model):
    seen = []
    options = {"logits_processors": [lambda ids, logits: seen.append(ids) or logits], "repetition_penalty": 0.5}
    for draft in (None, "lookup", model):
        seen.clear()
        answer = generated(engine, 20, temperature=0.5, seed=0, draft=draft, **options).tokens
        assert seen == [PROMPT + answer[:count] for count in range(20)]


@pytest.mark.parametrize("seed", range(8))
def test_an_answer_follows_its_grammar(engine, model, seed):
    options = {"temperature": 2.0, "seed": seed, "draft": [None, "lookup", "grammar", model][seed % 4]}
    as_json = generated(engine, 60, json_schema=json.dumps(SCHEMA) if seed % 2 else SCHEMA, **options)
    value = json.loads(as_json.text)
    assert value.keys() == {"colour", "size"} and value["colour"] in ("red", "grün") and 0 <= value["size"] <= 99
    matched = generated(engine, 60, regex=(pattern := r"[A-Z]{2}-[0-9]{1,3}(é|€)"), **options)
    assert re.fullmatch(pattern, matched.text) and as_json.finish_reason == matched.finish_reason == "stop"


@pytest.mark.parametrize("text", ["the oven", " the", "a▁b", "cafe\u0301", "x</s>y", "  a\n\nb"])
def test_a_grammar_spells_its_text_exactly_where_encode_would_change_it(tmp_path, text):
    sentencepiece_tokenizer().save(str(save_llama(tmp_path) / "tokenizer.json"))
    tokenizer = wb.load_tokenizer(tmp_path)
    assert tokenizer.token_bytes(tokenizer.encode("the", add_bos=False)[0]).startswith(b" ")
    grammar = Grammar(tokenizer, wb.SamplingParams(regex=text))
    answer = []
    while (token := int(grammar.allowed(answer).argmax())) not in tokenizer.end_tokens:
        answer += grammar.forced(answer) or [token]
    assert b"".join(map(tokenizer.token_bytes, answer)).decode() == text


def test_forced_tokens_are_always_accepted(engine):
    checks = generated(engine, json_schema=SCHEMA, draft="grammar").checks
    assert all(drafted == accepted for drafted, accepted in checks) and sum(drafted for drafted, _ in checks) > 8


def raising(token_ids, logits):
    return logits if len(token_ids) < len(PROMPT) + 3 else 1 / 0


@pytest.mark.parametrize(
    ("processor", "error", "cause"),
    [
        (raising, ZeroDivisionError, "division"),
        (lambda ids, logits: None, wb.WorkbenchError, r"shape \(517,\), but it returned None"),
        (lambda ids, logits: logits - np.inf, wb.WorkbenchError, "no token is left"),
        (lambda ids, logits: logits * np.nan, wb.WorkbenchError, "a logit is nan"),
    ],
)
def test_one_requests_failure_ends_only_that_request(engine, processor, error, cause):
    generation = wb.Generation(engine, PROMPT, wb.SamplingParams(9, logits_processors=[processor]))
    with pytest.raises(error, match=cause):
        list(generation)
    expected = generated(engine, 9).tokens
    engine.reset()
    scheduler = wb.Scheduler(engine, share_prefixes=True)
    requests = [scheduler.submit(PROMPT, 9, logits_processors=own) for own in ([], [processor], [])]
    with pytest.warns(UserWarning, match=cause):
        reasons = {output.request: output.finish_reason for output in scheduler.stream()}
    assert [reasons[request] for request in requests] == ["length", "error", "length"]
    assert requests[0].tokens == requests[2].tokens == expected and requests[1].tokens == generation.tokens
    assert isinstance(requests[1].error, error) and generation.finish_reason == "error"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop": [""]}, "not empty"),
        ({"stop": [1]}, "list of strings"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "1 means none"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logits_processors": raising}, "list of functions"),
        ({"regex": "(a"}, "this regex.*unclosed"),
        ({"regex": "\ud800"}, "regex is not valid"),
        ({"json_schema": "{no"}, "json_schema"),
        ({"json_schema": {"type": "colour"}}, "json_schema.*colour"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"json_schema": dict}, "must be a dict"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"draft": "grammar"}, "Add json_schema"),
    ],
)
def test_bad_options_are_refused_before_any_step(engine, options, cause):
    for start in (engine.generate, wb.Scheduler(engine).submit):
        with pytest.raises(wb.WorkbenchError, match=cause):
            start(PROMPT, **options)
    assert engine.steps == 0


@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_max_model_len_limits_one_sequence_and_not_the_pool(model, draft):
    engine = wb.Engine(model, context=100, max_model_len=30)
    options = {"draft": model if draft == "model" else draft, "repetition_penalty": 0.3}
    with pytest.warns(UserWarning, match="max_model_len, 30"):
        cut = generated(engine, **options)
    assert (cut.finish_reason, cut.tokens) == ("length", generated(wb.Engine(model), 12, **options).tokens)
    assert len(list(wb.Generation(engine, PROMPT, wb.SamplingParams(60, **options), keep=2))) == 60
    engine.reset()
    scheduler = wb.Scheduler(engine)
    requests = [scheduler.submit(PROMPT, 12, **options) for _ in range(3)]
    scheduler.step()
    assert all(request.state == "running" for request in requests)
    scheduler.run()
    engine.prefill(tokens(30))
    for too_long in (
        lambda: scheduler.submit(PROMPT, 13),
        lambda: engine.generate(tokens(30)),
        lambda: engine.prefill(tokens(31), batch_size=8, seq=1),
        lambda: engine.decode(1),
        lambda: engine.inspect(tokens(31)),
    ):
        with pytest.raises(wb.WorkbenchError, match=r"too long for this model.*max_model_len is 30"):
            too_long()
    assert engine.cache.free == 70


@pytest.mark.filterwarnings("error")
def test_a_large_pool_warns_only_if_one_sequence_may_outgrow_the_model(model):
    assert wb.Engine(model, context=2000, max_model_len=512).context == 2000
    assert wb.Engine(model, max_model_len=40).context == 40 == wb.Engine(model, context=40).max_model_len
    with pytest.warns(UserWarning, match="max_model_len=512"):
        wb.Engine(model, context=2000)


@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_cells_can_be_evicted_between_steps(model, shifts, draft):
    """Against the same edits in a loop of one's own. Without a shift, even the newest cell may go."""
    engine, manual = (wb.Engine(model, context=26) for _ in range(2))
    generation = wb.Generation(engine, PROMPT, wb.SamplingParams(60, draft=draft, guesses=draft and 2))
    pending = PROMPT
    position = 0
    random = np.random.default_rng(0)
    while not generation.finished:
        count = len(generation.tokens)
        generation.step()
        for token in generation.tokens[count:]:
            rows = len(pending)
            step = wb.Step(pending, range(position, position + rows), [0] * rows, [True] * rows)
            assert manual.step(step)[-1].argmax() == token
            position += rows
            pending = [token]
        while engine.cache.free < 8:
            victim = int(random.choice(engine.cache.positions[engine.cache.of(0)[: -1 if shifts else None]]))
            for cache in (engine.cache, manual.cache):
                cache.seq_rm(0, victim, victim + 1)
                cache.seq_add(0, victim + 1, -1, -int(shifts))
            position -= shifts
    assert len(generation.tokens) == 60


def test_a_rollover_frees_cells_after_evictions_have_left_a_gap(model):
    engine = wb.Engine(model, context=32)
    generation = wb.Generation(engine, tokens(8), wb.SamplingParams(150, regex="[a-z]{999}"), keep=4)
    while len(generation.tokens) < 60:
        generation.step()
        engine.cache.seq_rm(0, 4, max(4, engine.length() - 10))
    assert len(list(generation)) == 90


def test_nan_in_a_shared_prefix_ends_only_the_request_that_caused_it(model, odd_file, tmp_path):
    table = model.tensors["token_embd.weight"].floats()
    table[516] = np.nan
    engine = wb.Engine(wb.load(rewrite(odd_file, tmp_path / "m.gguf", tensors={"token_embd.weight": table})))
    expected = generated(engine, 6, tokens(23)).tokens
    engine.reset()
    scheduler = wb.Scheduler(engine, budget=32, share_prefixes=True)
    prompts = [[*tokens(20), 516, *tokens(30)], tokens(23), [*tokens(20), 516, 1]]
    requests = [scheduler.submit(prompt, 6) for prompt in prompts]
    with pytest.warns(UserWarning, match="NaN"):
        scheduler.run()
    assert [request.finish_reason for request in requests] == ["error", "length", "error"]
    assert requests[1].tokens == expected


def test_a_processor_cannot_cancel_in_the_middle_of_a_step(engine):
    scheduler = wb.Scheduler(engine)
    request = scheduler.submit([1, 2], logits_processors=[lambda ids, logits: scheduler.cancel(request)])
    with pytest.warns(UserWarning, match="between steps"):
        scheduler.run()
    assert engine.cache.free == engine.context
