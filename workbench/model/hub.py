"""Downloads from Hugging Face, into its client's own cache, which never shows a half file."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files import announce
from workbench.model.gguf_split import PART
from workbench.model.model import check_fits

MODEL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "model*.safetensors*"]


@contextlib.contextmanager
def _client(what: str) -> Iterator[Any]:
    import huggingface_hub  # slow to import, and a cached model does not need it

    try:
        yield huggingface_hub
    except WorkbenchError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise WorkbenchError(
            f"Cannot fetch {what}, and it is not in the cache: {reason}\n"
            'Check the name and the network, or name a local file: wb.load("model.gguf"), '
            "`workbench generate -m model.gguf` or `workbench run -p model model.gguf`."
        ) from error


def fetch_folder(repo: str) -> Path:
    """A model's config, tokenizer and safetensors weights."""
    announce(f"Fetching {repo} from Hugging Face.")
    with _client(repo) as client:
        folder = Path(client.snapshot_download(repo, allow_patterns=MODEL_FILES))
        if not any(folder.glob("*.safetensors")):
            raise FileNotFoundError(f"found no safetensors weights. If it holds GGUF files, name one: {repo}:Q8_0")
    return folder


def _matching(names: Iterable[str], wanted: str) -> dict[str, list[str]]:
    """The models that `wanted`, a file's name or a type such as Q8_0, could mean, each with its files."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        whole = PART.sub(".gguf", name)
        by_type = re.search(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", whole, re.IGNORECASE) and "mmproj" not in name
        if whole == PART.sub(".gguf", wanted) or by_type:
            models.setdefault(whole, []).append(name)
    return models


def _all_parts(files: list[str]) -> list[str]:
    """Some repositories hold a model both whole and split. The split one counts only if no part is missing."""
    if whole := [name for name in files if not PART.search(name)]:
        return whole
    part = PART.search(files[0])
    return files if part and int(part[2]) == len(files) else []


def _in_cache(client: Any, repo: str, wanted: str) -> Path | None:
    with contextlib.suppress(client.errors.CacheNotFound):
        cached = [r for r in client.scan_cache_dir().repos if (r.repo_id, r.repo_type) == (repo, "model")]
        for revision in sorted((v for r in cached for v in r.revisions), key=lambda v: -v.last_modified):
            names = [file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files]
            models = list(_matching(names, wanted).values())
            if len(models) == 1 and (files := _all_parts(models[0])):
                return revision.snapshot_path / files[0]
    return None


def fetch_gguf(repo: str, wanted: str) -> Path:
    """A GGUF file, with all its parts. One that was fetched before needs no network."""
    with _client(f"{repo}:{wanted}") as client:
        if path := _in_cache(client, repo, wanted):
            return path
        entries = client.list_repo_tree(repo, recursive=True)
        sizes = {entry.path: entry.size for entry in entries if entry.path.endswith(".gguf")}
        models = _matching(sizes, wanted)
        if len(models) != 1 or not (files := _all_parts(*models.values())):
            listed = ", ".join([name for files in models.values() for name in files] or sizes) or "none"
            raise WorkbenchError(f"{wanted!r} does not name one whole model in {repo}. Its GGUF files: {listed}.")
        check_fits(f"{repo}:{wanted}", sum(sizes[name] for name in files))
        announce(f"Fetching {files[0]} from {repo}.")
        paths = [client.hf_hub_download(repo, name) for name in files]
    return Path(paths[0])
