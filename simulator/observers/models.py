"""Observes models that Accelerate offloads, through the hooks that it puts on their modules."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from simulator.observers.patches import Patches


class Models:
    def __init__(self, patches: Patches) -> None:
        self._by_module: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._undo: ExitStack = patches.undo

    def _watch(self, module: Any, is_root: bool) -> Any:
        known = self._by_module.get(module)
        if is_root and (known is None or known.was_dispatched_anew(module)):
            from simulator.observers.dispatched import Dispatched  # imports torch

            watched = Dispatched(module)
            self._undo.callback(watched.close)
            self._by_module.update(dict.fromkeys(module.modules(), watched))
        return self._by_module.get(module)

    def before(self, original: Callable[..., Any], hook: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Accelerate gives only the outermost module a hook that returns outputs to the inputs' device.
        watched = self._watch(module, hook.io_same_device)
        if watched is None:
            return original(hook, module, *args, **kwargs)
        return watched.enter(hook, module, lambda: original(hook, module, *args, **kwargs))

    def after(self, original: Callable[..., Any], hook: Any, module: Any, output: Any) -> Any:
        watched = self._by_module.get(module)
        if watched is None:
            return original(hook, module, output)
        return watched.leave(hook, module, lambda: original(hook, module, output))

    def generate(self, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        watched = self._watch(model, hasattr(model, "_hf_hook"))
        if watched is None:
            return original(model, *args, **kwargs)
        with watched.generating(model, args, kwargs):
            return original(model, *args, **kwargs)


def patch_hooks(patches: Patches, module: Any) -> None:
    patches.wrap(module.AlignDevicesHook, "pre_forward", patches.shared(Models).before)
    patches.wrap(module.AlignDevicesHook, "post_forward", patches.shared(Models).after)


def patch_generate(patches: Patches, module: Any) -> None:
    patches.wrap(module.GenerationMixin, "generate", patches.shared(Models).generate)
