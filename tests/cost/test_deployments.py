"""Estimates for vLLM and its like: exact memory, the fit to published runs, and sizing."""

import json
from dataclasses import replace

import pytest

import workbench as wb
from tests.support import CONFIGS
from workbench import lab
from workbench.cli import main
from workbench.cost import published_servers
from workbench.cost.devices import table
from workbench.cost.published_errors import run_errors
from workbench.cost.subject import served_shapes, subject
from workbench.cost.tensor_parallel import server_efficiency
from workbench.traffic.steady_state import judge

SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 100,
    "max_position_embeddings": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
DEEPSEEK = {
    **SMALL,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
}
QWEN = SMALL | {"num_experts": 8, "moe_intermediate_size": 32, "mlp_only_layers": [1], "decoder_sparse_step": 2}
FAMILIES = [
    DEEPSEEK,
    DEEPSEEK | {"model_type": "deepseek_v2", "q_lora_rank": None, "tie_word_embeddings": True},
    {key: value for key, value in DEEPSEEK.items() if "rank" not in key and "head_dim" not in key}
    | {"model_type": "glm4_moe", "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    SMALL | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 8, "sliding_window": 128},
    QWEN | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 48},
    QWEN | {"model_type": "qwen3_moe", "head_dim": 16},
]


@pytest.fixture
def config_file(tmp_path):
    def write(settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return tmp_path / "config.json"

    return write


def their_count(settings):
    """The parameters of transformers' model, of which only the part for text counts."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**settings | {"quantization_config": None}).get_text_config()
    with torch.device("meta"):
        return sum(own.numel() for own in transformers.AutoModelForCausalLM.from_config(config).parameters())


@pytest.mark.slow
@pytest.mark.parametrize("settings", FAMILIES, ids=lambda settings: settings["model_type"])
def test_a_family_that_the_engine_lacks_has_transformers_parameters(config_file, settings):
    for engine in ("llama.cpp", "vllm"):
        found = wb.estimate(config_file(settings), "h200", engine=engine)
        assert found.parameters == found.weight_bytes / 2 == their_count(settings)


@pytest.mark.slow
def test_real_configs_have_transformers_parameters_and_the_built_in_shapes_are_theirs():
    if not (files := sorted(CONFIGS.glob("*.json"))):
        pytest.skip("needs publishers' config.json files in WORKBENCH_CONFIGS")
    counts = [wb.estimate(file, "b200", engine="sglang", devices=8).parameters for file in files]
    assert counts == pytest.approx([their_count(json.loads(file.read_bytes())) for file in files], rel=1e-4)
    assert {subject(shape).blueprint.total_weights for shape in served_shapes()} <= set(counts)


EXPERTS = 3 * 8 * 3 * 32 * 64  # of DEEPSEEK
ATTENTION = 4 * (24 * 64 + 8 * 16 * 24 + 20 * 64 + 8 * 22 * 16 + 64 * 80)
OTHERS = 3 * 96 * 64 + 3 * 3 * 64 * 64  # its dense layer, and its shared experts
FLOATS = {"config_groups": {"0": {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}}}


@pytest.mark.parametrize(
    ("stated", "name", "bits", "quantised"),
    [
        ({"quant_method": "fp8"}, "fp8", 8, EXPERTS + ATTENTION + OTHERS),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["lm_head", "mlp.gate", "self_attn"]},
            "fp8",
            8,
            EXPERTS + OTHERS,
        ),
        ({"quant_method": "mxfp4"}, "mxfp4", 4.25, EXPERTS),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]},
            "fp4",
            4.5,
            EXPERTS + OTHERS,
        ),
        (
            {"quant_method": "compressed-tensors", "ignore": ["re:.*shared_experts.*", "re:.*layers.0.mlp"], **FLOATS},
            "fp4",
            4.5,
            EXPERTS + ATTENTION,
        ),
    ],
)
def test_a_quantization_config_sets_each_matrixs_bits(config_file, stated, name, bits, quantised):
    found = wb.estimate(config_file(DEEPSEEK | {"quantization_config": stated}), "b200", engine="trtllm")
    assert (found.weight_type, found.weight_bytes) == (name, 2 * found.parameters - quantised * (2 - bits / 8))


def test_the_cache_follows_windows_latents_and_the_split_of_heads():
    def caches(model, devices, **options):
        one, two = (
            wb.estimate(model, "b200", engine="vllm", context=1000, devices=devices, concurrency=n, **options)
            for n in (1, 2)
        )
        return one.cache_bytes, two.copied_bytes - one.copied_bytes

    llama = 1000 * 80 * 2 * 8 * 128 * 2
    assert caches("llama-3-70b", 8) == (llama, 0) and caches("llama-3-70b", 16) == (llama, llama)
    assert caches("llama-3-70b", 8, kv_type="fp8") == (llama / 2, 0)
    latent = 1000 * 61 * (512 + 64) * 2
    assert caches("deepseek-v3", 8) == (latent, 7 * latent)
    assert caches("gpt-oss-120b", 2) == (18 * (1000 + 128) * 2 * 8 * 64 * 2, 0)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"model_type": "jamba"}, {}, "model_type 'jamba', whose memory an estimate cannot count"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantised with awq"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, {}, "unusable value"),
        ({"index_topk": 2048}, {}, "cannot count index_topk"),
        ({"kv_lora_rank": "big"}, {}, "kv_lora_rank"),
        ({}, {"devices": 3}, "3 devices do not divide"),
        ({}, {"weight_type": "q4_k_m"}, "With vLLM, weight_type"),
        ({}, {"weight_type": "q4_k_m", "engine": "llama.cpp"}, "With llama.cpp, the weight_type"),
        ({}, {"weight_type": "fp8", "engine": "llama.cpp"}, "--engine vllm"),
        ({}, {"engine": "ollama"}, "engine"),
        ({}, {"context": 100, "prompt_tokens": 90, "answer_tokens": 20}, "prompt_tokens"),
    ],
)
def test_what_cannot_be_counted_is_refused_by_name(config_file, settings, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.estimate(config_file(DEEPSEEK | settings), "h200", **{"engine": "vllm"} | options)


@pytest.mark.slow
def test_the_stored_fit_is_current_and_predicts_models_that_it_has_not_seen():
    runs = published_servers.published_runs()
    fits = published_servers.fits(runs)
    assert fits[None] == pytest.approx(server_efficiency(), rel=0.01)
    lines = list(published_servers.held_out(runs, fits))
    stored = table("devices/servers-held-out")
    tpots = ([float(line["estimated_tpot_ms"]) for line in own] for own in (lines, stored))
    assert next(tpots) == pytest.approx(next(tpots), rel=0.02)
    for is_dense, most in ((True, 0.2), (False, 0.35)):
        assert run_errors([line for line in lines if ("llama" in line["shape"]) == is_dense])["decode"].median < most
    for run in runs[::200]:  # the fit is of the very figure that a reader gets
        sizes = {name: int(run.line[name]) for name in ("devices", "concurrency", "prompt_tokens", "answer_tokens")}
        found = wb.estimate(
            run.line["shape"], run.line["device"], run.line["precision"], engine=run.line["engine"], **sizes
        )
        assert found.tpot == pytest.approx(run.times(server_efficiency()).tpot)


def test_the_stated_error_is_that_of_similar_rows_and_has_a_direction():
    h100 = wb.estimate("llama-3-8b", "h100")
    assert all(error.factor > 1.3 and "H100" in error.about for error in h100.errors.values())
    for model, device, is_dense in (("llama-3-70b", "h100", True), ("qwen3-30b-a3b", "h200", False)):
        about = wb.estimate(model, device, "fp8", engine="vllm", devices=2, concurrency=8).errors["decode"].about
        assert ("llama" in about) == is_dense


def test_tpot_with_arrivals_is_what_the_simulator_gives_at_that_concurrency():
    sizes = {"prompt_tokens": 2000, "answer_tokens": 200}
    found = wb.estimate("llama-3-70b", "h100", "fp8", engine="vllm", devices=4, concurrency=16, **sizes)
    interval = 200 * found.tpot / 16
    report = lab.simulate(found, lab.Workload([lab.Call(n * interval, 2000, 200) for n in range(200)]))
    assert report.requests[150].tpot == pytest.approx(found.tpot, rel=0.05) and found.interruptions > 0.3 * found.tpot


@pytest.mark.slow
def test_the_fewest_replicas_hold_together_and_one_fewer_does_not():
    workload = lab.Workload.random(1200, 40, 2000, 24)
    targets = lab.Targets(ttft=1.0, tpot=0.08)
    sizing = lab.fewest_devices("llama-3-70b", "h100", workload, targets, "fp8")
    assert sizing.best.devices == min(layout.devices for layout in sizing.layouts)
    assert {bool(layout.decode_replicas) for layout in sizing.layouts} == {True, False}
    for split, replicas, decode in sizing.layouts:
        replica = sizing.estimates[split]
        whole = lab.simulate(
            replica, workload, machines=replicas + decode, decode_machines=decode, link=50, preempt=True
        )
        assert whole.meets(targets)
        if not decode:
            fewer = judge(lab.simulate(replica, workload.scaled(time=replicas - 1), preempt=True), targets)
            assert not fewer.meets or fewer.backlog_grows
    hopeless = lab.fewest_devices("llama-3-70b", "h100", workload.first(100), replace(targets, tpot=0.001), "fp8")
    assert hopeless.best is None and "Loosen a target" in repr(hopeless)


@pytest.mark.slow
def test_the_command_sizes_a_deployment(tmp_path, capsys):
    flags = ["load", "--simulate", "h200", "-m", "gpt-oss-120b", "--answer-tokens", "4", "-o", str(tmp_path)]
    assert main([*flags, "--size-for", "5"]) == 0
    assert "1 × NVIDIA H200 SXM serve gpt-oss-120b in mxfp4 at 5 requests a second" in capsys.readouterr().out
    assert set(wb.read_results(tmp_path, "all")["origin"]) == {"estimated"}
    assert main([*flags, "--engine", "vllm", "--devices", "2", "--rates", "5", "--requests", "200"]) == 0
    assert "on 2 × NVIDIA H200 SXM. In the" in capsys.readouterr().out
    assert main(["load", "--size-for", "5", "-o", str(tmp_path)]) == 1
    assert "--simulate h100" in capsys.readouterr().err


def test_targets_nvidias_own_file_and_gemmas_experts_count(config_file, tmp_path):
    def saved(settings):
        found = wb.estimate(config_file(settings), "h200", engine="vllm")
        return 2 * found.parameters - found.weight_bytes

    group = {"weights": {"type": "float", "num_bits": 8}, "targets": ["re:.*mlp.*"]}
    stated = {"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    assert saved(DEEPSEEK | {"quantization_config": stated, "text_config": None}) == EXPERTS + OTHERS
    gemma = SMALL | {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    gemma["hidden_size_per_layer_input"] = 0
    stated = {"quant_algo": "FP8", "ignore": ["model.language_model.layers.*.mlp*", "*self_attn*"]}
    assert saved(gemma | {"moe_intermediate_size": 32, "quantization_config": stated}) == 4 * 8 * 3 * 32 * 64
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8", "exclude_modules": null}}')
    assert saved(DEEPSEEK) == EXPERTS + ATTENTION + OTHERS


def test_sizing_refuses_an_option_that_it_chooses_itself():
    with pytest.raises(wb.WorkbenchError, match="search chooses"):
        lab.fewest_devices("llama-3-8b", "h100", lab.Workload.random(200), lab.Targets(ttft=1), machines=2)
