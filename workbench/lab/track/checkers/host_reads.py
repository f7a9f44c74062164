"""Count the moments at which Python would wait for a device. It works on the CPU too, where nothing waits."""

import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.lab.exercises.judge import at_own_line

# These bring a value to Python, or need one to know the shape of their result.
READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__index__", "__float__", "__format__", "__repr__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique"),
}
FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "tensor", "zeros"}
TAKE_NUMBERS = FACTORIES | {"narrow", "reshape", "view"}  # a tensor in place of one must be read


def _reads_index(index: Any) -> bool:
    if isinstance(index, slice):
        return any(isinstance(bound, torch.Tensor) for bound in (index.start, index.stop))
    if isinstance(index, tuple):
        return any(map(_reads_index, index))
    return isinstance(index, torch.Tensor) and (index.dtype == torch.bool or index.ndim == 0)


def _leaves(arguments: Any) -> list[Any]:
    return (
        [leaf for item in arguments for leaf in _leaves(item)] if isinstance(arguments, list | tuple) else [arguments]
    )


def _fetches(name: str, args: Any) -> bool:
    return name == "cpu" or (name == "to" and "cpu" in [item for item in args if isinstance(item, str)])


def _kind_of_read(name: str, args: Any) -> str:
    fills = name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool and type(args[2]) is float
    numbers = _leaves(args if name in FACTORIES else args[1:])
    if name == "__array__":
        return "a NumPy function on a tensor"
    if name in READS or _fetches(name, args):
        return name.strip("_")
    if name in ("__getitem__", "__setitem__") and _reads_index(args[1]) and not fills:
        return "an index or slice that is a single tensor value or a mask"
    if name in TAKE_NUMBERS and any(isinstance(item, torch.Tensor) for item in numbers):
        return f"a tensor as an argument of {name}"
    return ""


class HostReads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: list[str] = []
        self.uploads: list[str] = []  # of Python's numbers, which wait for the device too
        self.on_the_host: list[str] = []  # calls that made a tensor without naming its device
        self._fetched: list[torch.Tensor] = []  # these have been read already, so using them waits for nothing

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_fetched = any(tensor is first for first in args[:1] for tensor in self._fetched)
        if not is_fetched and (kind := _kind_of_read(name, args)):
            self.reads.append(kind + at_own_line(traceback.extract_stack()))
        if (is_fetched or _fetches(name, args)) and isinstance(result, torch.Tensor):
            result = result.clone()  # without a device, it would be the same tensor
            self._fetched.append(result)
        if name in FACTORIES and kwargs.get("device") is None:
            self.on_the_host.append(f"torch.{name}")
        elif name in ("tensor", "as_tensor"):
            self.uploads.append(f"torch.{name}{at_own_line(traceback.extract_stack())}")
        return result
