"""How JupyterLab saves and opens a notebook that has live controls.

A control lives in its kernel. Once that has ended, JupyterLab would show the control as an error message. So the file
gets a line of text in its place, and opening the file brings the control back only while its kernel still runs, as it
does after a reload of the page.
"""

from collections.abc import Iterator
from typing import Any

import psutil
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager

from workbench.lab.controls import NOT_LIVE, OWNER, WIDGET

Model = dict[str, Any]  # what Jupyter knows of a file, with its content


def _controls(model: Model) -> Iterator[dict[str, Any]]:
    """The outputs that `controls.present` made."""
    if model.get("type") == "notebook" and model.get("content"):
        for cell in model["content"].get("cells", []):
            yield from (output for output in cell.get("outputs", []) if OWNER in output.get("metadata", {}))


def _is_running(owner: Any) -> bool:
    try:
        process = psutil.Process(owner["pid"])
        return process.create_time() == owner["started"] and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, LookupError, TypeError, ValueError):  # the file may be anybody's
        return False


class Contents(AsyncLargeFileManager):
    """Jupyter's own access to files, with that one change."""

    async def save(self, model: Model, path: str = "") -> Model:
        for output in _controls(model):
            if WIDGET in output.get("data", {}):
                output["metadata"][OWNER]["view"] = output["data"][WIDGET]
                output["data"] = {"text/plain": NOT_LIVE}
        return await super().save(model, path)

    async def get(self, *arguments: Any, **options: Any) -> Model:
        model = await super().get(*arguments, **options)
        for output in _controls(model):
            owner = output["metadata"][OWNER]
            if _is_running(owner) and "view" in owner:
                output["data"][WIDGET] = owner["view"]
        return model
