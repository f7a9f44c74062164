"""What `lab` shows of a hybrid's memory is what the engine holds."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench import lab

SIZES = {"width": 64, "ffn_width": 64, "vocab_size": 512, "heads": 2, "kv_heads": 1}
SHAPE = replace(lab.SHAPES["qwen3.5-0.8b"], **SIZES, delta_key_heads=1, delta_value_heads=2, delta_head_size=16)
TOKENS = list(range(300, 340))


@pytest.fixture(scope="module")
def hybrid():
    return lab.load_slice(SHAPE, "f32", layers=4)


def after(model, tokens, **options):
    engine = wb.Engine(model, "reference", context=64, **options)
    engine.prefill(tokens)
    return engine


def test_the_state_after_one_token_is_one_key_times_one_value(hybrid):
    states = lab.state_of(after(hybrid, TOKENS[:1]))
    assert sum(array.nbytes for array in states.values()) == hybrid.config.state_bytes
    assert [np.linalg.matrix_rank(head) for head in states[2, "delta"]] == [1, 1]
    assert not states[2, "conv"][:-1].any() and states[2, "conv"][-1].all()


def test_the_state_after_a_rewind_is_that_of_the_shorter_text(hybrid):
    engine = after(hybrid, TOKENS, checkpoint_every=0)
    engine.cache.seq_cp(0, 1, 0, 10)
    rewound = lab.state_of(engine, seq=1)
    assert engine.cache.recomputed == 10
    for key, array in lab.state_of(after(hybrid, TOKENS[:10])).items():
        assert np.allclose(rewound[key], array, atol=1e-5) and not np.allclose(lab.state_of(engine)[key], array)


def test_without_a_state_the_error_says_why(hybrid, model):
    with pytest.raises(wb.WorkbenchError, match="no recurrent layers"):
        lab.state_of(after(model, [1]))
    with pytest.raises(wb.WorkbenchError, match="Sequence 1 is empty"):
        lab.state_of(after(hybrid, [1]), seq=1)
    with pytest.raises(wb.WorkbenchError, match="Sequence 1 is empty"):
        lab.pictures.sequence_memory(after(hybrid, [1]), "Title", seq=1)


def test_the_picture_marks_the_checkpoints_and_the_tokens_that_the_engine_runs_again(hybrid):
    engine = after(hybrid, TOKENS, checkpoint_every=16)
    (axes,) = lab.pictures.sequence_memory(engine, "Title", rewind_to=25).axes
    assert list(axes.lines[0].get_xdata()) == [16, 32, 39, 40]
    (span,) = axes.patches
    engine.cache.seq_rm(0, 25, -1)
    engine.refill()
    assert (span.get_x(), span.get_width()) == (16, engine.cache.recomputed)


def test_the_picture_of_a_window_has_only_its_cells_and_nothing_to_run_again(model):
    (axes,) = lab.pictures.sequence_memory(after(model.with_window(8), TOKENS), "Title", rewind_to=25).axes
    assert [len(layer.get_paths()) for layer in axes.collections] == [8] * model.config.layers
    assert not axes.patches
