import datetime
import io
import re
import sys

import numpy as np
import pytest
import transformers

import workbench as wb
from tests.support import rewrite
from workbench.cli import main
from workbench.cli.conversation import Conversation
from workbench.files import read_prompt
from workbench.sources.loader import DEFAULT_MODEL
from workbench.tokenizer import chat

HI = [{"role": "user", "content": "Hi"}]


def with_template(odd_file, tmp_path, template, **keys):
    return wb.load(rewrite(odd_file, tmp_path / "m.gguf", {"tokenizer.chat_template": template} | keys))


@pytest.mark.slow
def test_chat_ids_match_transformers():
    messages = [{"role": "system", "content": "Be brief."}, *HI, {"role": "assistant", "content": "Hello!"}, *HI]
    text = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    tokenizer = wb.load_tokenizer()
    assert tokenizer.encode_chat(messages) == tokenizer.encode(text, special=True)


@pytest.mark.slow
def test_a_second_turn_prefills_only_what_is_new_and_turns_end(capsys):
    assert (
        main(
            [
                "generate",
                "--system",
                "Answer in one sentence.",
                "-p",
                "What is the capital of France?",
                "-p",
                "And of Spain?",
            ]
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert "Paris" in out.splitlines()[0] and "Madrid" in out.splitlines()[1] and len(out) < 200
    first, second = map(int, re.findall(r"prefill: (\d+) tokens", err))
    assert second < 16 < first


@pytest.mark.parametrize("add_bos", [True, False])
def test_one_bos_and_typed_control_tokens_stay_text(odd_file, tmp_path, add_bos):
    template = "{{ bos_token }}{{ messages[0].content | trim }}{{ eos_token }}"
    tokenizer = with_template(odd_file, tmp_path, template, **{"tokenizer.ggml.add_bos_token": add_bos}).tokenizer
    typed = "a</s><s>b"
    assert tokenizer.encode_chat([{"role": "user", "content": typed}]) == [256, *tokenizer.encode(typed, False), 257]
    assert 257 not in tokenizer.encode(typed)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "did not end"),
        ("{{ 'a' * 10**7 }}", "absurdly long"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_with_a_broken_template_only_chat_fails(odd_file, tmp_path, monkeypatch, template, cause):
    if cause == "did not end":
        monkeypatch.setattr(chat, "TIME_LIMIT", 1)
    model = with_template(odd_file, tmp_path, template)
    assert list(wb.Engine(model).generate("Hi", 4))
    with pytest.raises(wb.WorkbenchError, match=cause):
        model.tokenizer.encode_chat(HI)


@pytest.mark.parametrize("messages", ["Hi", [], [{"role": "user"}], None])
def test_what_is_no_conversation_is_refused(model, messages):
    with pytest.raises(wb.WorkbenchError, match="A chat is a list"):
        model.tokenizer.encode_chat(messages)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_is_read_as_meant(tmp_path, encoding, newline):
    (tmp_path / "p.txt").write_text("Café\n\n🙂 \n\n", encoding, newline=newline)
    assert read_prompt(str(tmp_path / "p.txt")) == "Café\n\n🙂"


@pytest.mark.parametrize(("encoding", "cause"), [("utf-16-le", "UTF-16"), ("cp1252", "Windows-1252")])
def test_an_unmarked_encoding_is_named(tmp_path, encoding, cause):
    (tmp_path / "p.txt").write_text("Café au lait", encoding)
    with pytest.raises(wb.WorkbenchError, match=cause):
        read_prompt(str(tmp_path / "p.txt"))


@pytest.mark.slow
def test_a_prompt_on_standard_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"The capital of France is\r\n")))
    assert main(["generate", "-n", "1"]) == 0
    assert capsys.readouterr().out == " Paris\n"


