"""A folder's tokenizer as transformers 5 builds it: tokenizer.json, changed by its class and by the files beside it."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from workbench.errors import WorkbenchError
from workbench.sources.hf_folder import read_json
from workbench.tokenizer import spm
from workbench.tokenizer.bpe import SPLIT_RULES

AS_IN_THE_FILE = "TokenizersBackend"
END_OF_TEXT = "<|endoftext|>"
# The classes that take little more than the vocabulary from tokenizer.json, with the tokens that they name by default.
REBUILDING_CLASSES = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT),
    "Qwen3_5Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT),
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), END_OF_TEXT),
}
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer")
QWEN_RULES = {"Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
# transformers chooses the class by the model_type at the top of config.json, not by that of the text part.
# These types get their family's class whatever the folder names.
FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
}
# These get the class that the folder names, or else the one given here. Every other type takes tokenizer.json as it is.
DEFAULT_CLASSES = {
    **dict.fromkeys(("llama", "lfm2", "gemma4", "gemma4_text", "qwen4_exp_text"), AS_IN_THE_FILE),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
REFUSED = ("split_special_tokens", "fast_tokenizer_files")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _tokenizer_class(folder: Path, config: dict[str, Any], settings: dict[str, Any], is_byte_level: bool) -> str:
    """For most model types, transformers overrules the class that the folder names."""

    def fits(name: str | None) -> bool:
        return name in REBUILDING_CLASSES and is_byte_level != (name in SENTENCEPIECE_CLASSES)

    named = (settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    model_type = config["model_type"]
    has_own_code = bool(settings.get("auto_map")) and named not in REBUILDING_CLASSES
    # A family's own class is no default for another kind of tokenizer, which the model must have been trained with.
    if fits(FORCED_CLASSES.get(model_type)):
        return FORCED_CLASSES[model_type]
    if not named and fits(DEFAULT_CLASSES.get(model_type)):
        return DEFAULT_CLASSES[model_type]
    if not (model_type in DEFAULT_CLASSES or has_own_code) or (named == "LlamaTokenizer" and is_byte_level):
        return AS_IN_THE_FILE
    if named in ("", "PreTrainedTokenizer", "PythonBackend", AS_IN_THE_FILE):
        return AS_IN_THE_FILE
    if fits(named):
        return named
    raise WorkbenchError(
        f"{folder} names the tokenizer class {named}, and the engine does not know what that class changes in this "
        "tokenizer.json. If tokenizer.json alone gives the model's tokens, say so in a copy of the folder: set "
        '"tokenizer_class": "PreTrainedTokenizerFast" in tokenizer_config.json. Or use a GGUF file of the model.'
    )


def _rebuild(library: tokenizers.Tokenizer, name: str, settings: dict[str, Any]) -> None:
    """GPT2Tokenizer keeps the file's split rule: the model was trained with it, and llama.cpp uses it too."""
    add_prefix_space = settings.get("add_prefix_space")
    if name == "LlamaTokenizer":
        scheme = "never" if add_prefix_space is False else "always" if settings.get("legacy") else "first"
        library.normalizer = normalizers.Sequence([])
        library.pre_tokenizer = pre_tokenizers.Metaspace(spm.SPACE, scheme, split=False)
    elif name == "GemmaTokenizer":
        library.normalizer = normalizers.Replace(" ", spm.SPACE)
        library.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif add_prefix_space:
        raise ValueError(f"add_prefix_space is set for a {name}, and GGUF has no such split rule")
    elif name in QWEN_RULES:
        library.normalizer = normalizers.NFC()
        library.pre_tokenizer = SPLIT_RULES[QWEN_RULES[name]].pre_tokenizer()


def _added_token(entry: str | dict[str, Any], **overrides: bool) -> AddedToken:
    entry = {"content": entry} if isinstance(entry, str) else entry
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in FLAGS if flag in entry} | overrides)


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name, such as bos_token, and those without."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {
        name: entry for name, entry in settings.items() if name.endswith("_token") and isinstance(entry, str | dict)
    }
    if isinstance(extra, dict):
        named = named | extra
        extra = []
    return (
        {name: _added_token(entry, special=True) for name, entry in named.items() if entry},
        [_added_token(entry, special=True) for entry in extra],
    )


