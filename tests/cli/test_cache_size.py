"""How `workbench generate` sizes its KV cache. Its default is made 32 cells here, so that short texts outgrow it."""

import re

import numpy as np
import pytest

from tests.support import rewrite
from workbench.cli import main, sized_engine
from workbench.engine import model_runner
from workbench.model.config import ROPE_FACTORS

TRAINED = 512


def digits(token_ids, logits):
    """Each token of the answer is one digit, and the answer never ends by itself."""
    return np.where(np.isin(np.arange(len(logits)), list(b"0123456789")), logits, -np.inf)


@pytest.fixture(scope="module")
def path(odd_file, tmp_path_factory):
    keys = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }};{% endfor %}"}
    return rewrite(odd_file, tmp_path_factory.mktemp("chat") / "m.gguf", keys)


@pytest.fixture
def run(path, monkeypatch, capsys):
    """Returns stdout, stderr, and the cells of each engine that the command made."""
    for module in (sized_engine, model_runner):
        monkeypatch.setattr(module, "DEFAULT_CONTEXT", 32)
    real_engine = sized_engine.Engine
    cells = []

    def engine(*arguments, **options):
        cells.append((made := real_engine(*arguments, **options)).context)
        return made

    monkeypatch.setattr(sized_engine, "Engine", engine)

    def run(flags, *prompts, status=0, model=path):
        cells.clear()
        turns = [word for length in prompts for word in ("-p", "7" * length)]
        command = ["generate", "-m", str(model), "--logits-processor", f"{__name__}:digits", *turns, *flags.split()]
        assert main(command) == status
        return *capsys.readouterr(), cells.copy()

    return run


@pytest.mark.parametrize(("prompt", "answer", "cells"), [(10, 23, 32), (10, 24, 64), (100, 1, 128), (500, 13, TRAINED)])
def test_the_cache_holds_the_prompt_and_the_answer(run, prompt, answer, cells):
    out, err, made = run(f"-n {answer}", prompt)
    assert len(out.strip()) == answer and made[-1] == cells and "warning" not in err


def test_a_huge_n_ends_at_the_trained_length_and_says_so(run):
    out, err, made = run(f"-n {10**30}", 500)
    assert len(out.strip()) == 13 and made[-1] == TRAINED and "finish_reason: length (the context is full)" in err
    assert "cut after 13 tokens" in err and "trained on 512" in err and "keep=" not in err


def test_a_huge_n_takes_at_most_half_of_the_spare_memory(run, model, monkeypatch):
    weights = sized_engine.Engine(model).model.nbytes
    monkeypatch.setattr(sized_engine, "memory_bytes", lambda: weights + 200 * model.config.kv_bytes_per_token())
    _, err, made = run("-n 100000 --type f16", 10)
    assert made[-1] == 100 and "To spare memory, the KV cache got only 100 cells" in err


@pytest.mark.parametrize(
    ("flags", "tokens", "cause"),
    [("-c 20", 11, "has 20 cells"), ("--max-model-len 20", 10, "is 20"), ("-c 99 --max-model-len 20", 10, "is 20")],
)
def test_a_size_that_was_asked_for_stays(run, flags, tokens, cause):
    out, err, made = run(flags, 10)
    assert len(out.strip()) == tokens and len(made) == 1 and cause in err.partition("The answer is cut")[2]
    assert cause in run(flags, 21, status=1)[1]


@pytest.mark.parametrize("prompt", [TRAINED + 1, 100_000])
def test_a_prompt_beyond_the_trained_length_needs_c(run, prompt):
    assert "trained on 512 tokens. Go beyond that with -c" in run("", prompt, status=1)[1]


def test_c_may_exceed_the_trained_length_with_a_warning(run):
    assert "add --max-model-len 512" in run("-c 600 -n 1", TRAINED + 1)[1]


def test_a_chat_grows_its_cache_and_prefills_nothing_twice(run):
    out, err, made = run("--chat -n 10", *[15] * 4)
    fixed_out, fixed_err, _ = run("--chat -n 10 -c 128", *[15] * 4)
    assert made == [32, 64, 96, 128] and out == fixed_out
    assert re.findall(r"prefill: \d+", err) == re.findall(r"prefill: \d+", fixed_err)


def test_with_keep_only_a_long_prompt_grows_the_cache(run):
    out, _, made = run("--keep 4 -n 100", 10)
    assert len(out.strip()) == 100 and made == [32]
    out, _, made = run("--keep 4 -n 100", 40)
    assert len(out.strip()) == 100 and made == [32, 96]
    _, err, made = run("--keep 0 --chat -n 10", *[15] * 4)
    assert "the chat forgets" in err and made == [32]


def test_long_rope_factors_are_used_only_once_the_text_needs_them(run, path, tmp_path):
    factors = {name: np.full(12, value, np.float32) for name, value in zip(ROPE_FACTORS[1:], (1, 8), strict=True)}
    model = rewrite(path, tmp_path / "long.gguf", {"llama.rope.scaling.original_context_length": 64}, factors)
    assert "long RoPE" not in run("-n 24", 40, model=model)[1]
    _, err, _ = run("--chat -n 10", 40, 20, model=model)
    assert err.count("long RoPE") == 1 and re.findall(r"prefill: (\d+)", err) == ["41", "73"]
