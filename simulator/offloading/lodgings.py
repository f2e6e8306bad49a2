"""Reuses each unit's tensors from visit to visit, since building them costs more than many a layer's compute."""

from collections import defaultdict
from typing import TypeVar

import torch

from simulator.offloading.lodging import MOVABLE, Lodging, own_storages
from simulator.offloading.units import Unit

_ADDRESSES_PER_UNIT = 8
_Kept = TypeVar("_Kept")


class Lodgings:
    """Under `lru` and `farthest` a unit wanders, so its tensors move with it. Older torch needs a set per address."""

    def __init__(self, arena: torch.Tensor) -> None:
        self._arena = arena
        self._known = defaultdict[Unit, dict[int, Lodging]](dict)
        # What a move leaves behind points at the old address, and serves if the unit returns there.
        self._pointers = defaultdict[Unit, dict[int, list[torch.UntypedStorage]]](dict)

    def at(self, unit: Unit, offset: int) -> Lodging:
        """The unit must not be lodged anywhere else."""
        known = self._known[unit]
        if offset in known and not known[offset].spoilt:
            return known[offset]
        with torch.inference_mode(False):
            memory = self._arena[offset : offset + unit.nbytes]
            # Taken out first, so that an interrupt cannot leave one behind that is half moved.
            if MOVABLE and known and not (lodging := known.popitem()[1]).spoilt:
                self._move(lodging, memory, offset)
            else:
                lodging = Lodging(unit, memory, offset)
        _remember(known, offset, lodging)
        return lodging

    def _move(self, lodging: Lodging, memory: torch.Tensor, offset: int) -> None:
        spare, left = self._pointers[lodging.unit], lodging.offset
        pointers = spare.pop(offset, None) or own_storages(lodging.unit, memory)
        lodging.move_to(memory, offset, pointers)
        _remember(spare, left, pointers)


def _remember(by_offset: dict[int, _Kept], offset: int, value: _Kept) -> None:
    by_offset[offset] = value
    if len(by_offset) > _ADDRESSES_PER_UNIT:
        del by_offset[next(iter(by_offset))]
