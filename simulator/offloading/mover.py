"""Carries units to the GPU, one after another, on a thread of its own if they are to travel while layers compute."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from simulator.devices.base import LINK_THREAD, Copies, Device, Mark, copy_on_host
from simulator.devices.journal import Journal
from simulator.offloading.lodging import Lodging
from simulator.offloading.units import Unit
from simulator.trace import events

GPU, CPU, DISK = "gpu", "cpu", "disk"


class _Leg(NamedTuple):
    src: str
    dst: str
    start: Mark
    end: Mark


_Job = Callable[[], list[_Leg]]


@dataclass(eq=False)
class Shipment:
    lodging: Lodging
    reason: str
    ordered_at: int
    legs: Future[list[_Leg]]


class Mover:
    def __init__(self, device: Device, journal: Journal, threaded: bool) -> None:
        self.on_cpu: dict[Unit, torch.Tensor] = {}
        self.staging: torch.Tensor | None = None
        self._device, self._journal = device, journal
        # By process id, since a fork inherits the pool but not its thread.
        self._pools = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1, LINK_THREAD))
        self._threaded = threaded
        self._unnoted: deque[Shipment] = deque()
        self._staged: dict[Unit, Copies] = {}
        self._staging_read: Mark | None = None

    @property
    def oldest_unnoted(self) -> int | None:
        return self._unnoted[0].ordered_at if self._unnoted else None

    def keep_on_cpu(self, unit: Unit, from_disk: bool) -> None:
        memory = self._device.allocate_host(unit.nbytes)
        start = self._device.host_mark()
        copy_on_host(unit.filling(memory))
        if from_disk:
            self._note(unit, _Leg(DISK, CPU, start, self._device.host_mark()), "place")
        self.on_cpu[unit] = memory
        for block in () if from_disk else unit.blocks:
            block.sources = []  # Frees the model's own tensors.

    def ship(self, lodging: Lodging, vacated: Mark | None, reason: str) -> Shipment:
        """The copy starts once the GPU has passed `vacated`, where the last reader of that memory was done."""
        now = time.perf_counter_ns()
        run = self._in_turn if self._threaded and (reason == "prefetch" or self._unnoted) else _at_once
        self._unnoted.append(Shipment(lodging, reason, now, run(partial(self._carry, lodging, vacated, reason))))
        return self._unnoted[-1]

    def receive(self, shipment: Shipment) -> Mark:
        """Makes compute wait for the shipment."""
        # Waiting for an event that the thread has yet to record would do nothing, so the thread is waited for first.
        ready = shipment.legs.result()[-1].end
        self._device.wait_for(ready)
        while shipment in self._unnoted:
            self._note_shipment(self._unnoted.popleft())
        return ready

    def receive_all(self) -> None:
        """Shipments that failed are forgotten."""
        while self._unnoted:
            if self._unnoted[0].legs.exception() is None:
                self.receive(self._unnoted[0])
            else:
                self._unnoted.popleft()
        if self._threaded:  # An interrupt can lose a shipment between its start and its entry in the queue.
            self._in_turn(list).result()

    def _in_turn(self, job: _Job) -> Future[list[_Leg]]:
        pool = self._pools[os.getpid()]
        try:
            return pool.submit(job)
        except RuntimeError:  # Python closes every pool when the main thread ends, though other threads go on.
            pool.shutdown()
            return _at_once(job)

    def _carry(self, lodging: Lodging, vacated: Mark | None, reason: str) -> list[_Leg]:
        unit, device = lodging.unit, self._device
        if unit in self.on_cpu:
            return [_Leg(CPU, GPU, *device.send([(lodging.memory, self.on_cpu[unit])], vacated))]
        if self.staging is None or unit.nbytes > len(self.staging) or reason == "place":
            return [_Leg(DISK, GPU, *device.send(lodging.filling, vacated))]
        staging = self.staging[: unit.nbytes]
        if unit not in self._staged:
            self._staged[unit] = unit.filling(staging)
        if self._staging_read is not None:
            device.finish(self._staging_read)
        start = device.host_mark(after=self._staging_read)
        copy_on_host(self._staged[unit])
        staged = device.host_mark(after=start)
        sent = _Leg(CPU, GPU, *device.send([(lodging.memory, staging)], vacated, staged))
        self._staging_read = sent.end
        return [_Leg(DISK, CPU, start, staged), sent]

    def _note_shipment(self, shipment: Shipment) -> None:
        lodging = shipment.lodging
        *staged, last = shipment.legs.result()
        for leg in staged:
            self._note(lodging.unit, leg, shipment.reason)
        self._note(lodging.unit, last, shipment.reason, lodging.offset)
        if staged:
            self._journal.note(events.Evict, last.end, unit=lodging.unit.name, tier=CPU)
        lodging.arrived = True

    def _note(self, unit: Unit, leg: _Leg, reason: str, offset: int | None = None) -> None:
        self._journal.note(
            events.Copy,
            leg.start,
            leg.end,
            unit=unit.name,
            src=leg.src,
            dst=leg.dst,
            bytes=unit.nbytes,
            reason=reason,
            offset=offset,
        )


def _at_once(job: _Job) -> Future[list[_Leg]]:
    legs: Future[list[_Leg]] = Future()
    legs.set_result(job())
    return legs
