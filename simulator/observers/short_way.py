"""Loads a model with Accelerate's `device_map="auto"`, on the budgets that our own engine would get."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from simulator.errors import InputError
from simulator.models.skeleton import Skeleton
from simulator.models.transformers_adapter import first_line
from simulator.offloading.arrangement import Arrangement


@contextmanager
def dispatched_model(skeleton: Skeleton, arrangement: Arrangement) -> Iterator[Any]:
    if find_spec("accelerate") is None:
        raise InputError("Accelerate is not installed. Install it: pip install 'tracereel[accelerate]'.")
    plan, device, source = arrangement.plan, arrangement.options.device.torch_device, skeleton.source
    # Without a GPU, Accelerate computes in RAM, so that is the tier which the GPU budget limits.
    budgets = (
        {"cpu": plan.gpu_budget}
        if device.type == "cpu"
        else {str(device): plan.gpu_budget, "cpu": plan.cpu_budget or 0}
    )
    limits = {name if name == "cpu" else device.index: size for name, size in budgets.items()}
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="tracereel-") as folder:
        try:
            model = skeleton.from_pretrained(device_map="auto", max_memory=limits, offload_folder=folder)
        except ValueError as error:
            raise InputError(f"Accelerate cannot place {source.name} on these budgets: {first_line(error)}") from error
        except IndexError as error:  # From its search for a place for tied weights, at some budgets.
            raise InputError(
                f"Accelerate failed as it placed {source.name} ({first_line(error)}). "
                "Try another --gpu, or use --engine tracereel."
            ) from error
        if not hasattr(model, "_hf_hook"):
            raise InputError(
                "The whole model fits, so Accelerate offloads nothing, and there is nothing to record. Lower --gpu."
            )
        vars(model)["_tracereel_settings"] = skeleton.settings | {"budgets": budgets}
        try:
            yield model
        except KeyError as error:
            if not error.args or error.args[0] not in model.state_dict():
                raise
            raise InputError(
                f"Accelerate looked for {error.args[0]} on disk, but the checkpoint lacks it. Use --engine tracereel."
            ) from None
        except NotImplementedError as error:
            if "meta tensor" not in str(error):
                raise
            raise InputError(
                f"Under Accelerate, {type(model).__name__} used a tensor that had no values ({first_line(error)}). "
                "Raise --gpu, or use --engine tracereel."
            ) from None
