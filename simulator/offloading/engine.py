"""Runs a model's layers, bringing each one's weights to the GPU just in time."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from simulator.devices.base import Device
from simulator.errors import RunError
from simulator.offloading.checkpoint import Checkpoint
from simulator.offloading.journal import Journal
from simulator.offloading.planner import Plan
from simulator.offloading.tiers import GPU, Tiers
from simulator.offloading.units import Layer, Structure
from simulator.trace import events


class Engine:
    def __init__(
        self, structure: Structure, checkpoint: Checkpoint, plan: Plan, device: Device, settings: dict[str, Any]
    ) -> None:
        self.device = device
        self.journal = Journal(device, self._describe)
        # There is one slot, so threads that share the model take turns.
        self.lock = threading.RLock()
        self._structure = structure
        self._checkpoint = checkpoint
        self._settings = settings
        self._tiers = Tiers(structure, plan, device, self.journal)
        self._steps = 0

    def attach(self, model: nn.Module, progress: Callable[[int, int], None]) -> None:
        # Slots made under `inference_mode` could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad(), self.journal.page():
            self._tiers.place(progress)
        # Wrapping `forward`, unlike a pair of hooks, also cleans up after a KeyboardInterrupt.
        for layer in self._structure.layers:
            wrap_method(layer.module, "forward", functools.partial(self._run_layer, layer))
        wrap_method(model, "forward", self._run_step)

    def _describe(self) -> Iterator[events.Event]:
        self._steps = 0
        yield events.RunStart(t=0, kind="offload", engine="tracereel", settings=self._settings)
        yield from self._tiers.describe(self._checkpoint)
        for order, layer in enumerate(self._structure.layers):
            units = [unit.name for unit in layer.units]
            yield events.Module(t=0, name=layer.name, parent=layer.parent, order=order, units=units, role=layer.role)

    def _run_step(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Autograd would keep views of the slot, which the next layer overwrites.
        with self.lock, torch.no_grad(), self.journal.page():
            start = self.device.mark()
            output = forward(*args, **kwargs)
            self.journal.note(events.Step, start, self.device.mark(), index=self._steps)
            self._steps += 1
            return output

    def _run_layer(self, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.lock, torch.no_grad(), self.journal.page():
            if not self._tiers.streams(layer):
                return self._compute(layer, forward, args, kwargs)
            if self._tiers.slot_is_taken or self._tiers.slot_is_referenced:
                raise RunError(
                    f"{layer.name} needs the GPU slot while another layer's weights in it are still in use. "
                    "Raise the GPU budget; gpu='100%' keeps every weight there."
                )
            try:
                self._tiers.fetch(layer)
                output = self._compute(layer, forward, args, kwargs)
                # A layer may return its own weights, as position tables do; those must outlive the slot.
                return tree_map_only(torch.Tensor, self._outside_slot, output)
            finally:
                self._tiers.drop()

    def _outside_slot(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if self._tiers.lies_in_slot(tensor) else tensor

    def _compute(self, layer: Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = self.device.mark()
        try:
            return forward(*args, **kwargs)
        finally:
            units = [unit.name for unit in layer.units]
            self.journal.note(events.Compute, start, self.device.mark(), module=layer.name, units=units, tier=GPU)


def wrap_method(instance: object, name: str, around: Callable[..., Any]) -> None:
    """Routes calls through `around(method, *args, **kwargs)`, keeping the signature, which `generate` inspects."""
    method = getattr(instance, name)
    setattr(instance, name, functools.update_wrapper(functools.partial(around, method), method))
