"""The newer families in the engine: the same bits however a text is cut, rewound, forked, saved or served."""

import numpy as np
import pytest

import workbench as wb
from tests.support import all_logits, tokens
from tests.tiny_models import HYBRIDS, TINY, tiny_model
from workbench.measure.fill import fill

pytestmark = pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU", "ignore:.*runs without CUDA graphs")


def fresh(model, ids):
    return wb.Engine(model, context=len(ids)).prefill(ids)


def mixed_steps(engine):
    """Three sequences' rows are interleaved, and only some want logits."""
    random = np.random.default_rng(0)
    found = []
    for counts in ([70, 3, 1], [1, 1, 1], [9, 0, 30], [1, 0, 0], [2, 2, 2]):
        seqs = random.permutation(np.repeat(range(3), counts))
        positions = [engine.length(seq) + np.sum(seqs[:row] == seq) for row, seq in enumerate(seqs)]
        found.append(engine.step(wb.Step(tokens(len(seqs)), positions, seqs, random.random(len(seqs)) < 0.5)))
    return np.vstack(found)


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"backend": "torch", "cuda_graphs": True}])
@pytest.mark.parametrize("name", TINY)
def test_the_fast_backends_match_the_reference(name, options):
    model = tiny_model(name)
    expected = mixed_steps(wb.Engine(model, "reference", 200))
    got = mixed_steps(wb.Engine(model, context=200, device="cpu", kv_type="f32", **options))
    assert np.abs(got - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize("name", TINY)
def test_modes_batch_sizes_and_threads_change_no_bit(name):
    model, ids = tiny_model(name), tokens(90)
    expected = all_logits(wb.Engine(model), ids)
    engine = wb.Engine(model, threads=1, replay=False)
    assert np.array_equal([engine.decode(token) for token in ids], expected)
    for mode, batch_size in [("split", 1), ("batched", 7), ("batched", 40)]:
        assert np.array_equal(wb.Engine(model).prefill(ids, mode, batch_size), expected[-1])


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in TINY), *((name, {"state_slots": 4}) for name in HYBRIDS), ("qwen35", {"window": 5})],
)
def test_rewinds_forks_and_exports_give_a_fresh_prefills_bits(name, options):
    model = tiny_model(name).with_window(options.pop("window")) if "window" in options else tiny_model(name)
    engine = wb.Engine(model, context=900, **options)
    random = np.random.default_rng(0)
    for _ in range(40):
        seq, other = random.choice(4, 2, replace=False).tolist()
        cut = int(random.integers(engine.length(seq) + 1))
        action = random.choice(["prefill", "rewind", "fork", "defrag", "export"], p=[0.4, 0.2, 0.2, 0.05, 0.15])
        if action == "rewind" or engine.length(seq) > 150:
            engine.cache.seq_rm(seq, cut, -1)
        elif action == "fork":
            engine.cache.seq_rm(other)
            engine.cache.seq_cp(seq, other, 0, cut)
        elif action == "defrag":
            engine.cache.defrag()
        elif action == "export":
            engine.restore(engine.export(seq), other)
        else:
            engine.prefill(tokens(random.integers(1, 60), cut), batch_size=25, seq=seq)
        logits = engine.step(wb.Step([1, 2], [engine.length(seq), engine.length(other)], [seq, other], [True, True]))
        for one, got in zip((seq, other), logits, strict=True):
            assert np.array_equal(got, fresh(model, engine.cache.tokens[engine.cache.of(one)]))
    assert engine.cache.recomputed or name not in HYBRIDS


