"""The sampling flags of `workbench generate`, and what it says about an answer's end."""

import io
import json
import sys

import pytest

import workbench as wb
from tests.support import rewrite
from workbench.cli import main

SCHEMA = {
    "type": "object",
    "properties": {"café": {"enum": ["yes", "no"]}},
    "required": ["café"],
    "additionalProperties": False,
}
PROCESSORS = """
from dataclasses import dataclass

import numpy as np

@dataclass
class Cycle:
    text: bytes

    def __call__(self, token_ids, logits):
        print("called")
        wanted = self.text[(self.text.find(token_ids[-1] % 256) + 1) % len(self.text)]
        return np.where(np.arange(len(logits)) == wanted, 0, -np.inf)

lines = Cycle(b"ab\\ncd\\\\e")

def broken(token_ids, logits):
    return 1 / 0
"""
LINES = ["--logits-processor", "mine.py:lines"]


@pytest.fixture(scope="module")
def path(odd_file, tmp_path_factory):
    keys = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }};{% endfor %}"}
    keys["general.sampling.penalty_repeat"] = 1.5
    return rewrite(odd_file, tmp_path_factory.mktemp("chat") / "m.gguf", keys)


@pytest.fixture
def run(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "mine.py").write_text(PROCESSORS)

    def run(*flags, status=0, prompt=("-p", "Hi")):
        assert main(["generate", "-m", str(path), *prompt, "-n", "40", *flags]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--min-p 0.7", {"min_p": 0.7}),
        ("--repeat-penalty 1", {"repetition_penalty": 1}),
        ("--repetition-penalty 0.2", {"repetition_penalty": 0.2}),
        ("--presence-penalty -3", {"presence_penalty": -3}),
        ("--frequency-penalty -3", {"frequency_penalty": -3}),
    ],
)
def test_a_flag_gives_the_text_of_its_option(run, path, flags, options):
    expected = "".join(wb.Engine(wb.load(path)).generate("Hi", 40, 0.5, seed=1, **options)) + "\n"
    sampling = ["--temp", "0.5", "--seed", "1"]
    assert run(*sampling, *flags.split()).out == expected != run(*sampling).out
    assert run(*sampling, *flags.split(), "--draft", "lookup").out == expected


def test_the_models_own_repetition_penalty_is_the_default(run):
    assert run().out == run("--repeat-penalty", "1.5").out != run("--repeat-penalty", "1").out


@pytest.mark.parametrize("more", [[], ["--chat"], ["--draft", "lookup"]])
@pytest.mark.parametrize(
    ("stops", "text"),
    [([r"\n"], "ab"), (["\nc"], "ab"), (["zz", r"b\nc"], "a"), ([r"\e"], "ab\ncd"), ([r"d\\e"], "ab\nc")],
)
def test_a_stop_string_is_never_shown(run, stops, text, more):
    out, err = run(*LINES, *more, *(word for stop in stops for word in ("--stop", stop)))
    assert out == text + "\n" and "finish_reason: stop (the stop string" in err


def test_the_start_of_a_stop_string_is_shown_when_the_answer_ends_there(run):
    out, err = run(*LINES, "-r", "abc", "-n", "2")
    assert out == "ab\n" and "finish_reason: length (the answer has reached -n 2)" in err


@pytest.mark.parametrize("count", [0, 2])
def test_logprobs_go_to_stderr(run, path, count):
    expected = wb.Engine(wb.load(path)).generate("Hi", 3, regex="[a-z]+", logprobs=count)
    text = "".join(expected)
    out, err = run("--logprobs", str(count), "-n", "3", "--regex", "[a-z]+")
    assert out == text + "\n"
    for line, logprob, top in zip(err.splitlines()[1:4], expected.logprobs, expected.top_logprobs, strict=True):
        assert line.split()[1] == f"{logprob:.3f}" and all(f" {value:.3f}" in line for value in top.values())


@pytest.mark.parametrize("more", [[], ["--chat"], ["--draft", "grammar"]])
def test_an_answer_fits_its_schema(run, more):
    out, err = run("--json-schema", json.dumps(SCHEMA), *more)
    assert json.loads(out)["café"] in ("yes", "no") and "finish_reason: stop (the model ended" in err


@pytest.mark.parametrize(("flag", "encoding"), [("-j", "utf-8"), ("--json-schema", "utf-16"), ("-jf", "utf-8-sig")])
def test_a_schema_file_is_read_as_meant(run, tmp_path, flag, encoding):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert list(json.loads(run(flag, "s.json").out)) == ["café"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["-n", "3"], "Raise -n"), (["-n", "0"], "Raise -n"), (["-c", "6"], "larger context"), (["--stop", ":"], "':'")],
)
def test_unfinished_json_is_an_error(run, flags, cause):
    last = run("-j", json.dumps(SCHEMA), *flags, status=1).err.splitlines()[-1]
    assert last.startswith("error: The answer is unfinished JSON") and cause in last


def test_an_answer_that_is_complete_at_its_last_token_is_no_error(run):
    assert run("--regex", "[0-9]{3}", "-n", "3").out.strip().isdigit()
    assert "not a whole match" in run("--regex", "[0-9]{3}", "-n", "2", status=1).err


def test_a_chat_keeps_the_space_that_a_regex_asks_for(run):
    assert run("--chat", "--regex", " a").out == " a\n"


def test_a_typed_chat_goes_on_after_an_unfinished_answer(run, monkeypatch):
    typed = io.StringIO("Hi\nAgain\n")
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", typed)
    assert run("--chat", "-j", json.dumps(SCHEMA), "-n", "2", prompt=()).err.count("warning: The answer is unf") == 2


def test_a_logits_processor_may_be_in_a_module(run, tmp_path):
    (tmp_path / "own_processors.py").write_text(PROCESSORS)
    out, err = run("--logits-processor", "own_processors:lines", "-n", "2")
    assert out == "ab\n" and err.count("called") == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stop", ""], "--stop is empty"),
        (["--draft", "grammar"], "Add --json-schema or --regex"),
        (["-j", "{}", "--regex", "a"], "only one of"),
        (["-j", "{type: object}"], "line 1 column 2"),
        (["-j", '{"const": NaN}'], "it has NaN"),
        (["-j", ""], "not valid JSON"),
        (["-j", "absent.json"], "Cannot read absent.json"),
        (["-j", "mine.py"], "mine.py is not valid JSON"),
        (["-j", '{"name": "Ann"}'], "no JSON schema"),
        (["-j", '{"type": "text"}'], "cannot follow this json_schema"),
        (["--regex", "("], "cannot follow this regex"),
        (["--logits-processor", "mine.py"], "a colon and a function's name"),
        (["--logits-processor", "mine.py:absent"], "no function absent"),
        (["--logits-processor", "absent.py:f"], "Cannot read absent.py"),
        (["--logits-processor", "absent:f"], "cannot load absent: ModuleNotFoundError"),
        (["--logits-processor", "mine.py:broken"], "failed in mine.py, line 18: ZeroDivisionError"),
        (["--prompt-cache", "mine.py"], "name another file"),
    ],
)
def test_a_mistake_is_one_message(run, flags, cause):
    out, err = run(*flags, status=1)
    assert not out and err.startswith("error: ") and cause in err


@pytest.mark.parametrize("more", [[], ["--chat", "-p", "And then?"]])
def test_a_prompt_cache_spares_the_second_run_its_prefill(run, more):
    first, second = (run("--prompt-cache", "p.cache", *more, prompt=("-p", "Once upon a time")) for _ in range(2))
    assert first.out == second.out
    assert "prompt cache: 0 of" in first.err and "prefill: 1 tokens" in second.err
