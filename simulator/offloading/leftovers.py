"""A model and its engine refer to each other, so `del model` frees no memory until Python's collector runs."""

import gc
import weakref

from simulator.offloading.engine import Engine

_WORTH_COLLECTING = 2**25  # bytes; a collection takes a tenth of a second or more
_BYTES: dict[weakref.ref[Engine], int] = {}  # not a WeakSet, which one thread may not read while another adds


def free_dropped_models(for_engine: Engine) -> None:
    """Called before an engine takes its budgets, which may leave no room for those of an earlier one."""
    if for_engine.device.torch_device.type == "meta":
        return
    if sum(_BYTES.copy().values()) > _WORTH_COLLECTING:
        gc.collect()
    _BYTES[weakref.ref(for_engine, _BYTES.pop)] = sum(unit.nbytes for unit in for_engine.structure.units)
