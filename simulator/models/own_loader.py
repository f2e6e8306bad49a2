"""Runs the steps that a model's class adds to `from_pretrained`, with a skeleton in place of the loaded model."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from simulator.errors import FROM_MEMORY, InputError
from simulator.models.as_loaded import ON_THE_WEIGHTS, StoppedError, Watch, as_loaded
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


def has_own_loader(cls: type[PreTrainedModel]) -> bool:
    return next(base for base in cls.__mro__ if "from_pretrained" in vars(base)) is not PreTrainedModel


def through_own_loader(
    plain: PreTrainedModel, source: Source, checkpoint: Checkpoint, dtype: torch.dtype | None
) -> PreTrainedModel:
    """The skeleton `plain`, built again within its class's `from_pretrained`."""
    watch, failure = Watch(), ""
    try:
        with suppress(StoppedError):
            model = _follow(plain, source, checkpoint, dtype, watch)
            if not watch.stopped_for:
                return model
    except InputError:
        raise
    except Exception as error:  # The class's own code may fail in any way.
        failure = f"fails with {type(error).__name__}: {first_line(error)}".rstrip(".: ")
    raise InputError(
        f"{type(plain).__name__} has its own from_pretrained, which {watch.stopped_for or failure}. "
        f"Instead, {FROM_MEMORY}."
    )


def _follow(
    plain: PreTrainedModel, source: Source, checkpoint: Checkpoint, dtype: torch.dtype | None, watch: Watch
) -> PreTrainedModel:
    cls = type(plain)
    # By its Hub name, the class can fetch further files of its own.
    location, revision = (source.name, source.folder.name) if source.on_hub else (str(source.folder), "main")
    built: list[tuple[PreTrainedModel, dict[str, tuple[int, int]]]] = []

    def load_skeleton(pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        path, asked = pretrained_model_name_or_path, options.pop("revision", None)
        if args or built:
            watch.stop(_ANOTHER_WAY)
        if Path(path) != Path(location) or options.pop("subfolder", "") or asked not in (None, "main", revision):
            watch.stop("reads another checkpoint")
        if not isinstance(config, PreTrainedConfig | None):
            watch.stop("reads another config")
        model = _build(cls, source, checkpoint, config or read_config(source, type(plain.config)), options, watch)
        built.append((model, _weights_of(model)))
        watch.skeleton_exists = True
        return model

    with as_loaded(watch):
        model: PreTrainedModel = _stand_in(cls, load_skeleton, watch).from_pretrained(
            location,
            config=read_config(source, type(plain.config)),
            revision=revision,
            trust_remote_code=source.trusted,
            **({"dtype": dtype} if dtype else {}),
        )
    if not built or model is not built[0][0]:
        watch.stop(_ANOTHER_WAY)
    if _weights_of(model) != built[0][1]:
        watch.stop(ON_THE_WEIGHTS)
    return model


def _stand_in(cls: type[PreTrainedModel], load: Callable[..., PreTrainedModel], watch: Watch) -> Any:
    """A subclass in which `super().from_pretrained` leads to `load`, so that transformers itself needs no patch."""
    base = type("WithoutWeights", (PreTrainedModel,), {"from_pretrained": staticmethod(load)})
    kind: Any = type("StandIn", (type(cls),), {})
    members = {"__init__": lambda *_, **__: watch.stop(_ANOTHER_WAY), "__module__": cls.__module__}
    stand_in = kind(cls.__name__, (cls, base), members)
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
    watch: Watch,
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
        watch.stop(f"passes {listed(unknown)}")
    return build_from_config(source, config, checkpoint, dtype, cls)


def _weights_of(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    return {name: (id(each), each.untyped_storage()._cdata) for name, each in model.state_dict(keep_vars=True).items()}
