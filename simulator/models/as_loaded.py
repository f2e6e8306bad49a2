"""Shows a skeleton to other code as `from_pretrained` would leave it, on the CPU, and stops any use of its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from simulator.models.tensors import tensors_in

_ON_THE_CPU = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}
_MOVES_AND_CASTS = {"to", "cpu", "type"}
# On the meta device, these give an answer, and it is not the loaded tensor's.
_ABOUT_MEMORY = {"data_ptr", "const_data_ptr", "storage", "untyped_storage"}
# What `state_dict()` does, and a cast that changes nothing.
_LOOKING_ONLY = {torch.ops.aten.detach.default, torch.ops.aten._has_compatible_shallow_copy_type.default}


class WeightsNeededError(BaseException):
    """Not an `Exception`, so that the other code's own handlers let it through."""


@contextmanager
def as_loaded() -> Iterator[None]:
    with _SaysCpu(), _NoWorkOnWeights():  # type: ignore[no-untyped-call]
        yield


class _SaysCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(tensor := args[0], torch.Tensor) and tensor.is_meta:
            name = getattr(func, "__name__", "")
            if name == "__get__" and (asked := getattr(func.__self__, "__name__", "")) in _ON_THE_CPU:
                return _ON_THE_CPU[asked]
            if name in _ABOUT_MEMORY:
                raise WeightsNeededError
            if name in _MOVES_AND_CASTS:
                return _as_on_the_cpu(func, tensor, args[1:], kwargs)
        return func(*args, **kwargs)


def _as_on_the_cpu(func: Any, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | str:
    """The type's name, or the tensor itself if the move or cast would leave one on the CPU as it is."""
    if "memory_format" in kwargs:  # An empty tensor has every format.
        raise WeightsNeededError
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    result = func(empty, *args, **kwargs)
    if isinstance(result, str):
        return result
    if result is not empty:
        raise WeightsNeededError
    return tensor


class _NoWorkOnWeights(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():  # Or `_SaysCpu` might answer.
            on_meta = any(tensor.is_meta for tensor in tensors_in((args, kwargs)))
        if (on_meta or kwargs.get("device") == torch.device("meta")) and func not in _LOOKING_ONLY:
            raise WeightsNeededError
        return func(*args, **kwargs)
