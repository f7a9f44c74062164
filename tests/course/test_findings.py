"""What the lessons say is what ran. Single cells are executed in this process, on a tiny model."""

import ast
import dis
import html
import re
from collections import Counter
from types import CodeType, SimpleNamespace

import pandas as pd
import pytest

import workbench as wb
from workbench import lab
from workbench.course.exercises.judge import Wrong, prediction
from workbench.course.lessons import all_lessons, read_notebook
from workbench.lab.drawing import style
from workbench.results.statistics import INCONCLUSIVE

LESSONS = {path.stem[:2]: path for path in all_lessons() if path.stem[:2].isdigit()}
each_lesson = pytest.mark.parametrize("number", LESSONS)


def code_cells(number):
    return [cell for cell in read_notebook(LESSONS[number]).cells if cell.cell_type == "code"]


class Lesson:
    """A lesson after its untagged cells, which set it up and choose its sizes. No chart or control is displayed."""

    def __init__(self, number, parameters):
        self.cells = code_cells(number)
        self.names = {}
        self.titles = {}  # of the charts that it showed, by their names
        self.execute("output_dir = ")
        self.execute("lab.Experiment(", **parameters)
        self.run = self.names["run"]
        self.run.show = lambda name, figure: self.titles.update({name: style.title_of(figure)})
        for cell in self.cells[3:]:  # after the cell for Colab, the parameters and the setup
            if not cell.metadata.get("tags"):
                exec(cell.source, self.names)

    def execute(self, marker, **names):
        """Execute the one cell that holds `marker`. `names` stand for what the cells in between would have left."""
        (source,) = (cell.source for cell in self.cells if marker in cell.source)
        self.names.update(names)
        exec(source, self.names)

    def saved(self):
        return self.run.store.results


@pytest.fixture
def controls(monkeypatch):
    """The (draw, controls) of each call of `live`."""
    made = []
    monkeypatch.setattr(lab.controls, "live", lambda draw, button="", **controls: made.append((draw, controls)))
    return made


@pytest.fixture
def lesson(tmp_path, controls):
    def start(number, **parameters):
        return Lesson(number, {"model": "synth:tiny", "fit": False, "threads": 1, "output_dir": tmp_path} | parameters)

    return start


def text_of(view):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", view.data)).split())


def rows(unit, *lines, metric="time"):
    """A frame of measured rows, as `run.measure` gives."""
    return pd.DataFrame(lines).assign(metric=metric, unit=unit, origin="measured")


@pytest.mark.parametrize(
    ("number", "asked", "ran"),
    [
        ("00", {"prompt_tokens": 12, "prompt_lengths": [4, 20]}, {"batch_size": 20}),
        ("03", {"prompt_tokens": 12, "quick": True}, {"batch_sizes": [1, 4, 12]}),
        ("03", {"prompt_tokens": 12, "prompt_lengths": [4]}, {"batch_sizes": [1, 2, 4, 8, 12], "batch_size": 12}),
        ("04", {"device": "cpu"}, {"batch_sizes": [1, 8, 32, 128]}),
        ("05", {"prompt_lengths": [4, 9], "device": "cpu"}, {"batch_size": 9}),
    ],
)
def test_no_batch_size_is_saved_that_the_prompts_cannot_fill(lesson, number, asked, ran):
    started = lesson(number, **asked)
    for name, value in ran.items():
        assert started.saved().parameters[name] == started.names[name] == value


@pytest.mark.parametrize(("sizes", "compared"), [([2, 8], "× the speed of batch size 2"), ([8], "tok/s")])
def test_lesson_04_compares_the_batch_sizes_that_it_was_given(lesson, sizes, compared):
    started = lesson("04", batch_sizes=sizes, prompt_tokens=8, repeats=2, device="cpu")
    started.execute('run.measure("batch size"')
    assert re.search(f"batch size 8 ran .*{compared}$", started.titles["batch-size"])


@pytest.mark.parametrize(("where", "gain"), [("torch on CPU", "7.7×"), ("GPU", "no waiting to remove")])
def test_lesson_02_does_not_estimate_a_gpus_launch_from_a_cpus(lesson, capsys, where, gain):
    started = lesson("02", device="cpu")
    started.execute("with_graph = ", where=where, total=1000, per_launch=1e-6)
    assert gain in capsys.readouterr().out  # 10 µs a launch over 1.3 µs a node, or 1 µs, which keeps up


