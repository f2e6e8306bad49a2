"""Chooses the class, dtype and generation settings as `from_pretrained` does, and builds the model without weights."""

import re
import warnings
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.import_utils import is_peft_available

from simulator.errors import FROM_MEMORY, InputError
from simulator.models.checkpoint import Checkpoint
from simulator.models.initialiser import compute_buffers, unsaved_buffers
from simulator.models.sources import Source
from simulator.models.transformers_adapter import first_line, read_config
from simulator.models.valueless import replace_valueless


def require_plain_weights(source: Source, config: PreTrainedConfig) -> None:
    """Refuses what `from_pretrained` would add to the model, or swap in it."""
    fusions = getattr(config, "fusion_config", None)
    if isinstance(fusions, dict) and any(option is not False for option in fusions.values()):
        raise InputError(
            f"{source.folder / 'config.json'} has a fusion_config, and tracereel does not fuse modules. "
            f"Remove that key, or {FROM_MEMORY}."
        )
    if (source.folder / "adapter_config.json").is_file():
        if is_peft_available():
            raise InputError(
                f"{source.name} holds a PEFT adapter, which tracereel does not apply. "
                f"Merge it into the weights, or {FROM_MEMORY}."
            )
        warnings.warn(
            f"{source.name} holds a PEFT adapter. As in from_pretrained without peft, it is left out.", stacklevel=2
        )


def build_skeleton(
    source: Source, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype | None, auto_class: Any
) -> PreTrainedModel:
    """The model as `from_pretrained` would build it, with every checkpoint tensor still on the meta device."""
    cls = auto_class or _named_class(config, source.trusted)
    # As in `from_pretrained`, a class reads the file with its own defaults, or only its own part of it.
    if (own_kind := getattr(cls, "config_class", None)) not in (None, type(config)):
        config = read_config(source, own_kind)
    model = build_from_config(source, config, checkpoint, dtype, cls)
    if dtype is None and type(model.config) is not type(config) and model.config is config.get_text_config():
        # An auto class has taken the text part alone, whose own dtype then counts.
        return build_from_config(source, read_config(source).get_text_config(), checkpoint, None, type(model))
    return model


def build_from_config(
    source: Source, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype | None, cls: Any
) -> PreTrainedModel:
    folder = source.folder
    config.name_or_path = str(folder)
    try:
        dtype = dtype or _own_dtype(config, checkpoint)
        with torch.device("meta"):
            model: PreTrainedModel = (
                cls._from_config(config, dtype=dtype)
                if issubclass(cls, PreTrainedModel)
                else cls.from_config(config, dtype=dtype, trust_remote_code=source.trusted)
            )
    except Exception as error:  # A class fails in its own way on another's config.
        raise InputError(f"Cannot build {cls.__name__} from {folder}: {first_line(error)}") from error
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        raise InputError(f"{cls.__name__} has no weights. Use the class that the checkpoint was saved from.")

    _keep_precision(model)
    compute_buffers(model, anew=True)  # as in `from_pretrained`
    replace_valueless(model)
    if model.can_generate():
        _adopt_generation_settings(model, source)
    model.eval()
    return model


def _own_dtype(config: PreTrainedConfig, checkpoint: Checkpoint) -> torch.dtype:
    stored = (each.dtype for each in checkpoint.tensors.values() if each.dtype.is_floating_point)
    named: Any = config.dtype or checkpoint.dtype_name or next(stored, torch.float32)
    if isinstance(named, dict):  # One for each part, of which transformers uses only the main one.
        named = named.get("", torch.get_default_dtype())
    dtype: torch.dtype = getattr(torch, named) if isinstance(named, str) else named
    return dtype


def _keep_precision(model: PreTrainedModel) -> None:
    """A class may name tensors that stay in float32 in a half-precision model."""
    unsaved = {id(buffer) for _, _, buffer in unsaved_buffers(model)}
    buffers = [(name, b) for name, b in model.named_buffers() if id(b) not in unsaved and b.is_floating_point()]
    for pattern, kept_dtype in model._get_dtype_plan(model.dtype).items():
        for name, tensor in (*model.named_parameters(), *buffers):
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept_dtype)


def _adopt_generation_settings(model: Any, source: Source) -> None:
    """Old checkpoints keep them in config.json, and a trusted one may bring a `generate` of its own."""
    folder = source.folder
    file = next(path for name in ("generation_config.json", "config.json") if (path := folder / name).is_file())
    unused = ("generation_config", "from_pipeline", "cache_dir", "proxies", "token", "revision")
    try:
        if file.name != "config.json":  # transformers would pass over a damaged file without a word.
            GenerationConfig.from_pretrained(folder)
        if hasattr(model, "adjust_generation_fn"):
            model.adjust_generation_fn(
                **dict.fromkeys(unused),
                from_auto_class=False,
                pretrained_model_name_or_path=str(folder),
                force_download=False,
                local_files_only=True,
                subfolder="",
                trust_remote_code=source.trusted,
            )
    except ImportError as error:
        raise InputError(f"Cannot use the custom_generate of {source.name}: {first_line(error)}") from error
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot use {file}: {first_line(error)}") from error


def model_class(auto_class: Any) -> Any:
    """A model class or an auto class, given as itself or by its name in transformers."""
    try:
        cls = getattr(transformers, auto_class, None) if isinstance(auto_class, str) else auto_class
        if isinstance(cls, type) and (hasattr(cls, "from_config") or issubclass(cls, PreTrainedModel)):
            return cls
    except ImportError as error:
        raise InputError(f"Cannot use {auto_class}: {first_line(error)}") from None
    raise InputError(f"{auto_class!r} is no model class of transformers. Use one such as AutoModel.")


def _named_class(config: PreTrainedConfig, trusted: bool) -> Any:
    name = (config.architectures or [""])[0]
    own_code = (getattr(config, "auto_map", None) or {}) if trusted else {}
    named = (auto for auto, target in own_code.items() if str(target).endswith(f".{name}"))
    replacing = (auto for auto in own_code if name in _stock_classes(auto))
    auto = next(named, None) or next(replacing, name)
    return getattr(transformers, auto, AutoModelForCausalLM if _is_decoder_only(config) else AutoModel)


def _stock_classes(auto: str) -> list[str]:
    """The names of transformers' own classes that this auto class stands for."""
    mapping = getattr(getattr(transformers, auto, None), "_model_mapping", None)
    return list(getattr(mapping, "_model_mapping", {}).values())


def _is_decoder_only(config: PreTrainedConfig) -> bool:
    kind = type(config)
    return (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )
