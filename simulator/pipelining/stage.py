"""One process's stage. torch passes only flat tuples of tensors between stages, so structures are packed here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from simulator.devices.base import Device, Mark
from simulator.devices.journal import Journal
from simulator.errors import RunError
from simulator.pipelining.older_torch import MaskPassingStage
from simulator.trace import events

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Packing:
    """A structure without its tensors. Its other leaves are the same in every micro-batch."""

    shape: Any
    constants: list[Any]
    is_tensor: list[bool]
    forms: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Packing":
        leaves, shape = tree_flatten(value)
        is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        forms = [(list(leaf.shape), leaf.dtype) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return cls(
            shape, [None if tensor else leaf for leaf, tensor in zip(leaves, is_tensor, strict=True)], is_tensor, forms
        )

    def unpack(self, tensors: Tensors) -> Any:
        remaining = (
            torch.view_as_complex(tensor) if dtype.is_complex else tensor
            for tensor, (_, dtype) in zip(tensors, self.forms, strict=True)
        )
        return tree_unflatten(
            [next(remaining) if t else c for c, t in zip(self.constants, self.is_tensor, strict=True)], self.shape
        )


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """torch returns gradients for floating tensors alone, so a complex one travels as pairs of floats."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def packed(value: Any) -> Tensors:
    """torch expects a gradient for every floating tensor that it sends, even one from frozen layers."""
    tensors = (_as_real(leaf).contiguous() for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor))
    wanted = torch.is_grad_enabled()
    return tuple(
        t.detach().requires_grad_() if wanted and t.is_floating_point() and not t.requires_grad else t for t in tensors
    )


class StageModule(nn.Module):
    """The first stage takes its input from `feed`, and the last hands its output to `finish`."""

    def __init__(self, layers: nn.Sequential, arriving: Packing | None, leaving: Packing | None) -> None:
        super().__init__()
        self.layers, self.arriving, self.leaving = layers, arriving, leaving
        self.microbatch = 0
        self.feed: Callable[[int], Any]
        self.finish: Callable[[int, Any], torch.Tensor]

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        # Cloned, since a layer may work in place, which autograd forbids on what was received.
        arrived = tuple(tensor.clone() if tensor.requires_grad else tensor for tensor in tensors)
        output = self.layers(self.feed(self.microbatch) if self.arriving is None else self.arriving.unpack(arrived))
        if self.leaving is not None and (now := Packing.of(output)) != self.leaving:
            raise RunError(
                "What passes between stages must have the same shapes and plain values in every micro-batch, but "
                f"{self.leaving.forms} {self.leaving.constants} became {now.forms} {now.constants}. Pad it, or "
                "use tensors."
            )
        results = list(packed(self.finish(self.microbatch, output) if self.leaving is None else output))
        # An input that the layers did not use must still get a gradient, of zeros, to send back.
        first = next((index for index, result in enumerate(results) if result.requires_grad), None)
        for tensor in tensors if first is not None and len(tensors) > 1 else ():
            if tensor.requires_grad and first is not None:
                results[first] = results[first] + tensor.reshape(-1)[:0].sum().to(results[first].dtype)
        return tuple(results)


def counting_activations(sizes: dict[int, int]) -> Any:
    """Notes the size of each storage that autograd saves, by its address."""

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)


class RecordedStage(MaskPassingStage):
    """Notes each item where torch's schedule executes it."""

    def attach(self, journal: Journal, clock: Device) -> None:
        self.step = self._kept = 0
        self._journal, self._clock = journal, clock
        self._posted: dict[tuple[str, int], tuple[Mark, int]] = {}
        self._weights = {
            tensor.untyped_storage().data_ptr() for tensor in (*self.submod.parameters(), *self.submod.buffers())
        }

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.microbatch = fwd_chunk_id  # type: ignore[assignment]
        try:
            with self._working("forward", fwd_chunk_id):
                return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        except RuntimeError as error:
            raise (error.__cause__ or error) from None  # torch wraps a layer's error in one that does not name it.

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._working("backward", bwd_chunk_id) if self.has_backward else nullcontext():
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        return self._receiving("forward", fwd_chunk_id, super().get_fwd_recv_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        return self._receiving("backward", bwd_chunk_id, super().get_bwd_recv_ops(bwd_chunk_id))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> Any:
        return self._sending("forward", fwd_chunk_id, super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> Any:
        return self._sending("backward", bwd_chunk_id, super().get_bwd_send_ops(bwd_chunk_id))

    def _sending(self, phase: str, microbatch: int, operations: Any) -> Any:
        if operations and self._journal.recording:
            peer, size = (
                self.stage_index + (1 if phase == "forward" else -1),
                sum(op.tensor.nbytes for op in operations),
            )
            self._journal.note(
                events.Send,
                self._clock.mark(),
                step=self.step,
                microbatch=microbatch,
                phase=phase,
                peer=peer,
                bytes=size,
            )
        return operations

    def _receiving(self, phase: str, microbatch: int, operations: Any) -> Any:
        if operations and self._journal.recording:
            self._posted[phase, microbatch] = self._clock.mark(), sum(op.tensor.nbytes for op in operations)
        return operations

    @contextmanager
    def _working(self, phase: str, microbatch: int) -> Iterator[None]:
        if not self._journal.recording:
            yield
            return
        saved: dict[int, int] = {}
        item = {"step": self.step, "microbatch": microbatch, "phase": phase}
        start, cpu = self._clock.mark(), time.thread_time_ns()
        # The schedule starts an item only once its input is there.
        if posted := self._posted.pop((phase, microbatch), None):
            peer = self.stage_index - (1 if phase == "forward" else -1)
            self._journal.note(events.Receive, posted[0], start, peer=peer, bytes=posted[1], **item)
        # Counting slows autograd by a tenth. A step's micro-batches all have one shape, so the first stands for all.
        counts = phase == "forward" and microbatch == 0
        with counting_activations(saved) if counts else nullcontext():
            yield
        if counts:
            self._kept = sum(size for address, size in saved.items() if address not in self._weights)
        kept = self._kept * (phase == "forward")
        self._journal.note(events.Work, start, self._clock.mark(), cpu=time.thread_time_ns() - cpu, kept=kept, **item)
