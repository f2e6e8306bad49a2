"""What `copy`, `pickle` and TorchScript make of a module whose forward the engine has wrapped."""

import functools
from typing import Any

from torch import nn

from simulator.offloading.engine import Engine
from simulator.offloading.graphs import refuse_tracing
from simulator.offloading.wrapping import without_wrappers

_GUARDS = ("__reduce_ex__", "__prepare_scriptable__")


def refuse_copies(model: nn.Module, engine: Engine) -> None:
    vars(model).update(__reduce_ex__=engine.__reduce_ex__, __prepare_scriptable__=refuse_tracing)


def allow_only_deep_copies(part: nn.Module, engine: Engine) -> None:
    """A shallow copy would keep the wrapped methods, and so read the original's attributes in place of its own."""
    vars(part).setdefault("__reduce_ex__", functools.partial(_for_a_deep_copy, engine, part))
    vars(part).setdefault("__prepare_scriptable__", refuse_tracing)


def _for_a_deep_copy(engine: Engine, part: nn.Module, protocol: int) -> Any:
    """That gives a plain module with weights of its own, as peft wants of a head that it replaces.

    It is not done in a `__deepcopy__`, which a wrapper that forwards attributes to the part would take for its own.
    """
    kind, state = type(part), part.__getstate__()
    has_its_own_way = any(getattr(kind, name) is not getattr(object, name) for name in ("__reduce__", "__reduce_ex__"))
    if has_its_own_way or not isinstance(state, dict):
        engine.__reduce__()
    kept = {name: value for name, value in without_wrappers(state).items() if name not in _GUARDS}
    return _new_part, (kind, _UnlessDeeplyCopied(engine)), kept


class _UnlessDeeplyCopied:
    def __init__(self, engine: Engine) -> None:
        self.__reduce_ex__ = engine.__reduce_ex__  # type: ignore[method-assign]

    def __deepcopy__(self, memo: Any) -> None:
        return None


def _new_part(kind: type[nn.Module], refusal: _UnlessDeeplyCopied | None) -> nn.Module:
    if refusal is not None:
        refusal.__reduce_ex__(0)
    return kind.__new__(kind)
