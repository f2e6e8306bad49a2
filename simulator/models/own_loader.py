"""Runs the steps that a model's class adds to `from_pretrained`, with a skeleton in place of the loaded model."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel

from simulator.errors import InputError
from simulator.models.building import build_from_config
from simulator.models.checkpoint import Checkpoint
from simulator.models.sources import Source
from simulator.models.tensors import tensors_in
from simulator.models.transformers_adapter import first_line, read_config
from simulator.trace.quantities import listed

# These say how to fetch and read the files, and do not change the model. Misshapen tensors are refused later.
_HARMLESS_OPTIONS = {
    *("cache_dir", "force_download", "local_files_only", "proxies", "token"),
    *("ignore_mismatched_sizes", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "weights_only"),
}
_ANOTHER_WAY = "builds the model in its own way"
_ON_THE_WEIGHTS = "works on the weights"


class _CannotFollowError(BaseException):
    """Not an `Exception`, so that the class's own handlers let it through."""


class _NoWorkOnWeights(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # A cast that changes nothing only asks a yes-or-no question of the weights.
        if not isinstance(result, bool) and any(tensor.is_meta for tensor in tensors_in((args, kwargs, result))):
            raise _CannotFollowError(_ON_THE_WEIGHTS)
        return result


def has_own_loader(cls: type[PreTrainedModel]) -> bool:
    return next(base for base in cls.__mro__ if "from_pretrained" in vars(base)) is not PreTrainedModel


def through_own_loader(plain: PreTrainedModel, source: Source, checkpoint: Checkpoint) -> PreTrainedModel:
    """The skeleton `plain`, built again within its class's `from_pretrained`."""
    try:
        return _follow(plain, source, checkpoint)
    except InputError:
        raise
    except _CannotFollowError as error:
        reason = str(error)
    except Exception as error:  # The class's own code may fail in any way.
        reason = f"fails with {type(error).__name__}: {first_line(error).rstrip('.')}"
    raise InputError(
        f"{type(plain).__name__} has its own from_pretrained, which {reason}. "
        "Load it with from_pretrained, and use `offload`."
    )


def _follow(plain: PreTrainedModel, source: Source, checkpoint: Checkpoint) -> PreTrainedModel:
    cls = type(plain)
    # By its Hub name, the class can fetch further files of its own.
    location, revision = (source.name, source.folder.name) if source.on_hub else (str(source.folder), "main")
    built: list[tuple[PreTrainedModel, dict[str, tuple[int, int]]]] = []

    def load_skeleton(pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        path, asked = pretrained_model_name_or_path, options.pop("revision", None)
        if args or built:
            raise _CannotFollowError(_ANOTHER_WAY)
        if Path(path) != Path(location) or options.pop("subfolder", "") or asked not in (None, "main", revision):
            raise _CannotFollowError("reads another checkpoint")
        if not isinstance(config, PreTrainedConfig | None):
            raise _CannotFollowError("reads another config")
        model = _build(cls, source, checkpoint, config or read_config(source, type(plain.config)), options)
        built.append((model, _weights_of(model)))
        watch.enter_context(_NoWorkOnWeights())  # type: ignore[no-untyped-call]
        return model

    # In this class, `super().from_pretrained` leads to `load_skeleton`, and transformers itself is left unpatched.
    base = type("WithoutWeights", (PreTrainedModel,), {"from_pretrained": staticmethod(load_skeleton)})
    stand_in: Any = type(cls.__name__, (cls, base), {"__init__": _refuse_to_build, "__module__": cls.__module__})
    attributes = dict(vars(stand_in))
    with ExitStack() as watch:
        model: PreTrainedModel = stand_in.from_pretrained(
            location,
            config=read_config(source, type(plain.config)),
            dtype=plain.config.dtype,
            revision=revision,
            trust_remote_code=source.trusted,
        )
    if not built or model is not built[0][0]:
        raise _CannotFollowError(_ANOTHER_WAY)
    if _weights_of(model) != built[0][1]:
        raise _CannotFollowError(_ON_THE_WEIGHTS)
    if vars(stand_in) != attributes:
        raise _CannotFollowError("changes its class")
    return model


def _build(
    cls: type[PreTrainedModel],
    source: Source,
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    options: dict[str, Any],
) -> PreTrainedModel:
    dtype, older_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    dtype = dtype or older_dtype or "auto"
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else getattr(torch, dtype)
    if attention := options.pop("attn_implementation", None):
        config._attn_implementation = attention
    if unknown := [name for name, value in options.items() if name not in _HARMLESS_OPTIONS and value is not None]:
        raise _CannotFollowError(f"passes {listed(unknown)}")
    return build_from_config(source, config, checkpoint, dtype, cls)


def _refuse_to_build(*args: Any, **kwargs: Any) -> NoReturn:
    raise _CannotFollowError(_ANOTHER_WAY)


def _weights_of(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    return {name: (id(each), each.untyped_storage()._cdata) for name, each in model.state_dict(keep_vars=True).items()}
