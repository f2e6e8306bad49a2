"""`tracereel plan`."""

import json
import math
from itertools import groupby
from typing import TYPE_CHECKING, Any

from simulator.offloading.planner import reasons
from simulator.trace.quantities import format_at_least, format_bytes, printable
from tracereel.cli.offload import announce
from tracereel.cli.options import AsJson, AutoClass, Cpu, Device, Dtype, Gpu, Model, Policy, Prefetch, Trust
from tracereel.cli.reports.offload import abridged
from tracereel.cli.terminal import complain, importing, out, plain_table, say

if TYPE_CHECKING:
    from simulator.offloading.arrangement import Arrangement

_PASSES = 6


def plan(
    model: Model,
    gpu: Gpu = None,
    cpu: Cpu = None,
    dtype: Dtype = "auto",
    auto_class: AutoClass = None,
    policy: Policy = "static",
    prefetch: Prefetch = None,
    device: Device = "auto",
    trust_remote_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Show where each layer's weights would live, and what a pass would copy. Reads no weights."""
    with importing("torch"):
        from simulator.models.skeleton import Skeleton
        from simulator.offloading.arrangement import Options
        from simulator.offloading.loading import arrange
        from simulator.offloading.rehearsal import rehearse

    options = Options.checked(gpu, cpu, policy, prefetch, None, device)
    skeleton = Skeleton.of(model, dtype, auto_class, trust_remote_code, headers_only=True)
    arrangement = arrange(skeleton, options)
    figures = skeleton.settings | _figures(arrangement)
    rehearsal = rehearse(skeleton, arrangement, _PASSES)
    figures |= {"bytes_copied_per_pass": rehearsal.copied[-1], "bytes_copied_in_first_passes": rehearsal.copied}
    if rehearsal.doubt:
        complain("warning", rehearsal.doubt)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        say(f"{figures['model']} · {figures['dtype']} · policy {policy} · prefetch {options.prefetch}", "bold")
        announce(arrangement)
        _print(figures)


def _figures(arrangement: "Arrangement") -> dict[str, Any]:
    plan, demand = arrangement.plan, arrangement.structure.demand()
    parameters = [weight for unit in arrangement.structure.units for weight in unit.weights if weight.is_parameter]
    return {
        "policy": plan.policy,
        "prefetch": plan.prefetch,
        "model_bytes": demand.total,
        "parameters": sum(math.prod(weight.layout.shape) for weight in parameters),
        "trainable_parameters": sum(math.prod(weight.layout.shape) for weight in parameters if weight.requires_grad),
        "budgets": {"gpu": plan.gpu_budget, "cpu": plan.cpu_budget},
        "slots": {"gpu": plan.gpu_slot, "cpu": plan.cpu_slot},
        "smallest_gpu_budget": arrangement.smallest_budget,
        "units": [
            {"name": name, "bytes": demand.sizes[name], "tier": tier, "reason": reason}
            for name, (tier, reason) in reasons(demand, plan).items()
        ],
    }


def _print(figures: dict[str, Any]) -> None:
    table = plain_table()
    table.add_column("Unit", overflow="fold")
    table.add_column("Each", justify="right", no_wrap=True)
    table.add_column("Home", no_wrap=True)
    table.add_column("Why")
    everything = [unit["name"] for unit in figures["units"]]
    for (size, tier, reason), alike in groupby(figures["units"], key=lambda u: (u["bytes"], u["tier"], u["reason"])):
        table.add_row(
            printable(abridged([unit["name"] for unit in alike], everything)), format_bytes(size), tier, reason
        )
    out.print(table)
    slots, (first, *later) = figures["slots"], figures["bytes_copied_in_first_passes"]
    room = "slots" if figures["policy"] == "static" else "cache"
    say(
        f"Reserved    {format_bytes(slots['gpu'])} of {room} on the GPU, {format_bytes(slots['cpu'])} of "
        "staging in CPU RAM"
    )
    say(f"Parameters  {figures['parameters']:,}, of which {figures['trainable_parameters']:,} trainable")
    say(
        f"Smallest    {format_at_least(figures['smallest_gpu_budget'])} of GPU budget "
        f"({figures['smallest_gpu_budget']} bytes)"
    )
    if len(set(later)) > 1:
        copied = f"{', '.join(map(format_bytes, [first, *later]))} in the first {_PASSES} passes"
    else:
        copied = f"{format_bytes(later[0])} per pass ({later[0]} bytes)"
        copied += f"; {format_bytes(first)} in the first" * (first != later[0])
    say(f"Copied      {copied}")
    say("Budgets cover weights, not activations or the KV cache.", "dim")
