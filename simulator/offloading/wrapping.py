"""Wraps the methods of one module, leaving its class alone."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

_Method = Callable[..., Any]
_Function = TypeVar("_Function", bound=_Method)


def uncompiled(function: _Function) -> _Function:
    """A compiled graph would hold on to weights whose memory the next layer overwrites."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def wrap_method(instance: object, name: str, around: _Method) -> None:
    """Routes calls through `around(method, *args, **kwargs)`, keeping the signature, which `generate` inspects.

    A deep copy or a pickle of the instance has the method as it was.
    """
    own = vars(instance).get(name)
    # Dynamo would also look the class's method up by its name, find the wrapper, and recurse.
    wrapper = _Wrapper(uncompiled(around), own or functools.partial(_call_the_class, instance, name))
    functools.update_wrapper(wrapper, getattr(instance, name))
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
    return _of_the_class(instance, name)(*args, **kwargs)


def _of_the_class(instance: object, name: str) -> Any:
    kind = type(instance)
    method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return method.__get__(instance, kind) if hasattr(method, "__get__") else method
