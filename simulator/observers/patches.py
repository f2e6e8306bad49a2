"""Patches that wait for their library to be imported, and are all undone afterwards."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A library's module, and the observer that patches it. Neither is imported unless the script imports the first.
_OBSERVERS = {
    "torch.utils.data.dataloader": "loaders.patch_torch",
    "accelerate.data_loader": "loaders.patch_accelerate",
    "accelerate.hooks": "models.patch_hooks",
    "transformers.generation.utils": "models.patch_generate",
}


class Patches:
    def __init__(self, undo: ExitStack) -> None:
        self.undo = undo
        self._shared: dict[type, Any] = {}

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Routes calls through `around(original, *args, **kwargs)`."""
        original = vars(owner)[name]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, patched)
        self.undo.callback(setattr, owner, name, original)

    def shared(self, kind: type) -> Any:
        """One `kind(self)` for the whole recording."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return self._shared[kind]

    def apply(self, library: ModuleType) -> None:
        module, _, function = _OBSERVERS[library.__name__].partition(".")
        getattr(import_module(f"{__package__}.{module}"), function)(self, library)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The import system's hook."""
        spec = PathFinder.find_spec(name, path) if name in _OBSERVERS else None
        if spec is not None:
            loader: Any = spec.loader

            def run_and_patch(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.apply(module)

            loader.exec_module = run_and_patch
        return spec


@contextmanager
def observing() -> Iterator[None]:
    with ExitStack() as undo:
        patches = Patches(undo)
        for library in [sys.modules[name] for name in _OBSERVERS if sys.modules.get(name)]:
            patches.apply(library)
        sys.meta_path.insert(0, patches)
        undo.callback(sys.meta_path.remove, patches)
        yield