@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("name", ["qwen4exp", "gemma4"])
def test_other_backends_rewind_and_restore_too(name, backend):
    model = tiny_model(name)
    engine, other = (wb.Engine(model, backend, 200, device="cpu", kv_type="f32") for _ in range(2))
    engine.prefill(tokens(100))
    engine.cache.seq_rm(0, 55, -1)
    engine.decode(1)
    other.restore(engine.export())
    expected = wb.Engine(model, kv_type="f32").prefill([*tokens(55), 1, 2])
    assert np.array_equal(got := other.decode(2), engine.decode(2))
    assert np.abs(got - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize("name", TINY)
def test_each_request_gets_the_tokens_that_it_gets_alone(name):
    model = tiny_model(name)
    scheduler = wb.Scheduler(
        wb.Engine(model, context=110, state_slots=12), budget=14, share_prefixes=True, preempt=True
    )
    rough = tiny_model(name, "q4_0")
    settings = [
        {"temperature": n % 2, "seed": n, "draft": [None, "lookup", rough][n % 3], "repetition_penalty": 0.6}
        for n in range(9)
    ]
    requests = [scheduler.submit(tokens(30) + tokens(4, own["seed"] + 1) * 2, 24, **own) for own in settings]
    while scheduler.busy:
        scheduler.step()
        assert sum(request.state == "running" for request in requests) <= 4 or name not in HYBRIDS
    assert any(request.preemptions for request in requests)
    assert any(0 < accepted < drafted for request in requests for drafted, accepted in request.checks)
    for request in requests:
        assert request.tokens == list(wb.Generation(wb.Engine(model, context=70), request.prompt, request.params))


class Counting(wb.Engine):
    rows = 0

    def execute(self, prepared, *others, **options):
        self.rows += len(prepared.step.tokens)
        return super().execute(prepared, *others, **options)


def rows_to_answer(engine, prompt, **options):
    """Of the prefill alone."""
    before = engine.rows
    generation = wb.Generation(engine, prompt, wb.SamplingParams(30, regex="[a-z]{999}"), **options)
    assert list(generation) == list(wb.Generation(wb.Engine(engine.model, context=4000), prompt, generation.params))
    return engine.rows - before - 29, generation.tokens


def test_a_chat_computes_only_what_is_new(tmp_path):
    engine = Counting(tiny_model("qwen35"), context=4000, state_slots=24)
    start = engine.model.tokenizer.bos  # a control token, as stands before each message

    def message(length, seed):
        return [start, *tokens(length, seed, 250)]

    history = message(1000, 0)
    for turn in range(1, 5):
        prompt = history + message(200, turn) + message(2, 9)
        rows, answer = rows_to_answer(engine, prompt, reuse=True)
        assert rows == 205 + 1000 * (turn == 1)
        history, before_last = prompt + answer, history
    assert rows_to_answer(engine, before_last + message(20, 7) + message(2, 9), reuse=True)[0] <= 24 + 1
    assert rows_to_answer(engine, before_last + message(20, 7) + message(2, 9), reuse=True)[0] == 1
    for expected in (len(prompt), 1):
        assert rows_to_answer(engine, prompt, prompt_cache=tmp_path / "prompt.bin")[0] == expected
    assert rows_to_answer(engine, before_last + message(20, 7), prompt_cache=tmp_path / "prompt.bin")[0] == 21


@pytest.mark.parametrize("shared", [37, 1000, 2931])
@pytest.mark.parametrize("together", [False, True])
def test_a_common_system_prompt_of_any_length_is_computed_about_once(shared, together):
    engine = Counting(tiny_model("lfm2"), context=4000, state_slots=24)
    scheduler = wb.Scheduler(engine, share_prefixes=True)
    for number in range(12):
        scheduler.submit(tokens(shared, 0, 250) + tokens(40, number + 1, 250), 1)
        if not together:
            scheduler.run()
    scheduler.run()
    assert engine.rows <= shared + 12 * 40 + 40


def test_requests_that_run_at_once_do_not_evict_the_state_of_their_system_prompt():
    engine = wb.Engine(tiny_model("lfm2"), context=8000, max_model_len=4096, state_slots=24)
    scheduler = wb.Scheduler(engine, budget=256, share_prefixes=True)
    for number in range(32):
        scheduler.submit(tokens(2000, 0, 250) + tokens(40, number + 1, 250), 40, answer_tokens=10 + number % 7 * 5)
    scheduler.run()
    assert engine.cache.recomputed <= 40


def test_chats_that_take_turns_keep_their_states():
    engine = wb.Engine(tiny_model("lfm2"), context=12000, max_model_len=4096, state_slots=24)
    scheduler = wb.Scheduler(engine, budget=256, share_prefixes=True)
    start = engine.model.tokenizer.bos
    chats = [[number, *tokens(600, number, 250)] for number in range(6)]
    for turn in range(4):
        for chat in chats:
            chat += [start, *tokens(100, turn, 250), start, 5, 6]
            request = scheduler.submit(chat, 20, answer_tokens=20)
            scheduler.run()
            chat += request.tokens
    assert request.cached_tokens > 900 and not engine.cache.recomputed


def test_a_long_answer_and_an_export_keep_the_prompts_checkpoints():
    model = tiny_model("lfm2")
    engine, other = (wb.Engine(model, context=3500, state_slots=10) for _ in range(2))
    engine.prefill([*tokens(300, 0, 250), model.tokenizer.bos, *tokens(99, 1, 250)])
    for token in tokens(3000, 2, 250):
        engine.decode(token)
    other.restore(engine.export())
    assert {300, 400, 3400} <= set(engine.cache.checkpoints(0))
    assert other.cache.checkpoints(0) == [300, 399, 400, 3400]


def test_a_prompt_cache_learns_the_start_of_its_prompt(tmp_path):
    engine = Counting(tiny_model("lfm2"), context=4000)
    rows = [
        rows_to_answer(engine, tokens(900, 0, 250)[:n], prompt_cache=tmp_path / "p.bin")[0] for n in (900, 300, 300)
    ]
    assert rows == [900, 300, 1]


@pytest.mark.parametrize("slots", [6, 200])
def test_a_hybrid_drafts_for_more_sequences_than_it_has_states(slots):
    model, drafter = tiny_model("mistral3"), tiny_model("lfm2")
    scheduler = wb.Scheduler(wb.Engine(model, context=400, state_slots=slots))
    requests = [scheduler.submit(tokens(9, number), 12, draft=drafter) for number in range(8)]
    draft_cache = requests[0].draft_engine.cache
    scheduler.run()
    assert bool(draft_cache.recomputed) == (slots == 6)
    for request in requests:
        assert request.tokens == list(wb.Generation(wb.Engine(model), request.prompt, wb.SamplingParams(12)))


def test_rejected_draft_tokens_cost_no_recomputing():
    engine = wb.Engine(tiny_model("qwen35"))
    generation = wb.Generation(engine, tokens(5) * 4, wb.SamplingParams(80, draft="lookup", repetition_penalty=0.6))
    list(generation)
    assert any(accepted < drafted for drafted, accepted in generation.checks) and not engine.cache.recomputed


@pytest.mark.parametrize(
    ("every", "expected"), [(None, [36, 68, 84, 99, 100]), (40, [40, 80, 99, 100]), (0, [99, 100])]
)
def test_checkpoints_are_where_they_were_asked_for_and_memory_is_fixed(every, expected):
    model = tiny_model("qwen35")
    engine = wb.Engine(model, context=200, state_slots=9, checkpoint_every=every)
    engine.prefill(tokens(100, 0, 250))
    assert engine.cache.checkpoints(0) == expected
    engine.cache.seq_rm(0, 90, -1)
    engine.decode(1)
    assert engine.cache.recomputed == 90 - max(length for length in [0, *expected] if length <= 90)
    assert engine.cache.nbytes == 200 * model.config.kv_bytes_per_token() + 9 * model.config.state_bytes


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.cache.seq_rm(0, 2, 5), "seq_rm"),
        (lambda e: e.cache.seq_rm(-1, 0, 5), "seq_rm"),
        (lambda e: e.cache.seq_cp(0, 2, 3, -1), "seq_cp"),
        (lambda e: e.cache.seq_cp(0, 1), "seq_cp"),
        (lambda e: e.cache.seq_add(0, 2, -1, 1), "seq_add"),
        (lambda e: e.cache.add(0, 9, 1), "add"),
        (lambda e: e.cache.roll_over(0, 1), "roll over"),
        (lambda e: e.generate([1], keep=1), "keep="),
        (lambda e: e.step(wb.Step([1], [20], [0], [True])), "gap"),
        (lambda e: e.step(wb.Step([1] * 7, [0] * 7, range(2, 9), [True] * 7)), "more state_slots"),
    ],
)
def test_what_a_state_cannot_do_is_refused_by_name(call, cause):
    engine = wb.Engine(tiny_model("lfm2"), state_slots=6)
    engine.prefill([7, 8], seq=1)
    engine.prefill(tokens(9))
    with pytest.raises(wb.WorkbenchError, match=f"recurrent.*{cause}"):
        call(engine)
    assert np.array_equal(engine.decode(1), fresh(engine.model, [*tokens(9), 1])) and engine.length(1) == 2


