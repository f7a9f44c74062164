"""Open the safetensors files of a Hugging Face folder."""

import json
import re
from pathlib import Path

import safetensors

from workbench.errors import WorkbenchError
from workbench.model.tensors import Tensor, Type
from workbench.sources.hf_folder import weight_files
from workbench.sources.storage import Storage

# The parts for images, for sound and for multi-token prediction, and the RoPE frequencies that old folders store.
UNUSED = re.compile(
    r"(model\.)?(vision_tower|visual|multi_modal_projector|embed_vision|vision_embedder|audio_tower|embed_audio|mtp)\."
    r"|.*rotary_emb\.inv_freq$|__metadata__$"
)
# The end of the name of one of qwen4exp's lists of 64-bit numbers -> its field of `Config`.
HASH_CONSTANTS = {
    ".layer_multipliers": "ngram_multipliers",
    ".ngram_heads_vocab_sizes": "ngram_sizes",
    ".ngram_heads_offsets": "ngram_offsets",
}


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. It cannot give BF16 to NumPy, so the bytes are read here."""
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise WorkbenchError(f"{path} cannot be read as safetensors: {error}. Download it again.") from error
    storage = Storage(path)
    length = int.from_bytes(storage.file.read(8), "little")
    tensors = {}
    for name, record in json.loads(storage.file.read(length)).items():
        if UNUSED.match(name):
            continue
        is_hash = record["dtype"] == "I64" and name.endswith(tuple(HASH_CONSTANTS))
        if not (is_hash or record["dtype"] in ("F32", "F16", "BF16")) or not record["shape"]:
            raise WorkbenchError(f"{path}: {name} is no tensor of F32, F16 or BF16. Use the unquantised model.")
        offset = 8 + length + record["data_offsets"][0]
        tensors[name] = storage.tensor(name, tuple(record["shape"]), Type[record["dtype"]], offset)
    return tensors


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the tensors of a folder's text model, under the names that they have there."""
    present = [file.relative_to(folder).as_posix() for file in folder.rglob("*.safetensors*")]
    stored: dict[str, Tensor] = {}
    for file in weight_files(folder, present):
        stored |= _read_safetensors(folder / file)
    return stored