@pytest.mark.parametrize("recorded", [[], ["Recorded on a card: it was fast."]])
def test_lesson_05_speaks_of_a_recorded_card_only_if_it_has_one(lesson, recorded):
    started = lesson("05", device="cpu")
    started.execute("def amdahl")
    started.execute("run.finish(", k=8.0, total={"median": 3.0, "samples": [2.9, 3.0, 3.1]}, findings=recorded)
    assert ("recorded" in started.saved().takeaway.lower()) == bool(recorded)


@pytest.mark.parametrize(
    ("tokens", "chunked", "finding"),
    [
        (256, [40, 50, 60], "for 200 ms, and chunked prefill cut that to 50 ms"),
        (256, [40, 50, 300], "cannot tell"),
        (256, [300, 310, 320], "cannot tell"),
        (100, [150, 160, 170], "cannot tell"),
    ],
)
def test_lesson_11_finds_that_chunks_help_or_finds_nothing(lesson, tokens, chunked, finding):
    started = lesson("11", prompt_tokens=tokens, quick=True)
    trace = lab.play(started.names["engine"], [lab.Arrival(0.0, [1, 2], 2)], "chunked", 16)
    gaps = [{"arm": "prefill-first", "samples": [190, 200, 210]}, {"arm": "chunked", "samples": chunked}]
    stall = started.run.keep("long prompt", rows("ms", *gaps, metric="gap, worst"))
    started.execute("chatting = ", typical=0.1, play_in_turns=lambda *_: (stall, (trace, trace)))
    assert finding in started.titles["stall"]


def test_lesson_11_ranks_no_policies_on_a_quick_runs_few_requests(lesson):
    started = lesson("11", quick=True)
    for marker in ("typical = ", "def play_in_turns", "waits = "):
        started.execute(marker)
    assert "too few to rank" in started.titles["trade-offs"]


def test_lesson_11_simulates_the_same_workload_in_a_quick_run(lesson, monkeypatch):
    workloads = []
    monkeypatch.setattr(lab, "sweep_rates", lambda serve, workload, *_, requests: workloads.append(requests) or [])
    fitted = SimpleNamespace(prefill_seconds=lambda _: 1.0, seconds=lambda *_: 0.01)
    for quick in (False, True):
        lesson("11", quick=quick).execute("def separate_machines", fitted=fitted)
    assert len(workloads) == 8 and len(set(workloads)) == 1


@pytest.mark.parametrize(("count", "prefix"), [(2, 3), (5, 3), (2, 130), (8, 200)])
def test_lesson_12_shows_every_owner_and_where_the_prompts_part(lesson, count, prefix):
    started = lesson("12", quick=True)
    started.execute("def share(")
    lines = ["~" * prefix + ending * 20 for ending in "ABCDEFGH"[:count]]
    common = len(started.names["llm"].tokenizer.encode("~" * prefix))
    assert common >= prefix
    shown = text_of(started.names["share"]("\n".join(lines)))
    assert f"pos {common - 1} · " + ("s1,2 " if count == 2 else f"s1–{count} ") in shown
    for seq, line in enumerate(lines, 1):
        assert f"{line[-1]} pos {common} · s{seq} " in shown
    assert all(f"{line[-20:]}'" in shown for line in lines)


@pytest.mark.parametrize("order", ["in one piece", "alternating"])
def test_the_boxes_of_a_large_pool_account_for_every_cell(model, order):
    engine = wb.Engine(model, context=400)
    for turn in range(150):
        engine.decode(1, seq=turn % 2 if order == "alternating" else 0)
    shown = text_of(lab.views.pool(engine))
    folded = sum(map(int, re.findall(r"(\d+) (?:more )?cells", shown)))
    single = shown.count(" pos ") + len(re.findall("(?<!cells) free", shown))
    assert folded + single == 400 and single <= 120


