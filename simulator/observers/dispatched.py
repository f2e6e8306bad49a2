"""One model under Accelerate's hooks: where its weights are, and each real load and drop."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from simulator.devices.base import Mark
from simulator.devices.choice import device_at
from simulator.devices.journal import Journal
from simulator.models.encoders import encoder_modules
from simulator.offloading.description import identity_of
from simulator.offloading.units import role_of
from simulator.trace import events


@dataclass
class _Holder:
    """A module that has weights of its own."""

    name: str
    tier: str  # where it computes
    units: list[str]
    streamed: str | None = None  # the one of them that is loaded for each call
    keys: tuple[str, ...] = ()
    source: str = ""
    started: Mark | None = None


class Dispatched:
    def __init__(self, root: nn.Module) -> None:
        self._root, self._root_hook = weakref.ref(root), vars(root).get("_hf_hook")
        self._holders: weakref.WeakKeyDictionary[nn.Module, _Holder] = weakref.WeakKeyDictionary()
        self._declared: list[events.Event] = []
        self._bytes: dict[str, int] = {}
        self._survey(root)
        gpus = {holder.tier for holder in self._holders.values()} - {"cpu"}
        self._clock = device_at(torch.device(min(gpus) if len(gpus) == 1 else "cpu"))
        self._journal = Journal(self._clock, lambda: self._declared, lambda: None)
        self._declare(
            root, "on " + (" and ".join(sorted(gpus)) or "the CPU") if self._clock.emulated else self._clock.description
        )
        self._page = ExitStack()
        self._loaded: dict[str, str] = {}
        self._step_start: Mark | None = None
        self._steps, self._generating = 0, False

    def was_dispatched_anew(self, module: nn.Module) -> bool:
        return module is self._root() and vars(module).get("_hf_hook") is not self._root_hook

    def enter(self, hook: Any, module: nn.Module, load: Callable[[], Any]) -> Any:
        holder, clock, journal = self._holders.get(module), self._clock, self._open()
        if module is self._root() and hook is _hooks(module)[0] and not (self._generating and self._step_start):
            self._step_start = clock.mark()
        if holder is None or hook is not _hooks(module)[-1]:
            return load()
        if holder.streamed in self._loaded:  # An exception skipped its drop, and it is loaded anew all the same.
            self._note_drop(holder.streamed)
        start, inputs, holder.started = clock.mark(), load(), clock.mark()
        if holder.streamed is not None:
            loaded = [_attribute(module, key) for key in holder.keys]
            # Memory that torch cannot resize is not its own, but a mapping of the file.
            mapped = sum(t.nbytes for t in loaded if t.is_cpu and not t.untyped_storage().resizable())
            kind = events.Map if 2 * mapped > self._bytes[holder.streamed] else events.Copy
            route = {
                "src": holder.source,
                "dst": holder.tier,
                "bytes": sum(t.nbytes for t in loaded),
                "reason": "demand",
            }
            journal.note(kind, start, holder.started, unit=holder.streamed, **route)
            journal.note(events.Wait, start, holder.started, unit=holder.streamed)
            self._loaded[holder.streamed] = holder.tier
        return inputs

    def leave(self, hook: Any, module: nn.Module, drop: Callable[[], Any]) -> Any:
        holder, journal = self._holders.get(module), self._open()
        ran = holder is not None and holder.started is not None and hook is _hooks(module)[-1]
        if holder and ran:
            journal.note(
                events.Compute,
                holder.started,
                self._clock.mark(),
                module=holder.name,
                units=holder.units,
                tier=holder.tier,
            )
        output = drop()
        if holder and ran and holder.streamed in self._loaded:
            self._note_drop(holder.streamed)
        if module is self._root() and hook is _hooks(module)[-1] and self._step_start is not None:
            journal.note(events.Step, self._step_start, self._clock.mark(), index=self._steps)
            self._steps, self._step_start = self._steps + 1, None
            if not self._generating:
                self.close()
        return output

    @contextmanager
    def generating(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        from simulator.offloading.tokens import folder_of, noting_tokens

        with noting_tokens(model, self._open(), self._clock.mark(), folder_of(model), args, kwargs):
            self._generating, self._step_start = True, self._clock.mark() if model.config.is_encoder_decoder else None
            try:
                yield
            finally:
                self._generating, self._step_start = False, None
                self.close()

    def close(self) -> None:
        self._page.close()

    def _open(self) -> Journal:
        if not self._journal.recording:
            self._page.close()
            self._page.enter_context(self._journal.page())
            self._clock.enter()
        return self._journal

    def _note_drop(self, unit: Any) -> None:
        self._journal.note(events.Evict, self._clock.mark(), unit=unit, tier=self._loaded.pop(unit))

    def _survey(self, root: nn.Module) -> None:
        tied = getattr(root, "all_tied_weights_keys", None) or {}
        resident: dict[int, str] = {}
        streamed: dict[frozenset[str], str] = {}
        inside: set[nn.Module] = set()
        encoder = encoder_modules(root)
        for name, module in root.named_modules():
            hook = next(reversed(_hooks(module)), None)
            deep = bool(hook and hook.offload and hook.place_submodules)
            tensors = {} if module in inside else _saved_tensors(module, deep)
            inside.update(module.modules() if deep else ())
            if hook is None or not tensors:
                continue
            tier = str(torch.device(hook.execution_device if hook.execution_device is not None else "cpu"))
            holder = self._holders[module] = _Holder(name, tier, [])
            keys = tuple(
                key
                for key, tensor in tensors.items()
                if hook.offload and (tensor.is_meta or isinstance(tensor, nn.Parameter))
            )
            if keys:
                source, size = _source_of(hook, keys[0]), sum(tensors[key].nbytes for key in keys)
                names = frozenset(tied.get(f"{name}.{key}", f"{name}.{key}") for key in keys)
                if names not in streamed:
                    streamed[names] = self._unit(name, size, source)
                holder.units.append(streamed[names])
                if source != tier:  # From RAM to the CPU, Accelerate only points at the same memory.
                    holder.streamed, holder.keys, holder.source = streamed[names], keys, source
            staying = [tensor for key, tensor in tensors.items() if key not in keys]
            if fresh := [tensor for tensor in staying if id(tensor) not in resident]:
                unit = self._unit(f"{name} buffers" if keys else name, sum(t.nbytes for t in fresh), tier)
                resident |= dict.fromkeys(map(id, fresh), unit)
            holder.units += dict.fromkeys(resident[id(tensor)] for tensor in staying)
            order, role, part = len(self._holders) - 1, role_of(module, name), "encoder" if module in encoder else None
            self._declared.append(events.Module(t=0, name=name, order=order, units=holder.units, role=role, part=part))

    def _unit(self, name: str, size: int, home: str) -> str:
        self._bytes[name] = size
        self._declared.append(events.Unit(t=0, name=name, bytes=size, home=home))
        return name

    def _declare(self, root: nn.Module, device: str) -> None:
        from simulator.models.sources import name_of

        named = str(getattr(root, "name_or_path", "") or type(root).__name__)
        settings = {"model": name_of(named), **identity_of(root), "device": device}
        settings |= (
            {"dtype": str(root.dtype).removeprefix("torch.")}
            if isinstance(getattr(root, "dtype", None), torch.dtype)
            else {}
        )
        # Accelerate keeps no record of `max_memory`, so only our own command can tell it.
        told = dict(getattr(root, "_tracereel_settings", {}))
        budgets = told.pop("budgets", {})
        homes = {event.home for event in self._declared if isinstance(event, events.Unit) and event.home}
        tiers: list[events.Event] = [
            events.Tier(
                t=0,
                name=tier,
                kind="cpu" if tier == "cpu" else "disk" if tier == "disk" else "gpu",
                capacity=budgets.get(tier),
                enforced=False,
            )
            for tier in sorted(homes | {holder.tier for holder in self._holders.values()})
        ]
        self._declared[:0] = [
            events.RunStart(t=0, kind="offload", engine="accelerate", settings=settings | told),
            *tiers,
        ]


def _hooks(module: nn.Module) -> list[Any]:
    def flattened(hook: Any) -> list[Any]:
        if hasattr(hook, "hooks"):
            return [inner for each in hook.hooks for inner in flattened(each)]
        return [hook] if hasattr(hook, "io_same_device") else []

    return flattened(getattr(module, "_hf_hook", None))


def _saved_tensors(module: nn.Module, deep: bool) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{key}".lstrip("."): tensor
        for prefix, owner in (module.named_modules() if deep else [("", module)])
        for key, tensor in (*owner._parameters.items(), *owner._buffers.items())
        if tensor is not None and key not in owner._non_persistent_buffers_set
    }


def _attribute(module: nn.Module, key: str) -> Any:
    owner, _, name = key.rpartition(".")
    return getattr(module.get_submodule(owner), name)


def _source_of(hook: Any, key: str) -> str:
    weights = hook.weights_map
    while hasattr(weights, "prefix"):
        weights, key = weights.dataset, weights.prefix + key
    return "disk" if hasattr(weights, "index") and key not in weights.state_dict else "cpu"
