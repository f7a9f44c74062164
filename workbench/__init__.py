"""A small, fast LLM engine to learn from and to measure. `docs/api.md` describes these names."""

from workbench.cache.cells import Cells
from workbench.engine.engine import Engine
from workbench.engine.step import Step
from workbench.errors import WorkbenchError
from workbench.model.sources import load, load_tokenizer
from workbench.serving.scheduler import Scheduler
from workbench.version import __version__

__all__ = ["Cells", "Engine", "Scheduler", "Step", "WorkbenchError", "__version__", "load", "load_tokenizer"]
