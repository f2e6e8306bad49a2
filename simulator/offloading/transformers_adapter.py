"""Builds a model's skeleton and matches checkpoint keys to it. All use of transformers' internals is here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import logging

from simulator.errors import InputError
from simulator.offloading.checkpoint import Checkpoint, Stored
from simulator.trace.quantities import counted, listed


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


def read_config(folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give a folder written by `save_pretrained`.")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class validates in its own way.
        raise InputError(f"Cannot use {folder / 'config.json'}: {first_line(error)}") from error
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} holds a quantised checkpoint, which cannot be offloaded. Use the unquantised one.")
    return config


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def build_skeleton(
    folder: Path, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype | None, auto_class: Any
) -> PreTrainedModel:
    """The model as `from_pretrained` would build it, with every checkpoint tensor still on the meta device."""
    stored_dtypes = (stored.view.dtype for stored in checkpoint.tensors.values() if stored.view.is_floating_point())
    dtype = dtype or config.dtype or next(stored_dtypes, torch.float32)  # type: ignore[assignment]
    unnamed = AutoModelForCausalLM if _is_decoder_only(config) else AutoModel
    cls = auto_class or getattr(transformers, (config.architectures or [""])[0], unnamed)
    build = cls._from_config if issubclass(cls, PreTrainedModel) else cls.from_config
    try:
        with torch.device("meta"):
            model: PreTrainedModel = build(config, dtype=dtype)
    except (ValueError, ImportError) as error:
        raise InputError(f"Cannot build {cls.__name__} from {folder}: {first_line(error)}") from error

    for pattern, kept_dtype in model._get_dtype_plan(model.dtype).items():
        for name, parameter in model.named_parameters():
            if re.search(pattern.replace("*", ".*"), name):
                parameter.data = parameter.data.to(kept_dtype)
    # Buffers that are in no checkpoint, such as rotary frequencies, are computed by the model's own initialiser.
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None and buffer.is_meta:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    model.initialize_weights()

    if model.can_generate() and (folder / "generation_config.json").is_file():
        try:
            model.generation_config = GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot use {folder / 'generation_config.json'}: {first_line(error)}") from error
    model.eval()
    return model


def _is_decoder_only(config: PreTrainedConfig) -> bool:
    kind = type(config)
    return (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )


def match_checkpoint(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Stored]:
    """The stored tensor for every name in the model's state dict. Tied names get the same one."""
    expected = model.state_dict(keep_vars=True)
    found = _renamed(model, checkpoint, expected)
    shared: dict[int, Stored] = {}
    for name, tensor in expected.items():
        if name not in found:
            continue
        first = shared.setdefault(id(tensor), found[name])
        if first is found[name] or _same_values(first.view, found[name].view):
            found[name] = first
        else:
            # As in `from_pretrained`, weights that the config ties but the checkpoint holds apart stay apart.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(tensor)))

    matched, problems = {}, []
    for name, tensor in expected.items():
        stored = found.get(name) or shared.get(id(tensor))
        if stored is None:
            problems.append(f"{name} is missing")
        elif stored.view.shape != tensor.shape:
            problems.append(f"{name} has shape {list(stored.view.shape)}, not {list(tensor.shape)}")
        else:
            matched[name] = stored
    if problems:
        raise InputError(
            f"The checkpoint does not fit {type(model).__name__} in {counted(len(problems), 'tensor')}: "
            f"{listed(problems, most=12)}. Check that config.json and the weights belong together."
        )
    return matched


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _renamed(model: PreTrainedModel, checkpoint: Checkpoint, expected: dict[str, Any]) -> dict[str, Stored]:
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    found = {}
    for key, stored in checkpoint.tensors.items():
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, converted = key, None
        if converted is not None and name in expected:
            raise InputError(
                f"{type(model).__name__} fuses or reshapes {key} while loading, so it cannot be streamed from its file."
                " Such checkpoints are not supported."
            )
        found[name] = stored
    return found
