"""A model's weights in float32, as the reference backend and a reader's own `matmul` take them."""

from typing import Any, NamedTuple

from workbench.backends.protocol import Arrays
from workbench.errors import WorkbenchError
from workbench.hardware import size_text
from workbench.model.model import Model
from workbench.model.tensors import Tensor
from workbench.model.weights import Weights


class Matrix(NamedTuple):
    values: Any  # (outputs, inputs), or (experts, outputs, inputs)
    bias: Any  # (outputs,), or 0


def dequantised(tensor: Tensor, arrays: Arrays) -> Any:
    """Return a vector as an array, and a matrix as a `Matrix`."""
    values = tensor.floats()
    if values.ndim == 1:
        return arrays.constant(values)
    return Matrix(arrays.constant(values), arrays.constant(tensor.bias.floats()) if tensor.bias else 0.0)


def float_weights(model: Model, arrays: Arrays) -> Weights[Any]:
    """Return all weights dequantised. The engines of one model share them."""
    key = ("float32", arrays.name)
    if not model.is_packed(key) and 4 * model.parameters > arrays.memory_bytes():
        raise WorkbenchError(
            f"Your function needs the weights in float32, which take {size_text(4 * model.parameters)}, and there are "
            f"{size_text(arrays.memory_bytes())}. Use a smaller model."
        )
    return model.packed(key, lambda tensor: dequantised(tensor, arrays))
