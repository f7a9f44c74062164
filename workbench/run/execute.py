"""Execute one notebook with papermill, and say where and why it failed."""

import copy
import io
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from workbench.course.lessons import read_notebook
from workbench.files import NOTICE_LABELS
from workbench.lab.kernel import KERNEL_NAME, kernel_home, private_transport
from workbench.lab.parameters import INJECTED, as_json
from workbench.run.values import python_source
from workbench.signals import kill_tree

INJECTED_TAG = "injected-parameters"


def _place(count: int, source: str) -> str:
    return f"in cell [{count}] ({source.strip().splitlines()[0][:60]})"


@dataclass
class Execution:
    """The notebook as far as it ran."""

    notebook: Any
    seconds: float = 0.0
    failure: str | None = None
    place: str = "before its first cell"

    def on_notebook_start(self, notebook: Any) -> None:
        self.notebook = notebook

    def on_cell_execute(self, cell: Any, cell_index: int) -> None:
        count = sum(earlier.cell_type == "code" for earlier in self.notebook.cells[: cell_index + 1])
        self.place = _place(count, cell.source)


class _Notices(io.TextIOBase):
    """Gets all that a notebook prints, and passes the workbench's notices on to stderr."""

    def write(self, text: str) -> int:
        sys.stderr.writelines(line for line in text.splitlines(keepends=True) if line.startswith(NOTICE_LABELS))
        sys.stderr.flush()
        return len(text)


def _reason(error: Exception, timeout: float) -> str:
    if isinstance(error, papermill.PapermillExecutionError):
        return f"{error.ename}: {error.evalue}"
    if isinstance(error, CellTimeoutError):
        return f"it ran past its limit of {timeout:g} s. Raise --timeout, or shrink the sizes."
    if isinstance(error, DeadKernelError):
        return "the kernel died. If memory ran out, use a smaller model or smaller sizes."
    return f"{type(error).__name__}: {error}"


@contextmanager
def _kernel_manager(env: dict[str, str] | None) -> Iterator[type]:
    """The class that starts our kernel. However the block ends, no kernel outlives it."""
    started: list[AsyncKernelManager] = []
    with kernel_home() as home:
        private = private_transport(home)

        class Manager(AsyncKernelManager):
            def __init__(self, **options: Any) -> None:
                specs = KernelSpecManager(kernel_dirs=[str(home / "kernels")])
                super().__init__(kernel_spec_manager=specs, connection_file=str(home / "k.json"), **private, **options)
                started.append(self)

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                await super().start_kernel(**options, env=env or dict(os.environ))

        try:
            yield Manager
        finally:
            for manager in started:  # papermill cleans up only once the kernel has answered
                if (process := getattr(manager.provisioner, "process", None)) and process.poll() is None:
                    kill_tree(process.pid)


def _with_parameters(notebook: Any, parameters: dict[str, Any]) -> Any:
    """A copy with the cell that papermill would add. Papermill's own turns tuples, sets and a dict's keys into text."""
    notebook = copy.deepcopy(notebook)
    if parameters:
        cells = [cell for cell in notebook.cells if INJECTED_TAG not in cell.metadata.get("tags", [])]
        tagged = [index for index, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", [])]
        source = INJECTED + "".join(f"{name} = {python_source(value)}\n" for name, value in parameters.items())
        cells.insert(max(tagged, default=-1) + 1, nbformat.v4.new_code_cell(source, metadata={"tags": [INJECTED_TAG]}))
        notebook = nbformat.v4.upgrade(notebook)  # the new cell has an id, which older formats lack
        notebook.cells = cells
    return notebook


def execute(
    path: Path,
    parameters: dict[str, Any],
    timeout: float,
    working_folder: str | None = None,
    env: dict[str, str] | None = None,
    **client_options: Any,
) -> Execution:
    """Run a notebook for at most `timeout` seconds. Its notices and its stderr are passed on to our stderr.

    `working_folder` and `env` are the kernel's, if they are not to be ours.
    """
    run = Execution(read_notebook(path))
    start = time.monotonic()
    for cell in run.notebook.cells:  # a cell that is never reached must not show an earlier run's output
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # it would repeat what `failure` says
    try:
        with _kernel_manager(env) as manager:
            papermill.execute_notebook(
                _with_parameters(run.notebook, parameters),
                None,
                kernel_name=KERNEL_NAME,
                language="python",
                progress_bar=False,
                coalesce_streams=True,
                stdout_file=_Notices(),
                stderr_file=sys.stderr,
                resources={"metadata": {"path": working_folder}},
                kernel_manager_class=manager,
                shutdown_kernel="immediate",
                timeout_func=lambda _cell: max(1, math.ceil(start + timeout - time.monotonic())),
                on_notebook_start=run.on_notebook_start,
                on_cell_execute=run.on_cell_execute,
                **client_options,
            )
    except Exception as error:  # whatever went wrong, the other lessons should still run
        place = (
            _place(error.exec_count, error.source)
            if isinstance(error, papermill.PapermillExecutionError)
            else run.place
        )
        run.failure = f"{place}: {_reason(error, timeout)}"
    run.notebook.metadata.get("papermill", {}).pop("input_path", None)
    run.notebook.metadata.setdefault("papermill", {})["parameters"] = as_json(parameters)
    run.seconds = time.monotonic() - start
    return run
