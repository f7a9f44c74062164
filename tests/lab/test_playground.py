"""The playground's race, without a browser."""

import threading

import pytest

import workbench as wb
from workbench import lab
from workbench.lab import lanes as race
from workbench.results.format import read_file


def raced(panel):
    panel.start()
    panel.finish()
    return panel


def test_the_saved_parameters_are_those_of_the_race(tmp_path):
    panel = lab.Playground("synth:tiny", "Hello", 8)
    panel.tokens.value = 256
    panel.prompt.value = "Goodbye"
    raced(panel)
    panel.tokens.value = 16  # after the race, so it did not run
    run = lab.Experiment("race", tmp_path, repeats=2)
    run.size("generated_tokens", 8, quick=8)
    panel.keep(run)
    results = read_file(tmp_path / "race.json")
    assert results.parameters.items() >= {"generated_tokens": 256, "repeats": 1, "prompt": "Goodbye"}.items()
    length = len(wb.load("synth:tiny").tokenizer.encode("Goodbye"))
    assert [(row.get("mode"), row.batch_size) for row in results.rows] == [("naive", 1), ("batched", length)]


@pytest.mark.parametrize(("lane", "state"), [(0, "prefill"), (0, "decode"), (1, "prefill"), (1, "decode")])
def test_a_stopped_race_is_not_finished_and_has_no_winner(lane, state, tmp_path, monkeypatch):
    panel = raced(lab.Playground("synth:tiny", "A prompt that takes more than one batch of 32 tokens.", 8))
    assert len(panel.frame()) == 2 and "not finished" not in panel.finding()

    def stop(_):
        if panel.lanes[lane].state == state:
            panel.stop_button.click()

    monkeypatch.setattr(race, "REDRAW_SECONDS", -1)  # after every step
    panel.view.html.observe(stop, "value")
    raced(panel)
    assert (panel.lanes[lane].first_token is not None) == (state == "decode")
    assert panel.frame().empty and "not finished" in panel.finding()
    assert "not finished" in panel.picture().data and "wins" not in panel.picture().data
    with pytest.raises(wb.WorkbenchError, match="not finished"):
        panel.keep(lab.Experiment("race", tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_stop_is_offered_only_once_the_cell_of_the_first_race_has_ended(monkeypatch, is_interrupted):
    """A click before that would wait in the kernel's queue until the race had been won and saved."""
    panel = lab.Playground("synth:tiny", "Hello", 8)
    offered = []

    def waiting(_seconds):
        offered.append(not panel.stop_button.disabled)
        if is_interrupted:
            raise KeyboardInterrupt
        panel.warning.value = "A long race."

    def join(thread, seconds=None):
        return real_join(thread) if seconds is None else waiting(seconds)

    real_join = threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", join)
    monkeypatch.setattr(panel, "_race", lambda: panel._stop.wait(60))
    panel.show()
    assert offered == [False] and panel.stop_button.disabled == is_interrupted
    panel.finish(stop=True)


def test_a_race_whose_second_lane_fails_has_no_winner():
    panel = lab.Playground("synth:tiny", "Hello", 4)
    panel.settings[1][0].value = "absent.gguf"
    assert raced(panel).frame().empty and [lane.state for lane in panel.lanes] == ["done", "failed"]
    assert "Pick a model from the list" in panel.view.status.value


@pytest.mark.parametrize(
    ("waits", "verdict", "finding"),
    [((3, 1), "B wins", "3.0× sooner with “numba, split, y/"), ((1, 1.05), "Too close", "cannot tell")],
)
def test_a_race_of_two_models_tells_them_apart_and_names_only_a_clear_winner(waits, verdict, finding):
    pairs = zip("xy", waits, strict=True)
    lanes = [race.Lane(f"{name}/m.gguf", "numba", "split", 1, "done", first_token=wait) for name, wait in pairs]
    race.tell_apart(*lanes)
    assert verdict in race.draw(lanes).data and finding in race.finding(lanes)
