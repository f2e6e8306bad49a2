"""Wraps the methods of one module, leaving its class alone."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

_Method = Callable[..., Any]


def wrap_method(instance: object, name: str, around: _Method) -> None:
    """Routes calls through `around(method, *args, **kwargs)`, keeping the signature, which `generate` inspects.

    A deep copy or a pickle of the instance has the method as it was.
    """
    own = vars(instance).get(name)
    method = own or functools.partial(_call_the_class, instance, name)

    def routed(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    # To Dynamo, each forward is a frame, and would use up a shared code object's `recompile_limit`. Other methods are
    # inlined, and with code of their own, like layers could not share a graph.
    if name == "forward":
        routed.__code__ = routed.__code__.replace()
    # Dynamo reads a partial's signature from its function alone, and `generate` would then leave out `position_ids`.
    vars(routed)["__wrapped__"] = getattr(instance, name)
    functools.update_wrapper(wrapper := _Wrapper(routed), getattr(instance, name))
    wrapper.owner, wrapper.method_name, wrapper.replaces = instance, name, own
    setattr(instance, name, wrapper)


def without_wrappers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For a copy, which would otherwise hold its class's methods as attributes, bound to itself."""
    return {name: value for name, value in attributes.items() if not _wraps_the_class(value, name)}


def _wraps_the_class(value: object, name: str) -> bool:
    if not isinstance(value, _Wrapper) or value.method_name != name:
        return False
    return value.replaces is None or _wraps_the_class(value.replaces, name)


class _Wrapper(functools.partial[Any]):
    owner: object
    method_name: str
    replaces: _Method | None  # what the instance itself had under that name

    def __reduce__(self) -> Any:
        """By a builtin, so that the pickle loads without this package."""
        if self.replaces is None:
            return getattr, (self.owner, self.method_name)
        return operator.getitem, ([self.replaces], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Not by `getattr`, since another method may by now stand under that name."""
        if self.replaces is None:
            return _of_the_class(copy.deepcopy(self.owner, memo), self.method_name)
        return copy.deepcopy(self.replaces, memo)


def _call_the_class(instance: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call, since the class may be patched or swapped later."""
    # Dynamo would look a bound method up again by its name, find the wrapper, and recurse.
    if isinstance(method := _declared(instance, name), FunctionType):
        return method(instance, *args, **kwargs)
    return _of_the_class(instance, name)(*args, **kwargs)


def _declared(instance: object, name: str) -> Any:
    return next(vars(base)[name] for base in type(instance).__mro__ if name in vars(base))


def _of_the_class(instance: object, name: str) -> Any:
    method = _declared(instance, name)
    return method.__get__(instance, type(instance)) if hasattr(method, "__get__") else method
