"""A prompt cache file, like llama.cpp's `--prompt-cache`: an exported prompt that spares a later run its prefill."""

import os
import tempfile

from workbench.cache.index import common_length
from workbench.engine import export
from workbench.engine.model_runner import ModelRunner
from workbench.errors import WorkbenchError, path_of
from workbench.files import remove_partials, write_bytes
from workbench.outputs import locked_file

WAIT_SECONDS = 60  # for another process that is writing the same file


class PromptCache:
    """The file at `path`, for one prompt. A file that is not a prompt cache of this engine is refused, and kept."""

    def __init__(self, runner: ModelRunner, path: str | os.PathLike[str], prompt: list[int]) -> None:
        self._runner = runner
        self._path = path_of("prompt_cache", path)
        self._saved = self._read()
        common = common_length(self._saved.tokens[: self._saved.exact], prompt) if self._saved else 0
        self.reusable = min(common, len(prompt) - 1)  # the last token must run, because logits are not saved
        states = self._saved and self._saved.states
        lacks_state = states and self.reusable and self.reusable - 1 not in states[0]  # as for a longer prompt's start
        self._is_current = common == len(prompt) and not lacks_state
        if not self._is_current:
            self._check_writable()

    def _read(self) -> export.Exported | None:
        name = f"The prompt cache {self._path}"
        try:
            with self._path.open("rb") as file:
                if not (header := file.read(export.HEADER_BYTES)):
                    return None
                export.check_header(header, name)  # before a large file that is something else is read
                return export.read(self._runner, header + file.read(), name)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise WorkbenchError(
                f"Cannot read the prompt cache {self._path}: {error.strerror}. Name a file."
            ) from error
        except WorkbenchError as error:
            raise WorkbenchError(
                f"{error} To start a new prompt cache, name another file or delete this one."
            ) from None

    def _check_writable(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise WorkbenchError(
                f"Cannot write the prompt cache {self._path}: {error.strerror}. Choose another place."
            ) from error

    def restore(self, seq: int) -> None:
        """Put the prompt's first `reusable` tokens in place of what the sequence holds."""
        assert self._saved
        export.restore(self._runner, self._saved.first(self.reusable), seq)
        self._saved = None

    def save(self, seq: int) -> None:
        """Replace the file with the sequence, which now holds the prompt, unless the file has the prompt already."""
        if not self._is_current:
            self._is_current = True
            with locked_file(self._path, WAIT_SECONDS):
                remove_partials(self._path)
                write_bytes(self._path, export.export(self._runner, seq, least_weight=0))
