"""Disarms the tensors that a model builds on the meta device and that nothing fills, as Mimi's paddings.

Beside a real input, some kernels return garbage for one and raise nothing. A model that never uses them still runs.
"""

from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from simulator.errors import InputError
from simulator.models.reach import held_tensors
from simulator.models.tensors import in_place_of, tensors_in

_CPU = torch.device("cpu")
_WANT_ONLY_A_SHAPE = {"view_as", "reshape_as", "expand_as", "broadcast_tensors"}


def _refusal(place: str) -> str:
    return (
        f"The model uses {place}, which is neither stored nor computed on loading, and so is still on the meta device. "
        "Build the model in memory, and pass that in."
    )


class _StandIn(torch.Tensor):
    """Says that it is on the CPU, since a module may make other tensors on an attribute's device."""

    _refusal: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise InputError(next(leaf._refusal for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _StandIn)))


class _Marked(torch.Tensor):
    """A meta tensor in all else, since it may be another model's, which is yet to be loaded."""

    _place: str

    @staticmethod
    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Loaders, Accelerate's among them, make a parameter's successor by calling its class."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            given = tensors_in((args, kwargs))
            place = next((tensor._place for tensor in given if isinstance(tensor, _Marked)), "a tensor")
            mixed = not _all_meta(given) and getattr(func, "__name__", "") not in _WANT_ONLY_A_SHAPE
            try:
                result = func(*args, **kwargs or {})
            except RuntimeError:
                if mixed:
                    raise InputError(_refusal(place)) from None
                raise
            # With no result, as from an assignment, it is the first argument that was written to.
            made = given[:1] if result is None else tensors_in(result)
            if mixed and not _all_meta(made):
                raise InputError(_refusal(place))
            for tensor in made:
                mark(tensor, place)
            return result

    def __deepcopy__(self, memo: Any = None) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved without the mark, which `torch.load` would refuse."""
        with torch._C.DisableTorchFunctionSubclass():
            plain = self.detach().requires_grad_(self.requires_grad)
        return in_place_of(self, plain).__reduce_ex__(protocol)


def _all_meta(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.is_meta for tensor in tensors)


def is_plain(tensor: torch.Tensor) -> bool:
    """Of no class that changes what operations give."""
    return type(tensor) in (torch.Tensor, nn.Parameter, _Marked)


def mark(tensor: Any, place: str) -> None:
    """No real tensor can then be computed from a meta one. In place, since a closure cannot be given another."""
    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_meta:
        if type(tensor) is nn.Parameter:
            tensor._is_param = True
        tensor.__class__ = _Marked
        tensor._place = place


def mark_valueless(model: nn.Module) -> None:
    """Those that are no parameter or buffer, wherever the model keeps them."""
    registered = registered_ids(model)
    for attribute, tensors in held_tensors(model):
        for tensor in tensors:
            if id(tensor) not in registered:
                mark(tensor, attribute.name_for(tensor))


def replace_valueless(model: nn.Module) -> None:
    """Those that are a module's own attributes, which `from_pretrained` leaves too."""
    registered = registered_ids(model)
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in registered:
                vars(module)[name] = unusable(value, _refusal(f"{prefix}.{name}".lstrip(".")))


def unusable(like: torch.Tensor, refusal: str) -> torch.Tensor:
    stand_in = torch.Tensor._make_wrapper_subclass(_StandIn, like.shape, dtype=like.dtype, device=_CPU)
    stand_in._refusal = refusal
    return stand_in


def registered_ids(model: nn.Module) -> set[int]:
    return {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
