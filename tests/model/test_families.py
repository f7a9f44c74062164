"""Each family, as a tiny random model, against transformers and against llama.cpp on the same GGUF."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from tests.hf_models import hf_logits, save_random_model
from tests.support import all_logits, llama_cpp_logits, rewrite, tokens, write
from workbench.bench.hf_model import hf_model
from workbench.model.family import FAMILIES
from workbench.model.tensors import Type
from workbench.sources.loader import convert

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:CUDA graphs need a GPU", "ignore:A mixture of experts runs without"),
]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def long_rope(original, pairs=8, **settings):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1.5, 9, pairs).tolist()}
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 2048}
    return {"model_type": "phi3", **lengths, **rope("longrope", **factors, **settings)}


GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0, "attention_multiplier": 0.1}
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 21,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    },
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
CASES = {
    "llama 2": {},
    "llama, odd sizes": {"hidden_size": 52, "intermediate_size": 75, "head_dim": 10, "num_key_value_heads": 1},
    "llama, biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 128, "num_key_value_heads": 4},
    "llama, biases, plain heads": {"attention_bias": True, "mlp_bias": True},
    "llama, linear": rope("linear", factor=4.0),
    "llama 3, tied, sharded": {"tie_word_embeddings": True, "shard": "100kB"}
    | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    "mistral": {"model_type": "mistral", "sliding_window": 70},
    "qwen2": {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen2, yarn": {"model_type": "qwen2", **rope("yarn", factor=4.0, original_max_position_embeddings=128)},
    "qwen3": {"model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    "phi3, window": {"model_type": "phi3", "sliding_window": 33},
    "phi3, long factors": long_rope(64),
    "phi3, short factors, partial": long_rope(512, pairs=6, partial_rotary_factor=0.75),
    "granite": {"model_type": "granite", "tie_word_embeddings": True, **GRANITE},
    "gemma 3": GEMMA,
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "granite moe": {"model_type": "granitemoe", "tie_word_embeddings": True, **GRANITE, **EXPERTS},
    "qwen3 moe": {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "norm_topk_prob": True, **EXPERTS},
}
IDS = tokens(150)
OLDEST_PEER = {"llama, biases": "0.3.17"}  # llama.cpp b6191 takes a bias of Q to be as wide as the model


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    built = {}

    def build(case):
        if case not in built:
            folder = tmp_path_factory.mktemp("hf")
            hf = save_random_model(folder, **CASES[case])
            convert(folder, Type.F32, folder / "m.gguf")
            built[case] = folder / "m.gguf", hf_logits(hf, IDS), hf
        return built[case]

    return build


def ids_for_llama_cpp(case):
    """It ignores windows, but for Gemma's."""
    return IDS if "gemma" in case else IDS[: CASES[case].get("sliding_window")]


def error(logits, expected):
    return np.abs(logits - expected).max() / np.ptp(expected)


def ours(path, weight_type=None, **options):
    return wb.Engine(wb.load(path, weight_type), context=512, device="cpu", **options)


each_case = pytest.mark.parametrize("case", CASES)


@each_case
@pytest.mark.parametrize("options", [{}, {"backend": "torch", "cuda_graphs": True}], ids=["numba", "torch"])
def test_logits_match_transformers_in_every_mode(build, case, options):
    path, expected, _ = build(case)
    engine = ours(path, **options)
    assert error(logits := all_logits(engine, IDS), expected) < 2e-3
    for mode in ("naive", "split", "batched"):
        engine.cache.seq_rm(0, 120, -1)
        assert error(engine.prefill(IDS[120:], mode, 7), logits[-1]) <= (1e-5 if options else 0)


@each_case
def test_logits_match_llama_cpp(build, case):
    path, _, _ = build(case)
    ids = ids_for_llama_cpp(case)
    is_mixture = wb.load(path).config.experts > 0  # there, a cache in float16 would tip near ties between experts
    options = {"type_k": Type.F32, "type_v": Type.F32} if is_mixture else {}
    theirs = llama_cpp_logits(path, ids, oldest=OLDEST_PEER.get(case, "0"), **options)
    assert error(all_logits(ours(path, kv_type="f32" if is_mixture else None), ids), theirs) < 2e-3


@each_case
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_shifting_everything_changes_nothing(build, case, backend):
    path, expected, _ = build(case)
    engine = ours(path, backend=backend)
    engine.prefill(IDS[:-1])
    engine.cache.seq_cp(0, 1, 0, -1)
    engine.cache.seq_add(1, 0, -1, 77)
    engine.cache.seq_keep(1)
    engine.cache.defrag()
    assert error(engine.decode(IDS[-1], 1), expected[-1]) < 2e-3


def with_the_routing_of(path, weight_type):
    """The reference's logits, with the experts that each row takes in that type. They must be nearly its best."""
    layers = iter(ours(path, weight_type).inspect(IDS).routing)

    def route(scores, count):
        own = np.where(next(layers) > 0, scores, -np.inf)
        assert np.allclose(np.sort(own)[:, -count:], np.sort(scores)[:, -count:], atol=0.1 * scores.std())
        return wb.Reference.softmax(own)

    return all_logits(ours(path, backend=wb.Reference(route=route)), IDS)


