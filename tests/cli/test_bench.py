import contextlib
import csv
import io
import json
from contextlib import ExitStack

import numpy as np
import pytest

import workbench as wb
from tests.hf_models import hf_logits
from tests.support import all_logits, llama_cpp_peer, python, tokens
from tests.tiny_models import tiny_model
from workbench.bench import peer_race as bench
from workbench.bench.hf_model import hf_model
from workbench.bench.output import formatted, record
from workbench.bench.peers import OursBatched, Setup, Timer
from workbench.bench.worker import Worker
from workbench.cli import main, parser

TINY = ["bench", "-m", "synth:tiny", "-r", "2"]


def test_every_combination_runs_under_llama_benchs_names(capsys):
    assert main([*TINY, "-p", "8,0", "-n", "4", "-pg", "3,2", "-d", "0,16", "-b", "2", "-b", "8", "-o", "json"]) == 0
    records = json.loads(capsys.readouterr().out)
    expected = {(b, d, *sizes) for b in (2, 8) for d in (0, 16) for sizes in [(8, 0), (0, 4), (3, 2)]}
    assert sorted((r["n_batch"], r["n_depth"], r["n_prompt"], r["n_gen"]) for r in records) == sorted(expected)
    for r in records:
        assert r["avg_ts"] == pytest.approx(
            np.mean((r["n_prompt"] + r["n_gen"]) * 1e9 / np.array(r["samples_ns"])), 1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("peer", bench.PEERS)
def test_a_peer_gets_a_ratio(capsys, peer):
    if not bench.installed(peer):
        pytest.skip("needs the peer extra: pip install '.[peer]'")
    assert main([*TINY, "-p", "0", "-n", "4", "-d", "8", "-r", "1", "--against", peer, "-o", "csv"]) == 0
    ours, theirs = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (ours["engine"], theirs["engine"]) == ("workbench", peer)
    assert float(theirs["ratio"]) == pytest.approx(float(ours["avg_ts"]) / float(theirs["avg_ts"]))


def test_a_peer_that_cannot_use_our_card_is_said_to_run_on_the_cpu(model):
    if not bench.installed("llama.cpp"):
        pytest.skip("needs the peer extra: pip install '.[peer]'")
    ours = Setup("workbench", str(wb.load("synth:tiny").path), 16, 1, 8, "torch")
    setups = [setup for peer in bench.PEERS for setup in bench._peer_setups(peer, ours, "cuda:1")]
    assert {setup.device for setup in setups} == {"cuda:1"}
    with ExitStack() as stack:
        about = Worker(setups[0], stack).about
    if "CUDA" in about["features"]:
        pytest.skip("needs a llama.cpp without CUDA")
    test = bench.Test(8, 0, 0)
    own = bench.Timing(ours, test, "1", "torch on cuda:1", "A card", [1.0], device="cuda:1")
    records = [record(timing, own, model) for timing in (own, bench.Timing(setups[0], test, seconds=[9.0], **about))]
    assert [(r["backends"], r["main_gpu"]) for r in records] == [("CUDA", 1), ("CPU", 0)]
    lines = formatted(records, "md").splitlines()
    assert "on the GPU" in lines[2] and "on the CPU" in lines[3] and "A card" in lines


def test_markdown_is_the_default(capsys):
    assert main([*TINY, "-p", "8", "-n", "0", "-d", "4"]) == 0
    assert "| pp8 @ d4 |" in capsys.readouterr().out


def test_a_missing_peer_says_how_to_install_it(capsys, monkeypatch):
    monkeypatch.setattr(bench, "installed", lambda _: False)
    assert main([*TINY, "--against", "llama.cpp"]) == 1
    assert "pip install llama-cpp-python" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("-p 0 -n 0", "nothing to time"), ("-b 0", "-b"), ("--prefill x", "naive"), ("-d 1000000000", "context")],
)
def test_bad_flags_are_one_message(capsys, flags, cause):
    assert main([*TINY, *flags.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_transformers_peer_runs_the_same_model(model):
    expected = all_logits(wb.Engine(model), tokens(40))
    assert np.abs(hf_logits(hf_model(model, 512), tokens(40)) - expected).max() < 2e-3 * np.ptp(expected)


@pytest.mark.parametrize(
    ("text", "values"),
    [("2-8*2,10-20+10", [2, 4, 8, 10, 20]), ("1-3", [1, 2, 3]), ("0-500+256,7", [0, 256, 7]), ("4-4", [4])],
)
def test_ranges_are_llama_benchs(text, values):
    assert parser().parse_args(["bench", "-p", text]).n_prompt == values


def test_a_pasted_line_runs(capsys):
    line = (
        "-p 2-4*2 -n 0 -b 2048 -ub 2 -ngl 0 -fa 1 -ctk f16 -ctv f16 -mmp 0 -sm none --no-warmup -t 1 -o csv -oe jsonl"
    )
    assert main([*TINY, *line.split()]) == 0
    out, err = capsys.readouterr()
    rows = [(row["n_prompt"], row["n_ubatch"], row["load_mode"]) for row in csv.DictReader(io.StringIO(out))]
    assert rows == [("2", "2", "none"), ("4", "2", "none")] and "\r" not in out
    assert json.loads(err.splitlines()[-1])["n_prompt"] == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-ctk q8_0", "lacks -ctk q8_0"),
        ("-fa 0,1", "lacks -fa 0"),
        ("-nkvo 1", "lacks -nkvo 1"),
        ("-ngl 1", "lacks -ngl 1"),
        ("-hft secret", "lacks -hft:"),
        ("--numa distribute", "lacks --numa"),
        ("--list-devices", "--list-devices"),
        ("-rtr 0", "lacks -rtr 0"),
        ("-mla 2", "no flag -mla"),
        ("-ojson -r x", "-r/--repetitions"),
        ("-ngl -1,1 --device cpu", "-ngl and --device"),
        ("-o sql", "-o/--output"),
        ("-p 8-2", "does not rise"),
        ("-p 0-8*2", "does not rise"),
        ("-p 1-1000000000", "more than 10,000 values"),
    ],
)
def test_a_flag_that_we_lack_is_named(capsys, flags, cause):
    with contextlib.suppress(SystemExit):
        assert main([*TINY, *flags.split()]) == 1
    assert cause in (said := capsys.readouterr().err.splitlines()[-1]) and "secret" not in said