def test_lesson_13_states_no_rate_or_gain_without_a_draft_token(lesson):
    started = lesson("13", quick=True)
    started.execute("speculated = ")
    for generation in started.names["speculated"].values():
        generation.checks[:] = [(0, 0)] * 5
    for marker in ("def step_of", "plain = ", "def whole_text"):
        started.execute(marker)
    started.execute("run.finish(", draft_finding="Nothing")
    assert "acceptance" not in set(started.run.frame()["experiment"])
    assert not re.search("[%×]", started.titles["speedup"] + started.saved().takeaway)
    assert INCONCLUSIVE not in started.saved().takeaway


def test_lesson_13_says_nothing_of_draft_models_where_the_model_drafted_for_itself(lesson):
    started = lesson("13", quick=True)
    markers = ["speculated = ", "def step_of", "drafted_tokens = ", "def probabilities", "expected_rate.items()"]
    for marker in [*markers, "def drafted_arm"]:
        started.execute(marker)
    assert "cannot tell" in started.titles["draft-model"] and "×" not in started.titles["draft-model"]


def test_lesson_13_predicts_a_draft_from_raw_logits_whatever_the_models_own_penalty(lesson):
    answers = []
    for penalty in (1.0, 5.0):
        started = lesson("13", quick=True)
        started.names["llm"].repetition_penalty = penalty
        started.execute("drafted_tokens = ")
        generations = [started.names["generate"]("copying", None), started.names["drafted"]("copying, q8_0", 0)]
        answers.append([generation.tokens for generation in generations])
    assert answers[0] == answers[1]


def test_lesson_13_counts_the_steps_that_the_engine_took_for_the_json(lesson):
    started = lesson("13", quick=True)
    started.execute('fill_in("grammar")')
    engine = started.names["form_engine"]
    forced_steps = engine.steps
    started.execute("grammar_gain = ", price=[1.0] * 8, record_acceptance=lambda *_, **__: None, acceptance_text=str)
    plain_steps = engine.steps - forced_steps
    assert started.names["grammar_gain"] == plain_steps / forced_steps > 1


@pytest.mark.parametrize("budget", [8, 9, 16])
def test_lesson_15s_policies_keep_equally_many_cells_and_each_its_own(lesson, budget):
    names = lesson("15", quick=True).names
    kept = {}
    for name, policy in names["policies"].items():
        engine, scores = names["scoring_engine"](40, 40)
        engine.prefill(range(40))
        assert scores.sum() == pytest.approx(40 * names["config"].layers * names["config"].heads)
        scores[20] = scores.max() + 1
        names["evict"](engine, policy, scores, budget)
        kept[name] = set(engine.cache.positions[engine.cache.of(0)])
        assert len(kept[name]) == budget == 40 - engine.cache.free and {36, 37, 38, 39} <= kept[name]
    assert [0 in own for own in kept.values()] == [False, True, True]
    assert [20 in own for own in kept.values()] == [False, False, True]


def test_lesson_09s_memory_counts_what_a_window_frees(lesson, monkeypatch):
    started = lesson("09", quick=True)
    started.execute("def memory")
    monkeypatch.setattr(lab.pictures, "shares", lambda parts, *_: parts["KV cache"])
    memory = started.names["memory"]
    assert memory("gemma-3-1b", 32768) < 1e-9 * 32768 * lab.SHAPES["gemma-3-1b"].kv_bytes_per_token() / 4
    assert memory("qwen3-0.6b", 32768) == pytest.approx(64 * memory("qwen3-0.6b", 512))


@pytest.mark.parametrize(("number", "marker"), [("00", "def continue_text"), ("13", "def speculate")])
def test_a_box_says_why_the_model_wrote_nothing(lesson, controls, monkeypatch, number, marker):
    started = lesson(number, quick=True)
    started.execute(marker, opening="Why?")
    tokenizer = started.names["llm"].tokenizer
    monkeypatch.setattr(tokenizer, "end_tokens", frozenset(range(started.names["llm"].config.vocab_size)))
    ((draw, widgets),) = controls
    assert "added no words" in draw(**{name: widget.value for name, widget in widgets.items()})