@each_case
def test_narrow_types_stay_close(build, case):
    path, expected, _ = build(case)
    # Random weights have near ties in attention, which rounding tips, so one row may err a few times the mean.
    # A row that is really wrong, such as its neighbour's, errs by 0.7.
    for weight_type, typical, worst_row in [("f16", 3e-3, 0.01), ("bf16", 3e-2, 0.04), ("q8_0", 6e-2, 0.2)]:
        if wb.load(path).config.experts:  # rounding also tips near ties between experts, which changes a row wholly
            expected = with_the_routing_of(path, weight_type)
        by_row = np.abs(all_logits(ours(path, weight_type), IDS) - expected).mean(axis=1) / expected.std()
        assert by_row.mean() < typical and by_row.max() < worst_row


@pytest.mark.parametrize("case", [case for case in CASES if "odd" not in case])
def test_q8_0_errs_about_as_much_as_llama_cpp(build, tmp_path, case):
    path, expected, _ = build(case)
    convert(path.parent, Type.Q8_0, narrow := tmp_path / "m.gguf")
    ids = ids_for_llama_cpp(case)
    both = all_logits(ours(narrow), ids), llama_cpp_logits(narrow, ids, oldest=OLDEST_PEER.get(case, "0"))
    typical = np.median if wb.load(path).config.experts else np.mean  # which rows get other experts is luck
    own, peer = (typical(np.abs(logits - expected[: len(ids)]).mean(axis=1)) for logits in both)
    assert own < 1.25 * peer


@each_case
def test_the_transformers_peer_is_the_same_model(build, case):
    path, expected, _ = build(case)
    assert error(hf_logits(hf_model(wb.load(path), 512), IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("mistral", "llama.attention.sliding_window"),
        ("gemma 3", "gemma3.attention.sliding_window"),
        ("gemma 3", "gemma3.rope.scaling.factor"),
        ("gemma 3", "gemma3.rope.freq_base"),
        ("granite moe", "granitemoe.residual_scale"),
        ("qwen2, yarn", "qwen2.rope.scaling.type"),
        ("phi3, long factors", "phi3.rope.scaling.attn_factor"),
        ("phi3, long factors", "phi3.rope.scaling.original_context_length"),
        *(
            ("granite", f"granite.{key}")
            for key in ("embedding_scale", "residual_scale", "logit_scale", "attention.scale")
        ),
    ],
)
def test_each_detail_is_large_enough_to_be_seen(build, tmp_path, case, key):
    path, expected, _ = build(case)
    assert error(all_logits(ours(rewrite(path, tmp_path / "m.gguf", {key: None})), IDS), expected) > 0.02


def unnormalised_route(scores, count):
    return np.where(wb.Reference.route(scores, count) > 0, wb.Reference.softmax(scores), 0)


@pytest.mark.parametrize(
    ("case", "config", "family", "functions"),
    [
        ("gemma 3", {"global_layers": ()}, {}, {}),
        ("gemma 3", {"global_window": 21}, {}, {}),
        ("gemma 3", {"window": 22}, {}, {}),
        ("gemma 3", {"local_rope_base": 500.0}, {}, {}),
        ("gemma 3", {}, {"gelu": False}, {}),
        ("gemma 3", {}, {"scales_embedding": False}, {}),
        ("smollm3", {}, {"no_rope_every": 0}, {}),
        ("smollm3", {}, {"no_rope_every": 5}, {}),
        ("mixtral", {"experts_used": 1}, {}, {}),
        ("qwen3 moe", {}, {}, {"route": unnormalised_route}),
    ],
)
def test_breaking_a_detail_is_seen(build, monkeypatch, case, config, family, functions):
    path, expected, _ = build(case)
    model = wb.load(path)
    monkeypatch.setitem(FAMILIES, model.config.architecture, replace(model.config.family, **family))
    model.config = replace(model.config, **config)  # a config describes its layers as it is made
    assert (
        error(all_logits(wb.Engine(model, wb.Reference(**functions) if functions else "numba"), IDS), expected) > 0.02
    )


@pytest.mark.parametrize("part", ["attn_post_norm", "ffn_post_norm"])
def test_each_of_gemmas_further_norms_is_seen(build, part):
    path, expected, _ = build("gemma 3")
    model = wb.load(path)
    model.weights.layers[3] = replace(model.weights.layers[3], **{part: None})
    assert error(all_logits(wb.Engine(model), IDS), expected) > 0.02


