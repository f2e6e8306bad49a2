"""Builds a model's skeleton and matches checkpoint keys to it. All imports of transformers' internals are here."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import logging
from transformers.utils.import_utils import is_peft_available

from simulator.errors import InputError
from simulator.models.absent import compute_buffers, default_values
from simulator.models.checkpoint import Checkpoint, Stored, absent_counters
from simulator.models.conversions import Conversion
from simulator.models.sources import Source
from simulator.models.valueless import replace_valueless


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
        raise InputError(f"{folder} holds a quantised checkpoint, which cannot be offloaded. Use the unquantised one.")
    return config


def require_plain_weights(source: Source, config: PreTrainedConfig) -> None:
    """Refuses what `from_pretrained` would add to the model, or swap in it."""
    fusions = getattr(config, "fusion_config", None)
    if isinstance(fusions, dict) and any(option is not False for option in fusions.values()):
        raise InputError(
            f"{source.folder / 'config.json'} has a fusion_config, and `load` does not fuse modules. "
            "Remove that key, or load it with from_pretrained, and use `offload`."
        )
    if (source.folder / "adapter_config.json").is_file():
        if is_peft_available():
            raise InputError(
                f"{source.name} holds a PEFT adapter, which `load` does not apply. "
                "Merge it into the weights, or load it with from_pretrained, and use `offload`."
            )
        warnings.warn(
            f"{source.name} holds a PEFT adapter. As in from_pretrained without peft, it is left out.", stacklevel=2
        )


def first_line(error: Exception) -> str:
    """With the next, if it only introduces that. The advice on a missing library is one wrapped paragraph."""
    if isinstance(error, ImportError):
        return " ".join(str(error).split())
    return re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]


def build_skeleton(
    source: Source, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype | None, auto_class: Any
) -> PreTrainedModel:
    """The model as `from_pretrained` would build it, with every checkpoint tensor still on the meta device."""
    cls = auto_class or _named_class(config, source.trusted)
    # As in `from_pretrained`, a class reads the file with its own defaults, or only its own part of it.
    if (own_kind := getattr(cls, "config_class", None)) not in (None, type(config)):
        config = read_config(source, own_kind)
    return build_from_config(source, config, checkpoint, dtype, cls)


def build_from_config(
    source: Source, config: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype | None, cls: Any
) -> PreTrainedModel:
    folder = source.folder
    config.name_or_path = str(folder)
    stored_dtypes = (stored.dtype for stored in checkpoint.tensors.values() if stored.dtype.is_floating_point)
    dtype = dtype or config.dtype or next(stored_dtypes, torch.float32)  # type: ignore[assignment]
    try:
        with torch.device("meta"):
            model: PreTrainedModel = (
                cls._from_config(config, dtype=dtype)
                if issubclass(cls, PreTrainedModel)
                else cls.from_config(config, dtype=dtype, trust_remote_code=source.trusted)
            )
    except Exception as error:  # A class fails in its own way on another's config.
        raise InputError(f"Cannot build {cls.__name__} from {folder}: {first_line(error)}") from error
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        raise InputError(f"{cls.__name__} has no weights to offload. Use the class that the checkpoint was saved from.")

    for pattern, kept_dtype in model._get_dtype_plan(model.dtype).items():
        for name, parameter in model.named_parameters():
            if re.search(pattern.replace("*", ".*"), name):
                parameter.data = parameter.data.to(kept_dtype)
    compute_buffers(model)
    replace_valueless(model)
    if model.can_generate():
        _adopt_generation_settings(model, source)
    model.eval()
    return model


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
    auto = next((auto for auto, target in own_code.items() if str(target).endswith(f".{name}")), name)
    return getattr(transformers, auto, AutoModelForCausalLM if _is_decoder_only(config) else AutoModel)


def _is_decoder_only(config: PreTrainedConfig) -> bool:
    kind = type(config)
    return (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )


def match_checkpoint(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Stored]:
    """The stored tensors, by the names that the model has for them."""
    expected = model.state_dict(keep_vars=True)
    found = _converted(model, checkpoint, expected)
    found |= absent_counters(model, found)
    found |= {name: Stored.whole("", values) for name, values in default_values(model, found).items()}
    shared: dict[int, Stored] = {}
    for name, tensor in expected.items():
        if name not in found:
            continue
        first = shared.setdefault(id(tensor), found[name])
        if first is found[name] or _same_values(first, found[name]):
            found[name] = first
        else:
            # As in `from_pretrained`, weights that the config ties but the checkpoint holds apart stay apart.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(tensor)))
    return found


def adopt_stored_strides(model: PreTrainedModel, checkpoint: Checkpoint, found: dict[str, Stored]) -> None:
    """`from_pretrained` keeps the strides that a `.bin` file has, and they change the kernels chosen."""
    unconverted = set(checkpoint.tensors.values())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in found and found[name] in unconverted and tensor.is_meta:
            view = found[name].parts[0].view
            if view.shape == tensor.shape and view.stride() != tensor.stride():
                tensor.data = torch.empty_like(view, dtype=tensor.dtype, device="meta")


def _same_values(a: Stored, b: Stored) -> bool:
    return (a.shape, a.dtype, len(a.parts)) == (b.shape, b.dtype, len(b.parts)) and all(
        x.view.is_meta or torch.equal(x.view, y.view) for x, y in zip(a.parts, b.parts, strict=True)
    )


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
            found[name] = checkpoint.tensors[key]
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
