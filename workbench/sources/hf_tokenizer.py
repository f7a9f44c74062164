"""Turn a Hugging Face folder's tokenizer and chat templates into GGUF keys."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from workbench.errors import WorkbenchError
from workbench.files import read_text
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.hf_folder import read_json
from workbench.sources.hf_generation import end_tokens
from workbench.sources.hf_pipeline import read_tokenizer
from workbench.tokenizer import gemma4, pipeline, spm
from workbench.tokenizer.bpe import SPLIT_RULES
from workbench.tokenizer.tokenizer import MORE_ENDS, TEMPLATE, Tokenizer

# The known split rules cut this text in their own ways, so it identifies a rule by its effect.
PROBE = "I'M he's  camelCase 12345 x7 ½²\n\n\t(a)\n/\n  naïve 中文 ...  \r\n  42 end  "
MARKS_PROBE = "नमस्ते !\u0301!"  # Qwen3.5's rule differs from Qwen2's only at combining marks


def _byte_level_keys(
    folder: Path, library: tokenizers.Tokenizer, model: dict[str, Any], model_type: str
) -> dict[str, Any]:
    def cuts_alike(name: str, text: str) -> bool:
        pieces = library.pre_tokenizer.pre_tokenize_str(text) if library.pre_tokenizer else None
        return SPLIT_RULES[name].pre_tokenizer().pre_tokenize_str(text) == pieces

    def fit(name: str) -> tuple[bool, ...]:
        merges_alike = SPLIT_RULES[name].whole_piece_first == model["ignore_merges"]
        return cuts_alike(name, MARKS_PROBE), merges_alike, name == model_type

    if not (same := [name for name in SPLIT_RULES if cuts_alike(name, PROBE)]):
        raise WorkbenchError(
            f"The tokenizer in {folder} is neither SentencePiece BPE nor byte-level BPE with a known pre-tokenizer "
            f"({', '.join(SPLIT_RULES)}). See docs/models.md."
        )
    return {"model": "gpt2", "pre": max(same, key=fit)}


def _sentencepiece_keys(library: tokenizers.Tokenizer, model: dict[str, Any], spellings: list[str]) -> dict[str, Any]:
    """tokenizer.json lists SentencePiece's scores as an order of merges, which turns back into scores."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    return {
        "model": "llama",
        "scores": [-float(ranks.get(spelling, len(model["merges"]))) for spelling in spellings],
        "add_space_prefix": _has_prefix(library, "a"),
    }


def _has_prefix(library: tokenizers.Tokenizer, text: str) -> bool:
    """Whether a space is put before the last word of `text`."""
    return "".join(library.encode(text, add_special_tokens=False).tokens).endswith(spm.SPACE + text[-1])


def _vocabulary(folder: Path, library: tokenizers.Tokenizer, size: int, is_spm: bool) -> tuple[list[str], list[int]]:
    """Spellings and types, padded to the rows of the embedding table."""
    ids = library.get_vocab()
    if max(ids.values()) >= size:
        raise WorkbenchError(f"The tokenizer in {folder} has more tokens than config.json's vocab_size of {size}.")
    spellings = [f"[PAD{token}]" for token in range(size)]
    types = [TokenType.UNUSED] * size
    for spelling, token in ids.items():
        spellings[token] = spelling
        types[token] = TokenType.BYTE if is_spm and spm.BYTE_TOKEN.fullmatch(spelling) else TokenType.NORMAL
    for token, added in library.get_added_tokens_decoder().items():
        # DeepSeek's turn markers are not flagged as special, but typed text must not produce them.
        is_marker = (added.content[:2], added.content[-2:]) in (("<|", "|>"), ("<｜", "｜>"))
        is_control = is_marker or (added.special and len(added.content) > 1)  # some models pad with "!"
        if is_control or not (is_spm and spm.SPACE in added.content):  # Gemma adds runs of spaces, spelled as pieces
            types[token] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return spellings, [int(kind) for kind in types]