def _merged(settings: dict[str, Any], token_map: dict[str, Any]) -> dict[str, Any]:
    """special_tokens_map.json wins for named tokens. Of the lists, the config's comes first."""
    own = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    more = token_map.get("extra_special_tokens") or []
    if not isinstance(own, list) or not isinstance(more, list):
        return settings | token_map
    return settings | token_map | {"extra_special_tokens": own + more}


def _fix_mistrals_rule(library: Any, config: dict[str, Any], settings: dict[str, Any]) -> None:
    """Some Mistral folders from before transformers 5 hold a wrong split rule, and ask for the right one."""
    version = config.get("transformers_version") or ""
    is_before_5 = not re.match("[5-9]", version) or re.match(r"5\.0\.0\.?(dev|rc)", version)
    is_old = config["model_type"] in ("mistral", "mistral3") and is_before_5
    if settings.get("fix_mistral_regex") is True and is_old and library.get_vocab_size() > 100_000:
        library.pre_tokenizer = SPLIT_RULES["tekken"].pre_tokenizer()


def _listed_tokens(folder: Path, description: dict[str, Any], settings: dict[str, Any], special: set[str]) -> list[Any]:
    """The added tokens that have an id of their own, in its order."""
    if "added_tokens_decoder" in settings:
        entries = {int(token): entry for token, entry in settings["added_tokens_decoder"].items()}
    else:
        old = read_json(folder / "added_tokens.json", required=False)
        entries = {token: {"content": text, "special": text in special} for text, token in old.items()}
        entries |= {entry["id"]: entry for entry in description.get("added_tokens") or []}
    return [_added_token(entries[token]) for token in sorted(entries)]


def _build(folder: Path, hf_config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    whole_config = read_json(folder / "config.json")  # `hf_config` describes only the text part
    description = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", required=False)
    if "added_tokens_decoder" not in settings:
        settings = _merged(settings, read_json(folder / "special_tokens_map.json", required=False))
    for key in REFUSED:
        if settings.get(key):
            raise ValueError(f"{key} is set, which the engine does not apply")
    is_byte_level = "ByteLevel" in json.dumps([description.get("pre_tokenizer"), description.get("decoder")])
    name = _tokenizer_class(folder, whole_config, settings, is_byte_level)
    named, unnamed = _special_tokens(REBUILDING_CLASSES.get(name, {}) | settings)
    special = [*named.values(), *unnamed]
    listed = _listed_tokens(folder, description, settings, {token.content for token in special})

    if hf_config["model_type"] == "gemma3_text":  # its small sizes have no row for the token that stands for an image
        beyond = {t["content"] for t in description.get("added_tokens") or [] if t["id"] >= hf_config["vocab_size"]}
        listed = [token for token in listed if token.content not in beyond]
        description["added_tokens"] = [t for t in description.get("added_tokens") or [] if t["content"] not in beyond]
    if name != AS_IN_THE_FILE:
        options = {"byte_fallback": not is_byte_level, "ignore_merges": False, "dropout": None, "unk_token": None}
        description |= {"added_tokens": [], "model": description["model"] | options}
    library = tokenizers.Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
    if name != AS_IN_THE_FILE:
        _rebuild(library, name, settings)
    library.add_tokens(listed)
    known = {token.content for token in library.get_added_tokens_decoder().values()}
    for token in special:
        # A new token beyond the embedding table, often for padding, is of no use to the model.
        has_row = library.token_to_id(token.content) is not None or library.get_vocab_size() < hf_config["vocab_size"]
        if token.content not in known and has_row:
            library.add_tokens([token])
    if name == "Qwen2Tokenizer":  # it ends by adding its special tokens anew, without their flags
        held = [token.content for token in special if library.token_to_id(token.content) is not None]
        library.add_tokens([AddedToken(content, special=True) for content in held])
    _fix_mistrals_rule(library, whole_config, settings)
    return library, {role: token.content for role, token in named.items()}


def read_tokenizer(folder: Path, hf_config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the spellings of its named tokens, such as {"bos_token": "<s>"}."""
    try:
        return _build(folder, hf_config)
    except WorkbenchError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise WorkbenchError(f"The tokenizer in {folder} cannot be converted: {error}. See docs/models.md.") from error
