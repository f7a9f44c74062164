"""All that a notebook needs beside the engine: `from workbench import lab`. `docs/lab.md` describes these names."""

from typing import TYPE_CHECKING, Any

from workbench.backends.buckets import bucket
from workbench.backends.factory import backend_for
from workbench.bench.peer_race import PEERS, race_peers
from workbench.cache.cells import BYTES_PER_CELL
from workbench.cluster.cluster import Cluster
from workbench.cluster.group import in_processes
from workbench.cost.deployments import fewest_devices
from workbench.cost.devices import devices
from workbench.cost.ladder import matmul_ladder
from workbench.cost.profile import profile_step
from workbench.cost.roofs import measure_roofs
from workbench.cost.simulator import simulate
from workbench.cost.work import Cost, Roofs, predicted_seconds
from workbench.engine.prefill import MODES as PREFILL_MODES
from workbench.engine.sampling_params import MOST_GUESSES
from workbench.hardware import size_text
from workbench.lab import controls, views
from workbench.lab.drawing import charts, pictures
from workbench.lab.experiment import Experiment, measure
from workbench.lab.figures import published, recorded_on_gpus
from workbench.lab.playground import Playground
from workbench.measure.engine_arms import GraphWatch, conditions, decode_arm, engine_arm, lookup_arm, prefill_arm
from workbench.measure.fill import fill
from workbench.measure.gpu_arms import count_launches, eager_and_graphs, place
from workbench.measure.machine import LoadWatch
from workbench.measure.prompts import Prompt, shipped_prompt
from workbench.measure.quality import divergence, same_answer
from workbench.measure.serving_rows import load_rows, serve
from workbench.measure.state import state_of
from workbench.measure.turns import Arm, take_turns
from workbench.model.config import Config
from workbench.model.formats import WEIGHT_TYPES
from workbench.results.frames import predicted, speedup
from workbench.results.statistics import ratio_text
from workbench.server.running import serving
from workbench.serving.policies import POLICIES
from workbench.sources.loader import load_slice
from workbench.sources.synth import SHAPES
from workbench.traffic.capacity import capacity, highest_rate, sweep_rates
from workbench.traffic.driver import Targets
from workbench.traffic.play import Arrival, play
from workbench.traffic.trace_files import read_trace
from workbench.traffic.workloads import Call, Workload

if TYPE_CHECKING:
    from workbench.course.exercises import check, exercise
    from workbench.course.track.parts import mine

__all__ = [
    "BYTES_PER_CELL",
    "MOST_GUESSES",
    "PEERS",
    "POLICIES",
    "PREFILL_MODES",
    "SHAPES",
    "WEIGHT_TYPES",
    "Arm",
    "Arrival",
    "Call",
    "Cluster",
    "Config",
    "Cost",
    "Experiment",
    "GraphWatch",
    "LoadWatch",
    "Playground",
    "Prompt",
    "Roofs",
    "Targets",
    "Workload",
    "backend_for",
    "bucket",
    "capacity",
    "charts",
    "check",
    "conditions",
    "controls",
    "count_launches",
    "decode_arm",
    "devices",
    "divergence",
    "eager_and_graphs",
    "engine_arm",
    "exercise",
    "fewest_devices",
    "fill",
    "highest_rate",
    "in_processes",
    "load_rows",
    "load_slice",
    "lookup_arm",
    "matmul_ladder",
    "measure",
    "measure_roofs",
    "mine",
    "pictures",
    "place",
    "play",
    "predicted",
    "predicted_seconds",
    "prefill_arm",
    "profile_step",
    "published",
    "race_peers",
    "ratio_text",
    "read_trace",
    "recorded_on_gpus",
    "same_answer",
    "serve",
    "serving",
    "shipped_prompt",
    "simulate",
    "size_text",
    "speedup",
    "state_of",
    "sweep_rates",
    "take_turns",
    "views",
]


def __getattr__(name: str) -> Any:
    """Offer `check`, `exercise` and `mine`, which belong to `workbench.course`, so that a notebook needs one import.

    That package is built on this one. These names are therefore imported on first use, when this package is complete.
    """
    if name not in ("check", "exercise", "mine"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from workbench.course.exercises import check, exercise
    from workbench.course.track.parts import mine

    return {"check": check, "exercise": exercise, "mine": mine}[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
