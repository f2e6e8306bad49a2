"""What an offloaded model, or a part of one, does when it is saved, moved, cast or loaded into."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from simulator.errors import InputError
from simulator.models.loading_code import with_loading_code
from simulator.models.tensors import in_place_of, saved_by_name
from simulator.offloading.changes import Witness
from simulator.offloading.cloning import allow_only_deep_copies, refuse_copies
from simulator.offloading.engine import Engine
from simulator.offloading.graphs import uncompiled
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.watched import RAISE_THE_BUDGET
from simulator.offloading.weights import Layout
from simulator.offloading.wrapping import wrap_method


def guard(model: nn.Module, engine: Engine) -> None:
    device = engine.device.torch_device
    refuse_copies(model, engine)
    for layer in engine.structure.layers:
        allow_only_deep_copies(layer.module, engine)
    for module in model.modules():
        methods: dict[str, Callable[..., Any]] = {
            "_apply": functools.partial(_refuse_casts, module, device),
            "load_state_dict": functools.partial(_load_whole_unless_streamed, module),
            "_load_from_state_dict": functools.partial(_load_unless_streamed, module),
            "state_dict": functools.partial(_state_with_values, engine, module is model),
        }
        if isinstance(module, nn.RNNBase):
            # Either would take a copy of the weights for itself.
            methods |= {"flatten_parameters": _skip, "_update_flat_weights": functools.partial(_relist, module)}
        for name, around in methods.items():
            wrap_method(module, name, around)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                # Empty tensors, and buffers that are computed and not stored, lie outside the tiers.
                if tensor is not None and not hasattr(tensor, "offloaded_name") and tensor.device != device:
                    moved = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
                    table[key] = in_place_of(tensor, moved)


def _skip(original: Any) -> None:
    pass


def _relist(rnn: nn.RNNBase, original: Any) -> None:
    """In place, since the engine binds weights into this very list. And as it does, whichever thread asks."""
    bound, names = dict(dict.items(rnn._parameters)), rnn._flat_weights_names
    rnn._flat_weights[:] = [bound[name] if name in bound else getattr(rnn, name, None) for name in names]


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


@uncompiled
def _load_whole_unless_streamed(module: nn.Module, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An override may load part by part, or by hand, so this is asked before it runs."""
    state = args[0] if args else next((each for each in kwargs.values() if isinstance(each, Mapping)), None)
    _require_none_streamed(module, state, "")
    return original(*args, **kwargs)


def _load_unless_streamed(module: nn.Module, original: Any, state: dict[str, Any], prefix: str, *rest: Any) -> Any:
    _require_none_streamed(module, state, prefix)
    return original(state, prefix, *rest)


def _require_none_streamed(module: nn.Module, state: object, prefix: str) -> None:
    """Refused up front, since the weights that stay on the GPU would otherwise change alone."""
    own = {prefix + name: tensor for name, tensor in saved_by_name(module).items()}
    reached, cause = [name for name, tensor in own.items() if isinstance(tensor, Placeholder)], ""
    if reached and isinstance(state, Mapping):
        named = [name for name in reached if name in state]
        strangers = [key for key in state if str(key).startswith(prefix) and key not in own]
        if named or not strangers or not _may_rename(module):
            reached = named
        else:
            cause = f" Its loading code could make one of the key {strangers[0]}, which has no place in it."
    if reached:
        # torch has by now passed whatever a parent holds before this module.
        earlier = f" What comes before {prefix[:-1]} may have been loaded already." if prefix else ""
        raise InputError(
            f"An offloaded model cannot take new weights for what it streams, such as {reached[0]}.{cause} "
            f"Load them first, and offload afterwards.{earlier}"
        )


def _may_rename(module: nn.Module) -> bool:
    """Any pre-hook may, even one of torch's. Its methods do not, and the guards' wrappers bear their names."""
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
    if absent:  # Otherwise a layer's compiled code keeps its graph whole.
        state.update(_values_of(engine, absent))
    return state


@uncompiled
def _values_of(engine: Engine, absent: Mapping[str, Placeholder]) -> dict[str, torch.Tensor]:
    values = {}
    loaded: dict[Any, torch.Tensor] = {}
    # One session for all, since each session checks every file and every earlier copy.
    # But not for a layer's helper thread, whose turn would never come.
    is_a_guest = engine.lends_without_a_turn(tensor._block for tensor in absent.values())
    with torch.inference_mode(False), nullcontext() if is_a_guest else engine.session():
        for name, tensor in absent.items():
            if (key := (tensor._block, Layout.of(tensor))) not in loaded:
                loaded[key] = tensor.loaded()
                complaint = (
                    f"{tensor._block.weights[0].name} is offloaded, and was written to through state_dict(), which "
                    f"holds only a copy of it. The weight keeps its value. Edit a clone instead. {RAISE_THE_BUDGET}"
                )
                engine.changes.watch(Witness([loaded[key]], complaint))
            values[name] = loaded[key]
    return values
