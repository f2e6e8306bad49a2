"""Holds the weights in their tiers and moves them, as a plan says. Every move is noted where it is made."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from simulator.devices.base import Device
from simulator.offloading.checkpoint import Checkpoint
from simulator.offloading.journal import Journal
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.planner import Plan
from simulator.offloading.units import Layer, Structure, Unit
from simulator.trace import events

GPU, CPU, DISK = "gpu", "cpu", "disk"


@dataclass(frozen=True)
class Region:
    """Memory laid out for one unit."""

    memory: torch.Tensor
    views: list[torch.Tensor]

    @classmethod
    def of(cls, unit: Unit, memory: torch.Tensor) -> "Region":
        return cls(memory, unit.views(memory))


@dataclass(frozen=True)
class Passage:
    """How a unit gets into the GPU slot for one layer. Built once, so that streaming allocates nothing."""

    unit: Unit
    staging: Region | None
    slot: Region
    tensors: list[torch.Tensor]
    placeholders: list[torch.Tensor]


class Tiers:
    def __init__(self, structure: Structure, plan: Plan, device: Device, journal: Journal) -> None:
        self._structure = structure
        self._plan = plan
        self._device = device
        self._journal = journal
        self._resident: dict[str, dict[Unit, Region]] = {GPU: {}, CPU: {}}
        self._slots: dict[str, torch.Tensor] = {}
        self._passages: dict[Layer, list[Passage]] = {}
        self._in_slot: list[Passage] = []
        self._own_slot_users = 0

    def place(self, progress: Callable[[int, int], None]) -> None:
        """Copies in the units that stay, reserves the slots, and leaves placeholders for all other weights."""
        units = {unit.name: unit for unit in self._structure.units}
        done, total = 0, sum(units[name].nbytes for name in (*self._plan.on_gpu, *self._plan.on_cpu))
        for tier, names, slot, allocate in (
            (GPU, self._plan.on_gpu, self._plan.gpu_slot, self._device.allocate),
            (CPU, self._plan.on_cpu, self._plan.cpu_slot, self._device.allocate_host),
        ):
            for unit in map(units.__getitem__, names):
                region = Region.of(unit, allocate(unit.nbytes))
                self._copy(unit, DISK, None, tier, region, "place")
                self._resident[tier][unit] = region
                done += unit.nbytes
                progress(done, total)
            if slot:
                self._slots[tier] = allocate(slot)
                self._journal.note(events.Slot, self._device.mark(), tier=tier, bytes=slot)

        placeholders: dict[Unit, list[torch.Tensor]] = {}
        for unit in units.values():
            if unit in self._resident[GPU]:
                _bind(unit, _as_weights(unit, self._resident[GPU][unit]))
            else:
                placeholders[unit] = [Placeholder(w.name, w.meta, self._device.torch_device) for w in unit.weights]
                _bind(unit, placeholders[unit])
        self._passages = {layer: list(self._route(layer, placeholders)) for layer in self._structure.layers}
        self._own_slot_users = self._slot_users()

    def streams(self, layer: Layer) -> bool:
        return bool(self._passages[layer])

    @property
    def slot_is_taken(self) -> bool:
        return bool(self._in_slot)

    @property
    def slot_is_referenced(self) -> bool:
        """Whether some tensor that is not ours still looks into the slot."""
        return self._slot_users() > self._own_slot_users

    def lies_in_slot(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() is self._slots[GPU].untyped_storage()

    def fetch(self, layer: Layer) -> None:
        for passage in self._passages[layer]:
            unit, start = passage.unit, self._device.mark()
            if unit in self._resident[CPU]:
                self._copy(unit, CPU, self._resident[CPU][unit], GPU, passage.slot, "demand")
            elif passage.staging is None:
                self._copy(unit, DISK, None, GPU, passage.slot, "demand")
            else:
                self._copy(unit, DISK, None, CPU, passage.staging, "demand")
                try:
                    self._copy(unit, CPU, passage.staging, GPU, passage.slot, "demand")
                finally:
                    self._journal.note(events.Evict, self._device.mark(), unit=unit.name, tier=CPU)
            self._in_slot.append(passage)
            _bind(unit, passage.tensors)
            self._journal.note(events.Wait, start, self._device.mark(), unit=unit.name)

    def drop(self) -> None:
        """Empties the GPU slot. Nothing is copied back, because nothing changed."""
        while self._in_slot:
            passage = self._in_slot.pop()
            _bind(passage.unit, passage.placeholders)
            self._journal.note(events.Evict, self._device.mark(), unit=passage.unit.name, tier=GPU)

    def describe(self, checkpoint: Checkpoint) -> Iterator[events.Event]:
        """The tiers and what they hold now."""
        yield events.Tier(t=0, name=GPU, kind="gpu", capacity=self._plan.gpu_budget, emulated=self._device.emulated)
        yield events.Tier(t=0, name=CPU, kind="cpu", capacity=self._plan.cpu_budget)
        yield events.Tier(t=0, name=DISK, kind="disk")
        in_file: dict[str, Counter[str]] = {name: Counter() for name in checkpoint.file_sizes}
        for unit in self._structure.units:
            also_in = [tier for tier, held in self._resident.items() if unit in held]
            yield events.Unit(t=0, name=unit.name, bytes=unit.nbytes, home=DISK, also_in=also_in)
            for weight in unit.weights:
                in_file[weight.stored.file][unit.name] += weight.stored.view.nbytes
        for name, size in checkpoint.file_sizes.items():
            yield events.File(t=0, name=name, tier=DISK, bytes=size, units=dict(in_file[name]))
        for tier, slot in self._slots.items():
            yield events.Slot(t=0, tier=tier, bytes=slot.nbytes)

    def _route(self, layer: Layer, placeholders: dict[Unit, list[torch.Tensor]]) -> Iterator[Passage]:
        offset = 0
        for unit in layer.units:
            if unit in placeholders:
                slot = Region.of(unit, self._slots[GPU][offset : offset + unit.nbytes])
                offset += unit.nbytes
                staged = unit not in self._resident[CPU] and 0 < unit.nbytes <= self._plan.cpu_slot
                staging = Region.of(unit, self._slots[CPU][: unit.nbytes]) if staged else None
                yield Passage(unit, staging, slot, _as_weights(unit, slot), placeholders[unit])

    def _copy(self, unit: Unit, src: str, source: Region | None, dst: str, target: Region, reason: str) -> None:
        start = self._device.mark()
        if source is None:
            for view, weight in zip(target.views, unit.weights, strict=True):
                self._device.copy(view, weight.stored.view)
        else:
            self._device.copy(target.memory, source.memory)
        end = self._device.mark()
        self._journal.note(
            events.Copy, start, end, unit=unit.name, src=src, dst=dst, bytes=target.memory.nbytes, reason=reason
        )

    def _slot_users(self) -> int:
        if GPU not in self._slots:
            return 0
        return int(torch._C._storage_Use_Count(self._slots[GPU].untyped_storage()._cdata))


def _as_weights(unit: Unit, region: Region) -> list[torch.Tensor]:
    # `requires_grad` is kept because it, too, selects kernels.
    return [
        nn.Parameter(view, weight.meta.requires_grad) if isinstance(weight.meta, nn.Parameter) else view
        for view, weight in zip(region.views, unit.weights, strict=True)
    ]


def _bind(unit: Unit, tensors: Sequence[torch.Tensor]) -> None:
    for weight, tensor in zip(unit.weights, tensors, strict=True):
        for table, key in weight.bindings:
            table[key] = tensor
