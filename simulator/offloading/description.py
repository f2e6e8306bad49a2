"""The events that introduce an offloaded model to a recording."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from simulator.models.checkpoint import WeightsFile
from simulator.models.encoders import is_pretrained
from simulator.offloading.mover import CPU, DISK, GPU
from simulator.offloading.tiers import Tiers
from simulator.offloading.units import Structure
from simulator.trace import events


def identity_of(model: nn.Module) -> dict[str, str]:
    """The run's settings that say what kind of model it is."""
    takes = _inputs_of(model) if is_pretrained(model) else set()
    return {"class": type(model).__name__} | ({"input": takes.pop()} if len(takes) == 1 else {})


def _inputs_of(model: Any) -> set[str]:
    """transformers lists "text" by default, and for the tokens that a decoder feeds itself."""
    listed = model.input_modalities or ()
    kinds = {listed} if isinstance(listed, str) else set(listed)
    return kinds if model.main_input_name == "input_ids" else kinds - {"text"}


def describe(
    structure: Structure,
    tiers: Tiers,
    files: Mapping[str, WeightsFile] | None,
    settings: dict[str, Any],
    emulated: bool,
) -> Iterator[events.Event]:
    """The model, and what each tier holds now."""
    plan = tiers.plan
    yield events.RunStart(t=0, kind="offload", engine="tracereel", settings=settings)
    yield events.Tier(t=0, name=GPU, kind="gpu", capacity=plan.gpu_budget, emulated=emulated)
    yield events.Tier(t=0, name=CPU, kind="cpu", capacity=plan.cpu_budget)
    home = CPU if files is None else DISK
    if home == DISK:
        yield events.Tier(t=0, name=DISK, kind="disk")
    on_gpu = tiers.kept | tiers.lodged
    in_file: dict[str, Counter[str]] = {}
    for name, unit in tiers.units.items():
        also_in = [GPU] * (name in on_gpu) + [CPU] * (unit in tiers.mover.on_cpu and home == DISK)
        offset = on_gpu[name].offset if name in on_gpu else None
        yield events.Unit(t=0, name=name, bytes=unit.nbytes, home=home, also_in=also_in, offset=offset)
        for _, part in (source for block in unit.blocks for source in block.sources):
            in_file.setdefault(part.file, Counter())[name] += part.view.nbytes
    for name, file in (files or {}).items():
        yield events.File(t=0, name=name, tier=DISK, bytes=file.size, units=dict(in_file.get(name, {})))
    for tier, size in ((GPU, plan.gpu_slot), (CPU, plan.cpu_slot)) if tiers.is_placed else ():
        if size:
            yield events.Slot(t=0, tier=tier, bytes=size, offset=tiers.room_start if tier == GPU else None)
    for order, layer in enumerate(structure.layers):
        units = [unit.name for unit in layer.units]
        yield events.Module(
            t=0,
            name=layer.name,
            parent=layer.parent,
            order=order,
            units=units,
            role=layer.role,
            part="encoder" if layer in structure.encoder else None,
        )
