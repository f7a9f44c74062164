"""Hugging Face's real client, in a fresh process each time, against a loopback server."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from tests.hf_models import save_random_model
from tests.sources.hub_server import GATED_REASON, TOKEN, serving
from tests.support import edit_json, python, rewrite, write_parts

LOAD = """
import sys, workbench as wb
try:
    print(wb.load(sys.argv[1]).path)
except wb.WorkbenchError as error:
    print("refused:", error)
"""


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub") as server:

        def repo(name, files=()):
            (folder := server.root / name).mkdir(parents=True)
            for target, source in dict(files).items():
                shutil.copy(source, folder / target)
            return folder

        def run(*arguments, **more):
            folders = {
                "HF_HOME": tmp_path / "home",
                "HF_HUB_CACHE": tmp_path / "hf",
                "WORKBENCH_CACHE": tmp_path / "wb",
            }
            endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
            return python(*arguments, **folders | endpoint | {"HF_TOKEN": "", "HF_HUB_OFFLINE": 0} | more)

        server.repo, server.run = repo, run
        server.load = lambda source, **more: run("-c", LOAD, source, **more).stdout.strip()
        yield server


@pytest.fixture
def quants(hub, odd_file):
    names = ("odd-BF16.gguf", "odd.f16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-f16.gguf")
    write_parts(odd_file, hub.repo("owner/repo", dict.fromkeys(names, odd_file)) / "odd-F32.gguf")


@pytest.mark.parametrize(
    ("wanted", "first", "count"),
    [("F16", "odd.f16.gguf", 1), ("a-Q8_0.gguf", "a-Q8_0.gguf", 1), ("f32", "odd-F32-00001-of-00003.gguf", 3)],
)
def test_a_file_by_name_or_type_is_fetched_once(hub, quants, wanted, first, count):
    assert Path(path := hub.load(f"owner/repo:{wanted}")).name == first
    shutil.rmtree(hub.root)
    assert hub.load(f"owner/repo:{wanted}") == path
    assert len(hub.downloads) == count


@pytest.mark.parametrize(
    ("wanted", "listed"), [("Q8_0", "files: a-Q8_0.gguf, b-Q8_0.gguf."), ("Q2_K", "odd-BF16.gguf")]
)
def test_an_unclear_name_lists_the_files(hub, quants, wanted, listed):
    assert listed in hub.load(f"owner/repo:{wanted}") and not hub.downloads


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("m-Q2_K m-Q8_0 m-q4_k_m", "m-q4_k_m"),
        ("m-Q2_K m-Q8_0 mmproj-Q4_K_M", "m-Q8_0"),
        ("imatrix x-Q5_0 y-Q6_K", "x-Q5_0"),
    ],
)
def test_a_bare_gguf_repository_takes_llama_cpps_default(hub, odd_file, names, chosen):
    hub.repo("owner/repo", {f"{name}.gguf": odd_file for name in [*names.split()]} | {"config.json": odd_file})
    assert Path(path := hub.load("owner/repo")).stem == chosen
    assert hub.load("owner/repo", HF_HUB_OFFLINE=1) == path
    assert hub.downloads == [f"{chosen}.gguf"]


def test_bench_takes_llama_benchs_flags_for_the_hub(hub, quants):
    flags = ["-hf", "owner/repo", "-hff", "b-Q8_0.gguf", "-d", "1000000000"]  # refused once it has the model
    assert "context" in hub.run("-m", "workbench", "bench", *flags, check=False).stderr
    assert hub.downloads == ["b-Q8_0.gguf"]


def test_a_damaged_download_is_fetched_again(hub, quants, odd_file):
    os.truncate(path := hub.load("owner/repo:F16"), 1000)
    assert Path(hub.load("owner/repo:F16")).read_bytes() == odd_file.read_bytes() and path.endswith(".gguf")


@pytest.mark.parametrize("source", ["owner/typo", "owner/typo:Q8_0"])
def test_a_mistyped_repository_says_so(hub, source):
    assert "owner/typo was not found on Hugging Face" in (said := hub.load(source)) and "spelling" in said


@pytest.mark.parametrize("source", ["gated/repo", "gated/repo:F16"])
def test_a_gated_repository_says_how_to_log_in(hub, odd_file, source):
    save_random_model(hub.repo("gated/repo", {"m-F16.gguf": odd_file}))
    said = hub.load(source)
    assert all(words in said for words in ("is gated", "hf auth login", "HF_TOKEN", GATED_REASON))
    assert Path(hub.load(source, HF_TOKEN=TOKEN)).is_file()


def test_a_folder_is_fetched_without_what_it_does_not_need(hub, odd_file):
    folder = hub.repo("owner/repo", dict.fromkeys(["consolidated.safetensors", "m-Q4_K_M.gguf"], odd_file))
    save_random_model(folder, shard="100kB")
    assert Path(hub.load("owner/repo")).name == "owner--repo-f16.gguf"
    assert set(hub.downloads) == {file.name for file in folder.iterdir()} - {
        "consolidated.safetensors",
        "m-Q4_K_M.gguf",
    }
    hub.run("-c", "import workbench as wb; wb.load('owner/repo', 'q8_0')", HF_HUB_OFFLINE=1)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ("config.json", {"model_type": "mamba"}, "which has recurrent layers"),
        ("config.json", {"num_hidden_layers": 4000, "intermediate_size": 10**7}, "for its weights, and this machine"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "known pre-tokenizer"),
    ],
)
def test_a_folder_that_cannot_run_is_refused_before_its_weights(hub, file, change, cause):
    save_random_model(folder := hub.repo("owner/repo"))
    edit_json(folder / file, **change)
    assert cause in hub.load("owner/repo")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("keys", "size", "cause"),
    [
        ({}, 10**15, "needs 1,000,000.0 GB for its weights"),
        ({"general.architecture": "bert"}, None, "architecture 'bert'"),
        ({"general.architecture": "lfm2"}, None, "LFM2 model ('lfm2'), which has recurrent layers"),
        ({"general.architecture": "qwen35moe"}, 10**15, "Qwen3.5 model"),
        ({"llama.block_count": 4000, "llama.feed_forward_length": 10**7}, None, "for its weights, and this machine"),
    ],
)
def test_a_gguf_file_that_cannot_run_is_refused_before_it_is_fetched(hub, odd_file, keys, size, cause):
    rewrite(odd_file, hub.repo("owner/repo") / "m-Q4_0.gguf", keys)
    hub.claimed_sizes |= {"m-Q4_0.gguf": size} if size else {}
    assert cause in hub.load("owner/repo:Q4_0") and not hub.downloads


def test_a_hybrid_is_refused_on_its_config_alone(hub):
    save_random_model(folder := hub.repo("owner/repo"))
    edit_json(folder / "config.json", model_type="qwen3_5")
    assert "Qwen3.5 model ('qwen3_5'), which has recurrent layers" in hub.load("owner/repo")
    assert hub.downloads == ["config.json"]


def test_what_an_earlier_release_converted_is_converted_again_or_used_aloud(hub, tmp_path):
    save_random_model(hub.repo("owner/repo"))
    released = Path(__file__).parents[1] / "stored/e5f113d/models/converted.gguf"
    (tmp_path / "wb/models").mkdir(parents=True)
    cached = Path(shutil.copy(released, tmp_path / "wb/models/owner--repo-f16.gguf"))
    offline = hub.run("-c", LOAD, "owner/repo", HF_HUB_OFFLINE=1)
    assert offline.stdout.strip() == str(cached) and "converted by an earlier release" in offline.stderr
    assert cached.read_bytes() == released.read_bytes()
    assert hub.load("owner/repo") == str(cached) and b"workbench.tokenizer.pipeline" in cached.read_bytes()


def test_a_conversion_from_an_incomplete_cache_is_not_taken_for_current(hub, tmp_path):
    save_random_model(folder := hub.repo("owner/repo"))
    edit_json(folder / "generation_config.json", eos_token_id=[1, 77])
    os.remove(hub.load("owner/repo"))
    next(tmp_path.glob("hf/*/snapshots/*/generation_config.json")).unlink()  # the first release did not fetch it
    ends = "import workbench as wb; print(sorted(wb.load_tokenizer('owner/repo').end_tokens))"
    offline = hub.run("-c", ends, HF_HUB_OFFLINE=1)
    assert offline.stdout == "[1]\n" and "without its generation_config.json" in offline.stderr
    assert hub.run("-c", ends).stdout == "[1, 77]\n"


def test_a_hub_that_never_answers_does_not_hold_up_a_cached_model(hub, odd_file):
    hub.repo("owner/repo", {"m-Q4_K_M.gguf": odd_file})
    path = hub.load("owner/repo")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert hub.load("owner/repo", HF_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}") == path
