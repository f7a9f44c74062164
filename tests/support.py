"""Helpers that several test files use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numba
import numpy as np
import pytest
from packaging.version import Version

import workbench as wb
from workbench.results.format import write_json
from workbench.results.tables import write_rows
from workbench.sources.synth import write_random_model
from workbench.tokenizer.detokenizer import Detokenizer

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/stored"
VOCABULARIES = Path(os.environ.get("WORKBENCH_VOCABULARIES", ROOT.parent / "shared" / "vocab"))
TRACES = Path(os.environ.get("WORKBENCH_TRACES", ROOT.parent / "shared" / "traces"))
CONFIGS = Path(os.environ.get("WORKBENCH_CONFIGS", ROOT.parent / "shared" / "configs"))
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MOST_THREADS = numba.config.NUMBA_NUM_THREADS


def tokens(count, seed=0, vocab_size=500):
    return np.random.default_rng(seed).integers(0, vocab_size, count).tolist()


def random_model(tmp_path_factory, config):
    path = tmp_path_factory.mktemp("models") / "random.gguf"
    write_random_model(config, "random", gguf.GGMLQuantizationType.F32, path)
    return wb.load(path)


def streamed(tokenizer, ids):
    """The pieces of text in which an answer of these tokens would arrive."""
    detokenizer = Detokenizer(tokenizer)
    for token in ids:
        detokenizer.add(token)
    return detokenizer.pieces


def all_logits(engine, ids, seq=0):
    start = engine.length(seq)
    return engine.step(wb.Step(ids, range(start, start + len(ids)), [seq] * len(ids), [True] * len(ids)))


def python(*arguments, cwd=ROOT, check=True, stdin=None, **environment):
    """Run a fresh Python process."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, encoding="utf-8", timeout=1500)
    assert not check or done.returncode == 0, done.stderr
    return done


def run_cells(lesson, **parameters):
    """Run a lesson's code in this process, quickly and on the tiny model, so that a test can patch what it calls."""
    from workbench.course.lessons import find_lessons, read_notebook

    (path,) = find_lessons([lesson])
    namespace = {}
    for cell in read_notebook(path).cells:
        tags = cell.metadata.get("tags", [])
        if cell.cell_type == "code" and "exercise" not in tags:
            exec(cell.source, namespace)
        if "parameters" in tags:
            namespace |= {"model": "synth:tiny", "quick": True} | parameters
    return namespace


def rewrite(source, target, keys=None, tensors=None):
    """Copy a GGUF file with the `gguf` package alone, replacing keys and tensors. None removes one."""
    reader = gguf.GGUFReader(source)
    metadata = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    metadata |= keys or {}
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture"))
    for name, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            is_wide = name in reader.fields and reader.fields[name].types[1:] == [gguf.GGUFValueType.UINT64]
            writer.add_key_value(name, value, kind, gguf.GGUFValueType.UINT64 if is_wide else None)
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, value in (stored | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    write(writer)
    return target


def write_parts(source, target):
    """Split a GGUF file into parts of 8 tensors, which are named after `target`."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "llama", split_max_tensors=8)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    write(writer)
    return sorted(target.parent.glob(f"{target.stem}-0*"))


def edit_json(path, *dropped, **changes):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in dropped} | changes))


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_peer(oldest="0"):
    """llama-cpp-python. Without it, or with an older one than the test needs, the test is skipped."""
    peer = pytest.importorskip("llama_cpp", reason="needs the peer extra: pip install '.[peer]'")
    if Version(peer.__version__) < Version(oldest):
        pytest.skip("needs a newer llama.cpp than conda-forge's llama-cpp-python has")
    return peer


def llama_cpp_logits(path, ids, context=512, oldest="0", **options):
    """llama.cpp's logits for every token. The test is skipped without the `peer` extra."""
    llama_cpp = llama_cpp_peer(oldest)
    # From 32 rows on, a build with BLAS multiplies in floats, and no longer with llama.cpp's own integer kernels.
    options |= {"n_batch": 16, "n_threads": 2, "n_threads_batch": 2}
    peer = llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False, **options)
    peer.eval(ids)
    logits = peer.scores[: len(ids)].copy()
    peer.close()
    return logits


def quantised(source, target, recipe):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize on PATH")
    subprocess.run(["llama-quantize", "--allow-requantize", source, target, recipe], check=True, capture_output=True)
    return target


def mean_kl(reference, other):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(other)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


KEEP_A_ROW = """
from workbench import lab
lab.Experiment("kept", output_dir).record("m", 1, arm="kept-arm", model="<script>")
"""


def notebook(path, *cells, parameters='output_dir = "results"'):
    import nbformat  # a bare GPU host has no Jupyter

    first = nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[first, *map(nbformat.v4.new_code_cell, cells)]), path)
    return str(path)


def write_results(folder, results):
    """The JSON and CSV files of an experiment, written whole."""
    write_json(folder / f"{results.lesson}.json", results)
    write_rows(folder / f"{results.lesson}.csv", results.rows)
