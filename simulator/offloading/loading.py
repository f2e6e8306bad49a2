"""`load`: from a model's name and two budgets to a model that runs."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModel

from simulator.devices.base import Device
from simulator.errors import InputError
from simulator.models.absent import leave_out_unused
from simulator.models.building import build_skeleton
from simulator.models.fitting import warn_of_unused
from simulator.models.naming import explaining_names
from simulator.models.skeleton import Skeleton
from simulator.models.transformers_adapter import (
    adopt_stored_strides,
    mark_as_loaded,
    match_checkpoint,
    quiet_transformers,
    read_config,
    unused_keys,
)
from simulator.models.valueless import mark_valueless
from simulator.offloading.arrangement import Arrangement, Budget, Options
from simulator.offloading.engine import Engine
from simulator.offloading.tokens import follow_generation
from simulator.offloading.weights import Block, find_blocks
from simulator.paths import PathLike
from simulator.progress import Progress, unreported

_WITHOUT_A_HEAD = 'To run the model without its head, pass --auto-class AutoModel (auto_class="AutoModel" in Python).'
_NO_CLASS_NAMED = " Its config names no class. To run it with a head, choose one with --auto-class."


def arrange(skeleton: Skeleton, options: Options) -> Arrangement:
    with torch.inference_mode(False):
        try:
            blocks = _blocks(skeleton, options.device)
        except InputError as error:
            if _fits_without_its_head(skeleton, options.device):
                raise InputError(f"{error} {_WITHOUT_A_HEAD}") from None
            raise
        mark_valueless(skeleton.model)
    return Arrangement.planned(skeleton.model, blocks, options)


def _blocks(skeleton: Skeleton, device: Device) -> list[Block]:
    stored = match_checkpoint(skeleton.model, skeleton.checkpoint)
    adopt_stored_strides(skeleton.model, skeleton.checkpoint, stored)
    leave_out_unused(skeleton.model, stored)
    with explaining_names(skeleton.model, stored, skeleton.checkpoint.extra_state):
        blocks = find_blocks(skeleton.model, stored, device.torch_device, device.alignment)
    advice = _NO_CLASS_NAMED * (not skeleton.model.config.architectures)
    warn_of_unused(skeleton.model, unused_keys(skeleton.model, stored), advice)
    return blocks


def _fits_without_its_head(skeleton: Skeleton, device: Device) -> bool:
    source, checkpoint = skeleton.source, skeleton.checkpoint
    with suppress(InputError), quiet_transformers(), warnings.catch_warnings(action="ignore"):
        bare = build_skeleton(source, read_config(source), checkpoint, None, AutoModel)
        return bool(_blocks(replace(skeleton, model=bare), device))
    return False


def start(skeleton: Skeleton, arrangement: Arrangement, progress: Progress = unreported) -> Engine:
    engine = arrangement.start(skeleton.checkpoint.files, skeleton.settings, progress)
    mark_as_loaded(skeleton.model)
    follow_generation(skeleton.model, engine, skeleton.source.folder)
    return engine


def load(
    model: PathLike,
    *,
    gpu: Budget = None,
    cpu: Budget = None,
    dtype: str | torch.dtype | None = None,
    auto_class: Any = None,
    policy: str = "static",
    prefetch: int | None = None,
    link: Budget = None,
    device: Any = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model, for inference, whose weights stay within the `gpu` and `cpu` budgets.

    `model` is a Hub name, a local folder or "toy". A budget is bytes or text such as "2GB" or "40%"; left out, they are
    about half and a quarter of the model, with more for a large shared table. `dtype` and `auto_class` (a transformers
    class, or its name) default to the checkpoint's own. `policy` is "static", "lru" or "farthest". `prefetch` is how
    many layers to copy ahead: by default one on CUDA or a paced `link` (such as "2GB/s"), and otherwise none. `device`
    is "auto", "cpu" (emulated) or "cuda:N".
    """
    # Typing mistakes are found before a download, not after it.
    options = Options.checked(gpu, cpu, policy, prefetch, link, device)
    skeleton = Skeleton.of(model, dtype, auto_class, trust_remote_code)
    start(skeleton, arrange(skeleton, options))
    return skeleton.model
