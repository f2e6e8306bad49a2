"""A unit at one address on the GPU: its tensors, and the checks that its memory can safely be reused."""

import sys
import threading
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from simulator.devices.base import Copies
from simulator.errors import RunError
from simulator.offloading.copying import copy_of, copy_of_storage, own_storage
from simulator.offloading.graphs import collect_the_compilers_garbage
from simulator.offloading.units import Unit
from simulator.offloading.watched import RAISE_THE_BUDGET, WatchedBuffer, WatchedParameter, dressed, refuse_backward
from simulator.offloading.weights import Block, Weight, raw_bytes

_LARGEST_STATISTIC = 2**18


class Lodging:
    def __init__(self, unit: Unit, memory: torch.Tensor, offset: int, for_good: bool = False) -> None:
        self.unit, self.memory, self.offset = unit, memory, offset
        self.arrived = False  # whether the trace has been told
        self.spoilt = False  # by a write, or by handing its tensors to someone who held on to them
        with torch.inference_mode(False):
            self.storages = {block: own_storage(memory[start : start + block.nbytes]) for block, start in unit.placed()}
            self.tensors: list[Any] = [
                _tensor(weight, storage, for_good)
                for block, storage in self.storages.items()
                for weight in block.weights
            ]
        self._own_views, self._own_references = self._views(), self._references()
        self._versions = [tensor._version for tensor in self.tensors]
        self._buffers: list[tuple[Weight, torch.Tensor]] = []
        self._graph_holds: list[int] = []

    @cached_property
    def filling(self) -> Copies:
        return self.unit.filling(self.memory)

    def bind(self) -> None:
        for weight, tensor in zip(self.unit.weights, self.tensors, strict=True):
            weight.bind(tensor)

    def follow(self, placeholders: Sequence[torch.Tensor]) -> None:
        """Other threads go on seeing the placeholders. And if a model is frozen later, only those hear of it."""
        thread = threading.get_ident()
        for tensor, placeholder in zip(self.tensors, placeholders, strict=True):
            tensor.bound_for = thread, placeholder
            if tensor.requires_grad != placeholder.requires_grad:
                tensor.requires_grad = placeholder.requires_grad
                if tensor.requires_grad:
                    tensor.register_hook(refuse_backward)

    def is_partly_bound(self) -> bool:
        pairs = zip(self.unit.weights, self.tensors, strict=True)
        return any(len(weight.lacking(tensor)) < len(weight.bindings) for weight, tensor in pairs)

    def remember_buffers(self) -> None:
        """Kernels such as batch norm's update buffers without touching their version counters."""
        self._buffers = [
            (weight, raw_bytes(self.storages[block]).clone())
            for block in self.unit.blocks
            for weight in block.weights
            if not weight.is_parameter and not self.memory.is_meta and _may_change(weight.owners[0], block)
        ]

    def remember_graphs(self) -> None:
        """The engine stops autograd from saving weights only if grad is on, and a layer may turn it on itself."""
        self._graph_holds = [] if torch.is_grad_enabled() else [tensor._use_count() for tensor in self.tensors]

    def changed_weight(self) -> str | None:
        buffers, self._buffers = self._buffers, []
        for weight, before in buffers:
            if not torch.equal(before, raw_bytes(self.tensors[self.unit.weights.index(weight)].untyped_storage())):
                return weight.name
        for weight, tensor, version in zip(self.unit.weights, self.tensors, self._versions, strict=True):
            if tensor._version != version:
                return weight.name
            # Another thread that takes the weight out and puts it back, as `functional_call` does, has the placeholder.
            lacking = weight.lacking(tensor)
            if lacking != weight.replaced and lacking & weight.lacking(tensor.bound_for[1]) != weight.replaced:
                return weight.name
        return None

    def block_under(self, tensor: torch.Tensor) -> Block | None:
        tensor = torch.func.debug_unwrap(tensor)  # Under `vmap`, only what it wraps has a storage.
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        return next((block for block, own in self.storages.items() if own is storage), None)

    def vacate(self, quietly: bool) -> None:
        self._copy_what_is_held(quietly)
        for tensor in self.tensors:  # A graph may hold the tensor, and through its placeholder the whole model.
            tensor.bound_for = None

    def _copy_what_is_held(self, quietly: bool) -> None:
        """Whoever still holds one of the unbound tensors, or a view of one, is left with a copy of their own."""
        views, references, saved = self._views(), self._references(), self._newly_in_graphs()
        if views == self._own_views and references == self._own_references and not saved:
            return
        collect_the_compilers_garbage()
        views, references = self._views(), self._references()
        held = saved | {
            weight
            for weight, now, own in zip(self.unit.weights, references, self._own_references, strict=True)
            if now > own
        }
        for (block, storage), now, own in zip(self.storages.items(), views, self._own_views, strict=True):
            if now > own or held.intersection(block.weights):
                self.spoilt = True
                self._hand_over(block, storage, viewed=now > own and not quietly)
                if not quietly:
                    name = block.weights[0].name
                    warnings.warn(
                        f"Something kept {name} after its layer ran. A tensor gets a copy, outside the budget. A "
                        "NumPy array or pointer into a view of it cannot, and will read other weights: copy it first.",
                        stacklevel=1,
                    )

    def _hand_over(self, block: Block, storage: torch.UntypedStorage, viewed: bool) -> None:
        if hasattr(storage, "_swap_data_ptr_"):
            storage._swap_data_ptr_(copy_of_storage(storage))
        elif viewed:
            raise RunError(
                f"A view of {block.weights[0].name} was kept after its layer ran. Clone it instead. {RAISE_THE_BUDGET}"
            )
        else:
            for tensor in (tensor for tensor in self.tensors if tensor.untyped_storage() is storage):
                torch.Tensor.data.__set__(tensor, copy_of(tensor.detach()))  # type: ignore[attr-defined]

    def _newly_in_graphs(self) -> set[Weight]:
        holds, self._graph_holds = self._graph_holds, []
        return {self.unit.weights[at] for at, before in enumerate(holds) if self.tensors[at]._use_count() > before}

    def _views(self) -> list[int]:
        return [torch._C._storage_Use_Count(storage._cdata) for storage in self.storages.values()]

    def _references(self) -> list[int]:
        return [sys.getrefcount(tensor) - (_GRAPHS_HOLD_OBJECTS and tensor._use_count() > 1) for tensor in self.tensors]


def _may_change(owner: nn.Module, buffer: Block) -> bool:
    """Comparing costs a wait for the GPU, so in eval mode it is spared for stock batch norm and for large masks."""
    return owner.training or (
        buffer.nbytes <= _LARGEST_STATISTIC and type(owner).__module__ != nn.BatchNorm2d.__module__
    )


def _tensor(weight: Weight, storage: torch.UntypedStorage, for_good: bool) -> torch.Tensor:
    kinds = (torch.Tensor, nn.Parameter) if for_good else (WatchedBuffer, WatchedParameter)
    # `requires_grad` is kept because it, too, selects kernels.
    return dressed(
        torch.Tensor._make_subclass(kinds[weight.is_parameter], weight.layout.on(storage), weight.requires_grad), weight
    )


def _graphs_hold_objects() -> bool:
    """Whether this torch counts an autograd graph's hold on a tensor as a Python reference."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        before = sys.getrefcount(leaf)
        result = leaf + 1
        return sys.getrefcount(leaf) > before and result.requires_grad


_GRAPHS_HOLD_OBJECTS = _graphs_hold_objects()