def test_each_type_of_cache_is_timed_and_named(capsys):
    assert main([*TINY, "-n", "0", "-ctk", "f16,q8_0", "-ctv", "Q8_0,f16", "-o", "json", "-oe", "md"]) == 0
    printed = capsys.readouterr()
    assert [(row["type_k"], row["type_v"]) for row in json.loads(printed.out)] == [("f16", "f16"), ("q8_0", "q8_0")]
    assert "batched, f16 cache" in printed.err and "batched, q8_0 cache" in printed.err


def test_all_layers_on_a_gpu_needs_one():
    done = python("-m", "workbench", *TINY, "-ngl", "99", check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "-ngl 99 needs a GPU" in done.stderr


def test_a_prompt_file_sets_the_length_and_the_tokens(capsys, tmp_path, monkeypatch):
    (file := tmp_path / "p.txt").write_text("My own prompt.\r\n", "utf-8-sig")
    ids = wb.load_tokenizer("synth:tiny").encode("My own prompt.")
    assert main([*TINY, "-f", str(file), "-n", "0", "-o", "json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["n_prompt"] == len(ids)

    seen = []
    monkeypatch.setattr(wb.Engine, "prefill", lambda _, prompt, *__: seen.append(prompt))
    assert main([*TINY, "-f", str(file), "-b", "2,4", "--chart", str(tmp_path / "c.png")]) == 0
    assert seen[-1] == ids


@pytest.mark.parametrize(("noise", "words"), [(0, "the winner is"), (3, "cannot be told from")])
def test_a_chart_has_the_grid_on_its_x_axis_and_names_the_winner(capsys, tmp_path, monkeypatch, noise, words):
    order = []

    def seconds(timer, test):
        order.append(setting := (timer.setup.batch_size, timer._runner.engine.model.weight_type))
        return (1 if setting == (32, "q8_0") else 2) + (setting == (8, "f16")) * noise * (order.count(setting) % 2 * 9)

    monkeypatch.setattr(bench.Timer, "seconds", seconds)
    assert main([*TINY, "-p", "64", "-b", "8,32,64", "--type", "f16,q8_0", "--chart", str(tmp_path / "c.svg")]) == 0
    said = capsys.readouterr().err
    assert words in said and "batch_size=32, weight_type=q8_0 (1,000 ms)" in said
    assert order[-12:-6] == order[-6:][::-1] and len(set(order[-6:])) == 6  # all settings take turns
    assert "batch size (tokens per step)" in (tmp_path / "c.svg").read_text()


@pytest.mark.parametrize(("flags", "cause"), [("-b 1,2 -p 4,8", "one size"), ("-p 4", "something to vary")])
def test_a_chart_needs_one_test_and_several_settings(capsys, tmp_path, flags, cause):
    assert main([*TINY, *flags.split(), "--chart", str(tmp_path / "c.png")]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_race(tmp_path):
    race = "print(len(lab.race_peers(wb.load('synth:tiny'), 1, 4, 2, [], 1)))"
    (tmp_path / "race.py").write_text(f"import workbench as wb\nfrom workbench import lab\n{race}")
    assert python(tmp_path / "race.py").stdout == "2\n"


def test_a_chart_keeps_the_file_that_had_its_name(tmp_path):
    (tmp_path / "c.svg").write_text("mine")
    assert main([*TINY, "-p", "4", "-b", "2,4", "--chart", str(tmp_path / "c.svg")]) == 0
    assert [path.read_text() for path in tmp_path.glob("earlier/*/c.svg")] == ["mine"]


@pytest.mark.parametrize("flag", ["-poll", "-ngld", "-mla", "-tgb"])
def test_an_unknown_flag_is_named_and_not_the_one_that_it_starts_with(capsys, flag):
    with pytest.raises(SystemExit):
        main([*TINY, flag, "4"])
    assert flag in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_llama_cpp_comes_back_to_the_same_depth_of_a_hybrid():
    peer = llama_cpp_peer(oldest="0.3.38")
    model = tiny_model("qwen35")
    timer = Timer(Setup("llama.cpp", str(model.path), 64, 1, 16), model)
    logits = []
    for depth in (0, 20, 20, 30, 30):
        timer.seconds(bench.Test(0, 3, depth))
        logits.append(peer.llama_get_logits(timer._runner.llama.ctx)[: model.config.vocab_size])
    assert logits[0] != logits[1] == logits[2] != logits[3] == logits[4]


@pytest.mark.parametrize(
    "peer", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama.cpp", "transformers"))]
)
def test_several_sequences_count_all_their_tokens(capsys, peer):
    against = ["--against", peer] if peer and pytest.importorskip(bench.PEERS[peer][0]) else []
    assert (
        main([*TINY, "-p", "6", "-n", "3", "-d", "0,5", "-b", "8", "-npl", "3", "-r", "2", "-o", "json", *against]) == 0
    )
    records = json.loads(capsys.readouterr().out)
    assert len(records) == 4 * (1 + bool(peer)) and records[0]["test"] == "pp6 × 3"
    for own in records:
        tokens = own["samples_ts"][0] * own["samples_ns"][0] / 1e9
        assert own["n_pl"] == 3 and tokens == pytest.approx(3 * (own["n_prompt"] + own["n_gen"]), rel=1e-3)


def test_each_of_several_sequences_gets_every_token_once():
    runner = OursBatched(Setup("workbench", "", 9, 1, 4, sequences=3), wb.load("synth:tiny"))
    runner.prefill([1, 2, 3, 4, 5])
    runner.rewind(3)
    runner.decode(9)
    cache = runner.engine.cache
    assert [cache.tokens[cache.of(seq)].tolist() for seq in range(3)] == [[1, 2, 3, 9]] * 3
    assert runner.engine.steps == 4 + 1
