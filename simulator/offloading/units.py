"""Finds a model's layers, and groups its weights into the units that move together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import nn

from simulator.devices.base import Copies
from simulator.models.encoders import encoder_modules
from simulator.offloading.planner import Demand
from simulator.offloading.weights import Block, Weight

# These read their children's weights in one fused operation, so splitting them would save nothing.
_KEPT_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_HEADS = ("lm_head", "embed_out", "proj_out", "classifier", "score")


@dataclass(eq=False)
class Unit:
    name: str
    blocks: list[Block]

    @cached_property
    def nbytes(self) -> int:
        return sum(block.footprint for block in self.blocks)

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for block in self.blocks for weight in block.weights]

    def placed(self) -> Iterator[tuple[Block, int]]:
        """Each block, with the byte at which it starts in the unit."""
        edges = accumulate((block.footprint for block in self.blocks), initial=0)
        return ((block, edge + block.lead) for block, edge in zip(self.blocks, edges, strict=False))

    def filling(self, memory: torch.Tensor) -> Copies:
        """The copies that bring the unit from where it was found into `memory`."""
        storage, base = memory.untyped_storage(), int(memory.storage_offset())
        with torch.inference_mode(False):
            return [copy for block, start in self.placed() for copy in block.filling(storage, base + start)]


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
    encoder: frozenset[Layer]

    @cached_property
    def encoding(self) -> frozenset[str]:
        """The units that only an encoder uses."""
        recurring = {unit for layer in self.layers if layer not in self.encoder for unit in layer.units}
        return frozenset(unit.name for unit in self.units if unit not in recurring)

    def demand(self) -> Demand:
        return Demand(
            sizes={unit.name: unit.nbytes for unit in self.units},
            groups=[[unit.name for unit in layer.units] for layer in self.layers if not layer.encloses_others],
            enclosing={unit.name for layer in self.layers if layer.encloses_others for unit in layer.units},
            encoding=self.encoding,
        )


def find_structure(model: nn.Module, blocks: Sequence[Block], largest: float) -> Structure:
    """A unit is all the weights that the same layers use, so a tied weight is a unit of its own, stored once.

    A member of a stack that is larger than `largest` is split into its children.
    """
    owned: dict[nn.Module, dict[Block, None]] = {}
    for block in blocks:
        for owner in (owner for weight in block.weights for owner in weight.owners):
            owned.setdefault(owner, {})[block] = None

    def within(module: nn.Module) -> list[Block]:
        return list(dict.fromkeys(block for each in module.modules() for block in owned.get(each, ())))

    def search(module: nn.Module, name: str, parent: str | None, stacked: bool) -> Iterator[Layer]:
        """Each member of a stack is one layer; elsewhere, each module that holds weights itself."""
        size = sum(block.footprint for block in within(module))
        if not size:
            return
        is_stack = isinstance(module, (nn.Sequential, *_NEVER_CALLED))
        if isinstance(module, _KEPT_WHOLE) or (stacked and not is_stack and size <= largest):
            yield Layer(name, module, parent, "block" if stacked else None, encloses_others=False)
            return
        above = name if module in owned else parent
        # The children of a block that was split are whole layers too, if they fit.
        whole = stacked or isinstance(module, nn.Sequential | nn.ModuleList)
        inner = [
            layer
            for key, child in module.named_children()
            for layer in search(child, f"{name}.{key}".lstrip("."), above, whole and not _is_a_model(child, module))
        ]
        if module in owned:
            yield Layer(name, module, parent, role_of(module, name), bool(inner) or isinstance(module, _NEVER_CALLED))
        yield from inner

    found: dict[nn.Module, Layer] = {}
    for layer in search(model, "", None, stacked=False):
        found.setdefault(layer.module, layer)  # A module that is registered twice is still one layer.
    for last in list(found.values())[-1:]:  # A head may end a stack, as ResNet's `classifier.1` does.
        last.role = "head" if last.name.rpartition(".")[0] in _HEADS else last.role
    users: dict[Block, list[Layer]] = {}
    for layer in found.values():
        for block in owned[layer.module] if layer.encloses_others else within(layer.module):
            users.setdefault(block, []).append(layer)

    grouped: dict[tuple[Layer, ...], list[Block]] = {}
    for block, used_by in users.items():
        grouped.setdefault(tuple(used_by), []).append(block)
    units: dict[str, Unit] = {}
    for its_layers, its_blocks in grouped.items():
        name = its_layers[0].name
        if not name or name in units:
            name = its_blocks[0].weights[0].name
        units[name] = Unit(name, its_blocks)
        for layer in its_layers:
            layer.units.append(units[name])
    encoder = frozenset(found[module] for module in encoder_modules(model) if module in found)
    return Structure(list(found.values()), list(units.values()), encoder)


def _is_a_model(member: nn.Module, container: nn.Module) -> bool:
    """A Sequential also joins whole models, as a backbone to its head. Each is one of a kind, and has blocks itself."""
    siblings = (each for each in container.children() if each is not member)
    if not isinstance(container, nn.Sequential) or any(type(each) is type(member) for each in siblings):
        return False
    stacks = (each for each in member.modules() if isinstance(each, nn.Sequential | nn.ModuleList))
    kinds = ([type(block) for block in stack.children() if _has_weights_within(block)] for stack in stacks)
    return any(len(set(each)) < len(each) for each in kinds)


def _has_weights_within(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def role_of(module: nn.Module, name: str) -> str | None:
    last = name.rpartition(".")[2].lower()
    if isinstance(module, nn.Embedding):
        return "position" if last == "wpe" or "pos" in last else "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "head" if last in _HEADS or name.endswith("predictions.decoder") else None
