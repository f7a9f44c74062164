"""Work is counted here, never timed."""

import tracemalloc
from dataclasses import replace

import pytest

import workbench as wb
from tests.support import all_logits, notebook, random_model, tokens
from workbench.backends.numba import backend
from workbench.cli import main
from workbench.engine import speculation
from workbench.measure import turns
from workbench.run import notebook_parameters, plan
from workbench.serving import prefixes
from workbench.sources.synth import SHAPES


def calls(monkeypatch, module, name):
    """The arguments of each call from now on."""
    seen, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: seen.append(arguments) or function(*arguments))
    return seen


def test_requests_that_wait_for_a_prefix_cost_nothing_meanwhile(model, monkeypatch):
    scheduler = wb.Scheduler(wb.Engine(model, context=512), budget=20, share_prefixes=True)
    requests = [scheduler.submit(tokens(200) + tokens(4, seed), 2) for seed in range(1, 101)]
    scheduler.step()
    compared = calls(monkeypatch, prefixes, "common_length")
    for _ in range(8):
        scheduler.step()
    assert not compared
    scheduler.cancel(requests[1])
    scheduler.cancel(requests[0])  # the one that they all wait for
    scheduler.run()
    assert [request.state for request in requests] == ["cancelled"] * 2 + ["done"] * 98


def test_guesses_are_looked_up_in_the_context_only(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "end_tokens", frozenset())
    searched = calls(monkeypatch, speculation, "guess")
    engine = wb.Engine(model, context=32)
    drafted, plain = ("".join(engine.generate([1, 2, 3], 300, keep=4, draft=draft)) for draft in ("lookup", None))
    assert drafted == plain and 16 < max(len(text) for text, _ in searched) <= 32


def test_a_large_step_leaves_no_large_buffer(tmp_path_factory):
    engine = wb.Engine(random_model(tmp_path_factory, replace(SHAPES["tiny"], vocab_size=8192)))
    engine.decode(0)
    tracemalloc.start()
    all_logits(engine, tokens(2000))
    engine.decode(0)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak > 64e6 and kept < 1e6


def test_a_step_that_cannot_fit_in_memory_is_refused_whole(model, monkeypatch):
    monkeypatch.setattr(backend, "memory_bytes", lambda: model.nbytes + 1_000_000)
    engine = wb.Engine(model, context=512)
    with pytest.raises(wb.WorkbenchError, match=r"500 rows, 500 of them with logits, needs \d\.\d MB"):
        all_logits(engine, tokens(500))
    assert engine.length() == 0 and len(all_logits(engine, tokens(10))) == 10


def test_planning_reads_a_notebook_once_and_ignores_names_that_it_lacks(monkeypatch):
    read = calls(monkeypatch, notebook_parameters, "read_notebook")
    values = list(map(str, range(1, 51)))
    assert len(plan.points(plan.Plan(["1", "3"], {"seed": values, "batch_size": values}))) == 50 + 50 * 50
    assert len(read) == 2


HUNDRED = ",".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            f"sweep 3 --grid seed={HUNDRED} --grid batch_size={HUNDRED} --grid prompt_tokens={HUNDRED}",
            "1,000,000 points",
        ),
        ("sweep 1 --grid repeats=3,1000000000", "repeats must be a whole number from 1 to 10000"),
        ("run 1 -p repeats 1000000000", "repeats must be a whole number from 1 to 10000"),
        ("bench -m absent.gguf -r 1000000000", "-r must be a whole number from 1 to 10000"),
        ("bench -m absent.gguf -p 1-1000 -d 1-1000", "1,001,000 measurements"),
    ],
    ids=lambda value: value[:20],
)
def test_an_absurd_job_is_refused_at_once(tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_lessons_estimate_reaches_the_terminal(tmp_path, capsys):
    cell = (
        f"import {turns.__name__} as t; t.LONG_SECONDS = -1; t.time_arms([t.Arm('a', lambda: sum(range(999)), 1)], 1)"
    )
    assert main(["run", notebook(tmp_path / "a.ipynb", cell), "-o", str(tmp_path / "out")]) == 0
    assert "This will take about" in capsys.readouterr().err


def test_a_stream_turns_each_token_into_text_once(engine, monkeypatch):
    decoded = calls(monkeypatch, engine.model.tokenizer, "token_bytes")
    scheduler = wb.Scheduler(engine)
    request = scheduler.submit([1, 2, 3], 200, answer_tokens=200, stop="never")
    assert "".join(output.text for output in scheduler.stream()) == request.text and len(decoded) == 200
