"""`tracereel offload`."""

import itertools
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.errors import InputError
from simulator.ranks.recording import record
from simulator.trace.quantities import counted, format_bytes
from tracereel.cli.inspect import report_file
from tracereel.cli.options import (
    AutoClass,
    Cpu,
    Device,
    Dtype,
    Gpu,
    Link,
    Live,
    Model,
    Policy,
    Prefetch,
    TraceOutput,
    Trust,
)
from tracereel.cli.terminal import complain, importing, progress, say
from tracereel.cli.watch import watching

if TYPE_CHECKING:
    from simulator.offloading.arrangement import Arrangement
    from simulator.offloading.trial import Trial

_PROMPT = "The weights of a large model"


def offload(
    model: Model,
    gpu: Gpu = None,
    cpu: Cpu = None,
    dtype: Dtype = "auto",
    auto_class: AutoClass = None,
    policy: Policy = "static",
    prefetch: Prefetch = None,
    link: Link = None,
    prompt: Annotated[str, typer.Option(help="The text to give a text model.")] = _PROMPT,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to generate at most, or passes to run.")] = 12,
    check: Annotated[bool, typer.Option("--check", help="Compare the output with the whole model's.")] = False,
    device: Device = "auto",
    engine: Annotated[str, typer.Option(help="tracereel, or accelerate to record its device_map.")] = "tracereel",
    trust_remote_code: Trust = False,
    live: Live = False,
    output: TraceOutput = "run.jsonl",
) -> None:
    """Run a model that is too big for its GPU, and record the run."""
    if engine not in ("tracereel", "accelerate"):
        raise InputError(f"Unknown engine {engine!r}. Use tracereel or accelerate.")
    if engine == "accelerate" and (policy != "static" or prefetch or link):
        raise InputError("Accelerate has no --policy, --prefetch or --link. Leave them out, or use --engine tracereel.")
    with ExitStack() as stack:
        view = stack.enter_context(ExitStack())  # It ends after the recording, to show all of it.
        stack.enter_context(record(output))
        with importing("torch"):
            from simulator.models.skeleton import Skeleton, load_reference
            from simulator.offloading.arrangement import Options
            from simulator.offloading.loading import arrange, start
            from simulator.offloading.trial import Trial, require_identical

        options = Options.checked(gpu, cpu, policy, prefetch, link, device)
        skeleton = Skeleton.of(model, dtype, auto_class, trust_remote_code)
        if engine == "accelerate":  # It loads a model of its own, from which nothing is left out.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Left out ")
        arrangement = arrange(skeleton, options)
        trial, where = Trial.of(skeleton, prompt, tokens), options.device.torch_device
        announce(arrangement, by_accelerate=engine == "accelerate")
        if trial.sample.description != "text":
            say(f"Input: {trial.sample.description}")
            if prompt != _PROMPT:
                complain("warning", "--prompt is not used, since this model's sample input is not text.")
        view.enter_context(watching(output, live))
        with progress("Placing weights") as placed:
            if engine == "accelerate":
                from simulator.observers.short_way import dispatched_model

                running = stack.enter_context(dispatched_model(skeleton, arrangement))
            else:
                start(skeleton, arrangement, placed)
                running = skeleton.model
        outputs = _run("Running", trial, running, where, check)
    report_file(output)
    if check:
        with progress("Loading the whole model for the check"):
            # On the CPU, Accelerate computes on the weights where they lie in the file.
            reference = load_reference(skeleton, where, cloned=engine != "accelerate")
        what, noun = ("logits", "token") if trial.generates else ("outputs", "pass")
        require_identical(outputs, _run("Running in memory", trial, reference, where, check), f"{what} of {noun}")
        say(f"Check passed: the {what} of {counted(len(outputs), noun)} are bit-identical to from_pretrained.", "green")


def announce(arrangement: "Arrangement", by_accelerate: bool = False) -> None:
    options, plan, device = arrangement.options, arrangement.plan, arrangement.options.device
    name = device.description if device.emulated else f"{device.torch_device}, {device.description}"
    if by_accelerate and device.emulated:
        name = "the CPU, with the GPU budget as Accelerate's share of RAM"
    say(f"Device: {name} ({options.device_reason})")
    gpu, cpu = (
        format_bytes(size or 0) + " (chosen for you)" * (given is None)
        for size, given in ((plan.gpu_budget, options.gpu), (plan.cpu_budget, options.cpu))
    )
    say(f"Budgets for {format_bytes(arrangement.structure.demand().total)} of weights: GPU {gpu}, CPU {cpu}")
    if plan.room_ahead < plan.prefetch and not by_accelerate:
        complain(
            "warning",
            f"The plan has room to copy {plan.room_ahead} of the largest layers ahead, not {plan.prefetch}: more slots "
            "would not fit, or would add too many copies. Smaller layers are still copied ahead where they fit.",
        )


def _run(description: str, trial: "Trial", model: Any, device: Any, keep: bool) -> list[Any]:
    done = itertools.count(1)
    with progress(description) as made:
        return trial.run(model, device, lambda: made(next(done), trial.steps), keep)
