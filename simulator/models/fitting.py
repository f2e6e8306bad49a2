"""Finds what `load_state_dict` would put in each of a module's tensors, and copies nothing."""

import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from simulator.errors import InputError
from simulator.models.as_loaded import ON_THE_WEIGHTS, StoppedError, Watch, as_loaded
from simulator.models.checkpoint import Checkpoint, Stored, absent_counters, require_extra_state, restore_extra_state
from simulator.models.tensors import in_place_of, saved_tensors
from simulator.trace.quantities import listed


def fit(model: nn.Module, checkpoint: Checkpoint) -> tuple[dict[str, Stored], list[str]]:
    """The stored tensors by the model's names for them, and the keys that it has no place for."""
    stored = checkpoint.tensors | absent_counters(model, checkpoint.tensors)
    owners = [name or type(module).__name__ for name, module in model.named_modules() if _has_loading_code(module)]
    if owners and not any(nn.parameter.is_lazy(tensor) for *_, tensor in saved_tensors(model)):
        return _through_loading_code(model, checkpoint, stored, owners)
    restore_extra_state(model, checkpoint)
    names = {name for name, *_ in saved_tensors(model)}
    return stored, [key for key in checkpoint.tensors if key not in names]


def warn_of_unused(model: nn.Module, keys: Collection[str]) -> None:
    if keys:
        warnings.warn(
            f"{type(model).__name__} has no place for {listed(list(keys))} of the checkpoint, and runs without "
            f"{'it' if len(keys) == 1 else 'them'}.",
            stacklevel=3,
        )


def _has_loading_code(module: nn.Module) -> bool:
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    overridden = any(not method.__module__.startswith("torch.") for method in methods)
    return overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def _through_loading_code(
    model: nn.Module, checkpoint: Checkpoint, stored: Mapping[str, Stored], owners: list[str]
) -> tuple[dict[str, Stored], list[str]]:
    """The code may rename, drop and view the stored tensors. What it computed could not be streamed from the file."""
    parts = {key: each.parts[0] for key, each in stored.items()}
    state: Any = OrderedDict({key: part.view.detach() for key, part in parts.items()} | checkpoint.extra_state)
    state._metadata = checkpoint.module_versions
    versions = [part.view._version for part in parts.values()]
    files = {part.view.untyped_storage()._cdata: part.file for part in parts.values()}
    watch, outcome = Watch(skeleton_exists=True), None
    with _without_values(model, watch) as stand_ins:
        copies = _NotedCopies(stand_ins.values())
        try:
            with suppress(StoppedError), as_loaded(watch), copies:
                outcome = model.load_state_dict(state, strict=False)
        except Exception as error:  # The model's own code may fail in any way.
            reason = " ".join(str(error).split())
            raise InputError(
                f"Cannot load the checkpoint into {type(model).__name__}. {type(error).__name__}: {reason}"
            ) from error
    sources = {name: copies.sources[id(tensor)] for name, tensor in stand_ins.items() if id(tensor) in copies.sources}
    found = {name: _in_a_file(source, files) for name, source in sources.items()}
    if None in found.values() or versions != [part.view._version for part in parts.values()]:
        watch.stopped_for = watch.stopped_for or "computes new weights from the stored ones"
    if watch.stopped_for:
        raise InputError(
            f"The model has loading code of its own, in {listed(owners)}, which {watch.stopped_for}. "
            "Call load_state_dict yourself, and give no checkpoint."
        )
    require_extra_state(getattr(outcome, "missing_keys", ()))
    return {name: each for name, each in found.items() if each}, list(getattr(outcome, "unexpected_keys", ()))


def _in_a_file(source: torch.Tensor, files: Mapping[int, str]) -> Stored | None:
    file = files.get(source.untyped_storage()._cdata)
    return None if file is None else Stored.whole(file, source.detach())


@contextmanager
def _without_values(model: nn.Module, watch: Watch) -> Iterator[dict[str, torch.Tensor]]:
    """Meta tensors stand in for the model's own, so that nothing can read the values from before the checkpoint."""
    slots = list(saved_tensors(model))
    stand_ins = {id(own): in_place_of(own, torch.empty(own.shape, dtype=own.dtype, device="meta")) for *_, own in slots}
    by_name = {name: stand_ins[id(own)] for name, *_, own in slots}
    try:
        for name, table, key, _ in slots:
            table[key] = by_name[name]
        yield by_name
        if {name: id(now) for name, *_, now in saved_tensors(model)} != {n: id(each) for n, each in by_name.items()}:
            watch.stopped_for = watch.stopped_for or ON_THE_WEIGHTS
    finally:
        for _, table, key, own in slots:
            table[key] = own


class _NotedCopies(TorchFunctionMode):
    def __init__(self, targets: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._targets = set(map(id, targets))
        self.sources: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and id(args[0]) in self._targets:
            self.sources[id(args[0])] = args[1]
            return args[0]
        return func(*args, **(kwargs or {}))
