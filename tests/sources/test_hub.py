"""Hugging Face's real client against a loopback server."""

import os
import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import workbench as wb
from tests.sources.folders import save_llama
from tests.sources.hub_server import GATED_REASON, TOKEN, serving
from tests.support import ROOT, edit_json, python, rewrite, write_parts
from workbench.cli import main
from workbench.sources import hub as our_hub
from workbench.sources.gguf_choice import matching_models
from workbench.sources.loader import PEEK_BYTES
from workbench.sources.outline import outline


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, with this process's client pointed at it. The client reads its settings once, so they are patched."""

    def point_at(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )

    def repo(name, files=()):
        (folder := server.root / name).mkdir(parents=True)
        for target, source in dict(files).items():
            shutil.copy(source, folder / target)
        return folder

    for name, value in {"NO_PROXY": "127.0.0.1", "HF_TOKEN": "", "WORKBENCH_CACHE": tmp_path / "wb"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    with serving(tmp_path / "hub") as server:
        server.repo, server.point_at = repo, point_at
        server.offline = lambda is_offline=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        server.offline(False)
        point_at(server.server_port)
        yield server


@pytest.fixture
def quants(hub, odd_file):
    names = ("odd-BF16.gguf", "odd.f16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-f16.gguf", "m-Q4_K_M-imat.gguf")
    write_parts(odd_file, hub.repo("owner/repo", dict.fromkeys(names, odd_file)) / "odd-F32.gguf")


def refusal(*arguments):
    with pytest.raises(wb.WorkbenchError) as raised:
        wb.load(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("names", "wanted", "chosen"),
    [
        ("M-BF16 M-Q4_K_M-imat M-Q8_0-imat", "Q4_K_M", "M-Q4_K_M-imat"),
        ("M-BF16 M-Q4_K_M-imat M-Q8_0-imat", None, "M-Q4_K_M-imat"),
        ("M-Q4_K_M-imat M-Q4_K_M", "q4_k_m", "M-Q4_K_M"),
        ("M.Q4_K_M.v2 M.Q4_K_S.v2", "Q4_K_M", "M.Q4_K_M.v2"),
        ("Q8_0-M sub/Q4_0-M", "Q4_0", "sub/Q4_0-M"),
        ("M-BF16-x M-F16-x", "F16", "M-F16-x"),
        ("M-IQ4_0 M-Q4_0_4_4 M-Q4_0-imatrix", "Q4_0", ""),
        ("m-Q2_K m-Q8_0 m-q4_k_m", None, "m-q4_k_m"),
        ("m-Q2_K m-Q8_0 mmproj-Q4_K_M", None, "m-Q8_0"),
        ("imatrix x-Q5_0 y-Q6_K", None, "x-Q5_0"),
        ("M-BF16 M-F16 M-F32 M-Q5_K_M M-Q6_K", None, "M-Q5_K_M"),
        ("M-BF16 mmproj-Q8_0", None, "M-BF16"),
    ],
)
def test_the_file_that_a_name_stands_for(names, wanted, chosen):
    found = matching_models([f"{name}.gguf" for name in names.split()], wanted)
    assert found == [[f"{name}.gguf"] for name in chosen.split()]


@pytest.mark.parametrize(
    ("wanted", "first", "count"),
    [
        ("F16", "odd.f16.gguf", 1),
        ("a-Q8_0.gguf", "a-Q8_0.gguf", 1),
        ("Q4_K_M", "m-Q4_K_M-imat.gguf", 1),
        ("f32", "odd-F32-00001-of-00003.gguf", 3),
    ],
)
def test_a_file_by_name_or_type_is_fetched_once(hub, quants, wanted, first, count):
    assert (path := wb.load(f"owner/repo:{wanted}").path).name == first
    assert len(hub.downloads) == count and hub.peeked <= PEEK_BYTES
    hub.requests.clear()
    assert wb.load(f"owner/repo:{wanted}").path == path and not hub.requests


def test_a_file_of_an_older_commit_still_needs_no_network(hub, quants):
    older = wb.load("owner/repo:F16").path
    hub.commit = "2" * 40
    newer = wb.load("owner/repo:BF16").path
    hub.offline()
    assert older.parent != newer.parent
    assert [wb.load(f"owner/repo:{wanted}").path for wanted in ("F16", "BF16")] == [older, newer]


@pytest.mark.parametrize(
    ("wanted", "listed"), [("Q8_0", "files: a-Q8_0.gguf, b-Q8_0.gguf."), ("Q2_K", "odd-BF16.gguf")]
)
def test_an_unclear_name_lists_the_files(hub, quants, wanted, listed):
    assert listed in refusal(f"owner/repo:{wanted}") and not hub.downloads


def test_the_tokenizer_of_a_bare_name_comes_from_the_default_file(hub, quants):
    wb.load_tokenizer("owner/repo")
    assert hub.downloads == ["m-Q4_K_M-imat.gguf"]


def test_a_bare_name_takes_the_default_whatever_was_fetched_before(hub, quants):
    wb.load("owner/repo:BF16")
    assert (path := wb.load("owner/repo").path).name == "m-Q4_K_M-imat.gguf"
    hub.offline()
    assert wb.load("owner/repo").path == path


def test_a_type_that_only_llama_cpp_makes_chooses_among_gguf_files(hub, odd_file):
    k_quant = wb.load("synth:tiny", "q5_k_m").path
    hub.repo("owner/repo", {"m-Q4_K_M.gguf": odd_file, "m-Q5_K_M.gguf": k_quant})
    assert wb.load("owner/repo", "q5_k_m").weight_type == "q5_k_m"
    save_llama(hub.repo("owner/folder"))
    assert "owner/repo:Q5_K_M" in refusal("owner/folder", "q5_k_m") and hub.downloads == ["m-Q5_K_M.gguf"]


def test_an_estimate_reads_only_headers(hub, quants, odd_file):
    assert outline("owner/repo:F32").sizes() == outline(odd_file).sizes() and not hub.downloads


def test_bench_takes_llama_benchs_flags_for_the_hub(hub, quants, capsys):
    assert main(["bench", "-hf", "owner/repo", "-hff", "b-Q8_0.gguf", "--type", "q4_0"]) == 1
    assert "b-Q8_0.gguf holds f32 weights" in capsys.readouterr().err and hub.downloads == ["b-Q8_0.gguf"]


def test_a_damaged_download_is_fetched_again(hub, quants, odd_file):
    os.truncate(wb.load("owner/repo:F16").path, 1000)
    assert wb.load("owner/repo:F16").path.read_bytes() == odd_file.read_bytes()


@pytest.mark.parametrize("source", ["owner/typo", "owner/typo:Q8_0"])
def test_a_mistyped_repository_says_so(hub, source):
    assert "owner/typo was not found on Hugging Face" in (said := refusal(source)) and "spelling" in said


def test_offline_without_a_cached_model_says_how_to_name_a_file(hub, capsys):
    hub.offline()
    assert main(["generate", "-p", "Hi"]) == 1
    assert "-m model.gguf" in capsys.readouterr().err and not hub.requests


@pytest.mark.parametrize("source", ["gated/repo", "gated/repo:F16"])
def test_a_gated_repository_says_how_to_log_in(hub, odd_file, monkeypatch, source):
    save_llama(hub.repo("gated/repo", {"m-F16.gguf": odd_file}))
    said = refusal(source)
    assert all(words in said for words in ("is gated", "hf auth login", "HF_TOKEN", GATED_REASON))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert wb.load(source).path.is_file()


def test_a_folder_is_fetched_without_what_it_does_not_need(hub, odd_file):
    needless = ["consolidated.safetensors", "m-Q4_K_M.gguf"]
    folder = save_llama(hub.repo("owner/repo", dict.fromkeys(needless, odd_file)), shards=3)
    assert wb.load("owner/repo").path.name == "owner--repo-f16.gguf"
    assert set(hub.downloads) == {file.name for file in folder.iterdir()} - set(needless)
    hub.offline()
    assert wb.load("owner/repo", "q8_0").weight_type == "q8_0"


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("config.json", {"num_hidden_layers": 4000, "intermediate_size": 10**7}, "for its weights, and this machine"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("hadamard_packing.json", {"kind": "hadamard-weight-fold"}, "rotated basis"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "known pre-tokenizer"),
    ],
)
def test_a_folder_that_cannot_run_is_refused_before_its_weights(hub, file, change, cause):
    edit_json(save_llama(hub.repo("owner/repo")) / file, **change)
    assert cause in refusal("owner/repo")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("keys", "size", "cause"),
    [
        ({}, 10**15, "needs 1,000,000.0 GB for its weights"),
        ({"general.architecture": "bert"}, None, "architecture 'bert'"),
        ({"general.architecture": "lfm3"}, None, "LFM3 model ('lfm3'), a family with recurrent layers"),
        ({"general.architecture": "qwen3next"}, 10**15, "Qwen3-Next model"),
        ({"llama.block_count": 4000, "llama.feed_forward_length": 10**7}, None, "for its weights, and this machine"),
    ],
)
def test_a_gguf_file_that_cannot_run_is_refused_before_it_is_fetched(hub, odd_file, keys, size, cause):
    rewrite(odd_file, hub.repo("owner/repo") / "m-Q4_0.gguf", keys)
    hub.claimed_sizes |= {"m-Q4_0.gguf": size} if size else {}
    assert cause in refusal("owner/repo:Q4_0") and not hub.downloads


