import re
import shutil
import subprocess

import numpy as np
import pytest

import workbench as wb
from tests.support import ROOT, all_logits, mean_kl, rewrite
from workbench.cli import main

TEXT = ROOT / "data/prompts/long.txt"


def figures(capsys, *flags):
    assert main(["perplexity", *map(str, flags)]) == 0
    return [float(figure) for figure in re.findall(r": ([\d.]+)", capsys.readouterr().out)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama-perplexity on PATH")
@pytest.mark.parametrize("add_bos", [False, True])
def test_the_real_model_scores_as_in_llama_perplexity(capsys, tmp_path, add_bos):
    path = wb.load().path
    if add_bos:
        path = rewrite(path, tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True})
    flags = ["-m", path, "-f", TEXT, "-c", "64", "--chunks", "2"]
    done = subprocess.run(["llama-perplexity", *flags, "-t", "2"], capture_output=True, text=True, check=True)
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    assert figures(capsys, *flags) == [pytest.approx(expected, rel=2e-3)]


def test_against_adds_the_kl_divergence(capsys, odd_file, tmp_path):
    (file := tmp_path / "t.txt").write_text("A short text, of less than one chunk.\r\n", "utf-16")
    base, q8 = (wb.Engine(wb.load(odd_file, kind)) for kind in ("f32", "q8_0"))
    ids = base.model.tokenizer.encode("A short text, of less than one chunk.")
    own, of_base, kl, _ = figures(capsys, "-m", odd_file, "--type", "q8_0", "-f", file, "--against", odd_file)
    assert [own, of_base] == pytest.approx([wb.perplexity(q8, ids), wb.perplexity(base, ids)], abs=1e-4)
    assert 0 < kl == pytest.approx(mean_kl(*(all_logits(engine, ids)[:-1] for engine in (base, q8))), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "flags", "cause"), [("", [], "no text"), ("a b", ["--against", "synth:tiny"], "vocab")]
)
def test_bad_input_is_named(capsys, odd_file, tmp_path, text, flags, cause):
    (file := tmp_path / "t.txt").write_text(text)
    assert main(["perplexity", "-m", str(odd_file), "-f", str(file), *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("ids", [[], [1], [1, 10**6], np.zeros((2, 2), int), range(257)])
def test_ids_that_cannot_be_scored_are_refused(engine, ids):
    with pytest.raises(wb.WorkbenchError):
        wb.perplexity(engine, ids)
