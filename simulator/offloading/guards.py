"""What a whole offloaded model does when it is saved, moved, cast or loaded into."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from simulator.errors import InputError
from simulator.offloading.engine import wrap_method
from simulator.offloading.placeholder import Placeholder
from simulator.offloading.weights import Layout


def guard(model: nn.Module, device: torch.device) -> None:
    model._register_state_dict_hook(_load_placeholders)
    wrap_method(model, "load_state_dict", _refuse_loading)
    for module in model.modules():
        _guard_casts(module, device)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                # Empty tensors, and buffers that are computed and not stored, lie outside the tiers.
                if tensor is not None and not hasattr(tensor, "offloaded_name") and tensor.device != device:
                    moved = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
                    table[key] = (
                        nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
                    )
        if isinstance(module, nn.RNNBase):
            # Either would take a copy of the weights for itself. Its list of them is kept current by the engine.
            vars(module).update(flatten_parameters=_nothing, _update_flat_weights=_nothing)


def _nothing() -> None:
    pass


def _guard_casts(module: nn.Module, device: torch.device) -> None:
    def apply(original: Any, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        for dtype in {tensor.dtype for tensor in (*module.parameters(), *module.buffers())}:
            changed = change(torch.empty(0, dtype=dtype, device=device))
            if (changed.dtype, changed.device) != (dtype, device):
                raise InputError(
                    "An offloaded model cannot be moved or cast. Choose its device and dtype when you load it."
                )
        return module

    wrap_method(module, "_apply", apply)


def _refuse_loading(*_: Any, **__: Any) -> NoReturn:
    raise InputError("An offloaded model cannot take new weights. Load them first, and offload afterwards.")


def _load_placeholders(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Savers look at storages, which placeholders lack. So a state dict holds real values, all in CPU RAM at once."""
    loaded: dict[Any, torch.Tensor] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Placeholder) and not getattr(tensor, "_is_param", False):
            key = tensor._block, Layout.of(tensor)
            state[name] = loaded[key] = loaded[key] if key in loaded else tensor.loaded()
