"""`load`: from a model's name and two budgets to a model that runs."""

from typing import Any

import torch

from simulator.models.absent import lacks_only_its_head, leave_out_unused
from simulator.models.skeleton import Skeleton
from simulator.models.transformers_adapter import adopt_stored_strides, match_checkpoint
from simulator.models.valueless import mark_valueless
from simulator.offloading.arrangement import Arrangement, Budget, Options
from simulator.offloading.engine import Engine
from simulator.offloading.tokens import follow_generation
from simulator.offloading.weights import find_blocks
from simulator.paths import PathLike
from simulator.progress import Progress, unreported

_WITHOUT_A_HEAD = 'To run the model without its head, pass --auto-class AutoModel (auto_class="AutoModel" in Python).'


def arrange(skeleton: Skeleton, options: Options) -> Arrangement:
    with torch.inference_mode(False):
        stored = match_checkpoint(skeleton.model, skeleton.checkpoint)
        adopt_stored_strides(skeleton.model, skeleton.checkpoint, stored)
        leave_out_unused(skeleton.model, stored)
        advice = _WITHOUT_A_HEAD * lacks_only_its_head(skeleton.model, stored)
        blocks = find_blocks(skeleton.model, stored, options.device.torch_device, options.device.alignment, advice)
        mark_valueless(skeleton.model)
    return Arrangement.planned(skeleton.model, blocks, options)


def start(skeleton: Skeleton, arrangement: Arrangement, progress: Progress = unreported) -> Engine:
    engine = arrangement.start(skeleton.checkpoint.files, skeleton.settings, progress)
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

    `model` is a Hub name, a local folder or "toy". A budget is bytes or text such as "2GB" or "40%"; left out,
    they are about half and a quarter of the model. `dtype` and `auto_class` (a transformers class, or
    its name) default to the checkpoint's own.
    `policy` is "static", "lru" or "farthest". `prefetch` is how many layers to copy ahead: by default one on CUDA
    or a paced `link` (such as "2GB/s"), and otherwise none. `device` is "auto", "cpu" (emulated) or "cuda:N".
    """
    # Typing mistakes are found before a download, not after it.
    options = Options.checked(gpu, cpu, policy, prefetch, link, device)
    skeleton = Skeleton.of(model, dtype, auto_class, trust_remote_code)
    start(skeleton, arrange(skeleton, options))
    return skeleton.model
