import pytest

import workbench as wb
from tests.hf_models import save_random_model
from tests.support import python
from workbench.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["naive", "split", "batched"])
def test_generate_puts_text_on_stdout_and_timings_on_stderr(capsys, mode):
    assert main(["generate", "-p", "The capital of France is", "-n", "2", "--prefill", mode, "-b", "2"]) == 0
    out, err = capsys.readouterr()
    assert out == " Paris.\n"
    assert "prefill: 5 tokens" in err and "decode: 1 tokens" in err


@pytest.mark.slow
def test_an_ascii_console_gets_replacements_not_a_traceback():
    done = python("-m", "workbench", "sweep", "0", "--grid", "model=café.gguf", "--dry-run", PYTHONIOENCODING="ascii")
    assert "caf?.gguf" in done.stdout


def test_synth_convert_and_info(tmp_path, capsys):
    save_random_model(tmp_path / "hf")
    for index, command in enumerate([["synth", "tiny"], ["convert", str(tmp_path / "hf")]]):
        path = str(tmp_path / f"{index}.gguf")
        assert main([*command, "--type", "Q8_0", "-o", path]) == 0
        assert wb.load(path).weight_type == "q8_0"
        assert main(["info", path]) == 0
        assert "2 layers, width 64" in capsys.readouterr().out


@pytest.mark.slow
def test_after_prepare_nothing_needs_the_network_or_the_compiler(tmp_path):
    python("-m", "workbench", "prepare")
    for weight_type, kv_type in [("f16", "f16"), ("q8_0", "f16"), ("q4_0", "q8_0")]:
        command = ["-m", "workbench", "generate", "-p", "Hi", "-n", "2", "--type", weight_type, "--kv-type", kv_type]
        done = python(*command, HF_HUB_OFFLINE=1, HF_HOME=tmp_path, NUMBA_DEBUG_CACHE=1)
        assert "data saved" not in done.stdout and "Fetching" not in done.stderr and "Compiling" not in done.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("generate -m absent.gguf -p a", "Cannot open absent.gguf"),
        ("generate -m synth:tiny -p a --temp -1", "temperature"),
        ("generate -m synth:tiny -p a -b 0", "batch_size"),
        ("synth tiny -o tests", "tests is a folder"),
        ("convert README.md -o x.gguf", "neither a folder"),
    ],
)
def test_an_error_is_one_message(capsys, command, cause):
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert not out and err.splitlines()[-1].startswith("error: ") and cause in err
