"""Finds a model's parameters and buffers, and the blocks of memory that they lie in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from simulator.devices.base import Copies
from simulator.errors import InputError
from simulator.models.checkpoint import Part, Stored
from simulator.models.reach import entries
from simulator.models.tensors import refuse_lazy, spanned_bytes
from simulator.models.valueless import is_plain, mark
from simulator.trace.quantities import counted, listed


class Layout(NamedTuple):
    """How a tensor lies in its block."""

    offset: int  # bytes
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: int = 0) -> "Layout":
        offset = int(tensor.storage_offset()) * tensor.dtype.itemsize - origin
        return cls(offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def end(self) -> int:
        return self.offset + spanned_bytes(self.shape, self.stride, self.dtype)

    def on(self, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, (start + self.offset) // self.dtype.itemsize, self.shape, self.stride)


def raw_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(eq=False)
class Weight:
    name: str
    layout: Layout
    is_parameter: bool
    requires_grad: bool
    attributes: dict[str, Any]
    owners: list[nn.Module] = field(default_factory=list)
    # Each (table, key) under which a module holds this tensor; several if it is tied.
    bindings: list[tuple[Any, Any]] = field(default_factory=list)
    meta_tensor: torch.Tensor | None = None
    # Those of the bindings under which the user has since put something else, or nothing.
    replaced: set[int] = field(default_factory=set)

    def retire_meta_tensor(self, placeholder: torch.Tensor) -> None:
        """A closure may still hold the meta tensor, which can compute garbage. It becomes a placeholder, in place."""
        if self.meta_tensor is not None:
            try:
                torch.utils.swap_tensors(self.meta_tensor, placeholder)
            except RuntimeError:  # torch refuses while a view or a weak reference exists.
                mark(self.meta_tensor, f"an earlier reference to {self.name}")
        self.meta_tensor = None

    @property
    def bound(self) -> torch.Tensor:
        table, key = self.bindings[0]
        return table[key]  # type: ignore[no-any-return]

    def bind(self, tensor: torch.Tensor) -> None:
        for index, (table, key) in enumerate(self.bindings):
            if index not in self.replaced:
                table[key] = tensor

    def lacking(self, tensor: torch.Tensor | None) -> set[int]:
        """The bindings that do not hold the tensor."""
        return {index for index, binding in enumerate(self.bindings) if not _holds(*binding, tensor)}


def _holds(table: Any, key: Any, tensor: torch.Tensor | None) -> bool:
    try:
        # A module's own table shows other threads a placeholder.
        return tensor is not None and (dict.get(table, key) if isinstance(table, dict) else table[key]) is tensor
    except LookupError:
        return False


@dataclass(eq=False)
class Block:
    """Memory that one weight lies in, or several that overlap."""

    weights: list[Weight]
    nbytes: int
    lead: int  # bytes before it that give it the alignment it had
    footprint: int
    sources: list[tuple[Layout, Part]]  # what fills it

    @property
    def bound(self) -> list[torch.Tensor]:
        return [weight.bound for weight in self.weights]

    def filling(self, storage: torch.UntypedStorage, start: int) -> Copies:
        return [(layout.on(storage, start)[part.place], part.view) for layout, part in self.sources]


def find_blocks(
    model: nn.Module, stored: Mapping[str, Stored] | None, device: torch.device, alignment: int
) -> list[Block]:
    """Of the tensors in memory, or else of those that `stored` has values for. The model is not changed."""
    weights: dict[int, Weight] = {}
    tensors: dict[Weight, torch.Tensor] = {}
    sources: dict[Weight, Stored] = {}
    problems: list[str] = []
    needed: set[Weight] = set()
    storable: set[Weight] = set()
    for name, module, table, key, tensor in _registered(model):
        _require_plain(name, tensor)
        saved = key not in module._non_persistent_buffers_set
        if not tensor.numel() or (stored is not None and not saved and not tensor.is_meta):
            continue
        if id(tensor) not in weights:
            weights[id(tensor)] = Weight(
                name, Layout.of(tensor), isinstance(tensor, nn.Parameter), tensor.requires_grad, dict(vars(tensor))
            )
        weight = weights[id(tensor)]
        tensors[weight] = tensor
        weight.meta_tensor = tensor if tensor.is_meta else None
        weight.owners.append(module)
        weight.bindings.append((table, key))
        if stored is not None and name in stored and saved:
            problems += filter(None, [stored[name].problem(name, tensor)])
            sources[weight] = stored[name]
        elif stored is not None or tensor.is_meta:
            needed.add(weight)
        if saved:
            storable.add(weight)

    blocks, lacking = [], []
    for members in _overlapping(tensors):
        lacking += [weight for weight in members if weight in needed and not _covered(weight, members, sources)]
        blocks.append(_block(members, tensors[members[0]], None if stored is None else sources, device, alignment))
    problems += [f"{weight.name} is missing" for weight in lacking if weight in storable]
    if problems and stored is None:
        raise InputError(
            f"The model has no values for {listed([p.split()[0] for p in problems])}: they are on the meta device. "
            "Give a checkpoint."
        )
    if problems:
        raise InputError(
            f"The checkpoint does not fit {type(model).__name__} in {counted(len(problems), 'tensor')}: "
            f"{listed(problems, most=len(problems))}. Check that the model and the weights belong together."
        )
    if lacking:
        raise InputError(
            f"The model has no values for {listed([weight.name for weight in lacking])}. A buffer that is not "
            "persistent is never loaded, so it must not be on the meta device. Create it with device='cpu', or build "
            "the model in memory. Accelerate's init_empty_weights() leaves most buffers there."
        )
    _bind_other_references(model, weights)
    order = {weight: index for index, weight in enumerate(tensors)}
    return sorted(blocks, key=lambda block: min(map(order.__getitem__, block.weights)))


def _registered(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any, str, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule) or ".quantized" in type(module).__module__:
            kind = "a TorchScript" if isinstance(module, torch.jit.ScriptModule) else "a quantised"
            raise InputError(f"{prefix or 'The model'} is {kind} module, which cannot be offloaded. Use the plain one.")
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{prefix}.{key}" if prefix else key, module, table, key, tensor


def _require_plain(name: str, tensor: torch.Tensor) -> None:
    if hasattr(tensor, "offloaded_name"):
        raise InputError(f"{name} is offloaded already, and two offloaded models cannot share it. Load a fresh model.")
    refuse_lazy(name, tensor, before="offloading")
    odd_class = not is_plain(tensor)
    if (
        odd_class
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.layout != torch.strided
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        kind = f"a {type(tensor).__name__}" if odd_class else "quantised, sparse or otherwise not dense"
        raise InputError(f"{name} is {kind}. Only plain tensors can be offloaded, and no quantised ones.")


def _overlapping(tensors: Mapping[Weight, torch.Tensor]) -> Iterator[list[Weight]]:
    by_storage: dict[int, list[Weight]] = {}
    for weight, tensor in tensors.items():
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(weight)
    for weights in by_storage.values():
        members: list[Weight] = []
        for weight in sorted(weights, key=lambda weight: weight.layout.offset):
            if members and weight.layout.offset >= max(member.layout.end for member in members):
                yield members
                members = []
            members.append(weight)
        yield members


def _covered(weight: Weight, members: list[Weight], sources: Mapping[Weight, Stored]) -> bool:
    """safetensors keeps only one of several names for the same memory."""
    reached = weight.layout.offset
    for other in (member.layout for member in members if member in sources):
        if (
            other.offset <= reached
            and other.end - other.offset == torch.Size(other.shape).numel() * other.dtype.itemsize
        ):
            reached = max(reached, other.end)
    return weight in sources or reached >= weight.layout.end


def _block(
    members: list[Weight],
    first: torch.Tensor,
    sources: Mapping[Weight, Stored] | None,
    device: torch.device,
    alignment: int,
) -> Block:
    widest = max(weight.layout.dtype.itemsize for weight in members)
    start, end = members[0].layout.offset // widest * widest, max(weight.layout.end for weight in members)
    storage = first.untyped_storage()
    lead = (
        (0 if sources is not None or storage.device.type != device.type else storage.data_ptr()) + start
    ) % alignment
    layouts = {weight: weight.layout._replace(offset=weight.layout.offset - start) for weight in members}
    if sources is None:
        raw = Layout(0, (end - start,), (1,), torch.uint8)
        fills = [(raw, Part("", raw.on(storage, start)))]
    else:
        # In the model's order, so that the last value wins, as in `load_state_dict`.
        fills = [(layouts[weight], part) for weight in sources if weight in layouts for part in sources[weight].parts]
    for weight in members:
        weight.layout = layouts[weight]
    return Block(members, end - start, lead, -(-(lead + end - start) // alignment) * alignment, fills)


def _bind_other_references(model: nn.Module, weights: Mapping[int, Weight]) -> None:
    """Modules also keep weights in plain attributes, lists and dicts."""
    for module in model.modules():
        attributes = vars(module)
        inner = [value for name, value in attributes.items() if name not in ("_parameters", "_buffers")]
        for table in (attributes, *(value for value in inner if isinstance(value, list | dict))):
            for key, value in entries(table):
                if id(value) in weights:
                    weights[id(value)].bindings.append((table, key))
