"""Runs the code that a plain module adds to `load_state_dict`."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from simulator.errors import InputError
from simulator.models.checkpoint import Checkpoint, absent_counters, refuse_quantised, require_extra_state
from simulator.models.tensors import saved_by_name
from simulator.trace.quantities import listed

_METHODS = ("load_state_dict", "_load_from_state_dict")
_WRITES = (torch.Tensor.copy_, torch.Tensor.module_load, torch.Tensor.__setitem__)


class Report(NamedTuple):
    missing: set[str] | None  # None if an override never calls torch's loader on the whole model
    unused: list[str]


def with_loading_code(model: nn.Module, unless_from: tuple[str, ...] = ()) -> list[str]:
    """The names of the modules that have some, apart from the code of those packages."""
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if any(str(getattr(code, "__module__", "")).split(".")[0] not in unless_from for code in _code_of(module))
    ]


def _code_of(module: nn.Module) -> Iterator[object]:
    definers = [module, *(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))]
    yield from (vars(definer)[name] for definer in definers for name in _METHODS if name in vars(definer))
    yield from module._load_state_dict_pre_hooks.values()
    yield from module._load_state_dict_post_hooks.values()


def run_loading_code(model: nn.Module, checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor]) -> Report:
    state: Any = OrderedDict({**tensors, **copy.deepcopy(checkpoint.extra_state)})
    # torch leaves that key in a state dict that was once loaded with assign=True.
    state._metadata = {
        prefix: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for prefix, entry in (checkpoint.module_versions or {}).items()
    }
    reports: list[Any] = []  # An override may not return torch's report, but a hook gets it.
    try:
        with model.register_load_state_dict_post_hook(lambda _, report: reports.append(report)):
            model.load_state_dict(state, **{"strict": False} if _is_lenient(model, len(tensors)) else {})
    except Exception as error:  # The model's own code may fail in any way.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise InputError(f"Cannot load the checkpoint into {type(model).__name__}. {reason}") from error
    if not reports:
        return Report(None, [])
    missing = set.intersection(*(set(report.missing_keys) for report in reports))  # It may load part by part.
    require_extra_state(sorted(missing))
    return Report(missing, reports[-1].unexpected_keys)


def _is_lenient(model: nn.Module, stored_count: int) -> bool:
    """An override may go by `strict`, so it keeps its default unless tied weights may have been stored only once."""
    if getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict:
        return True
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    takes_it = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
    with torch._C.DisableTorchFunction():
        storages = [tensor.untyped_storage() for tensor in saved_by_name(model).values()]
    return takes_it and len(set(storages)) < len(storages) and stored_count < len(storages)


def load_in_memory(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Gives the keys that have no place."""
    # The code may keep what it is given, which must not map a file that could then be written to.
    tensors = copy.deepcopy({key: each.parts[0].view for key, each in checkpoint.tensors.items()})
    before = saved_by_name(model)
    old_memory = {tensor.untyped_storage() for tensor in before.values()}
    with torch.inference_mode(any(tensor.is_inference() for tensor in before.values())), _NotedWrites() as writes:
        report = run_loading_code(model, checkpoint, tensors)
    own = saved_by_name(model)
    for name, tensor in own.items():
        for _, dtype in writes.into.get(tensor.untyped_storage(), ()):
            refuse_quantised(name, dtype, tensor)
    unwritten = old_memory - writes.into.keys()
    untouched = {name for name, tensor in own.items() if tensor.untyped_storage() in unwritten}
    # Code that fills in the model's own values hides from torch that no key matched at all.
    missing = untouched if report.missing is None or untouched == own.keys() else report.missing
    # safetensors keeps only one of several names for the same memory.
    filled = [tensor for name, tensor in own.items() if name not in missing]
    filled += [target for noted in writes.into.values() for target, _ in noted]
    counters = absent_counters(model, {})
    absent = [
        name
        for name in (*own, *sorted(missing - own.keys()))
        if name in missing and name not in counters and not (name in own and any(_within(own[name], f) for f in filled))
    ]
    if absent:
        raise InputError(
            f"The checkpoint lacks {listed(absent, most=len(absent))} of {type(model).__name__}. "
            "Check that the model and the weights belong together."
        )
    return report.unused


def _within(inner: torch.Tensor, outer: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(inner.shape, inner.stride(), strict=True))
    start = inner.data_ptr() - outer.data_ptr()
    return outer.is_contiguous() and start >= 0 and start + (last + 1) * inner.itemsize <= outer.nbytes


class _NotedWrites(TorchFunctionMode):
    """A dispatch mode would see more, but under one torch picks other routines for some results."""

    def __init__(self) -> None:
        super().__init__()
        self.into: dict[torch.UntypedStorage, list[tuple[torch.Tensor, torch.dtype]]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _WRITES and len(args) > 1:
            target, source = (args[0][args[1]], args[2]) if func is torch.Tensor.__setitem__ else args[:2]
            with_memory = all(
                isinstance(each, torch.Tensor) and each.layout == torch.strided for each in (target, source)
            )
            if with_memory and target.untyped_storage() is not source.untyped_storage():
                self.into[target.untyped_storage()].append((target, source.dtype))
        return result
