"""Runs a model's layers, bringing each one's weights to the GPU just in time."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from simulator.devices.base import Device, Mark
from simulator.devices.journal import Journal
from simulator.errors import InputError
from simulator.models.checkpoint import WeightsFile
from simulator.offloading import intercepts  # noqa: F401 (placeholders need it)
from simulator.offloading.cache import Group
from simulator.offloading.changes import Changes
from simulator.offloading.copying import copy_of_storage
from simulator.offloading.description import describe
from simulator.offloading.graphs import (
    open_to_compiled_code,
    refuse_capture,
    require_plain_copies,
    uncompiled,
    without_cached_casts,
    without_saving,
)
from simulator.offloading.guests import Guests, show_placeholders_to_guests
from simulator.offloading.lodging import Lodging
from simulator.offloading.mover import GPU
from simulator.offloading.outputs import with_weights_copied
from simulator.offloading.planner import Plan
from simulator.offloading.tiers import Tiers
from simulator.offloading.units import Layer, Structure
from simulator.offloading.watched import RAISE_THE_BUDGET
from simulator.offloading.weights import Block
from simulator.offloading.wrapping import wrap_method
from simulator.progress import Progress
from simulator.trace import events

Storages = Mapping[Block, torch.UntypedStorage]
_PATIENCE = 30.0  # seconds


def _storages_in(lodgings: Iterable[Lodging]) -> dict[Block, torch.UntypedStorage]:
    return {block: storage for lodging in lodgings for block, storage in lodging.storages.items()}


class Engine:
    def __init__(
        self,
        structure: Structure,
        files: Mapping[str, WeightsFile] | None,
        plan: Plan,
        device: Device,
        settings: dict[str, Any],
    ) -> None:
        """`files` are those of the checkpoint, and None for a model whose home is CPU RAM."""
        self.device, self.structure = device, structure
        self.journal = Journal(device, self._describe, lambda: self.tiers.mover.oldest_unnoted)
        self.tiers: Tiers = Tiers(structure, plan, device, self.journal)
        # Copying ahead into the next pass is done only where one is known to come, so no copy is wasted.
        self.passes_to_come = 0
        self._files, self._settings = files, settings
        self.changes = Changes(files or {})
        self._unit_of = {block: unit for unit in structure.units for block in unit.blocks}
        self._first_user = {unit: layer for layer in reversed(structure.layers) for unit in layer.units}
        self._lock = threading.RLock()  # There is one room on the GPU, so threads that share the model take turns.
        self._guests = Guests()
        self._user = self._depth = self._steps = 0
        self._interrupted = self._in_step = self.in_forward = self._generating = False
        self._step_start: Mark | None = None
        self._running: dict[object, tuple[Layer, Mark]] = {}

    def __reduce__(self) -> NoReturn:
        raise InputError("An offloaded model cannot be copied or pickled. Load it again, or save its state_dict().")

    def attach(self, model: nn.Module, progress: Progress) -> None:
        # Memory made under `inference_mode` could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad(), self.session():
            self.tiers.place(self._lend, self._files is not None, progress)
        plan = self.tiers.plan
        on_disk = [self.tiers.units[name] for name in self.tiers.units.keys() - {*plan.on_gpu, *plan.on_cpu}]
        read = {part.file for unit in on_disk for block in unit.blocks for _, part in block.sources}
        self.changes.files = [file for name, file in (self._files or {}).items() if name in read]
        show_placeholders_to_guests(self.structure.units, self.tiers.kept)
        # Wrapping `forward`, unlike hooks, leaves torch's fast paths on, and cleans up after a KeyboardInterrupt.
        for layer in self.structure.layers:
            wrap_method(layer.module, "forward", functools.partial(self.run_layer, layer))
        wrap_method(model, "forward", self.run_step)

    @property
    def _runs_on_another_thread(self) -> bool:
        return bool(self._depth) and self._user != threading.get_ident()

    def lends_without_a_turn(self, blocks: Iterable[Block]) -> bool:
        """Whether those that this engine streams all belong to a layer that another thread runs, on the same queue."""
        units = {self._unit_of[block].name for block in blocks if block in self._unit_of}
        return (
            self._runs_on_another_thread
            and self.device.is_on_the_compute_queue()
            and units - self.tiers.kept.keys() <= {lodging.unit.name for lodging in self._guests.lodgings}
        )

    @contextmanager
    def session(self) -> Iterator[None]:
        """Whatever uses the weights does so in here. When the outermost one ends, nothing is under way."""
        if self._runs_on_another_thread:
            self._explain_a_long_wait()
        with self._lock, without_cached_casts():
            if self._depth:
                yield
                return
            refuse_capture(self.device.torch_device)
            with self.journal.page(), open_to_compiled_code():
                try:
                    self._user, self._depth = threading.get_ident(), 1
                    self.device.enter()
                    if self._interrupted:
                        self._recover()
                    # Before reading, since a mapped file that has shrunk ends the process, and before any result.
                    self.changes.require_none()
                    self._interrupted = True
                    yield
                    self.changes.require_none()
                    self.tiers.drop_idle()
                    self._interrupted = False
                finally:
                    self._depth = 0
                    if self._interrupted:
                        self._recover()
                    self._in_step, self._generating, self.passes_to_come = False, False, 0

    def begin_text(self, passes: int) -> None:
        """Called by `generate`, whose first pass begins at once if there is an encoder: that runs before forward."""
        self._generating, self.passes_to_come = True, passes
        if self.structure.encoding and not self._in_step:
            self._begin_encoding()

    def _begin_encoding(self) -> None:
        self.tiers.order.begin_text(decoding_follows=self.passes_to_come != 1)
        self.begin_step()

    def begin_step(self) -> None:
        if not self._in_step:
            self._in_step, self._step_start = True, self._mark()
            self.passes_to_come = max(0, self.passes_to_come - 1)

    @uncompiled
    def run_step(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.session(), without_saving():
            if self.in_forward:
                return forward(*args, **kwargs)
            self.begin_step()
            args, kwargs = self.on_device(args, kwargs)
            try:
                self.in_forward = True
                output = forward(*args, **kwargs)
            finally:
                self.in_forward = self._in_step = False
            self.changes.require_none()
            self.tiers.drop_idle(but=list(self.tiers.underway) if self.passes_to_come else ())
            self.tiers.order.end_pass()
            self.journal.note(events.Step, self._step_start, self._mark(), index=self._steps)
            self._steps += 1
            return output

    def on_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Moves tensor arguments to the GPU, unless the caller has put one there, and so knows where each belongs."""
        device = self.device.torch_device
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if device.type == "cpu" or any(tensor.device == device for tensor in tensors):
            return args, kwargs

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, torch.Tensor) else value

        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}

    @uncompiled
    def run_layer(self, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.session(), without_saving():
            if self._generating and not self._in_step and layer.units[0].name in self.structure.encoding:
                self._begin_encoding()  # Whisper encodes again after it has guessed the language.
            group = self.tiers.groups[layer]
            if not group:
                self._prefetch()
                return self._compute(layer, forward, args, kwargs)
            # Where a layer's weights cannot stay while it runs, its placeholders load them for each operation.
            if layer.encloses_others or not self._acquire(group):
                return forward(*args, **kwargs)
            failed, lodgings = True, self._lodgings(group)
            try:
                with self._guests.welcome_in(lodgings):
                    output = with_weights_copied(self._compute(layer, forward, args, kwargs), lodgings, self.changes)
                failed = False
                return output
            finally:
                self.tiers.release(group, self.tiers.plan.policy == "static", failed)

    def _lodgings(self, group: Group) -> list[Lodging]:
        return [self.tiers.lodged[name] for name in group]

    def _acquire(self, group: Group) -> bool:
        require_plain_copies()
        if self._in_step:
            self.tiers.order.see(group)
        return self.tiers.acquire(group, meanwhile=self._prefetch)

    def _prefetch(self) -> None:
        if self.tiers.plan.prefetch and self._in_step:
            order = self.tiers.order
            self.tiers.prefetch(order.with_next_pass() if self.passes_to_come else order.rest_of_pass())

    def _compute(self, layer: Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.journal.recording:
            return forward(*args, **kwargs)
        self._running[call := object()] = layer, self.device.mark()
        try:
            return forward(*args, **kwargs)
        finally:
            self._note_compute(*self._running.pop(call))

    def _note_compute(self, layer: Layer, start: Mark) -> None:
        units = [unit.name for unit in layer.units]
        self.journal.note(events.Compute, start, self.device.mark(), module=layer.name, units=units, tier=GPU)

    @uncompiled
    def _lend(self, blocks: Sequence[Block], operate: Callable[[Storages], Any]) -> Any:
        """For a weight that is used outside its own layer's forward."""
        names = dict.fromkeys(self._unit_of[block].name for block in blocks)
        kept = _storages_in(self.tiers.kept[name] for name in names if name in self.tiers.kept)
        group = tuple(name for name in names if name not in self.tiers.kept)
        # The running thread stays clear of the lock: a guest may hold it, and be waiting for that thread elsewhere.
        if group and self._runs_on_another_thread:
            with self._guests.lock:
                if self.lends_without_a_turn(blocks):
                    running = self._guests.lodgings  # Read after the check, since the lock lets layers join.
                    return with_weights_copied(operate(kept | _storages_in(running)), running, self.changes)
        with self.session():
            if not group:
                return operate(kept)
            if self._acquire(group):
                return self._use(group, lambda storages: operate({**storages, **kept}))
            name = blocks[0].weights[0].name
            warnings.warn(
                f"{name} is needed beside weights that fill the GPU budget, so it is copied to working memory for "
                f"that one operation. {RAISE_THE_BUDGET}",
                stacklevel=1,
            )
            return operate(kept | {block: self._spare_copy(block) for block in blocks if block not in kept})

    def _use(self, group: Group, operate: Callable[[Storages], Any]) -> Any:
        start, failed, lodgings = self._mark(), True, self._lodgings(group)
        try:
            output = with_weights_copied(operate(_storages_in(lodgings)), lodgings, self.changes)
            failed = False
            return output
        finally:
            module = self._first_user[self.tiers.units[group[0]]].name
            self.journal.note(
                events.Compute, start, self._mark(), module=module, units=list(group), tier=GPU, phase="use"
            )
            self.tiers.release(group, drop=False, failed=failed)

    def _spare_copy(self, block: Block) -> torch.UntypedStorage:
        group = (self._unit_of[block].name,)
        with ExitStack() as stack:
            if not self.tiers.acquire(group):
                for running in self._running.values():
                    self._note_compute(*running)
                stack.callback(self._resume_computes)
                stack.enter_context(self._guests.lock)
                stack.enter_context(self.tiers.set_aside())
                self.tiers.acquire(group)
            spare: torch.UntypedStorage = self._use(group, lambda storages: copy_of_storage(storages[block]))
            return spare

    def _resume_computes(self) -> None:
        self._running = {call: (layer, self.device.mark()) for call, (layer, _) in self._running.items()}

    def _mark(self) -> Mark | None:
        return self.device.mark() if self.journal.recording else None

    def _explain_a_long_wait(self) -> None:
        if self._lock.acquire(timeout=_PATIENCE):
            self._lock.release()
        else:
            warnings.warn(
                "Still waiting for another thread's call to this offloaded model to end. If that call is waiting for "
                "this thread, as a hook or a streamer can, neither will go on.",
                stacklevel=1,
            )

    def _recover(self) -> None:
        with self._guests.lock:
            self._guests.lodgings = ()
        self.tiers.reset()
        self.tiers.order.end_pass(complete=False)
        self._running.clear()
        self._interrupted = self.in_forward = False

    def _describe(self) -> Iterator[events.Event]:
        self._steps = 0
        return describe(self.structure, self.tiers, self._files, self._settings, self.device.emulated)
