from dataclasses import replace

import ipywidgets
import pytest

import workbench as wb
from workbench.lab import charts, controls, pictures, race, views
from workbench.lab.drawing import style
from workbench.lab.parameters import size_list
from workbench.results.format import Measurement

HOSTILE = r"<script>alert(1)</script> $\frac$"
ROW = Measurement(arm="split", model=HOSTILE, batch_size=1, metric="throughput", unit="tok/s", samples=[1, 2, 3])


def test_a_chart_tells_origins_apart_and_owns_up_to_disturbance():
    rows = [replace(ROW, origin=origin, source="elsewhere") for origin in style.ORIGIN_NOTES]
    figure = charts.lines([replace(rows[0], disturbed=True), *rows[1:]], "batch_size", HOSTILE)
    style.caption(figure, "this CPU")
    assert len({line.get_linestyle() for line in figure.axes[0].lines}) == 4
    for words in ("measured here on this CPU", "published by elsewhere", "not measured", "DISTURBED"):
        assert words in figure.get_supxlabel().replace("\n", " ")
    assert style.render(figure).startswith(b"\x89PNG")
    looks = {(bar.get_facecolor(), bar.get_hatch()) for bar in charts.bars(rows, "t").axes[0].patches}
    assert len(looks) == 4


def test_users_text_stays_text(model):
    tokens = views.tokens(model.tokenizer, model.tokenizer.encode("<b>"))
    for html in (views.notice(HOSTILE), views.table([HOSTILE], [[HOSTILE]]), tokens):
        assert "<script>" not in html.data and "&lt;" in html.data


def test_a_control_redraws_and_shows_its_errors():
    def invert(x):
        return f"result {1 / x}"

    slider = controls.slider("x", [1, 2, 0])
    controls.live(invert, x=slider)
    *_, status, _, html = controls._shown["invert"][0].children
    slider.value = 2
    assert "result 0.5" in html.value
    slider.value = 0
    assert "ZeroDivisionError" in status.value and not html.value


def test_a_control_with_a_button_says_when_it_is_out_of_date_or_was_interrupted():
    def measure(x):
        if x == 2:
            raise KeyboardInterrupt
        return "measured"

    slider = controls.slider("x", [1, 2])
    controls.live(measure, button="Measure", x=slider)
    _, button, status, _, html = controls._shown["measure"][0].children
    slider.value = 2
    assert "press Measure" in status.value
    button.click()
    assert "Interrupted" in status.value and not html.value


def test_what_is_drawn_is_bounded_whatever_the_input(model):
    engine = wb.Engine(model, context=512)
    engine.prefill([1] * 500)
    lane = race.Lane("m", "numba", "naive", 1, steps=[("naive", 0.01)] * 12_000)
    for html in [
        views.pool(engine),
        views.pool(engine, labels=False),
        views.tokens(model.tokenizer, [1] * 12_000),
        views.table(["a"], ([line] for line in range(10**9))),
        views.notice("x" * 10**6),
        race.draw([lane, lane]),
    ]:
        assert len(html.data) < 120_000
    for figure in [
        charts.bars([replace(ROW, arm=str(arm)) for arm in range(5000)], "t"),
        pictures.counts(dict.fromkeys(map(str, range(5000)), 1), "u", "t"),
        pictures.padding([1] * 5000, [2] * 5000),
    ]:
        assert len(figure.axes[0].patches) <= 2 * style.MOST_BARS and "5,000" in style.title_of(figure)


def test_panels_of_ratios_share_one_scale():
    panels = {name: [replace(ROW, unit="×", samples=[gain])] for name, gain in [("a", 1.68), ("b", 3.18)]}
    assert len({axes.get_xlim() for axes in charts.bars(panels, "t").axes}) == 1


def test_a_race_of_two_models_tells_them_apart_and_names_the_winner():
    lanes = [race.Lane(f"{name}/m.gguf", "numba", "split", 1, first_token=wait) for name, wait in [("x", 3), ("y", 1)]]
    race.tell_apart(*lanes)
    assert lanes[0].name != lanes[1].name and "B wins" in race.draw(lanes).data


def test_running_a_cell_again_frees_its_widgets():
    counts = []
    for _ in range(3):
        controls.live(lambda x: "text", button="Go", x=controls.slider("x", [1, 2]))
        counts.append(len(ipywidgets.widgets.widget._instances))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("value", ["1,8,32", "[1,8,32]", " [32, 8, 1,] ", [1, 8, 32], (1, 8, 8, 32)])
def test_lists_in_every_spelling(value):
    assert size_list("sizes", value) == [1, 8, 32]


@pytest.mark.parametrize("value", ["", "1,x", [0], 2.5, None])
def test_bad_lists_name_the_parameter(value):
    with pytest.raises(wb.WorkbenchError, match="sizes"):
        size_list("sizes", value)
