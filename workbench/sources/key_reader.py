"""Read the keys under a GGUF file's architecture, and note which were read, so that the others can be refused."""

from typing import Any

from workbench.errors import WorkbenchError, whole_number
from workbench.sources.gguf_reader import GGUFFile
from workbench.sources.unused_keys import refusal
from workbench.tokenizer.metadata import REQUIRED


class MissingKey(WorkbenchError):
    """The file lacks a key that has no default. If only its start was read, the key may still come."""


class KeyReader:
    """Keys are named without the architecture's prefix."""

    def __init__(self, file: GGUFFile, architecture: str, predicts_tokens: bool) -> None:
        self.file = file
        self.architecture = architecture
        self.used: set[str] = set()
        self._blocks = whole_number("The model's layers", self._scalar("block_count", int, REQUIRED), 1, 4096)
        # `block_count` includes the blocks for multi-token prediction. They come last, and the engine leaves them out.
        extra = self._scalar("nextn_predict_layers", int, 0) if predicts_tokens else 0
        self.layers = self._blocks - whole_number("The model's nextn_predict_layers", extra, 0, self._blocks - 1)

    def _name(self, key: str) -> str:
        self.used.add(key)
        return f"{self.architecture}.{key}"

    def _require(self, key: str) -> str:
        if (name := self._name(key)) not in self.file.metadata:
            raise MissingKey(f"{self.file.path} lacks the key {name}. Convert the model again.")
        return name

    def _scalar(self, key: str, kind: type, default: Any) -> Any:
        return self.file.get(self._require(key) if default is REQUIRED else self._name(key), kind, default)

    def is_list(self, key: str) -> bool:
        return isinstance(self.file.metadata.get(f"{self.architecture}.{key}"), list)

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """Return one value. A whole number may be stated for each layer, if it is the same in all."""
        if kind is int and self.is_list(key):
            return self._only(key, self.numbers(key))
        return self._scalar(key, kind, default)

    def numbers(self, key: str) -> list[int]:
        return self.file.get_list(self._require(key), int)

    def per_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """Return a number or a flag for each layer. The file may state a single number for all of them."""
        if not self.is_list(key):
            return [self._scalar(key, int, default)] * self.layers
        name = self._name(key)
        values = self.file.metadata[name]
        if len(values) not in (self.layers, self._blocks) or not all(isinstance(value, int) for value in values):
            raise WorkbenchError(
                f"{self.file.path} has {self.layers} layers, but {len(values)} in {name}, which needs a whole number "
                "for each. Convert the model again."
            )
        return list(map(int, values[: self.layers]))

    def in_layers(self, key: str, layers: list[int], default: Any = REQUIRED) -> int:
        """Return the number that all of these layers have, or 0 if there are no such layers."""
        values = self.per_layer(key, default)
        return self._only(key, [values[layer] for layer in layers]) if layers else 0

    def _only(self, key: str, values: list[int]) -> int:
        if len(set(values)) != 1:
            raise refusal(self.file, f"another {self._name(key)} in some layers than in others")
        return values[0]
