"""What a folder's generation_config.json says about stopping and repetition, and what else it asks for."""

import warnings
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, real_number
from workbench.sources.hf_folder import read_json

# Key -> its value that changes nothing. These decide what may be written, or when it ends.
REFUSED: dict[str, Any] = {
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
# The key under which llama.cpp's converter stores the model's own repetition penalty.
REPETITION_PENALTY = "general.sampling.penalty_repeat"


def _settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    return path, read_json(path)


def sampling_keys(folder: Path) -> dict[str, Any]:
    """Return the GGUF key of the repetition penalty, if there is one. transformers applies it to greedy text too."""
    path, settings = _settings(folder)
    if (penalty := settings.get("repetition_penalty")) in (None, 1):
        return {}
    return {REPETITION_PENALTY: real_number(f"repetition_penalty in {path}", penalty, 0.001)}


def end_tokens(folder: Path, hf_config: dict[str, Any]) -> list[int]:
    """Return the ids at which transformers' `generate` stops."""
    path, settings = _settings(folder)
    if strings := settings.get("stop_strings"):
        raise WorkbenchError(
            f"{path} sets stop_strings, which a GGUF file cannot hold. Remove it from a copy of the folder, and pass "
            f"stop={strings!r:.80} when you generate. On the command line, give --stop once for each string."
        )
    for key, neutral in REFUSED.items():
        if settings.get(key) not in (None, neutral):
            raise WorkbenchError(
                f"{path} sets {key}, which the engine does not apply. Remove it from a copy of the folder."
            )
    if settings.get("num_beams") not in (None, 1):
        warnings.warn(f"{path} sets num_beams, which the engine does not apply: the text may differ.", stacklevel=1)
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    return [token for token in ends if isinstance(token, int) and 0 <= token < hf_config["vocab_size"]]
