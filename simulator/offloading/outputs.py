"""A layer may return its own weights, as position tables do. Those must outlive their place on the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.offloading.changes import Changes, Witness
from simulator.offloading.copying import copy_of
from simulator.offloading.lodging import Lodging
from simulator.offloading.watched import RAISE_THE_BUDGET
from simulator.offloading.weights import Block


def with_weights_copied(output: Any, lodgings: Sequence[Lodging], changes: Changes) -> Any:
    def block_under(tensor: torch.Tensor) -> Block | None:
        return next(filter(None, (lodging.block_under(tensor) for lodging in lodgings)), None)

    def lasting(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if (block := block_under(tensor)) is None else _watched_copy(tensor, block, changes)

    leaves = (output,) if isinstance(output, torch.Tensor) else tree_leaves(output)
    if not any(isinstance(leaf, torch.Tensor) and block_under(leaf) for leaf in leaves):
        return output
    return tree_map_only(torch.Tensor, lasting, output)


def _watched_copy(view: torch.Tensor, block: Block, changes: Changes) -> torch.Tensor:
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):  # Writes to an inference tensor are not counted.
        copy = copy_of(view)
        if not copy.is_nested and torch.func.debug_unwrap(copy) is copy:
            complaint = (
                f"{block.weights[0].name} is offloaded, and a view of it that a layer or an operation returned was "
                "changed in place. That is only a copy, so the weight keeps its value. Edit a clone instead. "
                f"{RAISE_THE_BUDGET}"
            )
            # Inside an operation on a placeholder, views would otherwise not share the copy's version counter.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                changes.watch(Witness([copy], complaint))
    return copy
