"""Count the moments at which Python would wait for a device. It works on the CPU too, where nothing waits."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These bring a value to Python, or need one to know the shape of their result.
READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"),
    *("__array__", "__bool__", "__int__", "__index__", "__float__", "__format__", "__repr__", "__contains__"),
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


class HostReads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: list[str] = []
        self.on_the_host: list[str] = []  # calls that made a tensor without naming its device

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        others = _leaves(args if name in FACTORIES else args[1:])
        fills = name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool and type(args[2]) is float
        if name in READS or (name == "to" and "cpu" in [item for item in others if isinstance(item, str)]):
            self.reads.append(name.strip("_"))
        elif name in ("__getitem__", "__setitem__") and _reads_index(args[1]) and not fills:
            self.reads.append("an index or slice that is a single tensor value or a mask")
        elif name in TAKE_NUMBERS and any(isinstance(item, torch.Tensor) for item in others):
            self.reads.append(f"a tensor as an argument of {name}")
        if name in FACTORIES and kwargs.get("device") is None:
            self.on_the_host.append(f"torch.{name}")
        return function(*args, **kwargs)