def test_a_hybrid_is_refused_on_its_config_alone(hub):
    save_llama(hub.repo("owner/repo"), model_type="qwen3_next")
    assert "Qwen3-Next model ('qwen3_next'), a family with recurrent layers" in refusal("owner/repo")
    assert hub.downloads == ["config.json"]


def test_what_an_earlier_release_converted_is_converted_again_or_used_with_a_warning(hub, tmp_path):
    save_llama(hub.repo("owner/repo"))
    released = ROOT / "tests/stored/e5f113d/models/converted.gguf"
    (tmp_path / "wb/models").mkdir(parents=True)
    cached = Path(shutil.copy(released, tmp_path / "wb/models/owner--repo-f16.gguf"))
    hub.offline()
    with pytest.warns(UserWarning, match="converted by an earlier release"):
        assert wb.load("owner/repo").path == cached and cached.read_bytes() == released.read_bytes()
    hub.offline(False)
    assert wb.load("owner/repo").path == cached and b"workbench.tokenizer.pipeline" in cached.read_bytes()


def test_a_partial_download_is_not_converted(hub, tmp_path):
    edit_json(save_llama(hub.repo("owner/repo")) / "generation_config.json", eos_token_id=[1, 77])
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/repo", name)
    hub.offline()
    assert "lacks generation_config.json" in refusal("owner/repo") and not list(tmp_path.glob("wb/models/*.gguf"))
    hub.offline(False)
    assert wb.load_tokenizer("owner/repo").end_tokens == {1, 77}


