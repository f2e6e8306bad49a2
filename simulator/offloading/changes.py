"""Notices writes that the engine does not see being made: to the checkpoint, and to other copies of the weights."""

import threading
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, call

import torch

from simulator.errors import RunError
from simulator.models.checkpoint import WeightsFile
from simulator.offloading.weights import raw_bytes

_version_of = attrgetter("_version")


def _one_for_each_base(tensors: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
    """Views of one tensor share its version counter, and a model may hold thousands, such as a table's rows."""
    return {id(tensor if tensor._base is None else tensor._base): tensor for tensor in tensors}.values()


class Witness:
    """Sees writes to tensors of one storage and to their views, even after they are gone. It keeps no memory alive."""

    def __init__(self, tensors: Sequence[torch.Tensor], complaint: str) -> None:
        self.complaint, self.storage = complaint, weakref.ref(tensors[0].untyped_storage())
        # These share the tensors' version counters. A tensor made in inference mode has none.
        self.counters = [tensor.detach() for tensor in _one_for_each_base(tensors) if not tensor.is_inference()]
        for counter in self.counters:
            counter.data = counter.new_empty(0)
        self.versions = list(map(_version_of, self.counters))
        self._span: slice | None = None
        self._checksum: int | None = None

    def narrow_to(self, start: int, nbytes: int) -> None:
        """A counter also counts writes to other slices, and to what a tensor was cast from. The bytes then decide."""
        self._span = slice(start, start + nbytes)
        self._checksum = self._sum_up()

    def saw_a_write(self) -> bool:
        """Since it was last asked."""
        before, self.versions = self.versions, list(map(_version_of, self.counters))
        if before == self.versions:
            return False
        checksum, self._checksum = self._checksum, self._sum_up()
        return self._checksum is None or checksum != self._checksum

    def _sum_up(self) -> int | None:
        if self._span is None or (storage := self.storage()) is None:
            return None
        return zlib.crc32(raw_bytes(storage)[self._span].cpu().numpy().data)


class Changes:
    def __init__(self, files: Mapping[str, WeightsFile]) -> None:
        self.files = list(files.values())
        self._lock = threading.RLock()  # Another thread may add a witness while a layer runs.
        self._witnesses: list[Witness] = []
        # The witnesses' own, in flat lists: they are read at each use of a weight outside forward.
        self._counters: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def watch(self, *witnesses: Witness) -> None:
        with self._lock:
            for witness in witnesses:
                self._witnesses.append(witness)
                self._counters += witness.counters
                self._versions += witness.versions
                self._storages.append(witness.storage)

    def require_none(self) -> None:
        for file in self.files:
            file.require_unchanged()
        with self._lock:
            if list(map(_version_of, self._counters)) == self._versions and None not in map(call, self._storages):
                return
            complaints = [witness.complaint for witness in self._witnesses if witness.saw_a_write()]
            needed = [witness for witness in self._witnesses if witness.storage() is not None]
            self._witnesses, self._counters, self._versions, self._storages = [], [], [], []
            self.watch(*needed)
        if complaints:
            raise RunError(complaints[0])
