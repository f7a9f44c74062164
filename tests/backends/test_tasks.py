"""Threads share a list of tasks, and a recorded step gives what a fresh one would."""

import gc
import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.conftest import ODD
from tests.support import MOST_THREADS, random_model, tokens
from workbench.backends.numba import replay, tasks
from workbench.backends.numba.buffers import Buffers
from workbench.backends.numba.threads import run_with_threads


@pytest.fixture
def launches(engine, monkeypatch):
    """The number of tasks in each launch."""
    seen, launch = [], tasks.launch
    monkeypatch.setattr(tasks, "launch", lambda table, *more: seen.append(len(table)) or launch(table, *more))
    return seen


def tally(piece, thread, before, after, owners):
    after[piece] += before.sum() % 1000 + 1
    owners[piece] = thread


@pytest.mark.parametrize("threads", [1, MOST_THREADS, 4 * MOST_THREADS])
def test_each_piece_runs_once_and_only_after_all_of_the_task_before(engine, threads):
    """With more threads than the pool has, some arrive when all is done. Nobody may wait for them."""
    kernel, queue = tasks.task(tally), tasks.TaskList()
    arrays = [np.zeros(size, np.int64) for size in np.random.default_rng(0).integers(1, 60, 400)]
    owners = np.zeros(60, np.int64)
    for before, after in itertools.pairwise(arrays):
        queue.add(kernel, len(after), (before, after, owners))
    for _ in range(20):
        for array in arrays:
            array[:] = 0
        run_with_threads(min(threads, MOST_THREADS), lambda: queue.run(threads))
        assert all((b == a.sum() % 1000 + 1).all() for a, b in itertools.pairwise(arrays))
        assert owners.max() < threads


def test_a_decode_step_is_one_launch_and_is_recorded_once(model, launches, monkeypatch):
    engine, begun = wb.Engine(model), []
    begin = engine._backend.ops.begin
    monkeypatch.setattr(engine._backend.ops, "begin", lambda *arguments: begun.append(1) or begin(*arguments))
    for token in tokens(20):
        engine.decode(token)
    assert len(launches) == 20 and len(begun) == 1

    recorded = launches[0]
    launches.clear()
    wb.Engine(model, replay=False).decode(0)
    assert launches == [1] * recorded


def test_every_batch_size_is_recorded_once_and_few_arrays_hold_all_logits(model):
    engine = wb.Engine(model)
    kept = engine._backend._recordings._kept
    rounds = []
    for _ in range(2):
        for rows in range(1, 33):
            engine.reset()
            engine.step(wb.Step(tokens(rows), [0] * rows, range(rows), [True] * rows))
        rounds.append([recording.tasks for recording in kept.values()])
    assert len(rounds[0]) == 32 and rounds[0] == rounds[1]
    assert len({recording.logits.ctypes.data for recording in kept.values()}) == len([1, 2, 4, 8, 16, 32])


@pytest.mark.parametrize(("rows", "vocabulary"), [(32, 262144), (40, 262144), (70, 151936)])
def test_logits_that_are_small_enough_to_keep_are_not_allocated_again(rows, vocabulary):
    buffers = Buffers(1)
    first = buffers.take(rows, vocabulary).padded
    buffers.trim(rows)
    assert buffers.take(rows, vocabulary).padded is first


@pytest.mark.parametrize("rows", [1, 100])
def test_a_function_for_the_next_launch_runs_once_before_any_kernel(engine, launches, rows):
    seen = []
    launches.clear()
    engine.at_next_launch(lambda: seen.append(len(launches)))
    assert not seen
    for _ in range(2):
        engine.prefill(tokens(rows))
    assert seen == [0]


def test_a_large_step_returns_to_python_between_its_layers(engine, launches):
    """Only there can Ctrl-C act."""
    for _ in ("recorded", "replayed"):
        engine.reset()
        launches.clear()
        engine.prefill(tokens(100))
        assert len(launches) >= engine.model.config.layers


def test_a_large_step_is_replayed_unless_its_recording_would_hold_much_memory(model):
    engine = wb.Engine(model)
    fresh = wb.Engine(model, replay=False)
    kept = engine._backend._recordings._kept
    engine.step(wb.Step(tokens(40), range(40), [0] * 40, [True] * 40))
    assert not kept
    for rows in range(400, 410):
        queues = []
        for seed in range(2):
            engine.reset()
            fresh.reset()
            assert np.array_equal(engine.prefill(tokens(rows, seed)), fresh.prefill(tokens(rows, seed)))
            queues.append(list(kept.values())[-1].tasks)
        assert queues[0] is queues[1]
    assert [recording.rows for recording in kept.values()] == list(range(405, 410))


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("window", [0, 300])
def test_replays_have_the_bits_of_fresh_steps_whatever_came_between(tmp_path_factory, monkeypatch, kv_type, window):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 8)  # so that recordings are also dropped and made again
    config = replace(ODD, architecture="workbench-ngram", ngram_size=3, ngram_heads=2, ngram_rows=50, context=9000)
    model = random_model(tmp_path_factory, replace(config, window=window))
    replayed = wb.Engine(model, context=9000, threads=MOST_THREADS, kv_type=kv_type)
    fresh = wb.Engine(model, context=9000, threads=1, kv_type=kv_type, replay=False)
    random = np.random.default_rng(0)
    for turn in range(250):
        seqs = random.integers(0, 3, random.choice([1, 1, 2, 3, 3, 12, 70]))
        positions = [fresh.length(seq) + (seqs[:row] == seq).sum() for row, seq in enumerate(seqs)]
        step = wb.Step(tokens(len(seqs), turn), positions, seqs, random.random(len(seqs)) < 0.7)
        assert np.array_equal(replayed.step(step), fresh.step(step))
        if turn % 60 == 59:
            for engine in (replayed, fresh):
                engine.cache.seq_rm(1, 5, 40)
                engine.cache.seq_add(1, 40, -1, -35)
                engine.cache.defrag()
    assert len(replayed._backend._recordings._kept) == replay.MOST_RECORDINGS


@pytest.mark.parametrize("window", [0, 70, 300, 600])
def test_split_decode_has_the_bits_of_prefill_across_segments(model, window):
    windowed, ids = model.with_window(window), tokens(1100)
    with pytest.warns(UserWarning, match="trained on"):
        one, many = (wb.Engine(windowed, context=1100, threads=threads) for threads in (MOST_THREADS, 1))
    expected = many.step(wb.Step(ids, range(1100), [0] * 1100, [True] * 1100))
    assert np.array_equal([one.decode(token) for token in ids], expected)


def test_an_interrupted_recording_is_not_kept(model, monkeypatch):
    engine = wb.Engine(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._backend.ops, "wanted_rows", interrupt)
        engine.decode(5)
    assert np.array_equal(engine.decode(3), wb.Engine(model, replay=False).decode(3))


def test_recordings_do_not_keep_an_engines_cache_alive(model):
    engine = wb.Engine(model)
    engine.decode(0)
    store = weakref.ref(engine._backend.stores[0])
    gc.disable()
    try:
        del engine
        assert store() is None
    finally:
        gc.enable()


def test_replay_must_be_true_or_false(model):
    with pytest.raises(wb.WorkbenchError, match="replay must be True or False"):
        wb.Engine(model, replay="no")
