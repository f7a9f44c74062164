"""A converted folder gives the tokens, logits, chats and ends that transformers gives, or is refused by name."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

import workbench as wb
from tests.hf_models import hf_logits, save_random_model
from tests.sources.folders import byte_level_tokenizer, sentencepiece_tokenizer
from tests.support import all_logits, edit_json, rewrite, tokens
from workbench.model.tensors import Type
from workbench.sources.hf_pipeline import read_tokenizer
from workbench.sources.loader import convert
from workbench.tokenizer import pipeline
from workbench.tokenizer.bpe import SPLIT_RULES

pytestmark = pytest.mark.slow

FRAGMENTS = [
    "<s>",
    "</s>",
    "[Q]",
    "<x>",
    " ",
    "  ",
    "\n",
    "The",
    " oven",
    "THE",
    "e\u0301",
    "é",
    "ﬁ",
    "12",
    "'S",
    "🙂",
    "!",
]
TEXTS = ["", *("".join(np.random.default_rng(seed).choice(FRAGMENTS, 6)) for seed in range(150))]
CHAT = [
    {"role": "user", "content": "The oven"},
    {"role": "assistant", "content": " hot "},
    {"role": "user", "content": "?"},
]
TEMPLATE = "{% for m in messages %}[Q] {{ m.content }}{{ eos_token }}{% endfor %}{{ pad_token }}{{ unk_token }}"


def converted(folder):
    convert(folder, Type.F32, folder / "m.gguf")
    return wb.load(folder / "m.gguf")


def steps(**changes):
    def change(library):
        for name, step in changes.items():
            setattr(library, name, step)

    return change


def metaspace(scheme, split=False):
    return steps(normalizer=normalizers.Sequence([]), pre_tokenizer=pre_tokenizers.Metaspace("▁", scheme, split))


def adds(template):
    return steps(post_processor=processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)]))


def marker(**flags):
    return lambda library: library.add_tokens([AddedToken("<x>", **flags)])


SPM, BYTES = sentencepiece_tokenizer, byte_level_tokenizer
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
LOWER = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
STRIPPING_EOS = {"1": {"content": "</s>", "rstrip": True, "special": True}}
MARKERS = {"0": {"content": "<s>", "special": True}, "500": {"content": "[Q]", "special": True}}
EXTRA = "additional_special_tokens"
# (vocabulary, model type, a change to tokenizer.json, tokenizer_config.json, other files)
TOKENIZERS = {
    "a space from the normaliser": (SPM, "llama", steps(), {}, {}),
    "a space before the first word": (SPM, "llama", metaspace("first"), {}, {}),
    "a space after every marker": (SPM, "mistral", metaspace("always", split=True), {}, {}),
    "no space": (SPM, "llama", metaspace("never"), {}, {}),
    "Llama's class": (SPM, "llama", steps(), LLAMA, {}),
    "Llama's class, legacy": (SPM, "llama", steps(), LLAMA | {"legacy": True}, {}),
    "Llama's class, no space": (SPM, "llama", steps(), LLAMA | {"add_prefix_space": False}, {}),
    "Llama's class, overruled": (SPM, "phi3", steps(), LLAMA, {}),
    "Llama's class, byte level": (BYTES, "llama", steps(), LLAMA, {}),
    "Qwen's class": (BYTES, "qwen2", steps(), {}, {}),
    "Qwen's class, by default": (BYTES, "qwen3", steps(), {}, {}),
    "Qwen's class, overruled": (BYTES, "qwen3", steps(), {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "GPT-2's class": (BYTES, "llama", steps(), {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "NFKC, lower case": (BYTES, "granite", steps(normalizer=LOWER), {}, {}),
    "lstrip": (BYTES, "llama", marker(lstrip=True, special=True), {}, {}),
    "rstrip": (SPM, "llama", marker(rstrip=True, normalized=False), {}, {}),
    "single word": (BYTES, "llama", marker(single_word=True), {}, {}),
    "a normalised marker": (SPM, "mistral", marker(normalized=True, special=True), {}, {}),
    "BOS from the post-processor": (SPM, "llama", adds("<s> $A"), {"add_bos_token": False}, {}),
    "BOS only in the config": (BYTES, "llama", steps(), {"add_bos_token": True}, {}),
    "EOS added": (BYTES, "llama", adds("$A </s>"), {}, {}),
    "flags in the config": (BYTES, "llama", steps(), {"added_tokens_decoder": STRIPPING_EOS}, {}),
    "a marker in the config": (BYTES, "llama", steps(), {"additional_special_tokens": ["<x>"]}, {}),
    "padding with a plain token": (BYTES, "llama", steps(), {"pad_token": "!"}, {}),
    "special_tokens_map.json": (BYTES, "llama", steps(), {}, {"special_tokens_map.json": {"eos_token": "<x>"}}),
    "Qwen's class drops flags": (BYTES, "qwen2", steps(), {"added_tokens_decoder": STRIPPING_EOS | MARKERS}, {}),
    "two lists of markers": (BYTES, "llama", steps(), {EXTRA: ["<x>"]}, {"special_tokens_map.json": {EXTRA: ["THE"]}}),
    "added_tokens.json": (BYTES, "llama", steps(), {}, {"added_tokens.json": {"<x>": 501}}),
}  # fmt: skip


def folder_with(folder, vocabulary, model_type, change, settings, files):
    save_random_model(folder, model_type)
    library = vocabulary()
    library.add_special_tokens(["[Q]"])
    change(library)
    library.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | settings
    for name, content in ({"tokenizer_config.json": settings} | files).items():
        (folder / name).write_text(json.dumps(content))
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("case", TOKENIZERS)
def test_token_ids_and_chats(tmp_path, case):
    theirs = folder_with(tmp_path, *TOKENIZERS[case])
    ours = converted(tmp_path).tokenizer
    for text in TEXTS:
        assert ours.encode(text, add_bos=False, special=True) == theirs.encode(text, add_special_tokens=False), text
        if not ours.spelled_control_token(text):
            assert ours.encode(text) == theirs.encode(text), text
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.eos == theirs.eos_token_id

    control = set(theirs.convert_tokens_to_ids(["<s>", "</s>", "[Q]"]))
    typed = "a </s> [Q]<s>1<s>"
    assert not control & set(ours.encode(typed, add_bos=False))
    asked, harmless = (ours.encode_chat([{"role": "user", "content": text}]) for text in (typed, "a"))
    assert [token for token in asked if token in control] == [token for token in harmless if token in control]
    assert typed.lower() in ours.decode(asked).lower()


def test_a_mistral_folder_that_asks_for_the_right_split_rule_gets_it(tmp_path):
    folder_with(tmp_path, BYTES, "mistral", steps(), {"fix_mistral_regex": True}, {})
    description = json.loads((tmp_path / "tokenizer.json").read_bytes())
    model = description["model"]
    model["vocab"] |= {name: 500 + i for i, name in enumerate(["[Q]", "12", *(f"w{i}" for i in range(100_000))])}
    model["merges"].append(["1", "2"])
    rule = json.loads(SPLIT_RULES["llama-bpe"].pre_tokenizer().__getstate__())
    edit_json(tmp_path / "tokenizer.json", model=model, pre_tokenizer=rule)
    edit_json(tmp_path / "config.json", vocab_size=100_502, transformers_version="4.50.0")
    ours = read_tokenizer(tmp_path, json.loads((tmp_path / "config.json").read_bytes()))[0]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("12").tokens == ["1", "2"]
    assert all(ours.encode(text).ids == theirs.encode(text) for text in TEXTS)


def test_a_space_after_a_marker_comes_back(tmp_path):
    folder_with(tmp_path, *TOKENIZERS["a space before the first word"])
    tokenizer = converted(tmp_path).tokenizer
    for text in ("The[Q] oven[Q]oven", "The oven"):
        assert tokenizer.decode(tokenizer.encode(text, special=True), special=True) == text


@pytest.mark.parametrize("case", ["a space from the normaliser", "BOS only in the config", "EOS added"])
def test_ggufs_own_keys_say_the_same_where_they_can(tmp_path, case):
    """They are all that llama.cpp reads."""
    theirs = folder_with(tmp_path, *TOKENIZERS[case])
    ours = wb.load_tokenizer(rewrite(converted(tmp_path).path, tmp_path / "plain.gguf", {pipeline.KEY: None}))
    assert all(ours.encode(text, special=True) == theirs.encode(text) for text in TEXTS)


def test_template_files_win_and_tools_choose_theirs(tmp_path):
    folder_with(tmp_path, BYTES, "llama", steps(), {}, {})
    (tmp_path / "chat_template.jinja").write_text("from the file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    ours, theirs = converted(tmp_path).tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)
    for options in ({}, {"tools": [{"name": "add"}]}):
        assert ours.encode_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, return_dict=False, **options)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_stops_where_transformers_stops(tmp_path, file):
    hf = save_random_model(tmp_path)
    prompt = torch.tensor([tokens(5)])
    free = hf.generate(prompt, max_new_tokens=6, do_sample=False)[0, 5:].tolist()
    if file == "config.json":
        (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / file, eos_token_id=[1, 520, 521, 522, free[4]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(prompt, max_new_tokens=20)[0, 5:-1]
    scheduler = wb.Scheduler(wb.Engine(converted(tmp_path)))
    request = scheduler.submit(tokens(5), 20)
    scheduler.run()
    assert request.tokens == theirs.tolist() and 0 < len(theirs) <= 4


def weights(change):
    def edit(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        safetensors.torch.save_file(change(tensors), folder / "new.safetensors", {"format": "pt"})
        (folder / "new.safetensors").replace(folder / "model.safetensors")

    return edit


def config(*dropped, **changes):
    return lambda folder: edit_json(folder / "config.json", *dropped, **changes)


def stale_shards(folder):
    save_random_model(folder / "old", shard="100kB", num_hidden_layers=1)
    for file in folder.glob("old/model*"):
        file.rename(folder / file.name)


TIED = config(tie_word_embeddings=True)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# (settings of the saved model, edits to its folder)
MODELS = {
    "tied, with a head of its own": ({}, [TIED]),
    "tied, with only the head": ({}, [TIED, weights(lambda t: {n: v for n, v in t.items() if "embed" not in n})]),
    "biases that the config turns off": ({"attention_bias": True}, [config(attention_bias=False)]),
    "a whole file beside old shards": ({}, [stale_shards]),
    "both layouts of RoPE": ({}, [config(rope_scaling={"rope_type": "linear", "factor": 4.0})]),
    "llama 3 without an original context": ({}, [config(rope_parameters=LLAMA3)]),
    "an original context at the top": ({}, [config(rope_parameters=YARN, original_max_position_embeddings=32)]),
    "qwen3's own head size": ({"model_type": "qwen3"}, [config("head_dim", "rms_norm_eps")]),
    "mistral without a window in any layer": (
        {"model_type": "mistral", "sliding_window": 9, "head_dim": 16},
        [config(layer_types=["full_attention"] * 2)],
    ),
}


@pytest.mark.filterwarnings("ignore:.*which its config turns off")
@pytest.mark.parametrize("case", MODELS)
def test_logits(tmp_path, case):
    settings, edits = MODELS[case]
    save_random_model(tmp_path, **settings)
    for edit in edits:
        edit(tmp_path)
    expected = hf_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens(100))
    assert np.abs(all_logits(wb.Engine(converted(tmp_path)), tokens(100)) - expected).max() < 2e-3 * np.ptp(expected)


def test_a_copy_of_the_embedding_stays_tied(tmp_path):
    save_random_model(tmp_path, tie_word_embeddings=True)
    weights(lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})(tmp_path)
    assert converted(tmp_path).config.tied


def test_phi3_drops_whitespace_after_special_tokens_whatever_its_folder_is_called(tmp_path):
    save_random_model(tmp_path / "model", "phi3")
    library = sentencepiece_tokenizer()
    library.add_special_tokens([AddedToken("<|user|>", rstrip=True, normalized=False)])
    library.save(str(tmp_path / "model/tokenizer.json"))
    assert (
        wb.load_tokenizer(tmp_path / "model").encode("<|user|>\nThe", False, special=True)
        == library.encode("<|user|>\nThe").ids
    )
