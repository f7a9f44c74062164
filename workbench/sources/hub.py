"""Downloads from Hugging Face, into its client's own cache, which never shows a half file."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.sources.gguf_split import PART
from workbench.sources.hf_folder import SETTINGS_FILES

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # as llama.cpp's -hf tries them, before it takes the first model
NOT_A_MODEL = re.compile(r"(mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-)[^/]*$")
LOCAL_FILE = (
    'name a local file: wb.load("model.gguf"), `workbench generate -m model.gguf` '
    "or `workbench run -p model model.gguf`."
)
PROBE_SECONDS = 3
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Unreachable(WorkbenchError):
    """The hub gave nothing. What is in a cache may still serve."""


@contextlib.contextmanager
def _client(repo: str) -> Iterator[Any]:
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


def _models(names: Collection[str]) -> dict[str, list[str]]:
    """Each whole GGUF model with its files. Where one is there both whole and split, the whole file serves."""
    groups: dict[str, list[str]] = {}
    for name in sorted(name for name in names if name.endswith(".gguf")):
        groups.setdefault(PART.sub(".gguf", name), []).append(name)
    whole = {name: [name] for name, files in groups.items() if name in files}
    split = {
        name: files for name, files in groups.items() if (part := PART.search(files[0])) and int(part[2]) == len(files)
    }
    return dict(sorted((split | whole).items()))


def _matching(names: Collection[str], wanted: str | None) -> list[list[str]]:
    """The models that `wanted` could mean: a file's name, a type such as Q8_0, or None for the default."""
    models = _models(names)
    candidates = {name: files for name, files in models.items() if not NOT_A_MODEL.search(name)}
    if wanted is None:
        return [*(files for quant in DEFAULT_QUANTS for files in _matching(names, quant)), *candidates.values()][:1]
    if (name := PART.sub(".gguf", wanted)) in models:
        return [models[name]]
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    return [files for name, files in candidates.items() if ending.search(name)]


class Repo:
    """A model repository. Without a network, it is what the client's cache holds of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_fallback = False  # whether the caller has an older copy, and would rather use it than wait
        self._offline: Unreachable | None = None

    @functools.cached_property
    def _cached(self) -> list[dict[str, Path]]:
        """The files of each revision in the client's cache, the newest first."""
        with _client(self.name) as client:
            from huggingface_hub.errors import CacheNotFound

            try:
                repos = [r for r in client.scan_cache_dir().repos if (r.repo_id, r.repo_type) == (self.name, "model")]
            except CacheNotFound:
                repos = []
        revisions = sorted((revision for repo in repos for revision in repo.revisions), key=lambda r: -r.last_modified)
        return [{f.file_path.relative_to(r.snapshot_path).as_posix(): f.file_path for f in r.files} for r in revisions]

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Every file's name and bytes."""
        try:
            with _client(self.name) as client:
                if self.has_fallback or self._cached:  # the listing itself has no time limit, and retries
                    address = f"{client.HfApi().endpoint}/api/models/{self.name}"
                    client.get_session().head(address, timeout=PROBE_SECONDS)
                entries = client.list_repo_tree(self.name, recursive=True)
                return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        except Unreachable as error:
            if not self._cached:
                raise
            self._offline = error
            return {name: path.stat().st_size for name, path in self._cached[0].items()}

    @property
    def holds_only_gguf(self) -> bool:
        convertible = "config.json" in self.sizes and any(name.endswith(".safetensors") for name in self.sizes)
        return not convertible and bool(_matching(self.sizes, None))

    def may_lack_settings(self) -> bool:
        """Without a network, the cache may hold only the few files that release 0.1 fetched."""
        if "generation_config.json" in self.sizes or not self._offline:
            return False
        if self.has_fallback:
            raise self._offline
        return True

    def fetch(self, name: str, again: bool = False) -> Path:
        if self._offline:
            if again or name not in self._cached[0]:
                raise self._offline
            return self._cached[0][name]
        with _client(self.name) as client:
            return Path(client.hf_hub_download(self.name, name, force_download=again))

    def fetch_settings(self) -> Path:
        """The folder, with all of the model but its weights."""
        for needed in ("config.json", "tokenizer.json", "*.safetensors"):
            if not fnmatch.filter(self.sizes, needed):
                hint = (
                    f"Name one of its GGUF files: {self.name}:Q8_0" if _models(self.sizes) else "Use another repository"
                )
                raise self._offline or WorkbenchError(f"{self.name} has no {needed} to convert. {hint}.")
        announce(f"Fetching {self.name} from Hugging Face.")
        folder = self.fetch("config.json").parent
        for name in self.sizes:
            if name != "config.json" and any(fnmatch.fnmatchcase(name, pattern) for pattern in SETTINGS_FILES):
                self.fetch(name)
        return folder

    def peek(self, name: str, count: int) -> bytes:
        """A file's first bytes, or none: if the file cannot be had, fetching it will say why."""
        with contextlib.suppress(Unreachable), _client(self.name) as client:
            from huggingface_hub.utils import build_hf_headers

            headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
            address = client.hf_hub_url(self.name, name)
            return client.get_session().get(address, headers=headers, timeout=10).content[:count]
        return b""

    def gguf_files(self, wanted: str | None) -> list[str]:
        """The files of one GGUF model. One that is named, and was fetched before, needs no network."""
        for revision in self._cached if wanted else ():
            if len(found := _matching(revision, wanted)) == 1:
                return found[0]
        if len(found := _matching(self.sizes, wanted)) == 1:
            return found[0]
        listed = [name for files in found for name in files] or fnmatch.filter(self.sizes, "*.gguf") or ["none"]
        raise self._offline or WorkbenchError(
            f"{wanted!r} does not name one whole model in {self.name}. Its GGUF files: {', '.join(listed)}."
        )

    def fetched_before(self, names: list[str]) -> Path | None:
        """The first of these files, if the client's cache has them all."""
        return next((revision[names[0]] for revision in self._cached if revision.keys() >= set(names)), None)
