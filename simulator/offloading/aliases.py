"""Offloading moves the weights to other memory. What shared the old memory must not then give other values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from simulator.offloading.changes import Witness
from simulator.offloading.engine import Engine
from simulator.offloading.watched import RAISE_THE_BUDGET
from simulator.offloading.weights import Block, Layout, raw_bytes


class _Origin:
    """Where a block lay, and the model's other tensors that lie there too."""

    def __init__(self, block: Block, neighbours: Sequence[torch.Tensor]) -> None:
        first = block.weights[0]
        self.block, self.name = block, first.name
        self.start = Layout.of(first.bound).offset - first.layout.offset
        self.aliases = list(filter(self._overlaps, neighbours))
        self.witness = Witness(
            block.bound,
            f"{self.name} was written to through a tensor from before offload(), which is no longer the model's. "
            "The weight keeps its value. Make the change before offloading, or edit a clone.",
        )

    def _overlaps(self, tensor: torch.Tensor) -> bool:
        layout = Layout.of(tensor, self.start)
        return layout.offset < self.block.nbytes and layout.end > 0

    def contains(self, alias: torch.Tensor) -> bool:
        layout = Layout.of(alias, self.start)
        return layout.offset >= 0 and layout.end <= self.block.nbytes and layout.offset % alias.itemsize == 0

    def alias_witnesses(self, is_kept: bool) -> list[Witness]:
        """They are now copies, which are right until either side is written to."""
        complaint = (
            f"{self.name} and another tensor that the model holds shared their memory until it was offloaded. One of "
            "them was written to, and the other cannot follow. Take the view or the weight from its module in forward."
        )
        copies = Witness(self.aliases, complaint if is_kept else f"{complaint} {RAISE_THE_BUDGET}")
        copies.narrow_to(self.start, self.block.nbytes)
        return [copies, Witness(self.block.bound, complaint)] if is_kept else [copies]


class Aliases:
    """Made before the weights move, and changes nothing until `follow`, so that a failure leaves the model whole."""

    def __init__(self, blocks: Sequence[Block], unbound: Sequence[torch.Tensor], from_checkpoint: bool) -> None:
        held: dict[torch.UntypedStorage, list[torch.Tensor]] = defaultdict(list)
        for tensor in unbound:
            held[tensor.untyped_storage()].append(tensor)
        self._origins: list[_Origin] = []
        refilled: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for block in blocks:
            storage = block.weights[0].bound.untyped_storage()
            if storage.device.type == "meta":
                continue
            self._origins.append(origin := _Origin(block, held.get(storage, ())))
            if origin.aliases and from_checkpoint:
                # Never in place: the old memory may be another model's, or a mapped file.
                if storage not in refilled:
                    refilled[storage] = raw_bytes(storage).clone().untyped_storage()
                for destination, source in block.filling(refilled[storage], origin.start):
                    destination.copy_(source)
        self._refills = [(tensor, memory) for storage, memory in refilled.items() for tensor in held[storage]]

    def follow(self, engine: Engine) -> None:
        """Called once the weights have moved."""
        kept = {block: memory for lodging in engine.tiers.kept.values() for block, memory in lodging.storages.items()}
        while self._refills:
            _repoint(*self._refills.pop(), start=0)
        for origin in self._share_again(kept):
            engine.changes.watch(*origin.alias_witnesses(origin.block in kept))
        for origin in self._origins:
            if origin.witness.storage() is not None:  # Something still holds the old memory.
                origin.witness.narrow_to(origin.start, origin.block.nbytes)
                engine.changes.watch(origin.witness)

    def _share_again(self, kept: Mapping[Block, torch.UntypedStorage]) -> list[_Origin]:
        """With the weights that stay on the GPU. Returns the origins whose aliases cannot."""
        parted = []
        for origin in (origin for origin in self._origins if origin.aliases):
            if origin.block in kept and all(map(origin.contains, origin.aliases)):
                for alias in origin.aliases:
                    _repoint(alias, kept[origin.block], origin.start)
            else:
                parted.append(origin)
        return parted


def _repoint(tensor: torch.Tensor, memory: torch.UntypedStorage, start: int) -> None:
    """`memory` begins with what was at byte `start` of the tensor's storage."""
    with torch.inference_mode(tensor.is_inference()):
        moved = Layout.of(tensor, start).on(memory)
        moved = moved.conj() if tensor.is_conj() else moved
        tensor.data = torch._neg_view(moved) if tensor.is_neg() else moved
