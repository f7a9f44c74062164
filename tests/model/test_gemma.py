"""What is particular to Gemma 3. `test_families.py` compares it with transformers and llama.cpp."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import workbench as wb
from tests.hf_models import SIZES, hf_logits, save_random_model
from tests.model.test_families import GEMMA, IDS, error
from tests.sources.folders import sentencepiece_tokenizer
from tests.support import all_logits, edit_json, llama_cpp_peer, rewrite
from workbench import lab
from workbench.backends.torch import backend, plain
from workbench.cost.work import attention_work
from workbench.sources.config_keys import config_keys, read_partial_config
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.hf_config import read_hf_config
from workbench.sources.outline import outline

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
TEXTS = ["The cache holds", " a  b     c\n\n\nd\t", "naïve 中文 123"]
CHAT = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=True)]


def save_tokenizer(folder):
    """As Google's: no space before a text, runs of blanks as added tokens, and one token beyond the table."""
    description = json.loads(sentencepiece_tokenizer().to_str())
    vocabulary = description["model"]["vocab"]
    for old, new in {"<s>": "<bos>", "</s>": "<eos>"}.items():
        vocabulary[new] = vocabulary.pop(old)
    special = ["<bos>", "<eos>", "<unk>", "<pad>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    blanks = ["▁▁", "▁▁▁", "\n", "\n\n", "</s>"]  # the last is an HTML tag there
    for spelling in [*special, *blanks]:
        vocabulary.setdefault(spelling, len(vocabulary))
    merges = [*map(tuple, description["model"]["merges"]), ("▁", "▁"), ("▁▁", "▁")]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    library.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    library.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    library.add_special_tokens([*special, "<image_soft_token>"])
    library.add_tokens([tokenizers.AddedToken(spelling, normalized=False) for spelling in blanks])
    library.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": {"image_token": "<image_soft_token>"}}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", chat_template=TEMPLATE, **named)
    return len(vocabulary)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    save_random_model(folder, **GEMMA, vocab_size=save_tokenizer(folder))
    save_tokenizer(folder)
    return folder


@pytest.mark.slow
def test_tokens_and_chats_are_transformers(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = wb.load(folder).tokenizer
    assert type(theirs).__name__ == "GemmaTokenizer" and len(theirs) == len(ours) + 1
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text) and ours.decode(ours.encode(text)) == text
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ours.encode("a</s>") == theirs.encode("a</s>") and ours.encode("</s>")[-1] not in ours.end_tokens
    assert theirs.convert_tokens_to_ids("<end_of_turn>") in ours.end_tokens


@pytest.mark.slow
def test_a_file_as_llama_cpp_converts_it_gives_llama_cpps_tokens(folder, tmp_path):
    """There, added runs of spaces are spelled with real spaces, and there are none of our keys."""
    model = wb.load(folder)
    spellings = [own.replace("▁", " ") if own.startswith("▁▁") else own for own in model.tokenizer._spellings]
    types = [4 if own.startswith("  ") else kind for own, kind in zip(spellings, model.tokenizer._types, strict=True)]
    keys = {
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": types,
        "workbench.tokenizer.pipeline": None,
    }
    for file in (model.path, rewrite(model.path, tmp_path / "m.gguf", keys)):
        assert wb.load_tokenizer(file).first_difference(model.tokenizer) is None
        peer = llama_cpp_peer().Llama(str(file), vocab_only=True, verbose=False)
        ours = wb.load_tokenizer(file)
        for text in TEXTS:
            assert ours.encode(text) == peer.tokenize(text.encode()) and ours.decode(ours.encode(text)) == text


@pytest.mark.slow
def test_googles_own_file_which_says_less_about_its_tokenizer(folder, tmp_path):
    ours = wb.load(folder).tokenizer
    keys = {
        "tokenizer.ggml.token_type": [
            1 if "_of_turn" in spelling else kind for spelling, kind in zip(ours._spellings, ours._types, strict=True)
        ],
        "tokenizer.ggml.add_space_prefix": None,
        "workbench.tokenizer.pipeline": None,
        "workbench.tokenizer.end_token_ids": None,
    }
    theirs = wb.load_tokenizer(rewrite(wb.load(folder).path, tmp_path / "m.gguf", keys))
    assert theirs.encode_chat(CHAT) == ours.encode_chat(CHAT)
    assert theirs.end_tokens == ours.end_tokens | {ours._spellings.index("</s>")}  # llama.cpp stops there too


