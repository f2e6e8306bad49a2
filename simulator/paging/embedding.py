"""`PagedEmbedding`."""

import weakref
from typing import Any, NoReturn, Self, cast

import numpy as np
import torch
from torch import nn

from simulator.devices.base import Device
from simulator.devices.choice import open_device
from simulator.errors import InputError
from simulator.paging.arrays import as_array, export, imported_table, new_table
from simulator.paging.matrices import Array
from simulator.paging.pager import Pager
from simulator.paging.store import checked_ids
from simulator.paging.table import ROWS, Allocate, Table, in_ram
from simulator.paths import PathLike
from simulator.trace import events


class _Lookup(torch.autograd.Function):
    """Hands the rows' gradients to the table, since the rows are not parameters."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, owner: "PagedEmbedding", ids: Array, places: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        ctx.owner, ctx.ids, ctx.places = owner, ids, places
        owner._awaiting.add(ctx)
        return nn.functional.embedding(places, rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        summed = gradient.new_zeros(len(ctx.ids), gradient.shape[-1])
        summed.index_add_(0, ctx.places.reshape(-1), gradient.detach().reshape(-1, gradient.shape[-1]))
        ctx.owner.gradients.append((ctx.ids, summed))
        return (None,) * 5


class PagedEmbedding(nn.Module):
    """Called like `nn.Embedding`, but its table stays in RAM (`store="cpu"`) or on disk. `PagedOptimizer` trains it.

    The other options are `RowStore`'s. `device` is "auto", "cpu" (the GPU is emulated) or "cuda:N".
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        dtype: Any = torch.float32,
        init: str = "normal",
        seed: int = 0,
        scale: float = 1.0,
        store: str = "cpu",
        path: PathLike | None = None,
        device: Any = "auto",
    ) -> None:
        opened, _ = open_device(device)
        _require_floats(dtype)
        self._start(new_table(rows, dim, dtype, init, seed, scale, store, path, _allocator(opened)), opened)

    @classmethod
    def from_pretrained(
        cls, weight: Any, *, store: str = "cpu", path: PathLike | None = None, device: Any = "auto"
    ) -> Self:
        """A trainable copy of a tensor, an array or a `.npy` file."""
        opened, _ = open_device(device)
        _require_floats((array := as_array(weight)).dtype.name)
        return cls.__new__(cls)._start(imported_table(array, store, path, _allocator(opened)), opened)

    @classmethod
    def open(cls, path: PathLike, *, store: str | None = None, readonly: bool = False, device: Any = "auto") -> Self:
        """As of its last save. A `PagedOptimizer` of the same kind goes on from the saved state."""
        opened, _ = open_device(device)
        table = Table.open(path, store, not readonly, _allocator(opened))
        _require_floats(table.dtype.name)
        return cls.__new__(cls)._start(table, opened)

    def _start(self, table: Table, device: Device) -> Self:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = table.rows, table.width(ROWS)
        self.pager = Pager(table, device)
        self._trains = True
        self.gradients: list[tuple[Array, torch.Tensor]] = []
        self._awaiting: weakref.WeakSet[Any] = weakref.WeakSet()  # lookups that a backward pass may still reach
        return self

    def forward(self, ids: Any) -> torch.Tensor:
        found, pager = checked_ids(ids, self.num_embeddings), self.pager
        distinct, inverse = np.unique(found, return_inverse=True)
        places = torch.from_numpy(inverse.reshape(found.shape)).to(pager.device.torch_device)
        trains = torch.is_grad_enabled() and pager.table.writable and self._trains
        with pager.page():
            idle = not self._awaiting and not self.gradients
            if idle:
                pager.release()
            pager.note(events.Lookup, step=pager.step, ids=found.reshape(-1))
            rows = pager.rows(distinct)
            if trains:
                anchor = torch.zeros((), device=rows.device, requires_grad=True)
                return cast(torch.Tensor, cast(Any, _Lookup).apply(anchor, self, distinct, places, rows))
            pager.release()
            return nn.functional.embedding(places, rows)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._trains = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.gradients = []

    def to_tensor(self) -> torch.Tensor:
        """The whole table, as a copy in RAM."""
        return torch.from_numpy(self.pager.table.get(ROWS, np.arange(self.num_embeddings)))

    def export(self, path: PathLike) -> None:
        """Writes the table as a plain `.npy` file."""
        export(self.pager.table, path)

    def save(self) -> None:
        """Saves the rows and their optimizer's state together, atomically."""
        self.pager.table.save()

    def close(self) -> None:
        """Lets go of the folder, without saving."""
        self.pager.table.close()

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, store={self.pager.table.store!r}"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise InputError("A PagedEmbedding cannot be copied or pickled. Use its save(), export() or to_tensor().")


def _allocator(device: Device) -> Allocate:
    return in_ram if device.emulated else device.allocate_host


def _require_floats(dtype: Any) -> None:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in ("float16", "float32", "float64"):
        raise InputError(f"An embedding holds float16, float32 or float64, not {name}. For other types, use RowStore.")
