"""What a step must do at the least, counted from the model's shape. Nothing here is timed."""

import math
from dataclasses import dataclass

from workbench.model.config import Config
from workbench.model.model import Model


@dataclass(frozen=True)
class Cost:
    """The matrices that a step multiplies by. Each weight is read once a step and costs 2 FLOPs a row."""

    layer_weights: int
    layer_bytes: int
    output_weights: int
    output_bytes: int

    @classmethod
    def of(cls, model: Model) -> "Cost":
        matrices = [t for name, t in model.tensors.items() if name.startswith("blk.") and len(t.shape) == 2]
        output = model.weights.output
        return cls(sum(t.size for t in matrices), sum(t.nbytes for t in matrices), output.size, output.nbytes)

    @classmethod
    def of_shape(cls, config: Config, bytes_per_weight: float) -> "Cost":
        layers = config.layers * sum(map(math.prod, config.layer_matrices().values()))
        output = config.vocab_size * config.width
        return cls(layers, round(layers * bytes_per_weight), output, round(output * bytes_per_weight))

    @property
    def output_share(self) -> float:
        """The share of a full step's bytes that only logits need."""
        return self.output_bytes / (self.layer_bytes + self.output_bytes)
