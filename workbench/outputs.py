"""An output never destroys or moves an input, and what it replaces is kept."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp

from workbench.errors import WorkbenchError

EARLIER = "earlier"


def _identity(path: Path) -> tuple[int, int]:
    """The same for every spelling of one file: through links, or in other capitals where the disk ignores them."""
    status = path.stat()
    return status.st_dev, status.st_ino


def check_inputs_are_safe(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Refuse to go on if one of the files or folders that a command will replace or move is, or holds, an input."""
    at_risk = {_identity(output): output for output in outputs if os.path.exists(output)}
    for name in dict.fromkeys(inputs):
        path = Path(os.path.abspath(os.path.expanduser(name))) if name and "\0" not in str(name) else None
        if path is None or not os.path.exists(path):
            continue
        for place in (path, *path.parents, *path.resolve().parents):
            if output := at_risk.get(_identity(place)):
                raise WorkbenchError(
                    f"Writing {output} would replace or move {name}, which this command reads. Name another output."
                )


def new_archive(folder: Path) -> Path:
    """An empty folder under `earlier/`, for what is about to be replaced."""
    try:
        (folder / EARLIER).mkdir(exist_ok=True)
        return Path(mkdtemp(prefix=datetime.now().strftime("%Y-%m-%d-%H%M%S-"), dir=folder / EARLIER))
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from error
