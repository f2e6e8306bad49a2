"""Lets a model run with its weights on the meta device, though its code looks at values."""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simulator.models.tensors import tensors_in
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.weights import Layout

aten = torch.ops.aten
_CPU = torch.device("cpu")
# Room for the logits of any vocabulary. Nothing is computed from a larger tensor, which could take long.
_MOST_ELEMENTS = 2**20


class Guesswork(TorchDispatchMode):
    """What needs no weight, such as masks and positions, is computed. Where it meets a weight, the result is a guess.

    What follows from those guesses is computed again, and so is consistent: each token has its experts, say.
    """

    def __init__(self, varied: bool) -> None:
        """Guesses are random if `varied`, and otherwise all alike."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._random, self._spread = torch.Generator().manual_seed(0), float(varied)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if any(isinstance(tensor, Placeholder) for tensor in tensors):
            return NotImplemented  # The engine lends the weight, and the operation comes round again.
        if not tensors or func.is_view:
            return func(*args, **kwargs)
        if all(map(_has_values, tensors)):
            # Values are kept, even if they are asked to join the weights on their device.
            return func(*args, **kwargs | ({"device": _CPU} if "device" in kwargs else {}))
        if func is aten._local_scalar_dense.default:
            return self._guess(args[0]).item()
        if all(tensor.is_meta for tensor in tensors) and kwargs.get("device") != _CPU:
            return _on_meta(func, args, kwargs)
        if func._schema.name.endswith("_"):
            return args[0].copy_(self._guess(args[0])) if _has_values(args[0]) else args[0]
        return tree_map_only(torch.Tensor, self._guess, _on_meta(func, args, kwargs))

    def _guess(self, like: torch.Tensor) -> torch.Tensor:
        """Integers are zero, which is a valid index into anything."""
        if like.numel() > _MOST_ELEMENTS:
            layout = Layout.of(like)
            # NumPy's zeros take no memory until they are written to.
            return layout.on(torch.from_numpy(np.zeros(layout.end, np.uint8)).untyped_storage())
        guess = torch.zeros_like(like, device=_CPU)
        return guess.normal_(1, self._spread, generator=self._random) if guess.is_floating_point() else guess


def _has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() <= _MOST_ELEMENTS


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    if func is aten.index.Tensor:  # A mask's values decide the result's shape.
        return func(args[0].to("meta"), *args[1:])
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    if func is aten._grouped_mm.default:  # Experts. On the meta device, it takes only bfloat16.
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
