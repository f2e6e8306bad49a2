"""`offload`: for any `nn.Module`, in memory or on the meta device."""

import mmap
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from simulator.devices.base import Device
from simulator.errors import InputError
from simulator.models.checkpoint import Checkpoint, Part, Stored, WeightsFile, open_checkpoint, restore_extra_state
from simulator.models.encoders import generator_in, is_pretrained
from simulator.models.fitting import fit, warn_of_unused
from simulator.models.loading_code import with_loading_code
from simulator.models.naming import explaining_names
from simulator.models.valueless import mark
from simulator.offloading.aliases import Aliases
from simulator.offloading.arrangement import Arrangement, Budget, Options
from simulator.offloading.planner import all_in_cpu
from simulator.offloading.rollback import rebound_on_failure
from simulator.offloading.unbound import find_unbound
from simulator.offloading.weights import Block, find_blocks
from simulator.offloading.wrapping import wrap_method
from simulator.paths import PathLike, expanded
from simulator.trace.quantities import listed

Model = TypeVar("Model", bound=nn.Module)


def offload(
    model: Model,
    gpu: Budget = None,
    cpu: Budget = None,
    *,
    checkpoint: PathLike | None = None,
    policy: str = "static",
    prefetch: int | None = None,
    link: Budget = None,
    device: Any = "auto",
) -> Model:
    """Changes `model` in place, for inference, so that its weights stay within the budgets, and returns it.

    `checkpoint` is a safetensors or `.bin` file, an index or a folder; a model on the meta device needs one. Without
    it, the weights stay in CPU RAM, or go to a temporary file if they exceed `cpu`. The other options are `load`'s.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"offload takes an nn.Module, not a {type(model).__name__}. For a model's name, use `load`.")
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise InputError("Accelerate has dispatched this model already. Load it without `device_map`.")
    options = Options.checked(gpu, cpu, policy, prefetch, link, device)
    pretrained = is_pretrained(model)  # Only then is the adapter imported, which takes seconds.
    with rebound_on_failure(model) if pretrained else nullcontext():
        with torch.inference_mode(False):
            blocks, files, unused = _find_weights(model, checkpoint, options.device)
            unbound = find_unbound(model, blocks)
            aliases = Aliases(blocks, unbound.real, from_checkpoint=files is not None)
        warn_of_unused(model, unused)
        arrangement = Arrangement.planned(model, blocks, options)
    if files is None:
        demand, budget = arrangement.structure.demand(), None if cpu is None else arrangement.plan.cpu_budget
        if budget is None or budget >= demand.total:
            arrangement = replace(arrangement, plan=all_in_cpu(arrangement.plan, demand, budget))
        else:
            files = _spill(blocks)
    engine = arrangement.start(files, {"model": type(model).__name__})
    with torch.inference_mode(False):
        aliases.follow(engine)
    if checkpoint is not None:  # Without one, the model was whole, and a meta tensor is someone else's.
        for tensor, name in unbound.valueless:
            mark(tensor, name)
    if pretrained and checkpoint is not None:
        from simulator.models.transformers_adapter import mark_as_loaded

        mark_as_loaded(model)  # type: ignore[arg-type]
    if (generator := generator_in(model)) is not None:
        from simulator.offloading.tokens import folder_of, follow_generation

        follow_generation(generator, engine, folder_of(generator))
        if generator is not model:  # Its `generate` never calls the wrapper's forward.
            wrap_method(generator, "forward", engine.run_step)
    return model


def _find_weights(
    model: nn.Module, path: PathLike | None, device: Device
) -> tuple[list[Block], dict[str, WeightsFile] | None, list[str]]:
    """The blocks; the files that fill them, or None if their values are in memory; and the keys that have no place."""
    blocks_of = partial(find_blocks, model, device=device.torch_device, alignment=device.alignment)
    if path is None:
        return blocks_of(None), None, []
    checkpoint = open_checkpoint(expanded(path))
    if is_pretrained(model):  # transformers renames some keys, so the hint goes by the result.
        matched, unused = _fit_pretrained(model, checkpoint)
        with explaining_names(model, matched, checkpoint.extra_state):
            return blocks_of(matched), checkpoint.files, unused
    with explaining_names(model, checkpoint.tensors, checkpoint.extra_state):
        stored, unused = fit(model, checkpoint)
        return blocks_of(stored), None if stored is None else checkpoint.files, unused


def _fit_pretrained(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, Stored], list[str]]:
    from simulator.models.initialiser import compute_buffers
    from simulator.models.transformers_adapter import match_checkpoint, unused_keys

    if owners := with_loading_code(model, unless_from=("torch", "transformers")):
        warnings.warn(
            f"The loading code of {listed(owners)} is not run, since {type(model).__name__} is loaded as by "
            "from_pretrained. To run it, call load_state_dict yourself, and offload the model without `checkpoint`.",
            stacklevel=4,
        )
    restore_extra_state(model, checkpoint)
    compute_buffers(model)
    stored = match_checkpoint(model, checkpoint)
    return stored, unused_keys(model, stored)


def _spill(blocks: list[Block]) -> dict[str, WeightsFile]:
    """Moves the weights to a file that has no name, and so goes when the model does."""
    try:
        with tempfile.TemporaryFile(prefix="tracereel-") as file:
            for block in blocks:
                file.write(block.sources[0][1].view.cpu().numpy().data)
            file.flush()
            mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    except OSError as error:
        raise InputError(
            f"Cannot write the weights to a temporary file: {error.strerror}. Set TMPDIR, or raise cpu."
        ) from None
    name = "temporary file"
    for block, view in zip(blocks, mapped.split([block.nbytes for block in blocks]), strict=True):
        block.sources = [(block.sources[0][0], Part(name, view))]
    return {name: WeightsFile(len(mapped))}
