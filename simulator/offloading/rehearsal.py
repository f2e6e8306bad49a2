"""Finds the bytes that each pass will copy, by running the real engine on a device that has shapes and no values."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import nn

from simulator.devices.base import Copies, Mark
from simulator.devices.emulated import EmulatedGpu
from simulator.models.initialiser import unsaved_buffers
from simulator.models.skeleton import Skeleton
from simulator.models.transformers_adapter import quiet_transformers
from simulator.offloading.arrangement import Arrangement
from simulator.offloading.engine import Engine
from simulator.offloading.guesswork import Guesswork
from simulator.offloading.loading import start
from simulator.offloading.samples import sample_for
from simulator.offloading.tokens import called_for_each_token
from simulator.offloading.trial import Trial


@dataclass(frozen=True)
class Rehearsal:
    copied: list[int]  # in each pass
    doubt: str | None = None  # why a run may copy something else


class _Stage(EmulatedGpu):
    torch_device = torch.device("meta")

    def send(self, copies: Copies, after: Mark | None, ready_on_host: Mark | None = None) -> tuple[Mark, Mark]:
        return 0, 0


def rehearse(skeleton: Skeleton, arrangement: Arrangement, passes: int) -> Rehearsal:
    """Uses the skeleton up."""
    # Computed integers, such as paddings, decide shapes, so they keep their values.
    integers = [
        (module, name, buffer) for module, name, buffer in unsaved_buffers(skeleton.model) if buffer.dtype == torch.long
    ]
    engine = start(skeleton, replace(arrangement, options=replace(arrangement.options, device=_Stage())))
    for module, name, buffer in integers:
        module._buffers[name] = buffer
    if not arrangement.plan.gpu_slot:
        return Rehearsal([0] * passes)
    # `generate` makes its first tokens on the device of the first parameter, and they need values.
    for model in {skeleton.model, called_for_each_token(skeleton.model)}:
        model.register_parameter("_on_cpu", nn.Parameter(torch.empty(0, dtype=model.dtype), False))
    with quiet_transformers(), warnings.catch_warnings(action="ignore"):
        try:
            with Guesswork(varied=True):
                copied, route = _perform(skeleton, engine, passes)
            # Varied tokens spread over the experts, and like ones all choose the same.
            with Guesswork(varied=False):
                _, other_route = _perform(skeleton, engine, 2)
        except Exception:  # Any model's code may fail in its own way, or want inputs that we cannot make.
            return Rehearsal(
                _each_layer_once(engine, passes, skeleton.model.can_generate()),
                "This model cannot be followed without its weights, so each layer is assumed to run once.",
            )
    # A model that caches something on its first pass starts the second performance as it ended the first.
    if other_route not in (route[: len(other_route)], route[-len(other_route) :]):
        return Rehearsal(copied, "This model chooses its layers by its input, so the bytes copied are one example.")
    return Rehearsal(copied)


def _perform(skeleton: Skeleton, engine: Engine, passes: int) -> tuple[list[int], list[object]]:
    """Runs what `tracereel offload` would. Returns each pass's bytes, and the layers and units in order of use."""
    model, totals, route = skeleton.model, [engine.tiers.bytes_needed], list[object]()
    if model.can_generate():
        # A guessed token must not end the text.
        called_for_each_token(model).generation_config.update(min_new_tokens=passes, stop_strings=None)

    def after_pass() -> None:
        totals.append(engine.tiers.bytes_needed)
        route.extend(engine.tiers.order.rest_of_pass())

    with ExitStack() as hooks:
        for layer in engine.structure.layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(lambda module, args: route.append(module)))
        trial = Trial(sample_for(model, skeleton.source, None), passes, model.can_generate(), tokenizer=None)
        trial.run(model, torch.device("cpu"), after_pass, keep=False)
    return [totals[index + 1] - totals[index] for index in range(passes)], route


def _each_layer_once(engine: Engine, passes: int, generates: bool) -> list[int]:
    def declared_order() -> None:
        for layer in engine.structure.layers:
            engine.run_layer(layer, lambda: None)

    engine.tiers.preload()
    totals = [engine.tiers.bytes_needed]
    with torch.no_grad(), engine.session() if generates else ExitStack():
        engine.passes_to_come = passes * generates
        for _ in range(passes):
            engine.run_step(declared_order)
            totals.append(engine.tiers.bytes_needed)
    return [after - before for before, after in pairwise(totals)]
