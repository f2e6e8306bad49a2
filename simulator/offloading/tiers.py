"""Holds the weights in their tiers and moves them, as a plan and a policy say. Each move is noted where it is made."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from simulator.devices.base import Device, Mark
from simulator.devices.journal import Journal
from simulator.offloading.cache import Cache, Group, Order
from simulator.offloading.lodging import Lodging
from simulator.offloading.mover import CPU, GPU, Mover, Shipment
from simulator.offloading.placeholder import Lender, Placeholder
from simulator.offloading.planner import Plan
from simulator.offloading.rollback import restored_on_failure
from simulator.offloading.units import Layer, Structure, Unit
from simulator.offloading.watched import refuse_write
from simulator.progress import Progress
from simulator.trace import events

_REMEMBERED_ADDRESSES = 8


class Tiers:
    """The GPU tier is one allocation: first the units that stay, then the room that the others pass through."""

    def __init__(self, structure: Structure, plan: Plan, device: Device, journal: Journal) -> None:
        self.plan = plan
        self.units = {unit.name: unit for unit in structure.units}
        self.kept: dict[str, Lodging] = {}
        self.lodged: dict[str, Lodging] = {}
        self.mover = Mover(device, journal, threaded=plan.prefetch > 0)
        self.is_placed = False
        self.bytes_needed = 0  # of all copies so far, each counted when it is first used or given up
        self._device, self._journal = device, journal
        kept = set(plan.on_gpu)
        self.groups: dict[Layer, Group] = {
            layer: tuple(unit.name for unit in layer.units if unit.name not in kept) for layer in structure.layers
        }
        self.order = Order(self.groups.values(), structure.encoding)
        self._cache = Cache(
            plan.policy, {name: unit.nbytes for name, unit in self.units.items()}, plan.gpu_slot, self.order
        )
        self.room_start = sum(self.units[name].nbytes for name in kept)
        self._placeholders: dict[str, list[torch.Tensor]] = {}
        # Building a unit's tensors costs more than many a layer's compute, so they are reused with the address.
        # They never move to another: a layer may keep a weight's pointer for as long as it sees the same object.
        self._lodgings: dict[str, dict[int, Lodging]] = {name: {} for name in self.units}
        self._underway: dict[str, Shipment] = {}
        self._in_use: Counter[str] = Counter()
        self._vacated: Mark | None = None

    def place(self, lender: Lender, from_disk: bool, progress: Progress) -> None:
        """Copies in the units that stay, reserves the slots, and leaves placeholders for all other weights."""
        device = self._device
        for name, unit in self.units.items():
            self._placeholders[name] = [
                Placeholder.of(weight, block, lender, device.torch_device)
                for block in unit.blocks
                for weight in block.weights
            ]
        try:
            with ExitStack() if from_disk else restored_on_failure(self.units.values(), self.mover.on_cpu):
                self._fill(from_disk, progress)
        except BaseException:
            self.mover.receive_all()
            device.unpin()  # Not left to the collector: a second try may come while the traceback holds all this.
            raise
        for name in self.units:
            if name in self.kept:
                self.kept[name].bind()
            else:
                self._unbind(name)
        for block in (block for unit in self.units.values() for block in unit.blocks):
            for weight in block.weights:
                weight.retire_meta_tensor(Placeholder.of(weight, block, lender, device.torch_device))
        self.is_placed = True

    def _fill(self, from_disk: bool, progress: Progress) -> None:
        """All that takes time or can run out of memory. A model whose weights come from disk is not touched yet."""
        plan, device, offset = self.plan, self._device, 0
        done, total = 0, sum(self.units[name].nbytes for name in (*plan.on_gpu, *plan.on_cpu))
        self._arena = device.allocate(self.room_start + plan.gpu_slot)
        for name in () if from_disk else self.units:
            self.mover.keep_on_cpu(self.units[name], from_disk)
            self._unbind(name)
        for unit in map(self.units.__getitem__, plan.on_gpu):
            self.kept[unit.name] = lodging = Lodging(
                unit, self._arena[offset : offset + unit.nbytes], offset, for_good=True
            )
            device.finish(self.mover.receive(self.mover.ship(lodging, None, "place")))
            offset += unit.nbytes
            progress(done := done + unit.nbytes, total)
        if plan.gpu_slot:
            self._journal.note(events.Slot, device.mark(), tier=GPU, bytes=plan.gpu_slot, offset=offset)
        self.preload()
        for unit in map(self.units.__getitem__, plan.on_cpu if from_disk else ()):
            self.mover.keep_on_cpu(unit, from_disk)
            progress(done := done + unit.nbytes, total)
        if plan.cpu_slot:
            self.mover.staging = device.allocate_host(plan.cpu_slot)
            self._journal.note(events.Slot, device.host_mark(), tier=CPU, bytes=plan.cpu_slot)

    def preload(self) -> None:
        for name in (name for name in self.plan.preloaded if name not in self.lodged):
            self._admit((name,), (), "place")
            self._device.finish(self.mover.receive(self._underway.pop(name)))

    def acquire(self, group: Group, meanwhile: Callable[[], None] | None = None) -> bool:
        """Brings the units to the GPU and binds them. False if they do not fit beside those in use."""
        start = self._device.mark() if self._journal.recording else None
        for name in group:
            if name not in self._in_use:
                self._respect_replacements(name)
        if not self._admit(group, self._in_use, "demand") and not self._admit(
            group, self._in_use, "demand", repack=True
        ):
            return False
        self._cache.touch(group)
        self._in_use.update(group)
        if meanwhile is not None:
            meanwhile()
        for name in group:
            if shipment := self._underway.pop(name, None):
                stalled = shipment.reason == "demand" or not self._device.emulated or not shipment.legs.done()
                self._receive(shipment)
                if stalled and start is not None:
                    self._journal.note(events.Wait, start, start := self._device.mark(), unit=name)
            if self._in_use[name] == 1:
                self.lodged[name].follow(self._placeholders[name])
                self.lodged[name].bind()
                self.lodged[name].remember_buffers()
                self.lodged[name].remember_graphs()
        return True

    def release(self, group: Group, drop: bool, failed: bool) -> None:
        """Nothing is copied back, so a unit that was changed is thrown away, and the change refused."""
        changed = None
        self._in_use.subtract(group)
        for name in (name for name in group if not self._in_use[name]):
            del self._in_use[name]
            if its_change := self.lodged[name].changed_weight():
                changed, self.lodged[name].spoilt = changed or its_change, True
            self._unbind(name)
            self.lodged[name].vacate(quietly=failed)
            if drop or self.lodged[name].spoilt:
                self._evict(name)
        if changed and not failed:
            refuse_write(changed)

    def prefetch(self, upcoming: Sequence[Group]) -> None:
        """Never at the cost of a unit that is needed sooner."""
        protected = set(self._in_use)
        # Under `static`, the running layer's own slot is free while a layer that lives on the GPU runs.
        allowed = self.plan.prefetch + (self.plan.policy == "static" and not protected)
        for group in upcoming:
            protected.update(group)
            allowed -= any(name in self._underway or name not in self.lodged for name in group)
            if allowed < 0 or not self._admit(group, protected, "prefetch"):
                return

    def drop_idle(self, but: Collection[str] = ()) -> None:
        """Under `static`, nothing stays from one pass to the next. Under any policy, no copy stays under way."""
        for name in [name for name in self.lodged if name not in self._in_use and name not in but]:
            if self.plan.policy == "static":
                self._evict(name)
            elif name in self._underway:
                self._receive(self._underway.pop(name))

    @property
    def underway(self) -> Collection[str]:
        return self._underway.keys()

    def reset(self) -> None:
        """After an interrupt at any point: trusts nothing in the shared room, and empties it."""
        self.mover.receive_all()
        self._underway.clear()
        for name in self._in_use:
            self._unbind(name)
        self._in_use.clear()
        for name, lodging in list(self.lodged.items()):
            if lodging.is_partly_bound():
                self._unbind(name)
            lodging.vacate(quietly=True)
            lodging.spoilt = True
            self._evict(name)
        self._cache.offsets.clear()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Empties the shared room, though layers are running, and then puts their units back where they were."""
        in_use = {name: self.lodged[name] for name in self._in_use}
        for lodging in in_use.values():
            if changed := lodging.changed_weight():
                lodging.spoilt = True
                refuse_write(changed)
        offsets, counts = {name: self._cache.offsets[name] for name in in_use}, self._in_use
        for name in list(self.lodged):
            self._evict(name)
        self._in_use = Counter()
        try:
            yield
        finally:
            for name in list(self.lodged):
                self._evict(name)
            self._in_use, self._cache.offsets = counts, offsets
            self.lodged |= in_use
            for lodging in in_use.values():
                self._receive(self.mover.ship(lodging, self._vacated, "demand"))
                lodging.remember_buffers()

    def _admit(self, group: Group, protected: Collection[str], reason: str, repack: bool = False) -> bool:
        if all(name in self.lodged for name in group):
            return True
        admission = self._cache.admit(group, protected, repack)
        if admission is None:
            return False
        for name in admission.evicted:
            self._remove(name)
        for name, offset in admission.offsets.items():
            self.lodged[name] = lodging = self._lodging(self.units[name], self.room_start + offset)
            self._underway[name] = self.mover.ship(lodging, self._vacated, reason)
        return True

    def _lodging(self, unit: Unit, offset: int) -> Lodging:
        known = self._lodgings[unit.name]
        if offset not in known or known[offset].spoilt:
            if len(known) >= _REMEMBERED_ADDRESSES:
                del known[next(iter(known))]
            with torch.inference_mode(False):
                known[offset] = Lodging(unit, self._arena[offset : offset + unit.nbytes], offset)
        return known[offset]

    def _receive(self, shipment: Shipment) -> None:
        self.mover.receive(shipment)
        self.bytes_needed += shipment.lodging.unit.nbytes

    def _evict(self, name: str) -> None:
        self._cache.offsets.pop(name, None)
        self._remove(name)

    def _remove(self, name: str) -> None:
        if shipment := self._underway.pop(name, None):
            self._receive(shipment)
        lodging, self._vacated = self.lodged.pop(name), self._device.mark()
        if lodging.arrived:
            lodging.arrived = False
            self._journal.note(events.Evict, self._vacated, unit=name, tier=GPU)

    def _unbind(self, name: str) -> None:
        for weight, placeholder in zip(self.units[name].weights, self._placeholders[name], strict=True):
            weight.bind(placeholder)

    def _respect_replacements(self, name: str) -> None:
        """What the user has put in a placeholder's place, or swapped into it, is theirs, and is left there."""
        for weight, placeholder in zip(self.units[name].weights, self._placeholders[name], strict=True):
            weight.replaced = weight.lacking(placeholder if type(placeholder) is Placeholder else None)