def _ends_of_text(
    folder: Path, library: tokenizers.Tokenizer, named: dict[str, str], hf: dict[str, Any]
) -> dict[str, Any]:
    """BOS and EOS, and whether they are added. Only tokenizer.json's post-processor decides that."""
    keys: dict[str, Any] = {}
    for role in ("bos", "eos"):
        found = library.token_to_id(named.get(f"{role}_token", ""))
        found = hf.get(f"{role}_token_id") if found is None else found
        first = found[0] if isinstance(found, list) and found else found
        if isinstance(first, int) and 0 <= first < hf["vocab_size"]:
            keys[f"{role}_token_id"] = first
    encoded = library.encode("a")
    own = [place for place, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
    for role, added in {"bos": encoded.ids[: own[0]], "eos": encoded.ids[own[-1] + 1 :]}.items():
        if len(added) > 1:
            raise WorkbenchError(
                f"The post_processor in {folder / 'tokenizer.json'} adds several tokens at one end of a text."
            )
        keys[f"add_{role}_token"] = bool(added)
        if added:
            keys[f"{role}_token_id"] = added[0]
    return keys


def _templates(folder: Path) -> dict[str, str]:
    """Template files win over tokenizer_config.json."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    stored = read_json(folder / "tokenizer_config.json", required=False).get("chat_template") or []
    if files:
        templates = {name: read_text(str(file)) for name, file in files.items()}
    elif isinstance(stored, list):
        templates = {entry["name"]: entry["template"] for entry in stored}
    else:
        templates = stored if isinstance(stored, dict) else {"default": stored}
    return {TEMPLATE if name == "default" else f"{TEMPLATE}.{name}": text for name, text in templates.items() if text}


def _check_same_ids(folder: Path, metadata: dict[str, Any], library: tokenizers.Tokenizer, markers: list[str]) -> None:
    """Whatever this file has overlooked must end as a refusal, not as other tokens."""
    ours = Tokenizer(GGUFFile(folder, metadata, {}))
    for text in (PROBE, *(f"a{marker}b {marker} c\n{marker}\n" for marker in markers)):
        if ours.encode(text, add_bos=False, special=True) != library.encode(text, add_special_tokens=False).ids:
            raise WorkbenchError(f"The tokenizer in {folder} cuts {text!r} in a way that the engine cannot follow.")


def tokenizer_metadata(folder: Path, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The `tokenizer.*` keys, and ours for what those cannot say."""
    library, named = read_tokenizer(folder, hf_config)
    description = json.loads(library.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise WorkbenchError(f"The tokenizer in {folder} is a {model['type']} model; the engine runs BPE.")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise WorkbenchError(f"The tokenizer in {folder} sets {option}, which the engine does not apply.")
    is_spm = model["byte_fallback"] and "ByteLevel" not in json.dumps(description["pre_tokenizer"])
    spellings, types = _vocabulary(folder, library, hf_config["vocab_size"], is_spm)
    if not is_spm:
        keys = _byte_level_keys(folder, library, model, hf_config["model_type"])
    elif hf_config["model_type"] == "gemma4_text" and not _has_prefix(library, "a"):
        keys = {"model": "gemma4", "add_space_prefix": False}
        for token, added in library.get_added_tokens_decoder().items():
            if added.content in gemma4.MARKUP:
                types[token] = TokenType.USER_DEFINED.value
    else:
        keys = _sentencepiece_keys(library, model, spellings)
    keys |= {"tokens": spellings, "token_type": types, "merges": [" ".join(pair) for pair in model["merges"]]}
    keys |= _ends_of_text(folder, library, named, hf_config)
    more_ends = [token for token in end_tokens(folder, hf_config) if token != keys.get("eos_token_id")]
    keys |= dict(zip(("eot_token_id", "eom_token_id"), more_ends, strict=False))  # all that llama.cpp can be told

    markers = [token["content"] for token in description["added_tokens"]]
    prefixes_every_part = any(_has_prefix(library, f"{marker}a") for marker in markers[:3])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(folder)
    metadata[pipeline.KEY] = pipeline.describe(description, named, prefixes_every_part)
    if more_ends:
        metadata[MORE_ENDS] = more_ends
    _check_same_ids(folder, metadata, library, markers)
    return metadata
