"""The tensors that a published checkpoint may lack and still be whole. Any other is reported as missing."""

import inspect
import re
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from simulator.models.initialiser import initial_values
from simulator.models.tensors import place_of
from simulator.models.valueless import unusable
from simulator.trace.quantities import listed

_FOR_TRAINING = "masked_spec_embed"  # what wav2vec2 and its kin put in place of masked sound


def default_values(model: PreTrainedModel, stored: Collection[str]) -> dict[str, torch.Tensor]:
    """For absent tensors that the class calls optional, such as BART's `final_logits_bias` or Marian's positions."""
    unsaved, patterns = model._keys_to_ignore_on_save or (), model._keys_to_ignore_on_load_missing or ()
    absent = _absent(model, stored)
    # MarianModel lists its own under the names that they have in a model with a head.
    optional = [
        name
        for name in absent
        if name in unsaved or any(re.search(pattern, each) for pattern in patterns for each in _names(model, name))
    ]
    if not optional:
        return {}
    tensors = [absent[name] for name in optional]
    with torch.random.fork_rng(devices=[]):
        tries = zip(optional, initial_values(model, tensors, 0), initial_values(model, tensors, 1), strict=True)
    # They differ where the initialiser passes a tensor over, or draws it at random.
    values = {name: first for name, first, second in tries if torch.equal(first, second)}
    if learnt := [name for name in values if absent[name].requires_grad and name not in unsaved]:
        warnings.warn(
            f"The checkpoint lacks {listed(learnt)}. As in from_pretrained, initial values are used.", stacklevel=2
        )
    return values


def leave_out_unused(model: PreTrainedModel, stored: Collection[str]) -> None:
    """Removes absent tensors that the hidden states do not depend on, which `from_pretrained` fills at random."""
    absent = _absent(model, stored)
    unused = [name for name in absent if name.rpartition(".")[2] == _FOR_TRAINING]
    for name in unused:
        owner = model.get_submodule(name.rpartition(".")[0])
        vars(owner)[_FOR_TRAINING] = unusable(
            absent[name],
            f"The model uses {name}, which the checkpoint lacks. Use eval mode, without mask_time_indices.",
        )
        del owner._parameters[_FOR_TRAINING]

    # A head would read the pooled summary. A decoder does not, and a bare encoder gives it as an output of its own.
    prefix = "encoder." if model.config.is_encoder_decoder and hasattr(model, "encoder") else ""
    encoder: Any = model.get_submodule(prefix.rstrip("."))
    if "add_pooling_layer" in inspect.signature(type(encoder)).parameters:
        pooler = [name for name in model.state_dict() if name.startswith(f"{prefix}pooler.")]
        if pooler and set(pooler) <= set(absent):
            encoder.pooler = None
            unused += pooler
    if unused:
        warnings.warn(
            f"Left out {listed(unused)}, which the checkpoint lacks and the hidden states do not need.", stacklevel=5
        )


def _names(model: PreTrainedModel, name: str) -> list[str]:
    return [name, f"{model.base_model_prefix}.{name}"] if model.base_model is model else [name]


def _absent(model: nn.Module, stored: Collection[str]) -> dict[str, torch.Tensor]:
    """The tensors that are stored under none of their names."""
    expected = model.state_dict(keep_vars=True)
    present = {place_of(tensor) for name, tensor in expected.items() if name in stored}
    return {name: tensor for name, tensor in expected.items() if place_of(tensor) not in present}
