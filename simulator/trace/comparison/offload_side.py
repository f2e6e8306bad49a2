"""One of two compared offload runs: its averages, and what to call it."""

from dataclasses import dataclass
from functools import cached_property

from simulator.trace.events import Compute, Step
from simulator.trace.quantities import format_bytes
from simulator.trace.replay import Totals
from simulator.trace.summary import OffloadSummary, computes_during, is_emulated, run_conditions
from simulator.trace.trace import Run


@dataclass(frozen=True)
class Side:
    run: Run
    name: str
    summary: OffloadSummary
    without_first: bool = False  # its averages leave the first pass out

    @property
    def _totals(self) -> Totals:
        return self.summary.later if self.without_first else self.summary.totals

    def _per_pass(self, amount: int) -> float:
        return amount / (self.summary.steps - self.without_first)

    @property
    def times(self) -> dict[str, float]:
        """Nanoseconds of an average pass."""
        totals = self._totals
        return {
            name: self._per_pass(time)
            for name, time in (
                ("computing", totals.computing),
                ("waiting", totals.waiting),
                ("between layers", totals.between_layers),
            )
        }

    @property
    def time(self) -> float:
        return self._per_pass(self._totals.stepping)

    @property
    def loaded(self) -> float:
        return self._per_pass(self._totals.loaded)

    @property
    def copying(self) -> float:
        return self._per_pass(self._totals.copying)

    @property
    def hidden_copying(self) -> float:
        return self._per_pass(self._totals.hidden_copying)

    @property
    def loading(self) -> float:
        """The copies and the work around them, whether a layer waited for them or not."""
        return self.times["waiting"] + self.hidden_copying

    @property
    def rate(self) -> float:
        """Bytes brought in per second of loading."""
        return 1e9 * self.loaded / max(1, self.loading)

    @property
    def emulated(self) -> bool:
        return is_emulated(self.run)

    @property
    def copies_beside_compute(self) -> bool:
        """One CPU does both at once, which a real GPU's copy engine would spare it."""
        return self.emulated and bool(self.run.setting("prefetch", int) and self.loaded)

    @cached_property
    def paths(self) -> list[list[str]]:
        """The layers that each pass ran, in order."""
        computes = [compute for compute in self.run.select(Compute) if compute.phase == "forward"]
        return [[compute.module for compute in computes_during(step, computes)] for step in self.run.select(Step)]

    @cached_property
    def only_lends(self) -> set[str]:
        """Layers whose weights came for single operations, for lack of room. Their own turns are not recorded."""
        used = {compute.module for compute in self.run.select(Compute) if compute.phase == "use"}
        return used.difference(*self.paths)


def traits(run: Run) -> dict[str, str]:
    """What may set the run apart from another, most telling first."""
    capacities = {tier.kind: tier.capacity for tier in run.tiers.values()}
    prefetch, link = run.setting("prefetch", int), run.setting("link", int)
    return {
        "engine": "Accelerate" if run.engine == "accelerate" else run.engine,
        "policy": run.setting("policy", str) or "",
        "prefetch": "on demand" if not prefetch else "prefetch" + f" {prefetch}" * (prefetch > 1),
        # Before the budgets, whose defaults follow the dtype.
        "dtype": run.setting("dtype", str) or "",
        **{
            kind: f"{kind.upper()} {format_bytes(size)}" if (size := capacities.get(kind)) is not None else ""
            for kind in ("gpu", "cpu")
        },
        "link": f"link {format_bytes(link)}/s" if link else "unpaced",
        "device": next(iter(run_conditions(run)), ""),
    }
