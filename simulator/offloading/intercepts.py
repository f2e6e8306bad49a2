"""Operations that torch settles, or sets up differently, before a placeholder's `__torch_dispatch__` hears of them.

Importing this module registers them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from simulator.errors import RunError
from simulator.offloading.placeholder import Placeholder

# Says whether an argument, given by its position or name, must be a plain tensor.
_Rule = Callable[[int | str, Placeholder], bool]


def _may_lend_storage(tensor: torch.Tensor, source: torch.Tensor) -> Any:
    """torch asks this in `tensor.data = source`, which would leave a plain tensor with a null pointer."""
    if isinstance(source, Placeholder) and not isinstance(tensor, Placeholder):
        raise RunError(
            f"{source.offloaded_name} is offloaded, so another tensor cannot share its memory. Assign a clone() of it."
        )
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source)


def _for_a_spectrum(place: int | str, tensor: Placeholder) -> bool:
    """For a tensor subclass, torch also computes the vectors, by a routine whose values differ in the last bits."""
    return True


def _as_indices(place: int | str, tensor: Placeholder) -> bool:
    """torch reads them straight from memory."""
    return place == 1


def _under_autocast(place: int | str, tensor: Placeholder) -> bool:
    """These kernels multiply matrices, and only here can it be told whether autocast is still on for that."""
    return torch.is_autocast_enabled(tensor.device.type)


def _on_plain_copies(rule: _Rule, operation: Any, usual: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    copies = {
        place: arg.as_plain() for place, arg in given.items() if isinstance(arg, Placeholder) and rule(place, arg)
    }
    if not copies:
        return usual.call_boxed(keys, *args, **kwargs)
    given |= copies
    return operation(*(given[place] for place in range(len(args))), **{name: given[name] for name in kwargs})


_KEY = "PythonTLSSnapshot"  # It comes first, and plain tensors lack it.
_LIBRARY: Any = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _may_lend_storage, _KEY)
for _name, _overload, _rule in (
    ("linalg_svdvals", "default", _for_a_spectrum),
    ("linalg_eigvals", "default", _for_a_spectrum),
    ("linalg_eigvalsh", "default", _for_a_spectrum),
    ("tensor_split", "tensor_indices_or_sections", _as_indices),
    ("_trilinear", "default", _under_autocast),
    ("_transformer_encoder_layer_fwd", "default", _under_autocast),
    ("linalg_pinv", "atol_rtol_tensor", _under_autocast),
    ("linalg_polar", "default", _under_autocast),  # Older versions of torch lack it.
):
    if hasattr(torch.ops.aten, _name):
        _operation = getattr(getattr(torch.ops.aten, _name), _overload)
        _usual = torch.library.get_kernel(_operation, _KEY)
        _LIBRARY.impl(_operation, partial(_on_plain_copies, _rule, _operation, _usual), _KEY, with_keyset=True)
