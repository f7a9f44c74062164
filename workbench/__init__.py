"""A small, fast LLM engine to learn from and to measure. `docs/api.md` describes these names."""

from workbench.backends.reference import Reference
from workbench.cache.cells import Cells
from workbench.cost.calibration import calibrate
from workbench.cost.devices import Device
from workbench.cost.estimate import estimate
from workbench.engine.engine import Engine
from workbench.engine.generate import Generation
from workbench.engine.sampling_params import SamplingParams
from workbench.engine.step import Step
from workbench.errors import WorkbenchError
from workbench.files import announce_our_warnings as _announce_our_warnings
from workbench.measure.quality import perplexity
from workbench.results.frames import read_results
from workbench.serving.scheduler import Scheduler
from workbench.sources.loader import load, load_tokenizer
from workbench.version import __version__

__all__ = [
    "Cells",
    "Device",
    "Engine",
    "Generation",
    "Reference",
    "SamplingParams",
    "Scheduler",
    "Step",
    "WorkbenchError",
    "__version__",
    "calibrate",
    "estimate",
    "load",
    "load_tokenizer",
    "perplexity",
    "read_results",
]


_announce_our_warnings()
