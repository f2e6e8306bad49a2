"""What an offloaded model, or a part of one, does when it is saved, moved, cast or loaded into."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from simulator.errors import InputError
from simulator.models.loading_code import with_loading_code
from simulator.models.tensors import in_place_of, saved_by_name
from simulator.offloading.changes import Witness
from simulator.offloading.engine import Engine
from simulator.offloading.graphs import refuse_tracing
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.watched import RAISE_THE_BUDGET
from simulator.offloading.weights import Layout
from simulator.offloading.wrapping import without_wrappers, wrap_method


def guard(model: nn.Module, engine: Engine) -> None:
    device = engine.device.torch_device
    wrap_method(model, "load_state_dict", functools.partial(_load_whole_unless_streamed, model))
    for module in {model, *(layer.module for layer in engine.structure.layers)}:
        reduce = engine.__reduce_ex__ if module is model else functools.partial(_for_a_deep_copy, engine, module)
        vars(module).update(__reduce_ex__=reduce, __prepare_scriptable__=refuse_tracing)
    for module in model.modules():
        methods: dict[str, Callable[..., Any]] = {
            "_apply": functools.partial(_refuse_casts, module, device),
            "_load_from_state_dict": functools.partial(_load_unless_streamed, module),
            "state_dict": functools.partial(_state_with_values, engine, module is model),
        }
        if isinstance(module, nn.RNNBase):
            # Either would take a copy of the weights for itself.
            methods |= {"flatten_parameters": _skip, "_update_flat_weights": functools.partial(_relist, module)}
        for name, around in methods.items():
            wrap_method(module, name, around, copied=False)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                # Empty tensors, and buffers that are computed and not stored, lie outside the tiers.
                if tensor is not None and not hasattr(tensor, "offloaded_name") and tensor.device != device:
                    moved = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
                    table[key] = in_place_of(tensor, moved)


def _for_a_deep_copy(engine: Engine, layer: nn.Module, protocol: int) -> Any:
    """That gives a plain layer with weights of its own, as peft wants of a head that it replaces.

    It is not done in a `__deepcopy__`, which a wrapper that forwards attributes to the layer would take for its own.
    """
    state = without_wrappers(layer.__getstate__())
    del state["__reduce_ex__"], state["__prepare_scriptable__"]
    return _new_layer, (type(layer), _UnlessDeeplyCopied(engine)), state


class _UnlessDeeplyCopied:
    """Refuses a pickle, and a shallow copy, whose weights the engine would not keep up to date."""

    def __init__(self, engine: Engine) -> None:
        self.__reduce_ex__ = engine.__reduce_ex__  # type: ignore[method-assign]

    def __deepcopy__(self, memo: Any) -> None:
        return None


def _new_layer(kind: type[nn.Module], refusal: _UnlessDeeplyCopied | None) -> nn.Module:
    if refusal is not None:
        refusal.__reduce_ex__(0)
    return kind.__new__(kind)


def _skip(original: Any) -> None:
    pass


def _relist(rnn: nn.RNNBase, original: Any) -> None:
    """In place, since the engine binds weights into this very list."""
    rnn._flat_weights[:] = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


def _refuse_casts(
    module: nn.Module,
    device: torch.device,
    original: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    recurse: bool = True,
) -> nn.Module:
    for dtype, order in {(tensor.dtype, _dim_order(tensor)) for tensor in (*module.parameters(), *module.buffers())}:
        probe = torch.empty_permuted((2,) * len(order), order, dtype=dtype, device=device)
        changed = change(probe)
        if (changed.dtype, changed.device, changed.stride()) != (dtype, device, probe.stride()):
            raise InputError(
                "An offloaded model cannot be moved or cast. Choose its device, dtype and memory format before "
                "offloading it, or when you load it."
            )
    return module


def _dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Memory formats are for four and five dimensions."""
    return tensor.dim_order() if tensor.ndim in (4, 5) else (0,)


def _load_whole_unless_streamed(model: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An override may load part by part, or by hand, so this is asked before it runs."""
    state = args[0] if args else kwargs.get("state_dict")
    _require_none_streamed(model, state, "")
    return original(*args, **kwargs)


def _load_unless_streamed(module: nn.Module, original: Any, state: dict[str, Any], prefix: str, *rest: Any) -> Any:
    _require_none_streamed(module, state, prefix)
    return original(state, prefix, *rest)


def _require_none_streamed(module: nn.Module, state: object, prefix: str) -> None:
    """Refused up front, since the weights that stay on the GPU would otherwise change alone."""
    own = {prefix + name: tensor for name, tensor in saved_by_name(module).items()}
    reached = [name for name, tensor in own.items() if isinstance(tensor, Placeholder)]
    if isinstance(state, Mapping):
        strangers = any(str(key).startswith(prefix) and key not in own for key in state)
        if not (strangers and _may_rename(module)):
            reached = [name for name in reached if name in state]
    if reached:
        raise InputError(
            f"An offloaded model cannot take new weights for what it streams, such as {reached[0]}. "
            "Load them first, and offload afterwards."
        )


def _may_rename(module: nn.Module) -> bool:
    """The guards' own wrappers pass for torch's code, so of that only the hooks count."""
    hooked = any(each._load_state_dict_pre_hooks for each in module.modules())
    return hooked or bool(with_loading_code(module, unless_from=("torch",)))


def _state_with_values(engine: Engine, is_root: bool, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Savers look at storages, which placeholders lack. So a state dict holds real values, all in CPU RAM at once."""
    state = original(*args, **kwargs)
    if not is_root and kwargs.get("destination") is not None:
        return state  # Left to the caller, so that tied weights are loaded once.
    absent = {
        name: tensor
        for name, tensor in state.items()
        if isinstance(tensor, Placeholder) and not getattr(tensor, "_is_param", False)
    }
    if not absent:
        return state
    loaded: dict[Any, torch.Tensor] = {}
    # One session for all, since each session checks every file and every earlier copy.
    with torch.inference_mode(False), engine.session():
        for name, tensor in absent.items():
            if (key := (tensor._block, Layout.of(tensor))) not in loaded:
                loaded[key] = tensor.loaded()
                complaint = (
                    f"{tensor._block.weights[0].name} is offloaded, and was written to through state_dict(), which "
                    f"holds only a copy of it. The weight keeps its value. Edit a clone instead. {RAISE_THE_BUDGET}"
                )
                engine.changes.watch(Witness([loaded[key]], complaint))
            state[name] = loaded[key]
    return state