def test_gemma_4_runs_its_last_layers_only_for_rows_that_want_logits():
    rows = []
    counting = {"geglu": lambda gate, up: rows.append(len(gate)) or wb.Reference.geglu(gate, up)}
    wb.Engine(tiny_model("gemma4"), overrides=counting).prefill(tokens(30), batch_size=20)
    assert rows == [20] * 4 + [10] * 4 + [1] * 2


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", ["mistral3", "gemma4moe", "qwen4exp"])
def test_overrides_inspect_trace_and_fill_work_on_every_kind_of_layer(name, backend):
    model = tiny_model(name)
    config = model.config
    names = ["matmul", "norm", "rope", "attention", "geglu" if config.family.gelu else "swiglu"]
    own = {n: lambda *a, n=n: getattr(wb.Reference, n)(*(np.asarray(x) if np.ndim(x) else x for x in a)) for n in names}
    engine, overridden = (wb.Engine(model, backend, device="cpu", kv_type="f32", overrides=o) for o in (None, own))
    expected = mixed_steps(engine)
    assert np.abs(mixed_steps(overridden) - expected).max() < 1e-4 * np.ptp(expected)

    view = engine.inspect(tokens(40))
    assert len(view.hidden) == config.layers + 1
    assert [weights is None for weights in view.attention] == [
        n in config.recurrent_layers for n in range(config.layers)
    ]
    seen = config.sparse_budget or config.windows[-1] or 40
    assert np.count_nonzero(view.attention[-1][0, -1]) == seen

    fill(engine, 1500, np.random.default_rng(0))
    with engine.trace() as events:
        assert np.isfinite(engine.decode(1)).all()
    assert {event.layer for event in events} == {None, *range(config.layers)} and not engine.cache.recomputed
