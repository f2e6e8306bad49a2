"""Runs the code that a plain module adds to `load_state_dict`."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature
from typing import Any, NamedTuple

import torch
from torch import nn

from simulator.errors import InputError
from simulator.models.checkpoint import Checkpoint, require_extra_state
from simulator.models.reach import held_tensors
from simulator.models.tensors import saved_by_name
from simulator.models.valueless import is_plain

_METHODS = ("load_state_dict", "_load_from_state_dict")


class Report(NamedTuple):
    """Empty if an override never calls torch's loader on the whole model."""

    missing: set[str]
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
        return Report(set(), [])
    missing = set.intersection(*(set(report.missing_keys) for report in reports))  # It may load part by part.
    require_extra_state(sorted(missing))
    return Report(missing, reports[-1].unexpected_keys)


def _is_lenient(model: nn.Module, stored_count: int) -> bool:
    """An override may go by `strict`, so it keeps its default unless tied weights may have been stored only once."""
    if getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict:
        return True
    parameters = signature(model.load_state_dict).parameters
    passes_all_on = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} <= {each.kind for each in parameters.values()}
    takes_it = "strict" in parameters or passes_all_on
    with torch._C.DisableTorchFunction():
        storages = [tensor.untyped_storage() for tensor in saved_by_name(model).values()]
    return takes_it and len(set(storages)) < len(storages) and stored_count < len(storages)


def lies_in(files: Collection[torch.UntypedStorage], tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage() in files


@contextmanager
def lent_tensors(checkpoint: Checkpoint, model: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """They map their files, and would follow a write to those. So any that the model keeps become copies."""
    tensors = {key: each.parts[0].view.detach() for key, each in checkpoint.tensors.items()}
    files = {tensor.untyped_storage() for tensor in tensors.values()}
    try:
        yield tensors
    finally:
        kept = [tensor for _, held in held_tensors(model) for tensor in held if lies_in(files, tensor)]
        for tensor, own_copy in zip(kept, copy.deepcopy([tensor.detach() for tensor in kept]), strict=True):
            tensor.data = own_copy
