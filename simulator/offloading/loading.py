"""`load`: from a model's name and two budgets to a model that runs."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from simulator.errors import InputError
from simulator.offloading.arrangement import Arrangement, Budget, Options, Progress
from simulator.offloading.checkpoint import Checkpoint, open_checkpoint
from simulator.offloading.engine import Engine
from simulator.offloading.sources import Source, locate, read_headers
from simulator.offloading.tokens import follow_generation
from simulator.offloading.transformers_adapter import build_skeleton, match_checkpoint, read_config
from simulator.offloading.weights import find_blocks

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float64", "fp64", "double"), torch.float64),
    "auto": None,
}


@dataclass(frozen=True)
class Skeleton:
    """A transformers model on the meta device, and the checkpoint that fits it."""

    source: Source
    model: PreTrainedModel
    checkpoint: Checkpoint

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str],
        dtype: str | torch.dtype | None = None,
        auto_class: Any = None,
        trust_remote_code: bool = False,
        headers_only: bool = False,
    ) -> "Skeleton":
        dtype_name = str(dtype or "auto").lower().removeprefix("torch.")
        if dtype_name not in _DTYPES:
            raise InputError(f"Unknown dtype {dtype!r}. Use float32, float16, bfloat16, float64 or auto.")
        source = locate(model, trust_remote_code, weights=not headers_only)
        config = read_config(source)
        checkpoint = read_headers(source) if headers_only else open_checkpoint(source.folder)
        with torch.inference_mode(False):
            return cls(source, build_skeleton(source, config, checkpoint, _DTYPES[dtype_name], auto_class), checkpoint)

    @property
    def settings(self) -> dict[str, Any]:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return {"model": self.source.name, "dtype": dtype, "random_weights": self.source.random_weights}

    def arranged(self, options: Options) -> Arrangement:
        with torch.inference_mode(False):
            stored = match_checkpoint(self.model, self.checkpoint)
            blocks = find_blocks(self.model, stored, options.device.torch_device, options.device.alignment)
        return Arrangement.planned(self.model, blocks, options)

    def start(self, arrangement: Arrangement, progress: Progress | None = None) -> Engine:
        engine = arrangement.start(self.checkpoint.file_sizes, self.settings, progress)
        follow_generation(self.model, engine, self.source.folder)
        return engine


def load(
    model: str | os.PathLike[str],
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
    they are about half and a quarter of the model. `dtype` and the class default to the checkpoint's own.
    `policy` is "static", "lru" or "farthest". `prefetch` is how many layers to copy ahead: by default one on CUDA
    or a paced `link` (such as "2GB/s"), and otherwise none. `device` is "auto", "cpu" (emulated) or "cuda:N".
    """
    # Typing mistakes are found before a download, not after it.
    options = Options.checked(gpu, cpu, policy, prefetch, link, device)
    skeleton = Skeleton.of(model, dtype, auto_class, trust_remote_code)
    skeleton.start(skeleton.arranged(options))
    return skeleton.model
