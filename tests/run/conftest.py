import pytest

from workbench.course.lessons import read_notebook
from workbench.run.execute import Execution


@pytest.fixture
def without_kernels(monkeypatch):
    """`run` and `sweep` execute a notebook's cells in this process, which saves seconds for each."""

    def execute(path, parameters, timeout):
        run = Execution(read_notebook(path))
        namespace = {}
        try:
            for cell in (cell for cell in run.notebook.cells if cell.cell_type == "code"):
                exec(cell.source, namespace)
                if "parameters" in cell.metadata.get("tags", []):
                    namespace |= parameters
        except Exception as error:
            run.failure = f"{type(error).__name__}: {error}"
        return run

    monkeypatch.setattr("workbench.run.lesson_runs.execute", execute)
