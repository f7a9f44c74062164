"""`workbench.measure.transformers_twin`."""

from workbench.bench.hf_model import hf_model as transformers_twin

__all__ = ["transformers_twin"]