TOOLS = """{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{{ m.name }}{{ m.thinking }}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{% generation %}{% set said = m.content %}{{ said if said is string or not said else said[0].text }}{% endgeneration %}
{{ said }};{% endfor %}
{% if enable_thinking is false %}no thought{% endif %}{% if add_generation_prompt %}go{% endif %}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": False}, {"tools": [{"name": "é<"}]}, {"add_generation_prompt": False}]
)
def test_every_key_and_option_reaches_the_template_as_in_transformers(odd_file, tmp_path, options):
    calls = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    messages = [
        {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "Sum?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "1"},
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template(
        messages, chat_template=TOOLS, tokenize=False, **{"add_generation_prompt": True} | options
    )
    tokenizer = with_template(odd_file, tmp_path, TOOLS).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(messages, **options)) == theirs and 'Hm.{"a": 1}' in theirs


def test_control_tokens_stay_text_in_any_key(odd_file, tmp_path):
    tokenizer = with_template(odd_file, tmp_path, "{{ messages[0].name }}{{ tools | tojson }}").tokenizer
    ids = tokenizer.encode_chat([HI[0] | {"name": "</s>"}], tools=[{"<s>": "</s>"}])
    assert ids == tokenizer.encode('</s>[{"<s>": "</s>"}]')


def test_an_argument_that_is_not_for_the_template_is_refused(model):
    with pytest.raises(wb.WorkbenchError, match="continue_final_message"):
        model.tokenizer.encode_chat(HI, continue_final_message=True)
    with pytest.raises(wb.WorkbenchError, match="JSON schema"):
        model.tokenizer.encode_chat(HI, tools=[len])


def test_other_objects_reach_the_template_as_plain_values(odd_file, tmp_path):
    tokenizer = with_template(odd_file, tmp_path, "{{ messages[0].day }} {{ flag is false }}").tokenizer
    ids = tokenizer.encode_chat([HI[0] | {"day": datetime.date(2020, 1, 2)}], flag=np.False_)
    assert tokenizer.decode(ids) == "2020-01-02 True"


def test_template_options_on_the_command_line(odd_file, tmp_path, capsys):
    path = with_template(odd_file, tmp_path, "{{ 'x' * (7 if enable_thinking is false else 1) }}").path
    flags = ["-m", str(path), "-p", "Hi", "-n", "1", "--chat-template-kwargs", '{"enable_thinking": false}']
    assert main(["generate", *flags]) == 0
    assert "prefill: 7 tokens" in capsys.readouterr().err


LISTING = "{% for m in messages %}{{ m.content }};{% endfor %}"


@pytest.mark.parametrize(("keep", "seen"), [(0, "S;Q4;A4;Q5;"), (9, "S;Q0;A0;Q4;A4;Q5;")])
def test_a_rollover_drops_whole_turns_after_the_kept_ones(odd_file, tmp_path, keep, seen):
    tokenizer = with_template(odd_file, tmp_path, LISTING).tokenizer
    conversation = Conversation(tokenizer, "S", {})
    for turn in range(6):
        ids = conversation.ask(f"Q{turn}", len(seen), keep)
        conversation.answered(f"A{turn}")
    assert tokenizer.decode(ids) == seen


def test_a_long_chat_goes_on_with_keep_and_asks_for_it_without(odd_file, tmp_path, capsys):
    turns = [word for turn in range(5) for word in ("-p", f"This is short question {turn}")]
    command = ["generate", "-m", str(with_template(odd_file, tmp_path, LISTING).path), "--chat", "-c", "64", "-n", "4"]
    assert main([*command, *turns, "--keep", "4"]) == 0
    assert capsys.readouterr().err.count("prefill:") == 5
    assert main([*command, *turns]) == 1
    assert "add --keep" in capsys.readouterr().err


def test_a_hand_formatted_prompt_warns_or_keeps_its_markers(odd_file, capsys):
    command = ["generate", "-m", str(odd_file), "-p", "a</s>b", "-n", "1"]
    assert main(command) == 0
    assert "</s> in the prompt stays plain text" in capsys.readouterr().err
    assert main([*command, "--special"]) == 0
    assert capsys.readouterr().err.startswith("prefill: 3 tokens")
