"""Disarms the tensors that a model builds on the meta device and that nothing fills, as Mimi's paddings."""

from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from simulator.errors import InputError

_CPU = torch.device("cpu")


class _Valueless(torch.Tensor):
    _place: str

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        place = next(leaf._place for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Valueless))
        raise InputError(
            f"The model uses {place}, which is neither stored nor computed on loading. "
            "Build the model in memory, and use `offload`."
        )


def disarm_valueless(model: nn.Module) -> None:
    """`from_pretrained` leaves them too, so a model that never uses them runs. One that does gets no garbage."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in registered:
                stand_in = torch.Tensor._make_wrapper_subclass(_Valueless, value.shape, dtype=value.dtype, device=_CPU)
                stand_in._place = f"{prefix}.{name}".lstrip(".")
                vars(module)[name] = stand_in
