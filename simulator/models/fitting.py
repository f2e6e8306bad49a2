"""Fits a checkpoint to a plain module, as `load_state_dict` would."""

import warnings
from collections.abc import Collection

import torch
from torch import nn

from simulator.models.checkpoint import Checkpoint, Stored, absent_counters, restore_extra_state
from simulator.models.loading_code import with_loading_code
from simulator.models.memory_loading import load_in_memory
from simulator.models.meta_loading import follow_on_meta
from simulator.models.tensors import refuse_lazy, saved_by_name
from simulator.trace.quantities import listed


def fit(model: nn.Module, checkpoint: Checkpoint) -> tuple[dict[str, Stored] | None, list[str]]:
    """The stored tensors by the model's names, or None if it has now loaded them; and the keys that have no place."""
    own = saved_by_name(model)
    for name, tensor in own.items():
        refuse_lazy(name, tensor, before="loading it")
    refused_later = any(tensor.layout != torch.strided or hasattr(tensor, "offloaded_name") for tensor in own.values())
    if refused_later or not with_loading_code(model):
        restore_extra_state(model, checkpoint)
        stored = checkpoint.tensors | absent_counters(model, checkpoint.tensors)
        return stored, [key for key in checkpoint.tensors if key not in own]
    if any(tensor.is_meta for tensor in own.values()):
        return follow_on_meta(model, checkpoint)
    return None, load_in_memory(model, checkpoint)


def warn_of_unused(model: nn.Module, keys: Collection[str], advice: str = "") -> None:
    if keys:
        warnings.warn(
            f"{type(model).__name__} has no place for {listed(list(keys))} of the checkpoint, and runs without "
            f"{'it' if len(keys) == 1 else 'them'}.{advice}",
            stacklevel=3,
        )
