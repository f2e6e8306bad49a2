"""Where this process stands among the ranks. Imports torch only if the process group is in use."""

import os
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

from simulator.errors import InputError

T = TypeVar("T")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def process_group() -> Any:
    """`torch.distributed`, if its default group has been set up."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int

    @classmethod
    def of_this_process(cls) -> "Place":
        """From the process group, else from what `torchrun` sets before there is one, else alone."""
        if dist := process_group():
            return cls(dist.get_rank(), dist.get_world_size())
        rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        return cls(int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else cls(0, 1)

    @classmethod
    def chosen(cls, rank: int | None, ranks: int | None) -> "Place":
        own = cls.of_this_process()
        if rank is None and ranks not in (None, 1, own.ranks):
            raise InputError(f"world_size={ranks!r} is not the process group's size ({own.ranks}). Give rank= too.")
        ranks = own.ranks if ranks is None else ranks
        rank = (own.rank if ranks > 1 else 0) if rank is None else rank
        if type(ranks) is not int or type(rank) is not int or not 0 <= rank < ranks:
            raise InputError(f"There is no rank {rank!r} in a world of {ranks!r}. Ranks run from 0 to world_size - 1.")
        return cls(rank, ranks)

    @property
    def connected(self) -> bool:
        """Whether the other ranks can be reached through the process group."""
        return self.ranks > 1 and process_group() is not None and self == Place.of_this_process()

    def require_connection(self, purpose: str) -> None:
        if self.ranks > 1 and not self.connected:
            raise InputError(
                f"{purpose} needs a process group in which this is rank {self.rank} of {self.ranks}. "
                "Start the script with torchrun, and call torch.distributed.init_process_group first."
            )

    def from_rank_0(self, value: T) -> T:
        box = [value]
        if self.connected:
            process_group().broadcast_object_list(box, src=0)
        return box[0]

    def from_each(self, value: T) -> list[T]:
        if not self.connected:
            return [value]
        values = [value] * self.ranks
        process_group().all_gather_object(values, value)
        return values
