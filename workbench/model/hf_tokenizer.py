"""Turn a Hugging Face folder's tokenizer into GGUF keys."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from workbench.errors import WorkbenchError
from workbench.model import spm
from workbench.model.bpe import SPLIT_RULES

# Every known split rule cuts this text in its own way, so it identifies a rule by its effect.
PROBE = "I'M he's  camelCase 12345 x7 ½²\n\n\t(a)\n/\n  naïve 中文 ...  \r\n  42 end  "


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """A JSON object from a model folder."""
    if not path.exists():
        if required:
            raise WorkbenchError(f"{path.parent} has no {path.name}. Name a whole Hugging Face model folder.")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{path} cannot be read: {error}. Download it again.") from error
    if not isinstance(content, dict):
        raise WorkbenchError(f"{path} should hold a JSON object. Download it again.")
    return content


def _byte_level_keys(folder: Path, library: tokenizers.Tokenizer, description: dict[str, Any]) -> dict[str, Any]:
    model, normalizer = description["model"], description.get("normalizer") or {}
    # GGUF has no place for Qwen's NFC step, and llama.cpp goes without it too.
    steps = {step.get("type") for step in normalizer.get("normalizers", [normalizer])}
    if model.get("type") == "BPE" and library.pre_tokenizer and steps <= {None, "NFC"}:
        pieces = library.pre_tokenizer.pre_tokenize_str(PROBE)
        same = [name for name, rule in SPLIT_RULES.items() if rule.pre_tokenizer().pre_tokenize_str(PROBE) == pieces]
        if same:
            name = min(same, key=lambda name: SPLIT_RULES[name].whole_piece_first != model.get("ignore_merges", False))
            return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in _merges(model)]}
    raise WorkbenchError(
        f"The tokenizer in {folder} is neither SentencePiece BPE nor byte-level BPE with a known pre-tokenizer "
        f"({', '.join(SPLIT_RULES)}). See docs/models.md."
    )


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _sentencepiece_keys(library: tokenizers.Tokenizer, model: dict[str, Any], spellings: list[str]) -> dict[str, Any]:
    """tokenizer.json lists SentencePiece's scores as an order of merges, which turns back into scores."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(_merges(model))))}
    return {
        "model": "llama",
        "scores": [-float(ranks.get(spelling, len(model["merges"]))) for spelling in spellings],
        "add_space_prefix": library.encode("a", add_special_tokens=False).tokens[0].startswith(spm.SPACE),
    }


def tokenizer_metadata(folder: Path, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The `tokenizer.*` keys. The vocabulary is padded to the rows of the embedding table."""
    description = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", required=False)
    try:
        library = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing narrower
        raise WorkbenchError(f"{folder / 'tokenizer.json'} cannot be read: {error}. Download it again.") from error
    is_spm = description["model"].get("type") == "BPE" and description["model"].get("byte_fallback")
    ids, size = library.get_vocab(), hf_config["vocab_size"]
    if max(ids.values()) >= size:
        raise WorkbenchError(f"The tokenizer in {folder} has more tokens than config.json's vocab_size of {size}.")
    spellings, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for spelling, token in ids.items():
        spellings[token], types[token] = spelling, TokenType.NORMAL
    for token, spelling in enumerate(spellings):
        if is_spm and spm.BYTE_TOKEN.fullmatch(spelling):
            types[token] = TokenType.BYTE
    for token, added in library.get_added_tokens_decoder().items():
        # DeepSeek's turn markers are not flagged as special, but typed text must not produce them.
        is_control = added.special or (added.content[:2], added.content[-2:]) in (("<|", "|>"), ("<｜", "｜>"))
        types[token] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    keys = (
        _sentencepiece_keys(library, description["model"], spellings)
        if is_spm
        else _byte_level_keys(folder, library, description)
    )
    keys |= {"tokens": spellings, "token_type": [int(kind) for kind in types]}
    for role in ("bos", "eos"):
        named: Any = settings.get(f"{role}_token")
        found = ids.get(named["content"] if isinstance(named, dict) else named, hf_config.get(f"{role}_token_id"))
        first = found[0] if isinstance(found, list) and found else found
        if isinstance(first, int) and 0 <= first < size:
            keys[f"{role}_token_id"] = first
    keys["add_bos_token"] = bool(settings.get("add_bos_token")) or library.encode("").ids == [keys.get("bos_token_id")]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if isinstance(template := settings.get("chat_template"), list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if isinstance(template, str):
        metadata["tokenizer.chat_template"] = template
    elif (folder / "chat_template.jinja").exists():
        metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
    return metadata
