"""A transformers model without its weights, and the same model with all of them."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from simulator.errors import InputError, RunError
from simulator.models.building import build_skeleton, model_class, require_plain_weights
from simulator.models.checkpoint import Checkpoint, open_checkpoint
from simulator.models.own_loader import has_own_loader, through_own_loader
from simulator.models.sources import Source, locate, read_headers, weights_path
from simulator.models.transformers_adapter import quiet_transformers, read_config
from simulator.paths import PathLike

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
    asked_dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        model: PathLike,
        dtype: str | torch.dtype | None = None,
        auto_class: Any = None,
        trust_remote_code: bool = False,
        headers_only: bool = False,
    ) -> "Skeleton":
        dtype_name = str(dtype or "auto").lower().removeprefix("torch.")
        if dtype_name not in _DTYPES:
            raise InputError(f"Unknown dtype {dtype!r}. Use float32, float16, bfloat16, float64 or auto.")
        asked = _DTYPES[dtype_name]
        auto_class = None if auto_class is None else model_class(auto_class)
        source = locate(model, trust_remote_code, weights=not headers_only)
        config = read_config(source)
        require_plain_weights(source, config)
        checkpoint = read_headers(source) if headers_only else open_checkpoint(weights_path(source))
        with torch.inference_mode(False):
            built = build_skeleton(source, config, checkpoint, asked, auto_class)
            if has_own_loader(type(built)):
                built = through_own_loader(built, source, checkpoint, asked)
        return cls(source, built, checkpoint, asked)

    def from_pretrained(self, **options: Any) -> PreTrainedModel:
        """The same model as transformers loads it. It chooses the dtype itself, unless one was asked for."""
        kind, source = type(self.model), self.source
        if self.asked_dtype is not None:
            options["dtype"] = self.asked_dtype
        if has_own_loader(kind):  # It may count on a config, as auto classes pass one.
            options["config"] = read_config(source, type(self.model.config))
        with quiet_transformers():
            return kind.from_pretrained(str(source.folder), trust_remote_code=source.trusted, **options)

    @property
    def settings(self) -> dict[str, Any]:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return {"model": self.source.name, "dtype": dtype, "random_weights": self.source.random_weights}


def load_reference(skeleton: Skeleton, device: torch.device, cloned: bool = True) -> PreTrainedModel:
    """The whole model in memory. Its weights are `cloned` because a file's alignment changes the kernels chosen."""
    model = skeleton.from_pretrained()
    try:
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.to(device, copy=cloned)
    except torch.OutOfMemoryError:
        raise RunError(f"The check needs the whole model on {device}, where it does not fit.") from None
    return model
