"""Wraps the methods of one module, leaving its class alone."""

import functools
from collections.abc import Callable
from typing import Any

_Method = Callable[..., Any]


def wrap_method(instance: object, name: str, around: _Method, copied: bool = True) -> None:
    """Routes calls through `around(method, *args, **kwargs)`, keeping the signature, which `generate` inspects.

    Unless `copied`, a deep copy or a pickle of the instance has the method as it was.
    """
    own = vars(instance).get(name)
    inner = own or functools.partial(_call_the_class, instance, name)
    wrapper = functools.partial(around, inner) if copied else _LeftBehind(around, inner)
    functools.update_wrapper(wrapper, getattr(instance, name))
    vars(wrapper)["copied_as"] = (getattr, (instance, name)) if own is None else (_itself, (own,))
    setattr(instance, name, wrapper)


class _LeftBehind(functools.partial[Any]):
    def __reduce__(self) -> Any:
        return vars(self)["copied_as"]


def _itself(method: _Method) -> _Method:
    return method


def _call_the_class(instance: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call, since the class may be patched or swapped later."""
    kind = type(instance)
    method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return (method.__get__(instance, kind) if hasattr(method, "__get__") else method)(*args, **kwargs)
