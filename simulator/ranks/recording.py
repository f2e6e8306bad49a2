"""`record`: for one process, or for all the ranks of a distributed script."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from simulator.observers.patches import observing
from simulator.paths import PathLike
from simulator.ranks.place import Place, process_group
from simulator.ranks.relay import Collector, relayed
from simulator.trace.quantities import ranks_named
from simulator.trace.recording import Recorder, activated, require_no_recording
from simulator.trace.writer import TraceWriter

_recordings = itertools.count()


@contextmanager
def record(path: PathLike) -> Iterator[None]:
    """Records the engines, Accelerate and distributed DataLoaders inside the block, to `path` (`.gz` to pack it).

    An earlier trace at `path` is kept until a run has started successfully. In a distributed script, enter the block
    on every rank: rank 0 writes one merged trace, to its own `path`.
    """
    require_no_recording()
    place = Place.of_this_process()
    store = _shared_store(place) if place.ranks > 1 else None
    if store is None:
        with activated(Recorder(TraceWriter(path), place.rank)), observing():
            yield
    elif place.rank > 0:
        with relayed(store, place.rank), observing():
            yield
    else:
        with _collecting(store.clone(), place.ranks, path), relayed(store, 0), observing():
            yield


@contextmanager
def _collecting(store: Any, ranks: int, path: PathLike) -> Iterator[None]:
    collector = Collector(store, ranks, path)
    try:
        yield
        if silent := collector.wait(for_silent=20, for_running=600):
            warnings.warn(f"The trace lacks {ranks_named(silent)}. Enter `record` on every rank.", stacklevel=5)
    except BaseException:
        # The others may be blocked on this rank, so they get only a moment.
        collector.wait(for_silent=0, for_running=1)
        raise
    finally:
        collector.close()


def _shared_store(place: Place) -> Any:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not process_group() and not (address and port.isdecimal()):
        return None
    import torch.distributed as dist

    if process_group():
        store = dist.distributed_c10d._get_default_store()
    else:
        hosted_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        host = place.rank == 0 and not hosted_by_torchrun
        # `multi_tenant` lets `init_process_group` use the same port afterwards.
        store = dist.TCPStore(str(address), int(port), is_master=host, wait_for_workers=False, multi_tenant=True)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"tracereel/{attempt}/{next(_recordings)}", store)
