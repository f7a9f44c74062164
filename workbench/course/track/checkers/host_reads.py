"""Count the moments at which Python would wait for a device. It works on the CPU too, where nothing waits."""

import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.course.exercises.judge import at_own_line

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


def _kind_of_read(name: str, args: Any, kwargs: Any) -> str:
    fills = name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool and type(args[2]) is float
    numbers = _leaves(args if name in FACTORIES else args[1:])
    if name == "__array__":
        return "a NumPy function on a tensor"
    if name in READS or _fetches(name, args):
        return name.strip("_")
    if name == "where" and len(args) + len(kwargs) == 1:
        return "torch.where with only a condition"
    if name in ("__getitem__", "__setitem__") and _reads_index(args[1]) and not fills:
        return "an index or slice that is a single tensor value or a mask"
    if name in TAKE_NUMBERS and any(isinstance(item, torch.Tensor) for item in numbers):
        return f"a tensor as an argument of {name}"
    return ""


class HostReads(TorchFunctionMode):
    def __init__(self, on_the_device: list[Any]) -> None:
        """`on_the_device` holds the tensors that the checked function is given."""
        super().__init__()
        self.reads: list[str] = []
        self.uploads: list[str] = []  # of Python's numbers, which wait for the device too
        self.on_the_host: list[str] = []  # what would leave a tensor on the CPU, if the others were on a GPU
        self._known = {id(tensor): tensor for tensor in on_the_device}  # and all that operations have returned
        self._fetched: list[torch.Tensor] = []  # these have been read already, so using them waits for nothing

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_fetched = any(tensor is first for first in args[:1] for tensor in self._fetched)
        if not is_fetched and (kind := _kind_of_read(name, args, kwargs)):
            self.reads.append(kind + at_own_line(traceback.extract_stack()))
        if _fetches(name, args):
            result = result.clone()  # without a device, it would be the same tensor
        if is_fetched or _fetches(name, args):
            self._fetched += [item for item in _leaves(result) if isinstance(item, torch.Tensor)]
        if fault := self._left_on_the_host(name, args, kwargs):
            self.on_the_host.append(f"{fault}{at_own_line(traceback.extract_stack())}.")
        elif name == "new_tensor" or (name in ("tensor", "as_tensor") and not isinstance(args[0], torch.Tensor)):
            self.uploads.append(f"torch.{name}{at_own_line(traceback.extract_stack())}")
        self._known |= {id(item): item for item in _leaves(result) if isinstance(item, torch.Tensor)}
        return result

    def _left_on_the_host(self, name: str, args: Any, kwargs: Any) -> str:
        tensors = [item for item in _leaves([args, *kwargs.values()]) if isinstance(item, torch.Tensor)]
        if kwargs.get("device") == "cpu" or (name == "device" and args == ("cpu",)):
            return 'With the device "cpu", a tensor is on the CPU wherever the others are'
        if kwargs.get("device") is None and (name in FACTORIES or (name == "as_tensor" and not tensors)):
            return f"torch.{name} without device= makes a tensor on the CPU, wherever the others are"
        if any(id(tensor) not in self._known for tensor in tensors):
            return "A tensor from the notebook, from NumPy or from torch.Tensor(…) need not be on the others' device"
        return ""
