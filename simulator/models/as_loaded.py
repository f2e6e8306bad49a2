"""Shows a skeleton to other code as `from_pretrained` would leave it, on the CPU, and stops any use of its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from simulator.models.tensors import tensors_in

ON_THE_WEIGHTS = "works on the weights"
_ON_THE_CPU = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}
_MOVES_AND_CASTS = {"to", "cpu", "type"}
# These take only a dtype and a device from their tensor.
_CONSTRUCTORS = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
# On the meta device, these give an answer, and it is not the loaded tensor's.
_ABOUT_MEMORY = {"data_ptr", "const_data_ptr", "storage", "untyped_storage"}
# What `state_dict()` does, and a cast that changes nothing.
_LOOKING_ONLY = {torch.ops.aten.detach.default, torch.ops.aten._has_compatible_shallow_copy_type.default}


class StoppedError(BaseException):
    """Not an `Exception`, so that most of the other code's handlers let it through."""


@dataclass
class Watch:
    skeleton_exists: bool = False
    stopped_for: str = ""  # Kept, since a bare `except` swallows the error.

    def stop(self, reason: str) -> NoReturn:
        self.stopped_for = self.stopped_for or reason
        raise StoppedError

    def covers(self, tree: object) -> bool:
        with torch._C.DisableTorchFunction():  # Or `_SaysCpu` might answer.
            return self.skeleton_exists and any(tensor.is_meta for tensor in tensors_in(tree))


@contextmanager
def as_loaded(watch: Watch) -> Iterator[None]:
    """Goes around all of the other code: modes are a stack, so one entered within its `with` would leave with that."""
    with _SaysCpu(watch), _NoWorkOnWeights(watch):
        yield


class _SaysCpu(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._watch.covers(args[:1]):
            name = getattr(func, "__name__", "")
            if name == "__get__" and (asked := getattr(func.__self__, "__name__", "")) in _ON_THE_CPU:
                return _ON_THE_CPU[asked]
            if name in _ABOUT_MEMORY:
                self._watch.stop(ON_THE_WEIGHTS)
            if name in _MOVES_AND_CASTS:
                return self._as_on_the_cpu(func, args[0], args[1:], kwargs)
            if name in _CONSTRUCTORS:
                args = (_empty_on_the_cpu(args[0]), *args[1:])
        try:
            return func(*args, **kwargs)
        except Exception:
            if self._watch.covers((args, kwargs)):  # It might not fail on a loaded tensor, as `numpy()` does not.
                self._watch.stop(ON_THE_WEIGHTS)
            raise

    def _as_on_the_cpu(self, func: Any, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | str:
        """The type's name, or the tensor itself if the move or cast would leave one on the CPU as it is."""
        if "memory_format" in kwargs:  # An empty tensor has every format.
            self._watch.stop(ON_THE_WEIGHTS)
        empty = _empty_on_the_cpu(tensor)
        result = func(empty, *args, **kwargs)
        if isinstance(result, str):
            return result
        if result is not empty:
            self._watch.stop(ON_THE_WEIGHTS)
        return tensor


def _empty_on_the_cpu(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=like.dtype, device="cpu")


class _NoWorkOnWeights(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        to_meta = self._watch.skeleton_exists and kwargs.get("device") == torch.device("meta")
        if func not in _LOOKING_ONLY and (to_meta or self._watch.covers((args, kwargs))):
            self._watch.stop(ON_THE_WEIGHTS)
        return func(*args, **kwargs)
