"""Reads a config, and matches checkpoint keys to a model through transformers' own conversions."""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import logging

from simulator.errors import InputError
from simulator.models.absent import default_values
from simulator.models.checkpoint import Checkpoint, Stored, absent_counters
from simulator.models.conversions import Conversion
from simulator.models.initialiser import unsaved_buffers
from simulator.models.sources import Source
from simulator.models.tensors import place_of
from simulator.models.ties import stays_tied


@contextmanager
def quiet_transformers() -> Iterator[None]:
    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def read_config(source: Source, kind: Any = AutoConfig) -> PreTrainedConfig:
    folder = source.folder
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give a folder written by `save_pretrained`.")
    try:
        trust = {"trust_remote_code": source.trusted} if kind is AutoConfig else {}
        config: PreTrainedConfig = kind.from_pretrained(folder, **trust)
    except Exception as error:  # Each config class validates in its own way.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source.name} needs to run code that comes with it. Read that code, and if you trust it, "
                "pass --trust-remote-code (trust_remote_code=True in Python)."
            ) from None
        raise InputError(f"Cannot use {folder / 'config.json'}: {first_line(error)}") from error
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} holds a quantised checkpoint, which tracereel cannot run. Use the unquantised one.")
    return config


def first_line(error: Exception) -> str:
    """With the next, if it only introduces that. The advice on a missing library is one wrapped paragraph."""
    if isinstance(error, ImportError):
        return " ".join(str(error).split())
    return re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]


def match_checkpoint(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Stored]:
    """The stored tensors, by the names that the model has for them."""
    expected = model.state_dict(keep_vars=True)
    found = _converted(model, checkpoint, expected)
    _fill_ties(model, expected, found)
    found |= absent_counters(model, found)
    found |= {name: Stored.whole("", values) for name, values in default_values(model, found).items()}
    firsts: dict[Hashable, str] = {}
    for name, tensor in expected.items():
        if name not in found:
            continue
        first = firsts.setdefault(place_of(tensor), name)
        if found[first] is found[name] or stays_tied(model, name, found[name], first, found[first]):
            found[name] = found[first]
        else:
            # As in `from_pretrained`, weights that the config ties but the checkpoint holds apart stay apart.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(tensor.detach().clone()))
    return found


def _fill_ties(model: PreTrainedModel, expected: dict[str, Any], found: dict[str, Stored]) -> None:
    """As in `from_pretrained`, an absent source takes its first stored target's values, and absent targets take its."""
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    for name, twin in [*((source, target) for target, source in ties), *ties]:
        lacking = name not in found and twin in found and {name, twin} <= expected.keys()
        # `init_empty_weights` can lose a tie. Weights in memory that lie apart were parted on purpose.
        if lacking and (expected[name].is_meta or place_of(expected[name]) == place_of(expected[twin])):
            found[name] = found[twin]


def unused_keys(model: PreTrainedModel, found: Iterable[str]) -> list[str]:
    """Without those that the class expects to pass over, and buffers that it once stored and now computes."""
    expected, patterns = model.state_dict(keep_vars=True), model._keys_to_ignore_on_load_unexpected or ()
    computed = {name for _, name, _ in unsaved_buffers(model)}
    return [
        name
        for name in found
        if name not in expected
        and name.rpartition(".")[2] not in computed
        and not any(re.search(pattern, name) for pattern in patterns)
    ]


def mark_as_loaded(model: PreTrainedModel) -> None:
    """Or `init_weights`, which a model built around this one calls too, would draw new values."""
    for each in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(each)["_is_hf_initialized"] = True


def adopt_stored_strides(model: PreTrainedModel, checkpoint: Checkpoint, found: dict[str, Stored]) -> None:
    """`from_pretrained` keeps the strides that a `.bin` file has, and they change the kernels chosen."""
    unconverted = set(checkpoint.tensors.values())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in found and found[name] in unconverted and tensor.is_meta:
            view = found[name].parts[0].view
            if view.shape == tensor.shape and view.stride() != tensor.stride():
                tensor.data = torch.empty_like(view, dtype=tensor.dtype, device="meta")


def _converted(model: PreTrainedModel, checkpoint: Checkpoint, expected: dict[str, Any]) -> dict[str, Stored]:
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    found: dict[str, Stored] = {}
    to_fuse: dict[str, dict[str, list[Stored]]] = {}
    for key in sorted(checkpoint.tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if pattern is None:
            found.setdefault(name, checkpoint.tensors[key])  # Of two keys for one name, transformers takes the first.
        elif name in expected:
            to_fuse.setdefault(name, {}).setdefault(pattern, []).append(checkpoint.tensors[key])
    for name, by_pattern in to_fuse.items():
        converter = next(each for each in converters if by_pattern.keys() <= set(each.source_patterns))
        targets = [name.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
        shapes = [tuple(expected.get(target, expected[name]).shape) for target in targets]
        try:
            found |= zip(targets, Conversion(converter, model.config, shapes).apply(by_pattern), strict=True)
        except ValueError as error:
            raise InputError(
                f"{name} of {type(model).__name__} cannot be streamed from this checkpoint: {error}."
            ) from None
    return found
