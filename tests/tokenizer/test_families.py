"""The folders of LFM2, Ministral 3, Qwen3.5 and Gemma 4: transformers' ids and chats, which llama.cpp reproduces."""

import functools
import itertools
import json
import unicodedata

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from tests.sources.folders import sentencepiece_tokenizer
from tests.support import VOCABULARIES, llama_cpp_peer, rewrite
from workbench.sources.hf_tokenizer import tokenizer_metadata
from workbench.tokenizer import pipeline
from workbench.tokenizer.bpe import BYTE_OF, SPLIT_RULES
from workbench.tokenizer.gemma4 import MARKUP
from workbench.tokenizer.metadata import Metadata
from workbench.tokenizer.tokenizer import TEMPLATE, Tokenizer

pytestmark = pytest.mark.slow

FRAGMENTS = [*"aeAB012 \n\r\t./(é中कิि्\u0301\ufe0f🙂", "the", " the", "  ", "'s", "Case", "\n\n"]
TEXTS = ["".join(np.random.default_rng(seed).choice(FRAGMENTS, 10)) for seed in range(200)]
CHATML = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
MISTRAL = "<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] [THINK]"
GEMMA = ["<bos>", "<eos>", "<turn|>", "<|turn>", "<|think|>", "<|tool>", "<tool|>", "<pad>", "<mask>"]
# By the text part's model_type: the split rule in tokenizer.json, and the control tokens, starting with BOS and EOS.
VOCABULARY = {
    "lfm2": (
        "llama-bpe",
        ["<|startoftext|>", "<|im_end|>", "<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "ministral3": ("tekken", MISTRAL.split()),
    "qwen3_5_text": ("qwen35", CHATML),
    "qwen3_5_moe_text": ("qwen2", CHATML),
    "qwen4_exp_text": ("qwen2", CHATML),
    "gemma4_text": (None, GEMMA),
}


def byte_level(rule):
    """Any two neighbouring bytes of the texts can merge, so a wrong cut changes the ids."""
    spelling = {byte: char for char, byte in BYTE_OF.items()}
    pairs = list(dict.fromkeys(itertools.pairwise(spelling[byte] for byte in "".join(TEXTS).encode())))
    vocabulary = {piece: token for token, piece in enumerate([*BYTE_OF, *map("".join, pairs), "Ġthe"])}
    model = tokenizers.models.BPE(vocabulary, pairs, ignore_merges=SPLIT_RULES[rule].whole_piece_first)
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer = SPLIT_RULES[rule].pre_tokenizer()
    library.add_tokens([AddedToken(marker, normalized=False) for marker in ("<think>", "</think>", "<tool_call>")])
    return library


def gemma():
    """As in Gemma's own vocabulary, no token holds a line break beside another character."""
    model = json.loads(sentencepiece_tokenizer().to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"] if "\n" not in "".join(pair)]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True))
    library.normalizer = normalizers.Replace(" ", "▁")
    library.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    library.add_special_tokens(sorted(MARKUP))
    return library


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A function that returns a folder's GGUF keys and transformers' tokenizer for it."""
    import transformers

    @functools.cache
    def convert(model_type, text_type, tokenizer_class):
        folder = tmp_path_factory.mktemp("folder")
        rule, control = VOCABULARY[text_type]
        library = byte_level(rule) if rule else gemma()
        library.add_special_tokens(control)
        if not text_type.startswith("qwen"):
            bos = (control[0], library.token_to_id(control[0]))
            library.post_processor = processors.TemplateProcessing(f"{control[0]} $A", special_tokens=[bos])
        library.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": control[0], "eos_token": control[1], "tokenizer_class": tokenizer_class}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        keys = tokenizer_metadata(folder, {"model_type": text_type, "vocab_size": library.get_vocab_size() + 5})
        return keys, transformers.AutoTokenizer.from_pretrained(folder)

    return convert


LFM2 = ("lfm2", "lfm2", "PreTrainedTokenizerFast")
MINISTRAL = ("mistral3", "ministral3", "TokenizersBackend")
QWEN35 = ("qwen3_5", "qwen3_5_text", "Qwen2Tokenizer")
GEMMA4 = ("gemma4", "gemma4_text", "GemmaTokenizer")
# (model_type, that of the text part, the class that the folder names) -> the tokenizer's name in GGUF
NAMES = {
    LFM2: "lfm2",
    MINISTRAL: "tekken",
    ("ministral3", "ministral3", "LlamaTokenizerFast"): "tekken",
    QWEN35: "qwen35",
    ("qwen3_5_text", "qwen3_5_text", None): "qwen35",
    ("qwen3_5_text", "qwen3_5_text", "Qwen2Tokenizer"): "qwen2",
    ("qwen3_5_text", "qwen3_5_text", "TokenizersBackend"): "qwen35",
    ("qwen3_5_moe", "qwen3_5_moe_text", "TokenizersBackend"): "qwen35",
    ("qwen3_5_moe_text", "qwen3_5_moe_text", "Qwen2Tokenizer"): "qwen35",
    ("qwen4_exp", "qwen4_exp_text", "Qwen2Tokenizer"): "qwen35",
    ("qwen4_exp_text", "qwen4_exp_text", None): "qwen2",
    ("qwen4_exp_text", "qwen4_exp_text", "Qwen3_5Tokenizer"): "qwen35",
    GEMMA4: "gemma4",
    ("gemma4_text", "gemma4_text", None): "gemma4",
}


@pytest.mark.parametrize("folder", NAMES, ids=str)
def test_ids_are_transformers_also_by_ggufs_own_keys(converted, tmp_path, folder):
    keys, theirs = converted(*folder)
    assert keys.get("tokenizer.ggml.pre", keys["tokenizer.ggml.model"]) == NAMES[folder]
    ours = Tokenizer(Metadata(tmp_path, keys))
    plain = Tokenizer(Metadata(tmp_path, {key: value for key, value in keys.items() if key != pipeline.KEY}))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), repr(text)
        text = unicodedata.normalize("NFC", text)
        assert plain.encode(text) == theirs.encode(text), repr(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("folder", [LFM2, MINISTRAL, QWEN35, GEMMA4], ids=str)
def test_llama_cpp_reads_a_converted_tokenizer_as_we_do(converted, odd_file, tmp_path, folder):
    llama_cpp = llama_cpp_peer("0.3.38")
    keys, _ = converted(*folder)
    ours = Tokenizer(Metadata(tmp_path, keys))
    peer = llama_cpp.Llama(str(rewrite(odd_file, tmp_path / "v.gguf", keys)), vocab_only=True, verbose=False)
    markers = [*VOCABULARY[folder[1]][1][1:], "<think>", "<channel|>"]
    for text, marker in zip(TEXTS, itertools.cycle(markers), strict=False):
        text = unicodedata.normalize("NFC", text + marker + text)  # llama.cpp does not normalise for BPE
        if folder == MINISTRAL:  # llama.cpp's form of this rule knows the case of ASCII letters only
            text = "".join(char for char in text if char.isascii() or char.lower() == char.upper())
        for special in (False, True):
            assert ours.encode(text, special=special) == peer.tokenize(text.encode(), special=special), repr(text)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    assert ours.end_tokens == {token for token in range(len(ours)) if llama_cpp.llama_vocab_is_eog(vocabulary, token)}


def test_a_gemma_4_folder_shows_its_markup_in_answers_but_keeps_typed_markup_as_text(converted, tmp_path):
    keys, theirs = converted(*GEMMA4)
    ours = Tokenizer(Metadata(tmp_path, keys | {TEMPLATE: "{{ messages[0].content }}"}))
    text = "<|channel>a<channel|>b"
    assert ours.decode(theirs.encode(text)) == text
    typed = ours.encode_chat([{"role": "user", "content": text}])
    assert ours.decode(typed) == text
    assert not set(typed) & set(theirs.convert_tokens_to_ids(list(MARKUP)))


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<°C>", "parameters": PARAMETERS}}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Is it warm?\n"}]
CALLING = {"role": "assistant", "content": "", "reasoning_content": "I ask.", "tool_calls": [CALL]}
THOUGHTS = "<think>\nHm.\n</think>\n\n<|channel>thought\nHm.<channel|>Yes."
CHATS = [
    ([*QUESTION, {"role": "assistant", "content": THOUGHTS}, QUESTION[1]], {"enable_thinking": False}),
    ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], {"enable_thinking": True}),
    ([*QUESTION, CALLING, {"role": "tool", "tool_call_id": "call12345", "content": "21"}], {"tools": TOOLS}),
]
RESULT = {"degrees": 21}
# Forms of a tool's result that only some templates take.
MORE_CHATS = {
    LFM2: [([*QUESTION, CALLING, {"role": "tool", "content": RESULT}], {})],
    GEMMA4: [([*QUESTION, {"role": "assistant", "tool_responses": [{"name": "weather", "response": RESULT}]}], {})],
}
TEMPLATES = {
    "LFM2-8B-A1B": LFM2,
    "LFM2.5-Instruct": LFM2,
    "LFM2.5-8B-A1B": LFM2,
    "mistralai-Ministral-3-14B-Reasoning-2512": MINISTRAL,
    "Qwen3.5-4B": QWEN35,
    "google-gemma-4-31B-it": GEMMA4,
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_chat_template_gives_transformers_ids(request, tmp_path, name):
    if not (path := VOCABULARIES / "templates" / f"{name}.jinja").exists():
        pytest.skip(f"needs llama.cpp's templates/{path.name} in WORKBENCH_VOCABULARIES")
    template = path.read_text(encoding="utf-8")
    keys, theirs = request.getfixturevalue("converted")(*TEMPLATES[name])
    ours = Tokenizer(Metadata(tmp_path, keys | {TEMPLATE: template}))
    for messages, options in CHATS + MORE_CHATS.get(TEMPLATES[name], []):
        expected = theirs.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False, **options
        )
        assert ours.encode_chat(messages, **options) == expected

    control = VOCABULARY[TEMPLATES[name][1]][1]
    ids = theirs.convert_tokens_to_ids(control)
    typed, harmless = (ours.encode_chat([{"role": "user", "content": text}]) for text in ("".join(control), "a"))
    assert [token for token in typed if token in ids] == [token for token in harmless if token in ids]
