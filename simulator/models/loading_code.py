"""Runs the code that a plain module adds to `load_state_dict`."""

import inspect
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from simulator.errors import InputError
from simulator.models.as_loaded import ON_THE_WEIGHTS, StoppedError, Watch, as_loaded
from simulator.models.checkpoint import Checkpoint, Stored, absent_counters, require_extra_state
from simulator.models.tensors import saved_tensors
from simulator.trace.quantities import listed

_METHODS = ("load_state_dict", "_load_from_state_dict")
_COMPUTES = "computes new weights from the stored ones"


def has_loading_code(module: nn.Module) -> bool:
    definers = [module, *(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))]
    overridden = any(name in vars(definer) for definer in definers for name in _METHODS)
    return overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def load_in_memory(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Gives the keys that have no place."""
    with torch.inference_mode(any(tensor.is_inference() for *_, tensor in saved_tensors(model))):
        missing, unused = _load(model, checkpoint)
    own = {name: tensor for name, *_, tensor in saved_tensors(model)}
    # safetensors keeps only one of several names for the same memory.
    filled = [tensor for name, tensor in own.items() if name not in missing and tensor.is_contiguous()]
    absent = [name for name in missing if name not in own or not any(_within(own[name], each) for each in filled)]
    if absent:
        raise InputError(
            f"The checkpoint lacks {listed(absent, most=len(absent))} of {type(model).__name__}. "
            "Check that the model and the weights belong together."
        )
    return unused


def follow_on_meta(model: nn.Module, checkpoint: Checkpoint) -> tuple[dict[str, Stored], list[str]]:
    """The code may rename, view and cast stored tensors. What it computed could not be streamed from the file."""
    slots, watch, unused = list(saved_tensors(model)), Watch(skeleton_exists=True), list[str]()
    own = {name: tensor for name, *_, tensor in slots}
    views = [each.parts[0].view for each in checkpoint.tensors.values()]
    versions = [view._version for view in views]
    copies = _NotedCopies(own, checkpoint.tensors | absent_counters(model, checkpoint.tensors), watch)
    try:
        with suppress(StoppedError), as_loaded(watch), copies:
            _, unused = _load(model, checkpoint)
        rebound = {name: id(now) for name, *_, now in saved_tensors(model)} != {n: id(t) for n, t in own.items()}
    finally:
        for _, table, key, tensor in slots:
            table[key] = tensor
    found = {name: copies.sources[_place(tensor)] for name, tensor in own.items() if _place(tensor) in copies.sources}
    edited = any(not own[name].is_meta and not _gives(stored, own[name]) for name, stored in found.items())
    computed = versions != [view._version for view in views]
    if reason := watch.stopped_for or ON_THE_WEIGHTS * (rebound or edited) or _COMPUTES * computed:
        owners = [name or type(module).__name__ for name, module in model.named_modules() if has_loading_code(module)]
        raise InputError(
            f"The loading code of {listed(owners)} {reason}, which cannot be done on the meta device. "
            "Build the model anew, in memory."
        )
    return found, unused


def _load(model: nn.Module, checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """Gives the missing keys, and those that have no place."""
    state: Any = OrderedDict({key: each.parts[0].view.detach() for key, each in checkpoint.tensors.items()})
    state |= {key: each.parts[0].view for key, each in absent_counters(model, checkpoint.tensors).items()}
    state |= checkpoint.extra_state
    # torch leaves that key in a state dict that was once loaded with assign=True.
    state._metadata = {
        prefix: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for prefix, entry in (checkpoint.module_versions or {}).items()
    }
    lenient = {"strict": False} if "strict" in inspect.signature(model.load_state_dict).parameters else {}
    reports: list[Any] = []  # An override may not return torch's report, but a hook gets it.
    try:
        with model.register_load_state_dict_post_hook(lambda _, report: reports.append(report)):
            model.load_state_dict(state, **lenient)
    except Exception as error:  # The model's own code may fail in any way.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise InputError(f"Cannot load the checkpoint into {type(model).__name__}. {reason}") from error
    missing, unused = reports[-1] if reports else ([], [])
    require_extra_state(missing)
    return missing, unused


def _within(inner: torch.Tensor, outer: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(inner.shape, inner.stride(), strict=True))
    start = inner.data_ptr() - outer.data_ptr()
    return start >= 0 and start + (last + 1) * inner.itemsize <= outer.nbytes


def _place(tensor: torch.Tensor) -> Hashable:
    """The same for a weight, its `.data` and its entry in a state dict."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def _gives(stored: Stored, values: torch.Tensor) -> bool:
    return torch.equal(stored.parts[0].view.to(values), values)


class _NotedCopies(TorchFunctionMode):
    def __init__(self, own: Mapping[str, torch.Tensor], stored: Mapping[str, Stored], watch: Watch) -> None:
        super().__init__()
        self._watch, self._stored = watch, stored
        self._names = {_place(tensor): name for name, tensor in own.items()}
        self._files = {each.parts[0].view.untyped_storage()._cdata: each.parts[0].file for each in stored.values()}
        self.sources: dict[Hashable, Stored] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            with torch._C.DisableTorchFunction():
                if (place := _place(args[0])) in self._names and not args[1].is_meta:
                    self.sources[place] = self._origin(self._names[place], args[1], args[0].dtype)
                    if args[0].is_meta:
                        return args[0]
        return func(*args, **(kwargs or {}))

    def _origin(self, name: str, source: torch.Tensor, dtype: torch.dtype) -> Stored:
        if (file := self._files.get(source.untyped_storage()._cdata)) is not None:
            return Stored.whole(file, source.detach())
        if name not in self._stored or not _gives(self._stored[name], source.to(dtype)):
            self._watch.stop(_COMPUTES)
        return self._stored[name]  # The source is a clone or a cast of it.
