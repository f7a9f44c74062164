import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.sources.folders import save_llama
from tests.support import edit_json, random_model
from workbench.bench.peer_race import race_peers
from workbench.files import cache_lock
from workbench.lab.models import load_once
from workbench.model.tensors import Type
from workbench.sources.gguf_reader import read_gguf
from workbench.sources.synth import SHAPES, has_shape, synthesize

TINY = SHAPES["tiny"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


def test_a_folder_is_converted_once_and_again_when_it_changes(cache, tmp_path):
    save_llama(tmp_path / "hf")
    first = wb.load(tmp_path / "hf")
    made = first.path.stat().st_mtime_ns
    assert wb.load(tmp_path / "hf").path.stat().st_mtime_ns == made
    save_llama(tmp_path / "hf", num_hidden_layers=1)
    assert (first.config.layers, wb.load(tmp_path / "hf").config.layers) == (2, 1)


def test_an_interrupted_conversion_leaves_no_half_file(cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        wb.load("synth:tiny")
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []


def test_two_conversions_at_once_give_one_whole_file(cache):
    with ThreadPoolExecutor(2) as pool:
        paths = set(pool.map(lambda _: wb.load("synth:tiny").path, range(2)))
    assert {path for path in cache.iterdir() if path.suffix != ".lock"} == paths


def test_a_conversion_deletes_what_killed_ones_left_but_not_a_living_ones_file(cache):
    cache.mkdir(parents=True)
    own, other, living = (cache / f".{name}.gguf.0123abcd.partial" for name in ("synth-tiny-f16", "a.1-q8_0", "b-f16"))
    with cache_lock(cache / "b-f16.gguf"):
        for file in (own, other, living):
            file.write_text("half a model")
        wb.load("synth:tiny")
    assert list(cache.glob(".*.partial")) == [living]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("absent/m.gguf", "No such file"), ("tests", "is a folder"), ("synth:huge", "tiny"), (7, "path"), ("", "path")],
)
def test_a_bad_source_is_named(source, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(source)


def test_synth_follows_its_seed(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        synthesize("tiny", Type.Q8_0, tmp_path / name, seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("tinyllama-1.1b", 1.1),
        ("llama-3.2-1b", 1.24),
        ("mistral-7b", 7.24),
        ("qwen2.5-0.5b", 0.49),
        ("qwen3-0.6b", 0.6),
        ("deepseek-r1-distill-qwen-1.5b", 1.78),
        ("phi-3-mini", 3.82),
        ("granite-3.1-2b", 2.53),
    ],
)
def test_named_shapes_have_their_models_sizes_and_run(tmp_path_factory, shape, billions):
    assert round(sum(map(math.prod, SHAPES[shape].tensor_shapes().values())) / 1e9, 2) == billions
    small = replace(SHAPES[shape], layers=1, width=64, ffn_width=64, vocab_size=512)
    model = random_model(tmp_path_factory, small)
    assert has_shape(read_gguf(model.path), small)
    assert model.config.tensor_shapes() == small.tensor_shapes() and model.config.window == small.window
    assert np.isfinite(wb.Engine(model, context=4).prefill([1, 2])).all()


def test_a_file_overwritten_after_load_is_refused_and_one_replaced_is_kept(tmp_path):
    for seed, name in enumerate(["overwritten", "replaced", "new"]):
        synthesize("tiny", Type.F32, tmp_path / name, seed)
    expected = wb.Engine(wb.load(tmp_path / "replaced")).decode(1)
    overwritten, replaced = wb.load(tmp_path / "overwritten"), wb.load(tmp_path / "replaced")
    shutil.copyfile(tmp_path / "new", overwritten.path)
    (tmp_path / "new").replace(replaced.path)
    with pytest.raises(wb.WorkbenchError, match="has changed on disk"):
        wb.Engine(overwritten)
    assert np.array_equal(wb.Engine(replaced).decode(1), expected)
    with pytest.raises(wb.WorkbenchError, match="has changed on disk"):
        race_peers(replaced, 1, 2, 2, [], 1)  # its workers would open the new file


def test_a_lesson_notices_an_edit_inside_a_folder(cache, tmp_path):
    save_llama(tmp_path / "hf")
    first = load_once(str(tmp_path / "hf"), None)
    assert load_once(str(tmp_path / "hf"), None) is first
    edit_json(tmp_path / "hf/generation_config.json", eos_token_id=[1, 99])
    assert 99 in load_once(str(tmp_path / "hf"), None).tokenizer.end_tokens


def test_a_synthetic_model_is_made_once_and_again_when_its_shape_is_edited(cache, monkeypatch):
    made = wb.load("synth:tiny").path.stat().st_mtime_ns
    assert wb.load("synth:tiny").path.stat().st_mtime_ns == made
    for change in ({"window": 7}, {"vocab_size": 600}, {}):
        monkeypatch.setitem(SHAPES, "tiny", replace(TINY, **change))
        config = wb.load("synth:tiny").config
        assert (config.window, config.vocab_size) == (SHAPES["tiny"].window, SHAPES["tiny"].vocab_size)
