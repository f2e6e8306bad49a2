"""Finds the bytes that each pass will copy, by running the real engine on a device that has shapes and no values."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulator.devices.base import Copies, Mark
from simulator.devices.emulated import EmulatedGpu
from simulator.models.skeleton import Skeleton
from simulator.models.transformers_adapter import quiet_transformers
from simulator.offloading.arrangement import Arrangement
from simulator.offloading.engine import Engine
from simulator.offloading.samples import decoder_start, sample_for


@dataclass(frozen=True)
class Rehearsal:
    copied: list[int]  # in each pass
    followed_the_model: bool  # False if its forward needs values, so that the declared order of layers was assumed


class _Stage(EmulatedGpu):
    torch_device = torch.device("meta")

    def send(self, copies: Copies, after: Mark | None, ready_on_host: Mark | None = None) -> tuple[Mark, Mark]:
        return 0, 0


class _NoValues(TorchDispatchMode):
    """transformers looks at its masks to pick a kernel, which does not change the order of the layers."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 0
        if func is torch.ops.aten._grouped_mm.default:  # Experts. On the meta device, it takes only bfloat16.
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def rehearse(skeleton: Skeleton, arrangement: Arrangement, passes: int) -> Rehearsal:
    """Uses the skeleton up."""
    staged = replace(arrangement, options=replace(arrangement.options, device=_Stage()))
    engine = staged.start(skeleton.checkpoint.file_sizes, {})
    with quiet_transformers(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            with _NoValues():  # type: ignore[no-untyped-call]
                return Rehearsal(_count(engine, skeleton, passes, follow=True), True)
        except Exception:  # Any model's code may need values, and fail in its own way.
            engine.tiers.preload()
            return Rehearsal(_count(engine, skeleton, passes, follow=False), False)


def _count(engine: Engine, skeleton: Skeleton, passes: int, follow: bool) -> list[int]:
    model, copied = skeleton.model, []
    inputs: dict[str, Any] = sample_for(model, skeleton.source, None).inputs | decoder_start(model) if follow else {}
    if follow and model.can_generate() and not model.config.is_encoder_decoder:
        # As `generate` would call it: XLNet then runs each layer's parts twice.
        prepare: Any = model.prepare_inputs_for_generation
        inputs = prepare(**inputs, use_cache=model.generation_config.use_cache is not False)

    def declared_order() -> None:
        for layer in engine.structure.layers:
            engine.run_layer(layer, lambda: None)

    def one_pass() -> None:
        before = engine.tiers.bytes_needed
        output = model(**inputs) if follow else engine.run_step(declared_order)
        if follow and model.can_generate() and model.config.is_encoder_decoder:
            inputs.pop(model.main_input_name, None)
            inputs["encoder_outputs"] = (output.encoder_last_hidden_state,)
            inputs["past_key_values"] = output.past_key_values
        copied.append(engine.tiers.bytes_needed - before)

    if not model.can_generate():
        for _ in range(passes):
            one_pass()
        return copied
    with engine.session():
        engine.passes_to_come = passes
        for _ in range(passes):
            one_pass()
    return copied