@pytest.mark.parametrize(
    ("number", "markers"),
    [
        ("01", ["def gain_for_shape"]),
        ("02", ["    lab.pictures.launches,"]),
        ("04", ["def padding_for", "    padding_for,"]),
        ("05", ["def amdahl", "def request("]),
        ("09", ["def memory"]),
        ("12", ["def room"]),
        ("14", ["matrix = ", "def design", "    design,"]),
        ("15", ["def bytes_read", "    bytes_read,"]),
    ],
)
def test_the_title_of_a_controls_chart_names_all_its_settings(lesson, controls, number, markers):
    started = lesson(number, quick=True, device="cpu")
    for marker in markers:
        started.execute(marker)
    ((draw, widgets),) = controls
    settings = {name: widget.options[1] for name, widget in widgets.items()}
    words = re.findall(r"[\w.-]+", re.sub(r"(?<=\d),(?=\d)", "", style.title_of(draw(**settings))))
    assert Counter(map(str, settings.values())) <= Counter(words)


@pytest.mark.parametrize(("sizes", "named"), [([1, 4], 4), ([1], 1)])
def test_lesson_17_makes_no_claim_of_its_control(lesson, monkeypatch, model, sizes, named):
    monkeypatch.setattr(lab, "load_slice", lambda *_: model)
    started = lesson("17", batch_sizes=sizes)
    samples = {1: [40, 45, 130], 4: [69, 70, 71]}  # one row is the slower in the median, by noise alone
    lines = [{"arm": "mixture", "batch_size": size, "samples": samples[size]} for size in sizes]
    lines += [{"arm": "small dense", "batch_size": size, "samples": [100] * 3} for size in sizes]
    rates = started.run.keep("decode", rows("tok/s", *lines))
    speeds = rates.pivot(index="batch_size", columns="arm", values="median")
    engines = {"small dense": SimpleNamespace(model=model)}
    started.execute("def predicted_ratio", rates=rates, speeds=speeds, engines=engines, cost=lab.Cost.of(model))
    started.execute("run.finish(")
    assert started.saved().takeaway.startswith(f"With batch size {named},")
    assert INCONCLUSIVE not in started.saved().takeaway


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (2040.0, "2,040"),
        (99.96, "100"),
        (1.5, "1.5"),
        (0.0000312, "0.0000312"),
        (-2.8e-17, "0"),
        (3e9, "3,000,000,000"),
    ],
)
def test_a_number_on_a_chart_has_no_exponent(value, text):
    assert style.number(value) == text


def test_a_checker_repeats_a_large_answer_without_an_exponent():
    with pytest.raises(Wrong, match="1,073,741,824 is too high"):
        prediction(1.07, "", {})(1_073_741_824)  # bytes, where GB were asked for


def test_an_axis_has_no_exponent_in_its_corner():
    figure = lab.pictures.counts({"a": 25_000_000}, "cells", "Title")
    style.render(figure, dpi=20)
    assert not figure.axes[0].xaxis.get_offset_text().get_text()


@each_lesson
def test_a_lesson_formats_no_number_with_an_exponent(number):
    code = "\n".join(cell.source for cell in code_cells(number))
    nodes = ast.walk(ast.parse(re.sub(r'float\(f"[^"]*"\)', "0", code)))  # those only round a number
    formats = [ast.unparse(node.format_spec) for node in nodes if getattr(node, "format_spec", None)]
    assert formats and not [spec for spec in formats if re.search(r"(\.\d+g?|e)'$", spec)]


def names_in(code):
    """The global names that code reads or writes, in order, as (name, whether it writes)."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from names_in(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL", "STORE_NAME"):
            yield instruction.argval, instruction.opname == "STORE_NAME"


@each_lesson
def test_the_cells_that_marking_runs_need_no_measurement_or_picture(number):
    tagged = set()  # the names that a tagged cell was the last to write
    for cell in code_cells(number):
        is_tagged = bool({"measurement", "picture"} & set(cell.metadata.get("tags", [])))
        for name, writes in names_in(compile(cell.source, "<cell>", "exec")):
            if writes:
                tagged = tagged | {name} if is_tagged else tagged - {name}
            else:
                assert is_tagged or name not in tagged, (name, cell.source)
        assert is_tagged or not re.search(r"\b(run\.(measure|show|finish)|calibrate|measure_roofs)\(", cell.source)
