"""Notices writes that the engine does not see being made: to the checkpoint, and to the copies in a state dict."""

import weakref
from collections.abc import Mapping

import torch

from simulator.errors import RunError
from simulator.models.checkpoint import WeightsFile
from simulator.offloading.watched import RAISE_THE_BUDGET


class Changes:
    def __init__(self, files: Mapping[str, WeightsFile]) -> None:
        self.files = list(files.values())
        self._copies: dict[torch.Tensor, tuple[str, int, weakref.ref[torch.UntypedStorage]]] = {}

    def watch_copy(self, name: str, copy: torch.Tensor) -> None:
        # This shares the copy's version counter and none of its memory.
        witness = copy.detach()
        witness.data = copy.new_empty(0)
        self._copies[witness] = name, witness._version, weakref.ref(copy.untyped_storage())

    def require_none(self) -> None:
        for file in self.files:
            file.require_unchanged()
        edited = []
        for witness, (name, version, storage) in list(self._copies.items()):
            if witness._version != version:
                edited.append(name)
            if witness._version != version or storage() is None:
                del self._copies[witness]
        if edited:
            raise RunError(
                f"{edited[0]} is offloaded, and was written to through state_dict(), which holds only a copy of it. "
                f"The weight keeps its value. Edit a clone instead. {RAISE_THE_BUDGET}"
            )
