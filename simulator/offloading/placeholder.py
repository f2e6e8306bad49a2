"""Stands in for a weight that is not on the GPU.

A meta tensor would not do: beside a real input, some kernels return garbage for it and raise nothing.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from simulator.errors import RunError


class Placeholder(torch.Tensor):
    """Has the weight's shape, dtype and device, no storage, and refuses to be computed with."""

    weight_name: str
    # Defining `__torch_function__` would turn off torch's fast paths, and so change results.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, name: str, like: torch.Tensor, device: torch.device) -> "Placeholder":
        placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=device, requires_grad=like.requires_grad
        )
        placeholder.weight_name = name
        placeholder._is_param = isinstance(like, nn.Parameter)
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<offloaded {self.weight_name}: {list(self.shape)}, {self.dtype}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder))
        if func is torch.ops.aten.detach.default:
            return Placeholder(
                weight.weight_name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.device
            )
        raise RunError(
            f"{weight.weight_name} is offloaded, and was used ({func}) outside the forward pass of its own layer. "
            "Raise the GPU budget until it stays on the GPU; gpu='100%' keeps every weight there."
        )