def test_max_model_len_chooses_the_long_factors(build):
    model = wb.load(build("phi3, short factors, partial")[0])
    model.config = replace(model.config, original_context=300)
    sizes = [(9, None), (300, None), (999, 300), (301, None), (9, 301)]
    engines = [wb.Engine(model, context=context, max_model_len=longest) for context, longest in sizes]
    logits = np.array([engine.prefill(IDS[:9]) for engine in engines])
    assert (logits[:3] == logits[0]).all() and (logits[3:] == logits[3]).all() and error(logits[3], logits[0]) > 0.02
    with pytest.raises(wb.WorkbenchError, match=r"other RoPE factors.*max_model_len=301"):
        engines[2].restore(engines[3].export())


PARTS = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
    "self_attn.qkv_proj": "attn_qkv", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm", "mlp.gate_up_proj": "ffn_up", "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down", "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm", "mlp.gate.": "ffn_gate_inp.",
    "block_sparse_moe.router": "ffn_gate_inp",
}  # fmt: skip
GEMMA_PARTS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
ARCHITECTURES = {"gemma3_text": "gemma3", "mixtral": "llama", "qwen3_moe": "qwen3moe"}


@pytest.mark.parametrize("case", ["llama 2", "qwen2", "qwen3", "phi3, window", *list(CASES)[-6:]])
def test_a_file_written_without_our_converter(build, tmp_path, case):
    _, expected, hf = build(case)
    config, size = hf.config, CASES[case].get("head_dim", 16)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", ARCHITECTURES.get(config.model_type, config.model_type))
    (
        writer.add_block_count(config.num_hidden_layers),
        writer.add_embedding_length(64),
        writer.add_feed_forward_length(96),
    )
    writer.add_head_count(4), writer.add_head_count_kv(config.num_key_value_heads), writer.add_context_length(512)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama"), writer.add_token_list([f"t{token}" for token in range(523)])
    if size != 16:
        writer.add_key_length(size), writer.add_value_length(size)
    if case == "phi3, window":
        writer.add_sliding_window(33)
    if case in ("smollm3", "mixtral"):
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if case == "gemma 3":
        writer.add_sliding_window(21), writer.add_rope_freq_base(500.0)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR), writer.add_rope_scaling_factor(8.0)
    if "moe" in case or case == "mixtral":  # Qwen's leaves the experts' width to be worked out
        writer.add_expert_count(config.num_local_experts), writer.add_expert_used_count(config.num_experts_per_tok)
    if "granite" in case:
        writer.add_embedding_scale(3.0), writer.add_residual_scale(0.4)
        writer.add_logit_scale(2.0), writer.add_attention_scale(0.1)
    for name, parameter in hf.named_parameters():
        values = parameter.detach().numpy()
        if not re.match("qwen|phi|gemma", config.model_type) and ("q_proj" in name or "k_proj" in name):
            values = values[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(values))]]
        for theirs, gguf_name in [*GEMMA_PARTS.items()] * (case == "gemma 3") + [*PARTS.items()]:
            name = name.replace(theirs, gguf_name)
        if ".experts." in name:
            parts = ["down"] if "down" in name else ["gate", "up"]
            for part, own in zip(parts, np.split(values, len(parts), axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[1]}.ffn_{part}_exps.weight", own.copy())
        else:
            writer.add_tensor(name, values + np.float32(case == "gemma 3" and "norm" in name))
    write(writer)
    assert error(all_logits(ours(tmp_path / "m.gguf"), IDS), expected) < 2e-3


@each_case
def test_the_reference_backend_matches_transformers(build, case):
    path, expected, _ = build(case)
    assert error(all_logits(ours(path, backend="reference"), IDS), expected) < 2e-5


@pytest.mark.parametrize(("backend", "limit"), [("numba", 5e-3), ("torch", 1e-4), ("reference", 1e-4)])
@each_case
def test_inspect_matches_transformers_hidden_states_and_attentions(build, case, backend, limit):
    path, logits, hf = build(case)
    with torch.no_grad():
        theirs = hf(torch.tensor([IDS]), output_hidden_states=True, output_attentions=True)
        view = ours(path, backend=backend).inspect(IDS)
        hidden = [*view.hidden[:-1], hf.model.norm(torch.tensor(view.hidden[-1])).numpy()]  # theirs has the last norm
    for got, expected in zip([*hidden, *view.attention], [*theirs.hidden_states, *theirs.attentions], strict=True):
        assert error(got, expected[0].numpy()) < limit
    for values, layer in zip(view.values, theirs.past_key_values.layers, strict=True):
        expected = layer.values[0].transpose(0, 1).numpy()  # with a window, it keeps only the latest
        assert error(values[-len(expected) :], expected) < limit
    assert error(view.logits, logits) < limit


@pytest.mark.parametrize("backend", ["numba", "torch", "reference"])
@pytest.mark.parametrize("case", ["llama 2", "mistral", "phi3, long factors", "granite"])
def test_perplexity_matches_transformers(build, case, backend):
    path, _, hf = build(case)
    with torch.no_grad():
        expected = hf(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.exp().item()
    assert wb.perplexity(ours(path, backend=backend), IDS) == pytest.approx(expected, rel=3e-4)
