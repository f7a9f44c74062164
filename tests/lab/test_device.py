"""What lessons do with a `device`. Without a GPU, torch on the CPU stands in for one."""

import warnings

import numpy as np
import pytest

import workbench as wb
from tests.support import python, run_cells, tokens
from workbench import lab
from workbench.backends import factory
from workbench.backends.torch import backend, devices
from workbench.cost.torch_roofs import measure_torch_roofs
from workbench.errors import FallbackWarning
from workbench.lab import playground
from workbench.measure import quality


def test_a_gpu_gets_torch_and_the_cpu_numba(monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="auto, cpu, cuda or cuda:N"):
        lab.backend_for("gpu")
    monkeypatch.setattr(factory, "nvidia_card", lambda: "a card")
    monkeypatch.setattr(devices, "resolve_device", lambda _: devices.torch.device("cuda", 0))
    assert list(map(lab.backend_for, ["auto", "cuda:0", "cpu"])) == ["torch", "torch", "numba"]


@pytest.mark.slow
def test_without_a_card_auto_does_not_wait_for_torch():
    code = "import sys; from workbench import lab; print(lab.backend_for('auto'), 'torch' in sys.modules)"
    assert python("-c", code, PATH="").stdout.split() == ["numba", "False"]


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["11", "12", "13"])
def test_a_serving_lesson_runs_on_torch_in_half_precision(lesson, tmp_path, monkeypatch):
    monkeypatch.setitem(backend.PRECISION, "cpu", backend.torch.float16)
    monkeypatch.setattr(lab, "backend_for", lambda _: "torch")
    results = run_cells(lesson, output_dir=tmp_path)["run"].store.results
    timed = [row for row in results.rows if row.origin == "measured" and (row.is_time or row.is_rate)]
    assert {(row.backend, row.get("precision"), row.get("graphs")) for row in timed} == {("torch", "f16", "none")}
    assert results.takeaway


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["2", "4", "5"])
def test_only_a_gpus_figure_is_called_a_result_of_phase_2_or_4(lesson, tmp_path, monkeypatch):
    results = run_cells(lesson, output_dir=tmp_path / "cpu", device="cpu")["run"].store.results
    assert "a GPU, so" in results.takeaway and "your GPU" not in results.takeaway
    assert any(row.origin == "published" for row in results.rows)

    both = lab.eager_and_graphs
    monkeypatch.setattr(lab, "place", lambda engine: "GPU" if engine.backend == "torch" else "CPU")
    monkeypatch.setattr(
        lab, "eager_and_graphs", lambda *a: dict(zip(["eager", "graphs"], both(*a).values(), strict=True))
    )
    takeaway = run_cells(lesson, output_dir=tmp_path / "gpu", device="cpu")["run"].store.results.takeaway
    assert "your GPU" in takeaway and "not measured here" not in takeaway


def test_only_on_torch_may_answers_part_and_only_at_a_near_tie(model, monkeypatch):
    numba, on_torch = wb.Engine(model), wb.Engine(model, "torch", device="cpu")
    prompt = tokens(5)
    logits = wb.Engine(model).prefill([*prompt, 7])
    best, second, third = np.argsort(-logits)[:3].tolist()
    gap = logits[best] - (logits[second] + logits[third]) / 2
    monkeypatch.setattr(quality, "NEAR_TIE", gap / np.ptp(logits))
    assert lab.same_answer(numba, prompt, [7, best], (7, best))
    assert lab.same_answer(on_torch, prompt, [7, best, 1], [7, second, 2])
    assert not lab.same_answer(numba, prompt, [7, best], [7, second])
    assert not lab.same_answer(on_torch, prompt, [7, best], [7, third])
    assert not lab.same_answer(on_torch, prompt, [7, best], [7])
    monkeypatch.setattr(model.tokenizer, "end_tokens", {second})
    assert lab.same_answer(on_torch, prompt, [7, best], [7])


def test_the_playground_gives_torch_its_device_and_shows_a_fallback(monkeypatch):
    asked = []

    def engine(*arguments, device, **options):
        asked.append((arguments[1], device))
        warnings.warn("No <Triton> here.", FallbackWarning, stacklevel=1)
        return wb.Engine(*arguments, device="cpu", **options)

    monkeypatch.setattr(playground, "backend_for", lambda _: "torch")
    monkeypatch.setattr(playground, "Engine", engine)
    panel = lab.Playground("synth:tiny", "Hello", 4, device="cuda:1")
    panel.settings[0][1].value = "numba"
    panel.start()
    panel.finish()
    assert asked == [("numba", "cpu"), ("torch", "cuda:1")]
    assert "No &lt;Triton&gt; here." in panel.picture().data


def test_torchs_roofs_are_its_rows_best_samples():
    roofs, (memory, floats) = measure_torch_roofs("cpu", 2)
    assert (memory.unit, floats.unit) == ("GB/s", "GFLOP/s")
    assert (roofs.bandwidth, roofs.float_rate) == (1e9 * memory.high, 1e9 * floats.high)
