"""Runs a transformers model's initialiser as `from_pretrained` does, but on stand-ins, so that no weight changes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from simulator.errors import FROM_MEMORY, InputError
from simulator.models.tensors import in_place_of, slots_of
from simulator.models.valueless import mark

_Buffer = tuple[nn.Module, str, torch.Tensor]


def unsaved_buffers(model: nn.Module) -> Iterator[_Buffer]:
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                yield module, name, buffer


def compute_buffers(model: PreTrainedModel, *, anew: bool = False) -> None:
    """Buffers that are in no checkpoint, such as rotary frequencies, come from the model's own initialiser.

    Those that have values keep them, unless `anew`.
    """
    unsaved = list(unsaved_buffers(model))
    unset = [(module, name, buffer) for module, name, buffer in unsaved if buffer.is_meta]
    _compute(model, unsaved if anew else unset, 0)
    passed_over = [buffer for buffer, values in _with_values(unset) if values.is_meta or values.isnan().any()]
    if not passed_over:
        # Whole numbers that are all zeros may have been set so, or passed over. Another fill tells which.
        zeros = [buffer for buffer, values in _with_values(unset) if not _can_hold_nan(values) and not values.any()]
        _compute(model, zeros, 1)
        passed_over = [buffer for buffer, values in _with_values(zeros) if values.any()]
    if passed_over:
        module, name, _ = passed_over[0]
        raise InputError(
            f"{type(module).__name__} has a buffer, {name}, that is neither stored nor computed on loading. "
            "Set it in the model's _init_weights, without reading a weight, or build the model in memory and use "
            "`offload`."
        )


def initial_values(model: PreTrainedModel, tensors: list[torch.Tensor], fill: int) -> list[torch.Tensor]:
    """What the initialiser makes of these tensors of the model, if they hold `fill` before."""
    wanted = {id(own): in_place_of(own, torch.full_like(own, fill, device="cpu")) for own in tensors}
    slots = [(table, key, wanted[id(own)]) for table, key, own in slots_of(model) if id(own) in wanted]
    with _on_stand_ins(model):
        for table, key, stand_in in slots:
            table[key] = stand_in
        _initialise(model)
    return [wanted[id(own)].detach() for own in tensors]


def _compute(model: PreTrainedModel, buffers: list[_Buffer], fill: int) -> None:
    if not buffers:
        return
    with _on_stand_ins(model):
        for module, name, like in buffers:
            if like.is_meta:  # It starts as NaN where it can, so that it is noticed if the initialiser passes it over.
                module._buffers[name] = torch.full_like(like, torch.nan if _can_hold_nan(like) else fill, device="cpu")
        _initialise(model)
        computed = [module._buffers.get(name) for module, name, _ in buffers]  # It may have replaced a buffer.
    for (module, name, _), values in zip(buffers, computed, strict=True):
        module._buffers[name] = values


def _with_values(buffers: list[_Buffer]) -> list[tuple[_Buffer, torch.Tensor]]:
    return [(buffer, values) for buffer in buffers if (values := buffer[0]._buffers[buffer[1]]) is not None]


def _can_hold_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@contextmanager
def _on_stand_ins(model: nn.Module) -> Iterator[None]:
    unsaved = {id(buffer) for _, _, buffer in unsaved_buffers(model)}
    slots = [(table, key, own) for table, key, own in slots_of(model) if own is not None]
    try:
        for table, key, own in slots:
            table[key] = own.clone() if id(own) in unsaved else _as_if_loaded(own, key)
        yield
    finally:
        for table, key, own in slots:
            table[key] = own


def _as_if_loaded(tensor: torch.Tensor, name: str) -> torch.Tensor:
    stand_in = in_place_of(tensor, torch.empty_like(tensor, device="meta"))
    vars(stand_in)["_is_hf_initialized"] = True
    mark(stand_in, name)  # Some kernels would give garbage for it, and raise nothing.
    return stand_in


def _initialise(model: PreTrainedModel) -> None:
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        model.initialize_weights()
    except (InputError, RuntimeError) as error:
        if "meta" not in str(error).lower():
            raise
        raise InputError(
            f"The _init_weights of {type(model).__name__} reads a weight, and tracereel runs it before any is loaded. "
            f"Instead, {FROM_MEMORY}."
        ) from error
