"""Disarms the tensors that a model builds on the meta device and that nothing fills, as Mimi's paddings.

Beside a real input, some kernels return garbage for one and raise nothing. A model that never uses them still runs.
"""

from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from simulator.errors import InputError
from simulator.models.reach import held_tensors

_CPU = torch.device("cpu")
# These want only a shape, or are how `to_empty` and `load_state_dict` treat a meta tensor.
_READ_NO_VALUES = {"view_as", "reshape_as", "expand_as", "_has_compatible_shallow_copy_type", "module_load"}


def _refuse_use(place: str) -> NoReturn:
    raise InputError(
        f"The model uses {place}, which is neither stored nor computed on loading, and so is still on the meta device. "
        "Build the model in memory, and pass that in."
    )


class _StandIn(torch.Tensor):
    """Says that it is on the CPU, since a module may make other tensors on an attribute's device."""

    _place: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        _refuse_use(next(leaf._place for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _StandIn)))


class _Marked(torch.Tensor):
    """Stays a meta tensor, since it may be another model's, which is yet to be loaded. So do its results."""

    _place: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            given = _tensors_in((args, kwargs))
            place = next((tensor._place for tensor in given if isinstance(tensor, _Marked)), "a tensor")
            if not all(tensor.is_meta for tensor in given) and not _is_harmless(func, given[0]):
                _refuse_use(place)
            result = func(*args, **kwargs or {})
            for tensor in _tensors_in(result):
                mark(tensor, place)
            return result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_harmless(func: Any, first: torch.Tensor) -> bool:
    """Writing real values into a meta tensor, as an initialiser does, leaves it marked."""
    name = getattr(func, "__name__", "")
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return name in _READ_NO_VALUES or (writes and first.is_meta)


def is_plain(tensor: torch.Tensor) -> bool:
    """Of no class that changes what operations give."""
    return type(tensor) in (torch.Tensor, nn.Parameter, _Marked)


def mark(tensor: Any, place: str) -> None:
    """A meta tensor then refuses to meet a real one. Done in place, since a closure cannot be given another."""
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
                stand_in = torch.Tensor._make_wrapper_subclass(_StandIn, value.shape, dtype=value.dtype, device=_CPU)
                stand_in._place = f"{prefix}.{name}".lstrip(".")
                vars(module)[name] = stand_in


def registered_ids(model: nn.Module) -> set[int]:
    return {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
