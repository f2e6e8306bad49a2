"""Stands in for a weight that is not on the GPU, and loads it when an operation uses it.

A meta tensor would not do: beside a real input, some kernels return garbage for it and raise nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.errors import RunError
from simulator.models.tensors import written_by
from simulator.offloading.watched import Watched, dressed, refuse_write
from simulator.offloading.weights import Block, Layout, Weight

# Calls an operation with the storage of each of some blocks, which are on the GPU meanwhile.
Lender = Callable[[Sequence[Block], Callable[[Mapping[Block, torch.UntypedStorage]], Any]], Any]


class Placeholder(Watched, torch.Tensor):
    """Has the weight's shape, strides, dtype and device, and no storage. Its views are placeholders too."""

    _block: Block
    _lender: Lender

    @staticmethod
    def __new__(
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
        placeholder = cls(weight.name, block, lender, weight.layout, device, weight.requires_grad)
        placeholder._is_param = weight.is_parameter
        return dressed(placeholder, weight)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<offloaded {self.offloaded_name}: {list(self.shape)}, {self.dtype}>"

    def tolist(self) -> Any:
        return self.loaded().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        _refuse_writes(func, args, kwargs)
        if (
            func.is_view
            and isinstance(args[0], Placeholder)
            and (view := args[0]._view(func, args[1:], kwargs)) is not None
        ):
            return view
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
            # In inference mode, `linear` arrives whole, and picks its kernel by whether a view requires grad.
            with torch._C._SetExcludeDispatchKeyGuard(
                torch._C.DispatchKey.ADInplaceOrView, not torch.is_inference_mode_enabled()
            ):
                return func(*real_args, **real_kwargs)

        return lender(list(dict.fromkeys(each._block for each in ours)), operate)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Works the view out on the meta device. None if it turns out to need a copy, as `reshape` can."""
        storage = torch.empty(self._block.nbytes, dtype=torch.uint8, device="meta").untyped_storage()
        with suppress(RuntimeError, NotImplementedError):
            result = func(Layout.of(self).on(storage), *args, **kwargs)
            if all(
                view.untyped_storage() is storage and not view.is_conj() and not view.is_neg()
                for view in tree_leaves(result)
            ):
                with torch.inference_mode(False):
                    return tree_map_only(torch.Tensor, self._with_layout, result)
        return None

    def _with_layout(self, like: torch.Tensor) -> "Placeholder":
        return Placeholder(self.offloaded_name, self._block, self._lender, Layout.of(like), self.device)


def _refuse_writes(func: Any, args: Any, kwargs: Any) -> None:
    for leaf in written_by(func, args, kwargs):
        if isinstance(leaf, Placeholder):
            refuse_write(leaf.offloaded_name)


def _may_lend_storage(tensor: torch.Tensor, source: torch.Tensor) -> Any:
    """torch asks this in `tensor.data = source`, which would leave a plain tensor with a null pointer."""
    if isinstance(source, Placeholder) and not isinstance(tensor, Placeholder):
        raise RunError(
            f"{source.offloaded_name} is offloaded, so another tensor cannot share its memory. Assign a clone() of it."
        )
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source)


def _on_a_plain_copy(operation: Any, usual: Any, keys: Any, matrix: Any, *args: Any, **kwargs: Any) -> Any:
    """For a tensor subclass, torch also computes the vectors, by a routine whose values differ in the last bits."""
    if isinstance(matrix, Placeholder):
        return operation(matrix.clone(), *args, **kwargs)
    return usual.call_boxed(keys, matrix, *args, **kwargs)


# These are settled before `__torch_dispatch__` could hear of them. This key comes first, and plain tensors lack it.
_LIBRARY: Any = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _may_lend_storage, "PythonTLSSnapshot")
for _name in ("linalg_svdvals", "linalg_eigvals", "linalg_eigvalsh"):
    _operation = getattr(torch.ops.aten, _name).default
    _usual = torch.library.get_kernel(_operation, "PythonTLSSnapshot")
    _LIBRARY.impl(_name, partial(_on_a_plain_copy, _operation, _usual), "PythonTLSSnapshot", with_keyset=True)
