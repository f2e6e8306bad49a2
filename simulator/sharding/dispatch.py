"""Dispatch: rank 0 alone reads, and broadcasts each global batch."""

from collections.abc import Iterator
from time import perf_counter_ns

from simulator.errors import RunError
from simulator.ranks.place import Place
from simulator.sharding.parcel import Parcel


def dispatched(parcels: Iterator[Parcel], place: Place) -> Iterator[tuple[Parcel, int]]:
    """On every rank, rank 0's parcels, each with the time at which its broadcast began here."""
    following: list[Parcel] = []
    last = False
    while not last:
        parcel = problem = None
        if place.rank == 0:
            try:
                parcel = following.pop() if following else next(parcels, None)
                if parcel is not None:
                    parcel = parcel._replace(round=parcel.round._replace(items=list(parcel.round.items)), read=[])
                # A rank whose slice is empty must learn now that it is done. The others are about to wait for it
                # in their all-reduce, and would never reach another broadcast.
                if parcel is not None and len(parcel.batches) < place.ranks:
                    following += filter(None, [next(parcels, None)])
                    last = not following
            except Exception as error:
                place.from_rank_0((None, True, f"{type(error).__name__}: {error}"))
                raise
        began = perf_counter_ns()
        parcel, last, problem = place.from_rank_0((parcel, last, problem))
        if problem is not None:
            raise RunError(f"Rank 0 could not read the next batch: {problem}")
        if parcel is None:
            return
        yield parcel, began
