"""Two offload runs side by side: how they differ, by how much, and why."""

from dataclasses import replace
from functools import cached_property
from statistics import fmean

from simulator.errors import InputError
from simulator.trace.comparison.offload_side import Side, traits
from simulator.trace.comparison.sides import side_names
from simulator.trace.events import Step
from simulator.trace.quantities import counted, format_bytes, format_share, format_time, printable
from simulator.trace.summary import summarise_offload
from simulator.trace.trace import Run

# Closer than this, the difference could well be noise: each side is a single run.
_NOISE = 0.05
# A lead is steady if it shows in this share of the later passes. Too few of them can show nothing.
_STEADY, _FEWEST_PASSES = 0.75, 3
_CROWDED = "Emulated copies share the CPU and its memory."
_SAVES = {
    "computing": "spends {} less on computing",
    "waiting": "waits {} less",
    "between layers": "spends {} less between layers",
}


class Comparison:
    def __init__(self, first: Run, second: Run) -> None:
        summaries = summarise_offload(first), summarise_offload(second)
        if not all(summary.steps for summary in summaries):
            raise InputError("These runs cannot be compared: one has no complete pass. Record it again.")
        sizes = sorted(summary.model_bytes for summary in summaries)
        # Engines count tied weights and padding a little differently, so a model is known by its name or its size.
        names = [str(run.settings.get("model", "")).rpartition("/")[2] for run in (first, second)]
        if not sizes[0] or (names[0] != names[1] and sizes[1] > 1.001 * sizes[0]):
            found = " and ".join(
                f"{printable(n, 40)} ({format_bytes(s.model_bytes)})" for n, s in zip(names, summaries, strict=True)
            )
            raise InputError(f"These runs cannot be compared: they are of different models, {found}.")
        self.sides = [
            Side(*side)
            for side in zip((first, second), side_names([traits(first), traits(second)]), summaries, strict=True)
        ]
        self.faster, self.slower = sorted(self.sides, key=lambda side: side.time)
        self.noun = "token" if all(summary.step_noun == "token" for summary in summaries) else "pass"

    @property
    def is_a_tie(self) -> bool:
        return self.slower.time <= (1 + _NOISE) * self.faster.time

    @property
    def result(self) -> str:
        times = f"{format_time(self.faster.time)} against {format_time(self.slower.time)} per {self.noun}"
        if self.is_a_tie:
            return f"They are about as fast: {times}."
        doubt = f" That lead comes from the first {self.noun} alone." * self.won_at_the_start
        return f"“{self.faster.name}” is {self.slower.time / max(1, self.faster.time):.2f}× as fast: {times}.{doubt}"

    @property
    def cause(self) -> str:
        if self.is_a_tie:
            return f"So small a gap may be noise. They bring in {self._amounts(self.faster, self.slower)}."
        return self._explanation(self.faster, self.slower)[1]

    @property
    def answer(self) -> str:
        """Who wins, and why in a few words. A slow first pass is mostly warm-up, which is no reason."""
        (faster, slower), when = self._deciding, "here"
        if self.is_a_tie and not self.winner:
            return " ".join(filter(None, [self.unsteady_lead, "So neither way is clearly faster here."]))
        if self.unfairness:
            return f"So “{faster.name}” is faster here, but it is no fair race: {self.unfairness}."
        if self.won_at_the_start:
            return (
                f"So “{faster.name}” is faster here only because of the first {self.noun}. "
                "A longer run may end differently."
            )
        if self.unsteady_lead:
            return self.unsteady_lead
        if self.first_pass_remark:
            when = f"after the first {self.noun}{'' if self.is_a_tie else ' too'}"
        saved, reason = format_time(slower.time - faster.time), self._explanation(faster, slower)[0]
        return f"So “{faster.name}” is faster {when}, by {saved} per {self.noun}: {reason}."

    @property
    def winner(self) -> Side | None:
        """None if there is doubt. Where the averages tie, the later passes may decide."""
        if self.unfairness or self.won_at_the_start or self.unsteady_lead:
            return None
        if not self.is_a_tie:
            return self.faster
        return self._by_later_time[0] if self._later_passes_break_the_tie else None

    @property
    def _later_passes_break_the_tie(self) -> bool:
        return self.is_a_tie and bool(self.first_pass_remark) and _later_ratio(*self._by_later_time) > 1 + _NOISE

    @property
    def _deciding(self) -> list[Side]:
        """The faster side and the slower, with the averages that the last word goes by."""
        if self.winner and self.first_pass_remark:
            return [replace(side, without_first=True) for side in self._by_later_time]
        return [self.faster, self.slower]

    @property
    def _by_later_time(self) -> list[Side]:
        return sorted(self.sides, key=lambda side: side.summary.later_time)

    def _explanation(self, faster: Side, slower: Side) -> tuple[str, str]:
        saved = _savings(faster, slower)
        where = _largest(saved)
        less = format_time(saved[where])
        second = max(saved.keys() - {where}, key=lambda part: (saved[part], part))
        also = f" It also {_SAVES[second].format(format_time(saved[second]))}." * (saved[second] > 0.2 * saved[where])
        if where == "between layers":
            why = ", on work that is neither compute nor loading" * (not also)
            return "it does less between layers", f"It {_SAVES[where].format(less)}{why}.{also}"
        if where == "computing":
            why = ": the other reads its mapped files as it computes" * bool(slower.summary.totals.mapped)
            here = " on this CPU" * (faster.emulated and slower.emulated)
            return f"its layers finish sooner{here}", f"It {_SAVES[where].format(less)}{why}.{also}"
        reason, evidence = self._why_it_waits_less(faster, slower)
        waits = " against ".join(format_time(side.times["waiting"]) for side in (faster, slower))
        return reason, f"It waits less, {waits}, because {evidence}."

    def _why_it_waits_less(self, faster: Side, slower: Side) -> tuple[str, str]:
        """The waiting saved is the sum of three parts. The largest is the reason."""
        by_overlap = faster.hidden_copying - slower.hidden_copying
        by_bytes = slower.loading * (slower.loaded - faster.loaded) / max(1, slower.loaded)
        by_rate = slower.loading - faster.loading - by_bytes
        if by_overlap > max(by_bytes, by_rate):
            share = format_share(faster.hidden_copying / faster.copying)
            return "it copies while it computes", f"{share} of its copying overlaps other work"
        if by_bytes >= by_rate:
            reason, figures = "it brings in fewer bytes", self._amounts(faster, slower)
        else:
            reason = "it loads the weights faster"
            figures = " against ".join(f"{format_bytes(side.rate)}/s" for side in (faster, slower))
        return reason, f"{reason}: {figures}"

    def _amounts(self, faster: Side, slower: Side) -> str:
        return f"{format_bytes(faster.loaded)} against {format_bytes(slower.loaded)} per {self.noun}"

    @property
    def remarks(self) -> list[str]:
        return list(filter(None, [*self.remarks_on_averages, *self.remarks_on_later_passes, self.unsteady_lead]))

    @property
    def remarks_on_averages(self) -> list[str]:
        return list(filter(None, [self.price, None if self.first_pass_remark else self.stand_in_effect, self.caveat]))

    @property
    def remarks_on_later_passes(self) -> list[str]:
        return list(filter(None, [self.first_pass_remark, self.stand_in_effect])) if self.first_pass_remark else []

    @property
    def price(self) -> str | None:
        """What the faster run gives up for its lead."""
        lost = {part: time for part, time in _savings(self.slower, self.faster).items() if part != "between layers"}
        part = _largest(lost)
        if self.is_a_tie or lost[part] < 0.15 * (self.slower.time - self.faster.time):
            return None
        if part == "waiting":
            return f"But it waits {format_time(lost[part])} longer for weights."
        return f"But it computes {format_time(lost[part])} longer.{f' {_CROWDED}' * self.faster.copies_beside_compute}"

    @property
    def stand_in_effect(self) -> str | None:
        """A lead in computing is one on this CPU, and says little of a GPU. One won by warm-up has its cause."""
        faster, slower = self._deciding
        no_lead = self.won_at_the_start or (self.is_a_tie and not self.winner)
        if no_lead or _largest(_savings(faster, slower)) != "computing":
            return None
        if slower.copies_beside_compute and not faster.copies_beside_compute:
            return f"{_CROWDED} On a real GPU, “{slower.name}” may do better."
        if faster.emulated and slower.emulated:
            return "The layers compute on the CPU here. On a real GPU, this may turn out differently."
        return None

    @property
    def caveat(self) -> str | None:
        first, second = (side.summary for side in self.sides)
        if self.paths_differ:
            one, other = (f"{round(fmean(map(len, paths)), 1):g}" for paths in self._paths)
            counts = f": {one} against {other} per {self.noun}" * (one != other)
            return f"The two runs go through different layers{counts}. That also affects their times."
        if (first.prompt, first.steps) != (second.prompt, second.steps):
            return f"The runs differ in input or length, which also affects the time per {self.noun}."
        return None

    @cached_property
    def first_pass_remark(self) -> str | None:
        slow = any(side.summary.starts_slowly for side in self.sides)
        if any(side.summary.steps < 2 for side in self.sides) or not (slow or self._later_passes_disagree):
            return None
        sides = self._by_later_time if self.is_a_tie else [self.faster, self.slower]
        times = " and ".join(f"{format_time(side.summary.later_time)} for “{side.name}”" for side in sides)
        ratio = _later_ratio(*sides)
        lead = f", {ratio:.2f}× as long" * (ratio > 1 + _NOISE)
        return f"{'A slow' if slow else 'The'} first {self.noun} sways the averages. Later ones took {times}{lead}."

    @property
    def _later_passes_disagree(self) -> bool:
        """A first pass can also be quick, as from a cache that was filled in advance."""
        if self.is_a_tie:
            return _later_ratio(*self._by_later_time) > 1 + 2 * _NOISE
        lead, later_lead = self.slower.time / max(1, self.faster.time) - 1, _later_ratio(self.faster, self.slower) - 1
        return later_lead <= min(_NOISE, lead / 2)

    @property
    def won_at_the_start(self) -> bool:
        """The faster run owes its lead to the first pass: after that, it is not clearly faster."""
        holds = _later_ratio(self.faster, self.slower) > 1 + _NOISE
        return not self.is_a_tie and bool(self.first_pass_remark) and not holds

    @property
    def unfairness(self) -> str | None:
        """A difference in the work done that leaves the averages saying nothing of the two ways."""
        if self.paths_differ:
            return "the two ran different layers"
        if sum(side.summary.steps == 1 for side in self.sides) == 1:
            return f"one run has only its first {self.noun}, which also warms up"
        return None

    @property
    def paths_differ(self) -> bool:
        """Some pass ran other layers than its twin. Runs that cut the model into other layers cannot show that."""
        first, second = self.sides
        twins = zip(*self._paths, strict=False)
        return first.run.modules.keys() == second.run.modules.keys() and any(one != other for one, other in twins)

    @cached_property
    def _paths(self) -> list[list[list[str]]]:
        """Each side's, without the layers whose turns only one of them records."""
        unseen = self.sides[0].only_lends | self.sides[1].only_lends
        return [[[layer for layer in path if layer not in unseen] for path in side.paths] for side in self.sides]

    @property
    def unsteady_lead(self) -> str | None:
        """A few slow passes can decide an average."""
        faster, slower = self._by_later_time if self.is_a_tie else (self.faster, self.slower)
        twins = list(zip(faster.run.select(Step), slower.run.select(Step), strict=False))[1:]
        won = sum(quick.dur < slow.dur for quick, slow in twins)
        if len(twins) < _FEWEST_PASSES or won >= _STEADY * len(twins):
            return None
        some = f"{f'only {won:,}' if won else 'none'} of {counted(len(twins), f'later {self.noun}')}"
        if self.is_a_tie:
            return f"But “{faster.name}” is the faster in {some}." if self._later_passes_break_the_tie else None
        return f"“{faster.name}” is faster on average, but in {some}. Another recording may end differently."


def _later_ratio(side: Side, other: Side) -> float:
    return other.summary.later_time / max(1, side.summary.later_time)


def _savings(side: Side, other: Side) -> dict[str, float]:
    """How much less time `side` spends on each part of a pass."""
    return {part: other.times[part] - time for part, time in side.times.items()}


def _largest(times: dict[str, float]) -> str:
    return max(times, key=times.__getitem__)
