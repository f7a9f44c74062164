"""Turn a Hugging Face folder's tokenizer into GGUF keys."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from workbench.errors import WorkbenchError
from workbench.model.bpe import SPLIT_RULES

# Every known split rule cuts this text in its own way, so it identifies a rule by its effect.
PROBE = "I'M he's  camelCase 12345 x7 ½²\n\n\t(a)/\n  naïve 中文 ...  \r\n  42 end  "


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


def _split_rule_name(folder: Path, library: tokenizers.Tokenizer, model: dict[str, Any]) -> str:
    if model.get("type") == "BPE" and library.pre_tokenizer and not library.normalizer:
        pieces = library.pre_tokenizer.pre_tokenize_str(PROBE)
        for name, rule in SPLIT_RULES.items():
            same_merging = rule.whole_piece_first == model.get("ignore_merges", False)
            if same_merging and rule.pre_tokenizer().pre_tokenize_str(PROBE) == pieces:
                return name
    raise WorkbenchError(
        f"The tokenizer in {folder} is not byte-level BPE with one of the known pre-tokenizers "
        f"({', '.join(SPLIT_RULES)}). See docs/models.md."
    )


def tokenizer_metadata(folder: Path, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The `tokenizer.*` keys. The vocabulary is padded to the rows of the embedding table."""
    description = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", required=False)
    try:
        library = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing narrower
        raise WorkbenchError(f"{folder / 'tokenizer.json'} cannot be read: {error}. Download it again.") from error
    rule = _split_rule_name(folder, library, description["model"])
    ids, size = library.get_vocab(), hf_config["vocab_size"]
    if max(ids.values()) >= size:
        raise WorkbenchError(f"The tokenizer in {folder} has more tokens than config.json's vocab_size of {size}.")
    spellings, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for spelling, token in ids.items():
        spellings[token], types[token] = spelling, TokenType.NORMAL
    for token, added in library.get_added_tokens_decoder().items():
        types[token] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED

    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": rule,
        "tokens": spellings,
        "token_type": [int(kind) for kind in types],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in description["model"]["merges"]],
    }
    for role in ("bos", "eos"):
        named: Any = settings.get(f"{role}_token")
        found = ids.get(named["content"] if isinstance(named, dict) else named, hf_config.get(f"{role}_token_id"))
        first = found[0] if isinstance(found, list) and found else found
        if isinstance(first, int) and 0 <= first < size:
            keys[f"{role}_token_id"] = first
    keys["add_bos_token"] = bool(settings.get("add_bos_token")) or library.encode("").ids == [keys.get("bos_token_id")]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if isinstance(template := settings.get("chat_template"), str):
        metadata["tokenizer.chat_template"] = template
    elif (folder / "chat_template.jinja").exists():
        metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
    return metadata
