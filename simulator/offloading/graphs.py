"""Keeps streamed weights out of torch's graphs, traced, captured or made by autograd, which would outlast them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, NoReturn, TypeVar

import torch
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config

from simulator.errors import InputError
from simulator.offloading.watched import refuse_backward

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NO_GRAPH = (
    "An offloaded model cannot be scripted, traced or exported: a graph needs all its weights at once. "
    "Use the plain model for that."
)


def uncompiled(function: _Function) -> _Function:
    """A compiled graph would hold on to weights whose memory the next layer overwrites."""
    # torch quotes the reason where it may not break the graph: under `fullgraph`, and in a strict export.
    return torch.compiler.disable(function, reason=_NO_GRAPH)  # type: ignore[no-any-return]


def refuse_tracing() -> NoReturn:
    raise InputError(_NO_GRAPH)


def refuse_capture(device: torch.device) -> None:
    """A replay would move weights behind the engine's back, or read a slot that holds others by then."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise InputError("An offloaded model cannot be captured in a CUDA graph. Use the plain model for that.")


def require_plain_copies() -> None:
    """Called before a weight is streamed, since tracers and transforms would take the copy for part of the model."""
    if (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.compiler.is_exporting()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # `make_fx`
    ):
        refuse_tracing()
    _refuse_transform(TransformType.Grad, TransformType.Jvp)


def without_saving() -> AbstractContextManager[None]:
    """Autograd would keep views of memory that the next layer overwrites. Turning it off would change the kernels."""
    if not torch.is_grad_enabled():
        return nullcontext()
    _refuse_transform(TransformType.Grad)
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse_backward)


def open_to_compiled_code() -> AbstractContextManager[None]:
    """A layer may call some. torch checks the first run for aliases, in a mode that takes no tensor subclass."""
    # The config's own `patch` leaks a context variable at each use.
    switch = partial(setattr, functorch_config, "check_custom_op_aliasing")
    return _turned_off(switch) if functorch_config.check_custom_op_aliasing else nullcontext()


def collect_the_compilers_garbage() -> None:
    """Compiling leaves cycles that hold weights. A collection is slow, so there is none unless a graph is new."""
    if graphs := counters["stats"]["unique_graphs"]:
        _collect_once_for(graphs)


@lru_cache(maxsize=1)
def _collect_once_for(graphs: int) -> None:
    gc.collect()


def without_cached_casts() -> AbstractContextManager[None]:
    """Autocast would keep a cast copy of every weight. As a decorator, it turns that on again within a call."""
    return _turned_off(torch.set_autocast_cache_enabled) if torch.is_autocast_cache_enabled() else nullcontext()


@contextmanager
def _turned_off(switch: Callable[[bool], None]) -> Iterator[None]:
    try:
        switch(False)
        yield
    finally:
        switch(True)


def _refuse_transform(*kinds: TransformType) -> None:
    if any(transform.key() in kinds for transform in get_interpreter_stack() or ()):
        raise InputError(
            "An offloaded model cannot run inside torch.func's grad, vjp, jvp or their relatives. Run it before the "
            "transform and pass in its output, or use torch.autograd.forward_ad for derivatives in forward mode."
        )
