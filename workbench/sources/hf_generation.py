"""What a folder's generation_config.json says about stopping, and what it asks for that the engine does not do."""

import warnings
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.sources.hf_folder import read_json

# Key -> its value that changes nothing. These decide what may be written, or when it ends.
REFUSED: dict[str, Any] = {
    "stop_strings": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}
# Publishers recommend these for sampling, but transformers applies them to greedy text too.
WARNED = {"repetition_penalty": 1, "num_beams": 1}


def end_tokens(folder: Path, hf_config: dict[str, Any]) -> list[int]:
    """The ids at which transformers' `generate` stops."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    settings = read_json(path)
    for key, neutral in REFUSED.items():
        if settings.get(key) not in (None, neutral):
            raise WorkbenchError(
                f"{path} sets {key}, which the engine does not apply. Remove it from a copy of the folder."
            )
    for key, neutral in WARNED.items():
        if settings.get(key) not in (None, neutral):
            warnings.warn(f"{path} sets {key}, which the engine does not apply: the text may differ.", stacklevel=1)
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    return [token for token in ends if isinstance(token, int) and 0 <= token < hf_config["vocab_size"]]
