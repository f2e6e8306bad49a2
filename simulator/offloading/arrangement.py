"""From a model's weights and the user's options to a plan, and from that to a model that runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from simulator.devices.base import Device
from simulator.devices.choice import open_device
from simulator.devices.emulated import EmulatedGpu
from simulator.errors import InputError
from simulator.models.checkpoint import WeightsFile
from simulator.offloading.description import identity_of
from simulator.offloading.engine import Engine
from simulator.offloading.guards import guard
from simulator.offloading.leftovers import free_dropped_models
from simulator.offloading.planner import (
    POLICIES,
    Plan,
    default_budgets,
    make_plan,
    require_workable,
    smallest_gpu_budget,
    with_room_for_shared,
)
from simulator.offloading.units import Structure, find_structure
from simulator.offloading.weights import Block
from simulator.progress import Progress, unreported
from simulator.sizes import Size, parse_size

Budget = str | float | None


@dataclass(frozen=True)
class Options:
    gpu: Size | None
    cpu: Size | None
    policy: str
    prefetch: int
    device: Device
    device_reason: str

    @classmethod
    def checked(
        cls,
        gpu: Budget = None,
        cpu: Budget = None,
        policy: str = "static",
        prefetch: int | None = None,
        link: Budget = None,
        device: object = "auto",
    ) -> "Options":
        gpu_size = None if gpu is None else parse_size(gpu, "GPU budget")
        cpu_size = None if cpu is None else parse_size(cpu, "CPU budget")
        if policy not in POLICIES:
            raise InputError(f"Unknown policy {policy!r}. Use {', '.join(POLICIES)}.")
        if prefetch is not None and (not isinstance(prefetch, int) or prefetch < 0):
            raise InputError(f"prefetch is how many layers to copy ahead, a whole number from 0, not {prefetch!r}.")
        opened, reason = open_device(device, link)
        # An unpaced copy in RAM would only take a core from the compute.
        default = int(not opened.emulated or opened.link_rate is not None)
        return cls(gpu_size, cpu_size, policy, default if prefetch is None else int(prefetch), opened, reason)


@dataclass(frozen=True)
class Arrangement:
    """A checked model and its plan. No weight has been read and nothing has been recorded."""

    model: nn.Module
    structure: Structure
    plan: Plan
    smallest_budget: int
    options: Options

    @classmethod
    def planned(cls, model: nn.Module, blocks: list[Block], options: Options) -> "Arrangement":
        finest = find_structure(model, blocks, largest=0).demand()
        gpu, cpu = default_budgets(finest)
        if options.gpu is None:
            gpu = with_room_for_shared(find_structure(model, blocks, largest=finest.total).demand(), gpu)
        else:
            gpu = options.gpu.of(finest.total)
        cpu = cpu if options.cpu is None else options.cpu.of(finest.total)
        require_workable(finest, gpu)
        structure = find_structure(model, blocks, largest=gpu)
        plan = make_plan(structure.demand(), gpu, cpu, options.policy, options.prefetch)
        return cls(model, structure, plan, smallest_gpu_budget(finest), options)

    def start(
        self, files: Mapping[str, WeightsFile] | None, settings: dict[str, Any], progress: Progress = unreported
    ) -> Engine:
        """Places the weights, after which the model runs."""
        device, plan = self.options.device, self.plan
        if isinstance(device, EmulatedGpu):
            device.capacity = plan.gpu_budget
        weights = [weight for unit in self.structure.units for weight in unit.weights]
        largest = max(weights, key=lambda weight: math.prod(weight.layout.shape), default=None)
        settings = settings | {
            **identity_of(self.model),
            "policy": plan.policy,
            "prefetch": plan.prefetch,
            "link": device.link_rate,
            "device": device.description,
        }
        if largest is not None:
            settings.setdefault("dtype", str(largest.layout.dtype).removeprefix("torch."))
        engine = Engine(self.structure, files, plan, device, settings)
        free_dropped_models(engine)
        engine.attach(self.model, progress)
        guard(self.model, engine)
        return engine
