"""Tensors that stand for a streamed weight: a write to one is noticed, and what leaves torch is a copy."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from simulator.errors import RunError
from simulator.models.tensors import in_place_of
from simulator.offloading.weights import Weight

RAISE_THE_BUDGET = "Raise the GPU budget until it stays there; gpu='100%' keeps every weight on the GPU."


@dataclass(frozen=True)
class _Name:
    """Dynamo would guard on a string's value, and compile anew for each layer that detaches a weight."""

    text: str

    def __str__(self) -> str:
        return self.text


def refuse_write(name: str | _Name) -> NoReturn:
    raise RunError(
        f"{name} is offloaded, and was written to or replaced. Only a copy of it is ever on the GPU, so the change "
        "would be lost. Earlier writes to weights that stay on the GPU stand. Make a change, such as merging an "
        f"adapter, before offloading. If the model is in training mode, call model.eval(). {RAISE_THE_BUDGET}"
    )


def refuse_backward(_: Any = None) -> NoReturn:
    raise RunError(
        "backward() cannot run through an offloaded model: its weights are dropped as soon as each layer is done. "
        "Use it for inference, and detach() its output to train something on top."
    )


class Watched:
    """A write through `.data` would not show in the version counter. One through `detach()` does."""

    offloaded_name: str | _Name
    # Defining `__torch_function__` would turn off torch's fast paths, and so change results.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self: Any) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:
            refuse_write(self.offloaded_name)

    def loaded(self: Any) -> torch.Tensor:
        """The values, as a plain tensor on the CPU."""
        return torch.Tensor.detach(self).to("cpu", copy=True)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.loaded().numpy()
        values.flags.writeable = False
        return values

    def __dlpack__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return torch.Tensor.detach(self).clone().__dlpack__(*args, **kwargs)

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself, which changes nothing."""
        if len(args) == 1 and args[0] is self and not kwargs:
            return self
        return torch.Tensor.set_(self, *args, **kwargs)

    def copy_(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Batch norm loads its own counter, if a state dict has none."""
        return self if args and args[0] is self else torch.Tensor.copy_(self, *args, **kwargs)

    def share_memory_(self) -> NoReturn:
        refuse_write(self.offloaded_name)

    def apply_(self, *_: Any) -> NoReturn:
        """It writes to memory itself, with no operation that could be seen."""
        refuse_write(self.offloaded_name)

    map_ = map2_ = apply_

    def __format__(self: Any, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return in_place_of(self, self.loaded()).__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: Any) -> Any:
        return in_place_of(self, torch.Tensor.detach(self).clone())


class _Lodged(Watched):
    def detach(self: Any) -> Any:
        """Still watched, since `weight.detach().numpy()` must not point into memory that the next layer takes."""
        detached = torch.Tensor.detach(self).as_subclass(WatchedBuffer)
        detached.offloaded_name = self.offloaded_name
        return detached


class WatchedParameter(_Lodged, nn.Parameter):
    pass


class WatchedBuffer(_Lodged, torch.Tensor):
    pass


def dressed(tensor: Any, weight: Weight) -> torch.Tensor:
    # A resident weight is pickled with its attributes, and the file must load without this package.
    name = _Name(weight.name) if isinstance(tensor, Watched) else weight.name
    vars(tensor).update(weight.attributes, offloaded_name=name)
    if tensor.requires_grad:
        tensor.register_hook(refuse_backward)
    return tensor  # type: ignore[no-any-return]
