"""Stands in for a weight that is not on the GPU, and loads it when an operation uses it.

A meta tensor would not do: beside a real input, some kernels return garbage for it and raise nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.errors import InputError
from simulator.models.tensors import written_by
from simulator.offloading.copying import copy_of, copy_of_storage
from simulator.offloading.dispatch_state import as_for_plain_tensors
from simulator.offloading.watched import Watched, dressed, refuse_write
from simulator.offloading.weights import Block, Layout, Weight

# Calls an operation with the storage of each of some blocks, which are on the GPU meanwhile.
Lender = Callable[[Sequence[Block], Callable[[Mapping[Block, torch.UntypedStorage]], Any]], Any]


class Placeholder(Watched, torch.Tensor):
    """Has the weight's shape, strides, dtype and device, and no storage. Its views are placeholders too."""

    _block: Block
    _lender: Lender

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Libraries that move or cast a weight make its successor by `type(weight)(values)`."""
        raise InputError(
            "An offloaded weight cannot be rebuilt from its class, as Accelerate does to move one. Use either its "
            "offload or this one on a model, not both. To replace a weight, assign an nn.Parameter."
        )

    @classmethod
    def laid_out(
        cls, name: str, block: Block, lender: Lender, layout: Layout, device: torch.device, requires_grad: bool = False
    ) -> "Placeholder":
        placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride,
            layout.offset // layout.dtype.itemsize,
            dtype=layout.dtype,
            device=device,
            requires_grad=requires_grad,
        )
        placeholder.offloaded_name, placeholder._block, placeholder._lender = name, block, lender
        return placeholder

    @classmethod
    def of(cls, weight: Weight, block: Block, lender: Lender, device: torch.device) -> torch.Tensor:
        placeholder = cls.laid_out(weight.name, block, lender, weight.layout, device, weight.requires_grad)
        placeholder._is_param = weight.is_parameter
        return dressed(placeholder, weight)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<offloaded {self.offloaded_name}: {list(self.shape)}, {self.dtype}>"

    def tolist(self) -> Any:
        return self.loaded().tolist()

    def as_plain(self) -> torch.Tensor:
        """A copy on the same device, for which torch picks the kernels that it would for the weight."""
        return copy_of(self, address=self._block.lead + Layout.of(self).offset)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        _refuse_writes(func, args, kwargs)
        if (
            func.is_view
            and isinstance(args[0], Placeholder)
            and (views := args[0]._meta_views(func, args[1:], kwargs)) is not None
        ):
            with torch.inference_mode(False):
                return tree_map_only(torch.Tensor, args[0]._with_layout, views)
        # Those of another model come round again, when the operation is called below.
        lender = next(leaf._lender for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder))
        ours = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder) and leaf._lender == lender
        ]

        def operate(storages: Mapping[Block, torch.UntypedStorage]) -> Any:
            def real(each: Placeholder) -> torch.Tensor:
                if each._lender != lender:
                    return each
                with torch.inference_mode(False):
                    return Layout.of(each).on(storages[each._block]).requires_grad_(each.requires_grad)

            real_args, real_kwargs = tree_map_only(Placeholder, real, (args, kwargs))
            with as_for_plain_tensors(func):
                return func(*real_args, **real_kwargs)

        return lender(list(dict.fromkeys(each._block for each in ours)), operate)

    def _meta_views(self, func: Any, args: Any, kwargs: Any) -> Any:
        """None if the operation turns out to need a copy, as `reshape` can."""
        storage = torch.empty(self._block.nbytes, dtype=torch.uint8, device="meta").untyped_storage()
        with suppress(RuntimeError, NotImplementedError):
            result = func(Layout.of(self).on(storage), *args, **kwargs)
            if all(view.untyped_storage() is storage for view in tree_leaves(result)):
                return result
        return None

    def _with_layout(self, like: torch.Tensor) -> torch.Tensor:
        if not like.is_conj() and not like.is_neg():
            return self.laid_out(str(self.offloaded_name), self._block, self._lender, Layout.of(like), self.device)
        # torch picks kernels by these marks, and misreads them on a tensor subclass. So they go on a plain copy.
        copy = Layout.of(like).on(self._lender([self._block], lambda storages: copy_of_storage(storages[self._block])))
        torch._C._set_conj(copy, like.is_conj())
        torch._C._set_neg(copy, like.is_neg())
        return copy


def _refuse_writes(func: Any, args: Any, kwargs: Any) -> None:
    for leaf in written_by(func, args, kwargs):
        if isinstance(leaf, Placeholder):
            refuse_write(leaf.offloaded_name)
