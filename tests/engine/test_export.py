"""Exported sequences, and the prompt cache file."""

import hashlib
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from tests.conftest import ODD
from tests.support import python, random_model, rewrite, tokens
from workbench.engine import export


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "f32"])
@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
def test_a_restored_sequence_goes_on_with_the_same_bits(model, backend, kv_type):
    engine, other = (wb.Engine(model, backend, context, device="cpu", kv_type=kv_type) for context in (99, 70))
    engine.prefill(tokens(9, 1))
    engine.prefill(tokens(50), seq=3)
    engine.cache.seq_rm(3, 5, 20)
    engine.cache.seq_add(3, 30, -1, -4)
    other.prefill(tokens(60, 2), seq=7)
    other.restore(engine.export(3), seq=7)
    assert other.length(7) == 46 and other.cache.free == 70 - 35
    assert np.array_equal(other.decode(1, 7), engine.decode(1, 3))


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_backends_read_each_others_exports(model, kv_type):
    engines = [wb.Engine(model, name, 64, device="cpu", kv_type=kv_type) for name in ("numba", "torch", "reference")]
    engines[0].prefill(tokens(30))
    for source, target in itertools.pairwise(engines):
        target.restore(source.export())
    assert engines[2].export() == engines[0].export()
    logits = [engine.decode(1) for engine in engines]
    assert np.ptp(logits, axis=0).max() < 3e-3 * np.ptp(logits)


def test_another_process_goes_on_with_the_same_bits(engine, odd_file, tmp_path):
    engine.prefill(tokens(40))
    (tmp_path / "seq").write_bytes(engine.export())
    code = f"""import pathlib, workbench as wb
engine = wb.Engine(wb.load({str(odd_file)!r}, "f16"), threads=1)
engine.restore(pathlib.Path({str(tmp_path / "seq")!r}).read_bytes())
print(engine.decode(1).tobytes().hex())"""
    assert python("-c", code).stdout.strip() == engine.decode(1).tobytes().hex()


def test_an_empty_sequence_is_exported_too(engine):
    engine.prefill([1, 2], seq=1)
    engine.restore(engine.export(0), 1)
    assert engine.cache.free == engine.context


def assert_refused(engine, data, cause):
    engine.reset()
    engine.prefill([1, 2, 3])
    before = engine.export()
    with pytest.raises(wb.WorkbenchError, match=cause):
        engine.restore(data)
    assert engine.export() == before


def resealed(data, version=export.VERSION, **changes):
    """As a faulty writer would leave it: with a right checksum."""
    arrays = safetensors.numpy.load(data[export.HEADER_BYTES : -32])
    arrays |= {name: np.ascontiguousarray(change(arrays[name])) for name, change in changes.items()}
    body = export.MAGIC + version.to_bytes(4, "little") + safetensors.numpy.save(arrays)
    return body + hashlib.sha256(body).digest()


def test_damaged_data_is_refused_and_changes_nothing(engine):
    engine.prefill(tokens(20))
    data = engine.export()
    for place in np.random.default_rng(0).integers(8, len(data), 20):
        assert_refused(engine, data[:place], "damaged")
        assert_refused(engine, data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :], "damaged")
    for other in (b"", pickle.dumps([1]), "file.bin", None):
        assert_refused(engine, other, "no exported sequence|takes the bytes")
    assert_refused(engine, resealed(data, version=2), "format 2.*Upgrade")
    faults = [
        {"tokens": lambda a: a + 517},
        {"positions": lambda a: a[::-1]},
        {"exact": lambda a: a + 1},
        {"identity": lambda a: a[:9]},
        {"places.0": lambda a: a + 1},
        {"numbers.0": lambda a: a[:, :, 1:]},
        {"numbers.0": lambda a: a.astype(np.float32)},
    ]
    for fault in faults:
        assert_refused(engine, resealed(data, **fault), "damaged")


def test_another_engines_data_is_refused_by_name(model, odd_file, tmp_path, tmp_path_factory):
    source = wb.Engine(model)
    source.prefill(tokens(20))
    values = wb.load(odd_file).tensors["blk.0.ffn_down.weight"].floats()
    values[50, 70] += 1
    tuned = wb.load(rewrite(odd_file, tmp_path / "m.gguf", tensors={"blk.0.ffn_down.weight": values}), "f16")
    others = [
        (wb.Engine(tuned), "other weights"),
        (wb.Engine(wb.load(odd_file, "f32")), "other weights.*f16"),
        (wb.Engine(model.with_window(8)), "another model"),
        (wb.Engine(random_model(tmp_path_factory, replace(ODD, layers=1))), "another model"),
        (wb.Engine(model, kv_type="q8_0"), 'kv_type="f16"'),
        (wb.Engine(model, overrides={"rope": wb.Reference.rope}), "same overrides"),
        (wb.Engine(model, context=19), "context is too small"),
        (wb.Engine(model, context=64, max_model_len=19), "too long for this model"),
    ]
    for engine, cause in others:
        assert_refused(engine, source.export(), cause)


@pytest.mark.parametrize("window", [0, 8])
def test_a_prompt_cache_spares_the_common_prefix(model, tmp_path, window):
    model = model.with_window(window)
    file = tmp_path / "new" / "prompt.bin"
    changed = tokens(100) + tokens(30, 1)
    for prompt, reused, is_written in [
        (tokens(300), 0, True),
        (tokens(300), 299, False),
        (tokens(200), 199, False),
        (changed, 100, True),
        ([*changed, 1], 130, True),
    ]:
        before = file.read_bytes() if reused else b""
        engine = wb.Engine(model, context=len(prompt) + 8)
        generation = wb.Generation(engine, prompt, wb.SamplingParams(8, logprobs=0), prompt_cache=file)
        plain = wb.Generation(wb.Engine(model), prompt, generation.params)
        assert list(generation) == list(plain) and generation.logprobs == plain.logprobs
        assert generation.reused == reused and (file.read_bytes() != before) == is_written
    assert list(file.parent.iterdir()) == [file]


def test_a_file_that_is_no_prompt_cache_of_this_engine_is_kept(engine, model, tmp_path):
    file = tmp_path / "prompt.bin"
    foreign = wb.Engine(model, kv_type="q8_0").export()
    for content, cause in [(b"my notes", "no exported"), (foreign, "kv_type"), (engine.export()[:-1], "damaged")]:
        file.write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match=f"prompt.bin.*{cause}.*delete this one"):
            engine.generate("Hello", prompt_cache=file)
        assert file.read_bytes() == content
    for place in (tmp_path, file / "below"):
        with pytest.raises(wb.WorkbenchError, match=r"Cannot \w+ the prompt cache"):
            engine.generate("Hello", prompt_cache=place)
    with pytest.raises(wb.WorkbenchError, match="prompt_cache must be a path"):
        engine.generate("Hello", prompt_cache=True)
    assert engine.steps == 0


def test_a_prompt_cache_is_written_even_if_no_answer_is_wanted(engine, tmp_path):
    warming = engine.generate(tokens(30), 0, prompt_cache=tmp_path / "prompt.bin")
    assert (list(warming), warming.finish_reason) == ([], "length")
    assert wb.Generation(engine, tokens(40), wb.SamplingParams(), prompt_cache=tmp_path / "prompt.bin").reused == 30
