"""A GGUF file's keys, which are all that a tokenizer is made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

REQUIRED: Any = object()


@dataclass(frozen=True)
class Metadata:
    path: Path
    metadata: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """The value of `key`, which must be of type `kind`. An int will do for a float."""
        if key not in self.metadata:
            if default is REQUIRED:
                raise WorkbenchError(f"{self.path} lacks the key {key}. Convert the model again.")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise WorkbenchError(f"{self.path}: the key {key} should be one {kind.__name__}, not {value!r:.60}.")
        return value

    def get_list(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """The value of `key`, which must be a list of `kind`."""
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise WorkbenchError(f"{self.path}: the key {key} should be a list of {kind.__name__}.")
        return values
