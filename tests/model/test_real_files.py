"""Files as people really have them: quantised, split, on the hub, too large, or damaged."""

import shutil
import struct
import subprocess
import tracemalloc
import warnings
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest

import workbench as wb
from tests.support import all_logits, llama_cpp_logits, mean_kl, rewrite, tokens
from workbench.model import model as model_module
from workbench.teach.lesson import prompt_text

Type = gguf.GGMLQuantizationType


def test_other_types_are_converted_and_one_line_says_so(model, odd_file, tmp_path, capsys):
    kinds = {"blk.0.attn_q.weight": Type.Q4_0, "blk.0.attn_k.weight": Type.Q5_1, "token_embd.weight": Type.Q5_0}
    packed = {name: (gguf.quants.quantize(model.tensors[name].floats(), kind), kind) for name, kind in kinds.items()}
    plain = {name: gguf.quants.dequantize(*pair) for name, pair in packed.items()}
    mixed, expected = (
        wb.load(rewrite(odd_file, tmp_path / f"{i}.gguf", tensors=t)) for i, t in enumerate([packed, plain])
    )
    assert (
        capsys.readouterr().err
        == f"odd: Q4_0, Q5_0, Q5_1 weights are converted to Q8_0 and will take {mixed.nbytes / 1e3:.1f} kB.\n"
    )
    assert np.abs(wb.Engine(mixed).prefill(tokens(9)) - wb.Engine(expected).prefill(tokens(9))).max() < 0.05


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q4_0"])
def test_the_default_model_quantised_by_llama_cpp(tmp_path, recipe):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize on PATH")
    subprocess.run(["llama-quantize", wb.load().path, tmp_path / "m.gguf", recipe], check=True, capture_output=True)
    engine = wb.Engine(wb.load(tmp_path / "m.gguf"))
    ids = engine.model.tokenizer.encode(prompt_text("long"))[:128]
    logits = all_logits(engine, ids)
    question = engine.model.tokenizer.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in "".join(engine.generate(question, 16))
    assert mean_kl(llama_cpp_logits(tmp_path / "m.gguf", ids), logits) < 0.01


@pytest.fixture
def parts(odd_file, tmp_path):
    reader = gguf.GGUFReader(odd_file)
    (tmp_path / "repo").mkdir()
    writer = gguf.GGUFWriter(tmp_path / "repo/odd-F32.gguf", "llama", split_max_tensors=8)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return sorted((tmp_path / "repo").iterdir())


def test_any_part_of_a_split_file_opens_the_whole(parts, odd_file):
    expected = wb.Engine(wb.load(odd_file)).prefill(tokens(5))
    assert len(parts) == 3 and all(
        np.array_equal(wb.Engine(wb.load(part)).prefill(tokens(5)), expected) for part in parts
    )
    parts[1].unlink()
    with pytest.raises(wb.WorkbenchError, match=r"Part 2 of 3 is missing: .*odd-F32-00002-of-00003.gguf"):
        wb.load(parts[0])
    with pytest.raises(wb.WorkbenchError, match="one of 3 parts"):
        wb.load(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.fixture
def hub(parts, odd_file, tmp_path, monkeypatch):
    """A stand-in for one repository, which downloads into a cache laid out as the client's is."""
    repo, fetched = parts[0].parent, []
    for name in ("odd-BF16.gguf", "odd.f16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"):
        shutil.copy(odd_file, repo / name)
    snapshot = tmp_path / "hub/models--owner--repo/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    scan = huggingface_hub.scan_cache_dir
    listing = [SimpleNamespace(path=file.name, size=file.stat().st_size) for file in repo.iterdir()]
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", lambda: scan(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, n: fetched.append(n) or shutil.copy(repo / n, snapshot)
    )
    return fetched


@pytest.mark.parametrize(
    ("wanted", "first", "count"),
    [("F16", "odd.f16.gguf", 1), ("a-Q8_0.gguf", "a-Q8_0.gguf", 1), ("f32", "odd-F32-00001-of-00003.gguf", 3)],
)
def test_a_hub_file_by_name_or_type_is_fetched_once(hub, monkeypatch, wanted, first, count):
    assert wb.load(f"owner/repo:{wanted}").path.name == first
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", None)  # offline now
    assert wb.load(f"owner/repo:{wanted}").path.name == first
    assert len(hub) == count


@pytest.mark.parametrize(("wanted", "cause"), [("Q8_0", "a-Q8_0.gguf, b-Q8_0.gguf.$"), ("Q2_K", "odd-BF16.gguf")])
def test_an_unclear_hub_name_lists_the_files(hub, wanted, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(f"owner/repo:{wanted}")


def test_a_model_that_cannot_fit_is_refused_with_figures(hub, odd_file, monkeypatch):
    monkeypatch.setattr(model_module, "memory_bytes", lambda: 500_000)
    for source in (odd_file, "owner/repo:F16"):
        with pytest.raises(wb.WorkbenchError, match=r"needs 1.\d MB for its weights, and this machine has 500.0 kB"):
            wb.load(source)
    assert not hub and wb.load(odd_file, "q8_0")


def header(tensors, keys, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    "data",
    [
        header(2**60, 0),
        header(0, 2**60),
        header(0, 1, struct.pack("<Q", 2**62)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 2**40)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 6, 2**21)),
        header(0, 1, KEY + struct.pack("<IIQ", 9, 9, 5) * 1000),
        header(1, 0, KEY + struct.pack("<I", 2**31)),
        header(1, 0, KEY + struct.pack("<IQQIQ", 2, 2**40, 2**40, 0, 0)),
    ],
)
def test_absurd_headers_are_refused_without_allocating(tmp_path, data):
    (tmp_path / "m.gguf").write_bytes(data + bytes(100_000))
    tracemalloc.start()
    with pytest.raises(wb.WorkbenchError):
        wb.load(tmp_path / "m.gguf")
    assert tracemalloc.get_traced_memory()[1] < 1e6
    tracemalloc.stop()


def test_mutated_files_load_or_are_refused(tmp_path):
    original, random, outcomes = wb.load("synth:tiny", "q8_0").path.read_bytes(), np.random.default_rng(0), set()
    vocabulary, records = original.index(b"tokenizer.ggml.tokens"), original.index(b"tokenizer.ggml.bos")
    for _ in range(1500):
        data = bytearray(original)
        low, high = [(0, vocabulary + 60), (records, records + 1500), (0, len(data))][random.integers(3)]
        for at in random.integers(low, high, random.integers(1, 4)):
            data[at] = random.choice([0, 1, 2, 8, 9, 127, 255, random.integers(256)])
        (tmp_path / "m.gguf").write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                "".join(wb.Engine(wb.load(tmp_path / "m.gguf"), context=16).generate("Hi é", 2))
            outcomes.add("ran")
        except wb.WorkbenchError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
