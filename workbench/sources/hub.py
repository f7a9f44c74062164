"""A model repository on Hugging Face. The `huggingface_hub` client makes every request and keeps every download."""

import contextlib
import fnmatch
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.sources.gguf_choice import matching_models
from workbench.sources.hf_folder import SETTINGS_FILES

LOCAL_FILE = (
    'name a local file: wb.load("model.gguf"), `workbench generate -m model.gguf` '
    "or `workbench run -p model model.gguf`."
)
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
SECONDS_WITH_A_COPY = 5  # how long a listing may take when the client's cache can serve instead
# A repository may lack these. But if it has one, a conversion without it gets other tokens or other end tokens.
OPTIONAL_SETTINGS = ("generation_config.json", "tokenizer_config.json")


class Unreachable(WorkbenchError):
    """The hub gave nothing. What is in a cache may still serve."""


@contextlib.contextmanager
def _client(repo: str) -> Iterator[Any]:
    """Yield the `huggingface_hub` module, and turn its errors into ours."""
    import huggingface_hub  # slow to import, and a converted model does not need it
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield huggingface_hub
    except WorkbenchError:
        raise
    except GatedRepoError as error:
        reason = f" The hub says: {error.server_message}" if error.server_message else ""
        raise Unreachable(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {LOG_IN}.{reason}"
        ) from error
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, RepositoryNotFoundError) or status == 401:  # to a stranger, missing and private look alike
            raise Unreachable(
                f"{repo} was not found on Hugging Face, and is no file or folder here. Check the spelling. "
                f"If the repository is private, or your token has expired, {LOG_IN}."
            ) from error
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise Unreachable(
            f"Cannot fetch {repo}, and it is not in the cache: {reason}\n"
            f"Check the name and the network, or {LOCAL_FILE}"
        ) from error


def _files_in(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}


class Repo:
    """A model repository. Without a network, it is what the client's cache holds of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._offline: Unreachable | None = None  # why the hub gave no listing

    @functools.cached_property
    def _snapshots(self) -> list[Path]:
        """The client's folders for this repository: that of the latest commit that it saw, then the older ones."""
        with contextlib.suppress(Unreachable), _client(self.name) as client:
            # Ignoring every file asks for the folder as it is, however few of the files it holds.
            latest = Path(client.snapshot_download(self.name, local_files_only=True, ignore_patterns="*"))
            return list(dict.fromkeys([latest, *sorted(latest.parent.iterdir())]))
        return []

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Every file's name and bytes. A mirror may list no sizes, and then they are 0."""
        try:
            with _client(self.name) as client:
                from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

                seconds = SECONDS_WITH_A_COPY if self._snapshots else HF_HUB_ETAG_TIMEOUT
                files = client.HfApi().model_info(self.name, files_metadata=True, timeout=seconds).siblings
                return {file.rfilename: file.size or 0 for file in files}
        except Unreachable as error:
            if not self._snapshots:
                raise
            self._offline = error
            return _files_in(self._snapshots[0])

    @property
    def holds_only_gguf(self) -> bool:
        convertible = "config.json" in self.sizes and any(name.endswith(".safetensors") for name in self.sizes)
        return not convertible and bool(matching_models(self.sizes, None))

    def fetch(self, name: str, again: bool = False) -> Path:
        """Download a file into the client's cache, unless it is there. `again` replaces a damaged copy."""
        if self._offline and (again or name not in self.sizes):
            raise self._offline
        with _client(self.name) as client:
            options = {"force_download": again, "local_files_only": bool(self._offline)}
            return Path(client.hf_hub_download(self.name, name, **options))

    def _confirm_absent(self, name: str) -> None:
        """Online, ask for the file, so that the client notes its absence. Offline, insist on that note."""
        with _client(self.name) as client:
            if self._offline and client.try_to_load_from_cache(self.name, name) is None:
                raise Unreachable(
                    f"The downloaded copy of {self.name} lacks {name}, which may set the model's tokens, and Hugging "
                    f"Face is out of reach. Load it once with a network. If the repository has no such file, name the "
                    f"folder itself: {self._snapshots[0]}"
                )
        with contextlib.suppress(Unreachable):
            self.fetch(name)

    def fetch_settings(self) -> Path:
        """Download all of the model but its weights, and return the folder."""
        for needed in ("config.json", "tokenizer.json", "*.safetensors"):
            if not fnmatch.filter(self.sizes, needed):
                has_gguf = matching_models(self.sizes, None)
                hint = f"Name one of its GGUF files: {self.name}:Q8_0" if has_gguf else "Use another repository"
                raise self._offline or WorkbenchError(f"{self.name} has no {needed} to convert. {hint}.")
        for name in OPTIONAL_SETTINGS:
            if name not in self.sizes:
                self._confirm_absent(name)
        if not self._offline:
            announce(f"Fetching {self.name} from Hugging Face.")
        folder = self.fetch("config.json").parent
        for name in self.sizes:
            if name != "config.json" and any(fnmatch.fnmatchcase(name, pattern) for pattern in SETTINGS_FILES):
                self.fetch(name)
        return folder

    def peek(self, name: str, count: int) -> bytes:
        """The first `count` bytes of a file, without downloading the rest."""
        with _client(self.name) as client:
            remote = client.HfFileSystem(skip_instance_cache=True)  # a kept instance would keep its listings
            return remote.read_bytes(f"{self.name}/{name}", 0, count, cache_type="none")

    def gguf_files(self, wanted: str | None) -> list[str]:
        """The files of one GGUF model. One that is named, and was fetched before, needs no network."""
        for snapshot in self._snapshots if wanted else ():
            if len(found := matching_models(_files_in(snapshot), wanted)) == 1:
                return found[0]
        if len(found := matching_models(self.sizes, wanted)) == 1:
            return found[0]
        listed = [name for files in found for name in files] or fnmatch.filter(self.sizes, "*.gguf") or ["none"]
        raise self._offline or WorkbenchError(
            f"{wanted!r} does not name one whole model in {self.name}. Its GGUF files: {', '.join(listed)}."
        )

    def fetched_before(self, names: list[str]) -> Path | None:
        """The first of these files, if the client's cache has them all."""
        whole = (snapshot for snapshot in self._snapshots if all((snapshot / name).is_file() for name in names))
        return next((snapshot / names[0] for snapshot in whole), None)
