"""Runs the steps that a model's class adds to `from_pretrained`, with a skeleton in place of the loaded model."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from simulator.errors import InputError
from simulator.models.as_loaded import WeightsNeededError, as_loaded
from simulator.models.building import build_from_config
from simulator.models.checkpoint import Checkpoint
from simulator.models.sources import Source
from simulator.models.transformers_adapter import first_line, read_config
from simulator.trace.quantities import listed

# These say how to fetch and read the files, and do not change the model. Misshapen tensors are refused later.
_HARMLESS_OPTIONS = {
    *("cache_dir", "force_download", "local_files_only", "proxies", "token"),
    *("ignore_mismatched_sizes", "low_cpu_mem_usage", "trust_remote_code", "weights_only", "_fast_init"),
}
_WITHOUT_EFFECT = {"adapter_kwargs": {}, "device_map": "cpu", "output_loading_info": False}
_ANOTHER_WAY = "builds the model in its own way"


class _CannotFollowError(BaseException):
    """Not an `Exception`, so that the class's own handlers let it through."""


def has_own_loader(cls: type[PreTrainedModel]) -> bool:
    return next(base for base in cls.__mro__ if "from_pretrained" in vars(base)) is not PreTrainedModel


def through_own_loader(
    plain: PreTrainedModel, source: Source, checkpoint: Checkpoint, dtype: torch.dtype | None
) -> PreTrainedModel:
    """The skeleton `plain`, built again within its class's `from_pretrained`."""
    try:
        return _follow(plain, source, checkpoint, dtype)
    except InputError:
        raise
    except WeightsNeededError:
        reason = "works on the weights"
    except _CannotFollowError as error:
        reason = str(error)
    except Exception as error:  # The class's own code may fail in any way.
        reason = f"fails with {type(error).__name__}: {first_line(error)}".rstrip(".: ")
    raise InputError(
        f"{type(plain).__name__} has its own from_pretrained, which {reason}. "
        "Load it with from_pretrained, and use `offload`."
    )


def _follow(
    plain: PreTrainedModel, source: Source, checkpoint: Checkpoint, dtype: torch.dtype | None
) -> PreTrainedModel:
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
        watch.enter_context(as_loaded())
        return model

    with ExitStack() as watch:
        model: PreTrainedModel = _stand_in(cls, load_skeleton).from_pretrained(
            location,
            config=read_config(source, type(plain.config)),
            revision=revision,
            trust_remote_code=source.trusted,
            **({"dtype": dtype} if dtype else {}),
        )
    if not built or model is not built[0][0]:
        raise _CannotFollowError(_ANOTHER_WAY)
    if _weights_of(model) != built[0][1]:
        raise WeightsNeededError
    return model


def _stand_in(cls: type[PreTrainedModel], load: Callable[..., PreTrainedModel]) -> Any:
    """A subclass in which `super().from_pretrained` leads to `load`, so that transformers itself needs no patch."""
    base = type("WithoutWeights", (PreTrainedModel,), {"from_pretrained": staticmethod(load)})
    kind: Any = type("StandIn", (type(cls),), {})
    stand_in = kind(cls.__name__, (cls, base), {"__init__": _refuse_to_build, "__module__": cls.__module__})
    # The loader takes it for its class, which the model is an instance of.
    kind.__instancecheck__ = lambda _, instance: isinstance(instance, cls)
    kind.__setattr__ = lambda _, name, value: setattr(cls, name, value)
    return stand_in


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
    in_safetensors = any(name.endswith(".safetensors") for name in checkpoint.files)
    no_effect = _WITHOUT_EFFECT | {"use_safetensors": in_safetensors}
    given = {name: value for name, value in options.items() if name not in _HARMLESS_OPTIONS}
    if unknown := [name for name, value in given.items() if value not in (None, no_effect.get(name))]:
        raise _CannotFollowError(f"passes {listed(unknown)}")
    return build_from_config(source, config, checkpoint, dtype, cls)


def _refuse_to_build(*args: Any, **kwargs: Any) -> NoReturn:
    raise _CannotFollowError(_ANOTHER_WAY)


def _weights_of(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    return {name: (id(each), each.untyped_storage()._cdata) for name, each in model.state_dict(keep_vars=True).items()}
