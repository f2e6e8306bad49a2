"""Finds a model's layers, and groups its weights into the units that move together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from simulator.offloading.checkpoint import Stored
from simulator.offloading.planner import Demand

# torch aligns fresh tensors to this, and its CPU kernels give other roundings at other alignments.
ALIGNMENT = 64


@dataclass(eq=False)
class Weight:
    name: str
    meta: torch.Tensor
    stored: Stored
    # Each (table, key) under which a module holds this tensor; several if it is tied.
    bindings: list[tuple[dict[str, torch.Tensor], str]] = field(default_factory=list)

    @property
    def footprint(self) -> int:
        return -(-self.meta.nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Unit:
    name: str
    weights: list[Weight]

    @property
    def nbytes(self) -> int:
        return sum(weight.footprint for weight in self.weights)

    def views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Each weight, laid out in `memory`."""
        pieces = memory.split([weight.footprint for weight in self.weights])
        return [
            piece[: weight.meta.nbytes].view(weight.meta.dtype).view(weight.meta.shape)
            for piece, weight in zip(pieces, self.weights, strict=True)
        ]


@dataclass(eq=False)
class Layer:
    name: str
    module: nn.Module
    parent: str | None
    role: str | None
    encloses_others: bool
    units: list[Unit] = field(default_factory=list)


@dataclass(frozen=True)
class Structure:
    layers: list[Layer]
    units: list[Unit]

    def demand(self) -> Demand:
        return Demand(
            sizes={unit.name: unit.nbytes for unit in self.units},
            groups=[[unit.name for unit in layer.units] for layer in self.layers],
            pinned={unit.name for layer in self.layers if layer.encloses_others for unit in layer.units},
        )


def find_structure(model: nn.Module, stored: Mapping[str, Stored]) -> Structure:
    """A unit is all the weights that the same layers use, so a tied weight is a unit of its own, stored once."""
    found: dict[nn.Module, Layer] = {}
    for layer in _find_layers(model, "", None, stored):
        found.setdefault(layer.module, layer)  # A module that is registered twice is still one layer.
    layers = list(found.values())
    weights: dict[int, Weight] = {}
    users: dict[Weight, dict[Layer, None]] = {}
    for layer in layers:
        for name, table, key in _tensors(layer.module, layer.name, stored, recurse=not layer.encloses_others):
            weight = weights.setdefault(id(table[key]), Weight(name, table[key], stored[name]))
            weight.bindings.append((table, key))
            users.setdefault(weight, {})[layer] = None

    grouped: dict[tuple[Layer, ...], list[Weight]] = {}
    for weight, used_by in users.items():
        grouped.setdefault(tuple(used_by), []).append(weight)
    units: dict[str, Unit] = {}
    for its_layers, its_weights in grouped.items():
        name = its_layers[0].name
        if not name or name in units:
            name = its_weights[0].name
        units[name] = Unit(name, its_weights)
        for layer in its_layers:
            layer.units.append(units[name])
    return Structure(layers, list(units.values()))


def _find_layers(
    module: nn.Module, name: str, parent: str | None, stored: Mapping[str, Stored], stacked: bool = False
) -> Iterator[Layer]:
    """Each member of a stack of blocks is one layer; elsewhere, each module that holds weights itself."""
    if not any(_tensors(module, name, stored, recurse=True)):
        return
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    # Attention reads its output projection's weights without calling it.
    if (stacked and not is_stack) or isinstance(module, nn.MultiheadAttention):
        yield Layer(name, module, parent, "block" if stacked else None, encloses_others=False)
        return
    holds_weights = any(_tensors(module, name, stored, recurse=False))
    inner = [
        layer
        for key, child in module.named_children()
        for layer in _find_layers(child, _join(name, key), name if holds_weights else parent, stored, is_stack)
    ]
    if holds_weights:
        # A list of parameters is never called, so its weights have to stay in place.
        stays = bool(inner) or isinstance(module, nn.ParameterList | nn.ParameterDict) or not name
        yield Layer(name, module, parent, _role(module, name), encloses_others=stays)
    yield from inner


def _role(module: nn.Module, name: str) -> str | None:
    last = name.rpartition(".")[2].lower()
    if isinstance(module, nn.Embedding):
        return "position" if last == "wpe" or "pos" in last else "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "head" if last in ("lm_head", "embed_out", "proj_out", "classifier", "score") else None


def _tensors(
    module: nn.Module, name: str, stored: Mapping[str, Stored], recurse: bool
) -> Iterator[tuple[str, dict[str, torch.Tensor], str]]:
    owners = module.named_modules(prefix=name, remove_duplicate=False) if recurse else [(name, module)]
    for prefix, owner in owners:
        for table in (owner._parameters, owner._buffers):
            yield from ((_join(prefix, key), table, key) for key in table if _join(prefix, key) in stored)  # type: ignore[misc]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