@pytest.mark.slow
def test_a_small_one_drafts_for_a_large_one_which_has_a_token_for_images(folder, tmp_path):
    small = wb.load(folder)
    save_random_model(tmp_path, **GEMMA, vocab_size=small.config.vocab_size + 64)
    save_tokenizer(tmp_path)
    large = wb.Engine(wb.load(tmp_path))
    prompt = [*IDS[:30], small.config.vocab_size]
    assert large.model.tokenizer.decode(prompt[-1:], special=True) == "<image_soft_token>"
    assert "".join(large.generate(prompt, 9, draft=small)) == "".join(large.generate(prompt, 9))


@pytest.mark.slow
def test_the_text_part_of_a_folder_that_also_sees_images(tmp_path):
    torch.manual_seed(0)
    text = SIZES | GEMMA
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    hf = transformers.Gemma3ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for weight in hf.parameters():
            weight.normal_(0, 0.15)
    for original in (True, False):
        hf.save_pretrained(tmp_path, save_original_format=original)
        save_tokenizer(tmp_path)
        assert error(all_logits(wb.Engine(wb.load(tmp_path, "f32"), "reference"), IDS), hf_logits(hf, IDS)) < 2e-5


def test_googles_short_config_of_the_4b_model(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    hf = {"model_type": "gemma3", "text_config": text | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}}
    config = read_hf_config(tmp_path, hf)[0]
    named = outline("gemma-3-4b").config
    assert config.tensor_shapes() == named.tensor_shapes() and config.total_weights == pytest.approx(3.88e9, rel=1e-3)
    assert config.windows == named.windows == (1024, 1024, 1024, 1024, 1024, 0) * 5 + (1024,) * 4
    assert (config.rope_base, config.local_rope_base, config.rope_scale) == (1e6, 1e4, 8)


def test_a_file_of_the_27b_model_gets_the_scale_that_it_does_not_state(tmp_path):
    config = read_partial_config(GGUFFile(tmp_path, config_keys(outline("gemma-3-27b").config), {}))
    assert config.attention_scale == pytest.approx(168**-0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        GEMMA
        | {
            "num_hidden_layers": 3,
            "query_pre_attn_scalar": 9,
            "layer_types": ["full_attention", *["sliding_attention"] * 2],
        },
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {"model_type": "smollm3", "num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 9},
    ],
)
def test_other_patterns_of_windows(tmp_path, settings):
    expected = hf_logits(save_random_model(tmp_path, **settings), IDS)
    model = wb.load(tmp_path, "f32")
    assert error(all_logits(wb.Engine(model), IDS), expected) < 2e-3
    assert set(model.with_window(5).config.windows) == {5} and set(model.with_window(0).config.windows) == {0}


@pytest.mark.slow
def test_logits_are_the_same_to_the_bit_far_beyond_the_window(folder):
    model = wb.load(folder, "q8_0")
    ids = (IDS * 3)[:400]
    stepwise = wb.Engine(model)
    assert np.array_equal([stepwise.decode(token) for token in ids], all_logits(wb.Engine(model), ids))


@pytest.mark.slow
def test_activations_beyond_float16_are_scaled_and_not_clipped(folder, tmp_path, monkeypatch):
    small = wb.load(folder, "f16")
    names = ("blk.1.ffn_norm.weight", "blk.2.post_ffw_norm.weight")
    large = wb.load(rewrite(small.path, tmp_path / "m", tensors={n: 1e5 * small.tensors[n].floats() for n in names}))
    expected = all_logits(wb.Engine(large, "reference"), IDS)
    monkeypatch.setitem(backend.PRECISION, "cpu", torch.float16)
    assert error(all_logits(wb.Engine(large, "torch", device="cpu"), IDS), expected) < 5e-3
    monkeypatch.setattr(plain, "prepared_type", lambda _, dtype: dtype)
    assert not error(all_logits(wb.Engine(large, "torch", device="cpu"), IDS), expected) < 0.02


def test_costs_know_each_layers_window():
    config = lab.SHAPES["gemma-3-1b"]
    cells = 22 * 512 + 4 * 8192
    assert config.visible_kv_bytes(8192) == attention_work(config, 1, 8191).bytes == cells * 2 * 256 * 2
    estimate = wb.estimate("gemma-3-1b", "t4", context=8192)
    assert estimate.cache_bytes == (cells + 22 * 512) * 1024  # llama.cpp adds a batch of 512 cells to each window
    assert estimate.steps.size_of([(1, 8191, 1)]).cache_bytes == cells * 1024


def test_a_simulation_has_no_more_cells_for_one_long_request():
    assert len({wb.estimate("gemma-3-4b", "t4", context=context).steps.cells for context in (512, 8192)}) == 1


@pytest.mark.slow
def test_soft_capping_is_refused(folder, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="soft-capped"):
        wb.load(rewrite(wb.load(folder).path, tmp_path / "m.gguf", {"gemma3.final_logit_softcapping": 30.0}))
