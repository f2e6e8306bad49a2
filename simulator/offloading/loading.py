"""From a model's name and two budgets to a model that runs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from simulator.devices.emulated import EmulatedGpu
from simulator.errors import InputError
from simulator.offloading.checkpoint import Checkpoint, open_checkpoint
from simulator.offloading.engine import Engine
from simulator.offloading.planner import Plan, default_budgets, plan_static
from simulator.offloading.sources import Source, locate
from simulator.offloading.tokens import record_tokens
from simulator.offloading.transformers_adapter import build_skeleton, match_checkpoint, read_config
from simulator.offloading.units import Structure, find_structure
from simulator.sizes import parse_size

Budget = str | float | None
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
    "auto": None,
}


@dataclass(frozen=True)
class Prepared:
    """A checked model and its plan. No weight has been read and nothing has been recorded."""

    source: Source
    model: PreTrainedModel
    checkpoint: Checkpoint
    structure: Structure
    plan: Plan

    def start(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Engine:
        """Places the weights, after which `model` runs."""
        device = EmulatedGpu(self.plan.gpu_budget)
        settings = {
            "model": self.source.name,
            "class": type(self.model).__name__,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "policy": "static",
            "device": device.description,
            "random_weights": self.source.random_weights,
        }
        engine = Engine(self.structure, self.checkpoint, self.plan, device, settings)
        engine.attach(self.model, progress)
        if self.model.can_generate():
            record_tokens(self.model, engine, self.source.folder)
        return engine


def prepare(
    model: str | os.PathLike[str],
    *,
    gpu: Budget = None,
    cpu: Budget = None,
    dtype: str | torch.dtype | None = None,
    auto_class: Any = None,
    policy: str = "static",
) -> Prepared:
    # Typing mistakes are found before a download, not after it.
    gpu_size = None if gpu is None else parse_size(gpu, "GPU budget")
    cpu_size = None if cpu is None else parse_size(cpu, "CPU budget")
    dtype_name = str(dtype or "auto").lower().removeprefix("torch.")
    if dtype_name not in _DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Use float32, float16, bfloat16, float64 or auto.")
    if policy != "static":
        raise InputError(f"Unknown policy {policy!r}. Use static.")

    source = locate(model)
    config = read_config(source.folder)
    checkpoint = open_checkpoint(source.folder)
    with torch.inference_mode(False):
        skeleton = build_skeleton(source.folder, config, checkpoint, _DTYPES[dtype_name], auto_class)
    structure = find_structure(skeleton, match_checkpoint(skeleton, checkpoint))
    demand = structure.demand()
    default_gpu, default_cpu = default_budgets(demand)
    plan = plan_static(
        demand,
        gpu=default_gpu if gpu_size is None else gpu_size.of(demand.total),
        cpu=default_cpu if cpu_size is None else cpu_size.of(demand.total),
    )
    return Prepared(source, skeleton, checkpoint, structure, plan)


def load(
    model: str | os.PathLike[str],
    *,
    gpu: Budget = None,
    cpu: Budget = None,
    dtype: str | torch.dtype | None = None,
    auto_class: Any = None,
    policy: str = "static",
) -> Any:
    """A transformers model, for inference, whose weights stay within the `gpu` and `cpu` budgets.

    `model` is a Hub name, a local folder or "toy". A budget is bytes or text such as "2GB" or "40%"; left out,
    they are about half and a quarter of the model. `dtype` and the class default to the checkpoint's own.
    """
    prepared = prepare(model, gpu=gpu, cpu=cpu, dtype=dtype, auto_class=auto_class, policy=policy)
    prepared.start()
    return prepared.model
