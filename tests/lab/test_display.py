from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import ipywidgets
import pytest

import workbench as wb
from workbench.lab import charts, controls, lanes, pictures, views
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
    ids = model.tokenizer.encode("<script>")
    engine = wb.Engine(model, "reference", context=16)
    engine.prefill(ids)
    ran = {"conditions": {"device": HOSTILE}, "detail": HOSTILE, "text": HOSTILE, "fallbacks": HOSTILE}
    lane = lanes.Lane(HOSTILE, "torch", "naive", 1, **ran)
    view = controls.View()
    view.say(HOSTILE)
    shown = [views.notice(HOSTILE), views.table([HOSTILE], [[HOSTILE]]), views.tokens(model.tokenizer, ids)]
    for html in [view.status.value, *(own.data for own in [*shown, views.pool(engine), lanes.draw([lane, lane])])]:
        assert "<script>" not in html and "&lt;" in html and "mathjax_ignore" in html


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: views.notice("text", "red"), "kind must be one of"),
        (lambda: views.table("header", []), "header must be a list"),
        (lambda: views.table(["a"], [1]), "Each row must be a list"),
        (lambda: views.tokens(None, [1]), "a model's tokenizer"),
        (lambda: views.pool(None), "an Engine"),
        (lambda: views.source(len), "no source code"),
        (lambda: controls.slider("x", []), "at least one value"),
        (lambda: controls.choice("x", "abc"), "at least one value"),
        (lambda: controls.slider("x", [1, 2], 3), "not among"),
        (lambda: controls.text("x", 3), "must be text"),
        (lambda: controls.live("text"), "a function"),
        (lambda: controls.live(lambda x: "", x=[1, 2]), "controls.slider"),
        (lambda: controls.live(lambda: None), "a figure, a view or text"),
        (lambda: controls.buttons(lambda: "", {"Go": 1}), "a function"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(call, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        call()


def test_a_control_redraws_and_shows_its_errors():
    def invert(x):
        return f"result {1 / x}"

    slider = controls.slider("x", [1, 2, 0])
    controls.live(invert, x=slider)
    *_, status, _, html = controls._shown["invert"][1][0].children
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
    _, button, status, _, html = controls._shown["measure"][1][0].children
    slider.value = 2
    assert "press Measure" in status.value
    button.click()
    assert "Interrupted" in status.value and not html.value


def test_what_is_drawn_is_bounded_whatever_the_input(model):
    engine = wb.Engine(model, context=512)
    engine.prefill([1] * 500)
    lane = lanes.Lane("m", "numba", "naive", 1, steps=[("naive", 0.01)] * 12_000)
    for html in [
        views.pool(engine),
        views.pool(engine, labels=False),
        views.tokens(model.tokenizer, [1] * 12_000),
        views.table(["a"], ([line] for line in range(10**9))),
        views.notice("x" * 10**6),
        lanes.draw([lane, lane]),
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


def test_a_cell_frees_only_the_controls_of_its_own_last_run(monkeypatch):
    def run_cell(cell, execution, *sliders):
        shell = SimpleNamespace(parent_header={"metadata": {"cellId": cell}}, execution_count=execution)
        monkeypatch.setattr(controls, "get_ipython", lambda: shell)
        for slider in sliders:
            controls.live(partial(lambda x: drawn.append(x) or "text"), x=slider)

    drawn = []
    first, reused, other = (controls.slider("x", [1, 2]) for _ in range(3))
    run_cell("a", 1, first, reused)
    run_cell("b", 2, other)
    assert first.comm and reused.comm and other.comm
    run_cell("a", 3, reused)
    assert not first.comm and reused.comm and other.comm
    reused.value = 2
    assert drawn.count(2) == 1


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
