"""The tokenizer of a converted file, which cuts text exactly as its Hugging Face folder did.

GGUF's own keys cannot say all that a tokenizer.json can: a normaliser, a space before the first word only, special
tokens that take the whitespace beside them. So `convert` also stores those settings, without the vocabulary, under a
key that llama.cpp ignores, and here the `tokenizers` library runs them.
"""

import json
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers

from workbench.errors import WorkbenchError
from workbench.tokenizer.bpe import usable_merges
from workbench.tokenizer.metadata import Metadata

KEY = "workbench.tokenizer.pipeline"
MODEL_OPTIONS = ("byte_fallback", "fuse_unk", "ignore_merges")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def describe(description: dict[str, Any], named_tokens: dict[str, str], prefixes_every_part: bool) -> str:
    """The value for `KEY`, from the content of a tokenizer.json."""
    model = description["model"]
    settings = {
        "normalizer": description["normalizer"],
        "pre_tokenizer": description["pre_tokenizer"],
        "model": {option: model[option] for option in MODEL_OPTIONS},
        "unknown": model["vocab"].get(model["unk_token"]),
        "added_tokens": {
            token["id"]: {flag: token[flag] for flag in TOKEN_FLAGS} for token in description["added_tokens"]
        },
        "named_tokens": named_tokens,
        "prefixes_every_part": prefixes_every_part,
    }
    return json.dumps(settings)


class Pipeline:
    """`control` are the ids that plain text must never produce."""

    def __init__(self, file: Metadata, spellings: list[str], control: Collection[int]) -> None:
        self._spellings = spellings
        self._control = control
        try:
            self._settings = json.loads(file.get(KEY, str))
            self.named_tokens = dict(self._settings["named_tokens"])
            self.prefixes_every_part = bool(self._settings["prefixes_every_part"])
            self._added = {int(token): flags for token, flags in self._settings["added_tokens"].items()}
            self._model = self._merging_model(file)
            self._plain = self._library(with_control=False)
            self._special = self._library(with_control=True)
        except WorkbenchError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise WorkbenchError(f"{file.path}: the key {KEY} is damaged: {error}. Convert the model again.") from error

    def _merging_model(self, file: Metadata) -> tokenizers.models.BPE:
        """Control tokens keep their ids, under names that no text spells."""
        secret = uuid.uuid4().hex
        names = [f"{secret}{t}" if t in self._control else spelling for t, spelling in enumerate(self._spellings)]
        vocabulary = {name: token for token, name in enumerate(names)}
        options = {option: self._settings["model"][option] for option in MODEL_OPTIONS}
        if self._settings["unknown"] is not None:
            options["unk_token"] = names[self._settings["unknown"]]
        return tokenizers.models.BPE(vocabulary, usable_merges(file, vocabulary), **options)

    def _library(self, with_control: bool, stand_ins: Mapping[str, str] | None = None) -> tuple[Any, dict[int, int]]:
        """A tokenizer, and the true ids of its added tokens, which it numbers in its own way."""
        steps = {step: self._settings[step] for step in ("normalizer", "pre_tokenizer")}
        library: Any = tokenizers.Tokenizer.from_str(
            json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
        )
        library.model = self._model
        added = {token: flags for token, flags in self._added.items() if with_control or token not in self._control}
        if stand_ins:  # they turn into text in the normaliser, so their tokens must be looked for before it
            restore = [normalizers.Replace(stand_in, text) for stand_in, text in stand_ins.items()]
            library.normalizer = normalizers.Sequence(restore + ([library.normalizer] if steps["normalizer"] else []))
            typed = set(stand_ins.values())
            early = [token for token in added if token in self._control or self._spellings[token] in typed]
            added |= {token: added[token] | {"normalized": False} for token in early}
        library.add_tokens([tokenizers.AddedToken(self._spellings[token], **flags) for token, flags in added.items()])
        return library, {library.token_to_id(self._spellings[token]): token for token in added}

    def encode(self, text: str, special: bool, stand_ins: Mapping[str, str]) -> list[int]:
        """Each key of `stand_ins` in `text` stands for its value as plain text."""
        library, true_ids = (
            self._library(special, stand_ins) if stand_ins else self._special if special else self._plain
        )
        return [true_ids.get(token, token) for token in library.encode(text).ids]
