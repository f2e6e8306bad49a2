"""Wraps the methods of one module, leaving its class alone."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

_Method = Callable[..., Any]


def wrap_method(instance: object, name: str, around: _Method, copied: bool = True) -> None:
    """Routes calls through `around(method, *args, **kwargs)`, keeping the signature, which `generate` inspects.

    Unless `copied`, a deep copy or a pickle of the instance has the plain method.
    """
    own = vars(instance).get(name)
    wrapper = (_Wrapper if copied else _LeftBehind)(around, own or functools.partial(_call_the_class, instance, name))
    functools.update_wrapper(wrapper, getattr(instance, name))
    vars(wrapper).update(wraps=(instance, name), replaces=own)
    setattr(instance, name, wrapper)


def without_wrappers(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """An instance's attributes, as they were before `wrap_method`."""
    plain = {}
    for name, value in attributes.items():
        own = value
        while isinstance(own, _Wrapper):
            own = vars(own)["replaces"]
        if own is not None or value is None:
            plain[name] = own
    return plain


class _Wrapper(functools.partial[Any]):
    pass


class _LeftBehind(_Wrapper):
    def __reduce__(self) -> Any:
        return getattr, vars(self)["wraps"]


def _call_the_class(instance: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call, since the class may be patched or swapped later."""
    kind = type(instance)
    method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
    return (method.__get__(instance, kind) if hasattr(method, "__get__") else method)(*args, **kwargs)