def test_a_repository_without_a_generation_config_converts_offline_too(hub):
    (save_llama(hub.repo("owner/repo"), eos_token_id=[1, 78]) / "generation_config.json").unlink()
    assert wb.load_tokenizer("owner/repo").end_tokens == {1, 78}
    hub.offline()
    assert wb.load("owner/repo", "q8_0").tokenizer.end_tokens == {1, 78}


def test_a_hub_that_never_answers_does_not_hold_up_a_cached_model(hub, odd_file, monkeypatch):
    hub.repo("owner/repo", {"m-Q4_K_M.gguf": odd_file})
    path = wb.load("owner/repo").path
    monkeypatch.setattr(our_hub, "SECONDS_WITH_A_COPY", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.point_at(silent.getsockname()[1])
        assert wb.load("owner/repo").path == path


@pytest.mark.slow
def test_the_command_follows_the_clients_own_variables(hub, tmp_path):
    save_llama(hub.repo("owner/repo"))
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hf"}
    python("-m", "workbench", "convert", "owner/repo", "-o", tmp_path / "m.gguf", HF_HUB_OFFLINE=0, **settings)
    assert wb.load(tmp_path / "m.gguf").name == "repo"


def test_a_type_takes_the_repositorys_file_of_that_type_and_a_conversion_says_its_source(hub):
    files = {f"m-{name.upper()}.gguf": wb.load("synth:tiny", name).path for name in ("q4_k_m", "q8_0")}
    hub.repo("owner/repo", files)
    real, converted = wb.load("owner/repo", "q8_0"), wb.load("owner/repo", "f16")
    assert (real.path.name, converted.path.name) == ("m-Q8_0.gguf", "m-Q4_K_M.gguf")
    assert converted.name.endswith("(from Q4_K_M)") and "from" not in real.name
