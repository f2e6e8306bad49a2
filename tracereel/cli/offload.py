"""`tracereel offload`."""

import itertools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.errors import InputError
from simulator.ranks.recording import record
from simulator.trace.quantities import counted, format_bytes
from tracereel.cli.inspect import report_file
from tracereel.cli.options import TraceOutput
from tracereel.cli.terminal import importing, progress, say

if TYPE_CHECKING:
    from simulator.offloading.generation import Generation

_SIZES = "such as 256MB, 1.5GiB or 40%"


def offload(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name, a local folder, or toy.")],
    gpu: Annotated[
        str | None, typer.Option(metavar="SIZE", help=f"GPU room for weights, {_SIZES}.", show_default="about 50%")
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(metavar="SIZE", help="CPU RAM for weights; 0 for none.", show_default="about 25%")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16, bfloat16, float64, or the checkpoint's.")] = "auto",
    policy: Annotated[str, typer.Option(help="Where weights live. static: each keeps one home.")] = "static",
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "The weights of a large model",
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to generate, at most.")] = 12,
    check: Annotated[bool, typer.Option("--check", help="Compare the logits with the whole model in RAM.")] = False,
    device: Annotated[str, typer.Option(help="auto or cpu. Both emulate the GPU in RAM.")] = "auto",
    output: TraceOutput = "run.jsonl",
) -> None:
    """Generate text with a model that is too big for its GPU, and record the run."""
    if device not in ("auto", "cpu"):
        raise InputError(f"Cannot run on {device!r}: this version emulates the GPU in RAM. Use --device cpu or auto.")
    with record(output):
        with importing("torch"):
            from simulator.offloading.generation import Generation, load_reference, require_identical
            from simulator.offloading.loading import prepare

        prepared = prepare(model, gpu=gpu, cpu=cpu, dtype=dtype, policy=policy)
        generation = Generation.checked(prepared, prompt, tokens)
        plan = prepared.plan
        say(
            f"Budgets for {format_bytes(prepared.structure.demand().total)} of weights: "
            f"GPU {_budget(plan.gpu_budget, gpu)}, CPU {_budget(plan.cpu_budget, cpu)}"
        )
        with progress("Placing weights") as placed:
            prepared.start(placed)
        logits = _generate("Generating", generation, prepared.model, check)
    report_file(output)
    if check:
        with progress("Loading the whole model for the check"):
            reference = load_reference(prepared)
        require_identical(logits, _generate("Generating in memory", generation, reference, check))
        say(
            f"Check passed: the logits of {counted(len(logits), 'token')} are bit-identical to from_pretrained.",
            "green",
        )


def _budget(size: int, given: str | None) -> str:
    return format_bytes(size) + (" (chosen for you)" if given is None else "")


def _generate(description: str, generation: "Generation", model: Any, keep_logits: bool) -> tuple[Any, ...]:
    done = itertools.count(1)
    with progress(description) as made:
        return generation.run(model, lambda: made(next(done), generation.tokens), keep_logits)
