"""The layers, units and tiers of one run, as the lesson sees them."""

from collections.abc import Iterable

from scenes.storyboards.offload.naming import Layer, Subject, labelled, subject
from scenes.storyboards.offload.ordering import in_running_order
from scenes.storyboards.words import model_name
from simulator.errors import InputError
from simulator.trace.events import Compute, File, Step, Transfer
from simulator.trace.summary import brought_in_for_each_pass, computes_during, summarise_offload
from simulator.trace.trace import Run

_TITLES = {"gpu": "GPU", "cpu": "CPU RAM", "disk": "Disk"}
_PHRASES = {"gpu": "the GPU", "cpu": "CPU RAM", "disk": "disk"}
_INPUTS = {"text": "text", "image": "an image", "video": "a video", "audio": "sound"}
# A unit under this share of the average is drawn, but captions pass over it.
_MINOR = 0.2
_MOST_PASSED_OVER = 3


def units_of(computes: Iterable[Compute]) -> set[str]:
    return {unit for compute in computes for unit in compute.units}


class Cast:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.summary = summarise_offload(run)
        self.tiers = {tier.kind: tier for tier in self.summary.tiers}
        # The tiers are keyed by their row. The top one, "gpu", is whichever computes.
        self.on_cpu = "gpu" not in self.tiers and "cpu" in self.tiers
        if self.on_cpu:
            self.tiers["gpu"] = self.tiers.pop("cpu")
        self._rows = {tier.name: row for row, tier in self.tiers.items()}
        self.fast, self.on_fast = ("CPU RAM", "in CPU RAM") if self.on_cpu else ("the GPU", "on the GPU")
        if (
            "gpu" not in self.tiers
            or len(self.tiers) < len(run.tiers)
            or not run.modules
            or not self.summary.model_bytes
        ):
            raise InputError(
                f"Run {run.id} cannot be drawn: the offload lesson needs layers with weights, "
                "and at most one GPU, one CPU and one disk tier."
            )
        self.model = model_name(run)
        self.computes = run.select(Compute)
        self.steps = run.select(Step)
        self.placements = [transfer for transfer in run.select(Transfer) if transfer.reason == "place"]
        self.streams = [transfer for transfer in run.select(Transfer) if transfer.reason != "place"]
        room = self.tiers["gpu"].capacity
        self.fits = not self.streams if room is None else room >= self.summary.model_bytes
        self.policy = run.setting("policy", str) or "static"
        self.caches = self.policy in ("lru", "farthest") and bool(self.tiers["gpu"].slot_bytes)
        self.prefetches = any(transfer.reason == "prefetch" for transfer in self.streams)
        self.maps = self.summary.totals.mapped > self.summary.totals.copied
        self.copied, self.copies = ("mapped", "mappings") if self.maps else ("copied", "copies")
        self.files = [file for file in run.select(File) if any(file.units.values())]
        self.reads_text = bool(self.summary.tokens and self.summary.prompt)
        # An encoder that has a table of tokens reads the prompt, so the new text does not continue it.
        self.answers = any((m.part, m.role) == ("encoder", "embedding") for m in run.modules.values())
        self.layers = labelled(in_running_order(run))
        numbers = [layer.label for layer in self.layers if layer.number is not None]
        self.longest_number = max(numbers, key=len, default="")
        self.users: dict[str, list[Layer]] = {unit: [] for unit in run.units}
        for layer in self.layers:
            for unit in layer.units:
                self.users[unit].append(layer)
        self.homes = {unit: row for row, tier in self.tiers.items() for unit in tier.units}
        self.shared = [unit for unit, users in self.users.items() if len(users) > 1]
        self.shared_block = max(self.shared, key=self.size, default=None)  # the one that captions speak of
        self.has_room_ahead = self._has_room_ahead()
        self.first_pass_only = self._needed_only_at_first()
        self.never_needed = self._never_needed()
        self.brought_in = brought_in_for_each_pass(run, self.tiers["gpu"].name)
        self.bytes_needed = [counts.total() for counts in self.brought_in]
        self.passes_differ = bool(self.first_pass_only) or len(set(self.bytes_needed)) > 1
        self.encoder = self._encoder()
        has_tower = self.reads_text and self.encoder and not self.answers
        self.encoded = "its part of the input" if has_tower else "the input"
        self.input = "text" if self.reads_text and not has_tower else _INPUTS.get(run.setting("input", str) or "")
        self.start = max(event.t for event in (*run.units.values(), *run.tiers.values()))

    def kind(self, tier: str) -> str:
        return self._rows[tier]

    def title(self, row: str) -> str:
        return _TITLES[self.tiers[row].kind]

    def phrase(self, row: str) -> str:
        return _PHRASES[self.tiers[row].kind]

    def size(self, unit: str) -> int:
        return self.run.units[unit].bytes

    def number(self, unit: str) -> int | None:
        users = self.users[unit]
        return users[0].number if len(users) == 1 else None

    def labels(self, unit: str) -> list[str]:
        """What a unit's block may be called, longest first."""
        names = list(dict.fromkeys(layer.label for layer in self.users[unit]))
        if unit not in self.shared:
            return names
        return [f"{' + '.join(names)} (shared)", " + ".join(names), "shared"]

    def is_major(self, unit: str) -> bool:
        return self.size(unit) * len(self.run.units) >= _MINOR * self.summary.model_bytes

    def major(self, units: Iterable[str]) -> list[str]:
        units = list(dict.fromkeys(units))
        return [unit for unit in units if self.is_major(unit)] or units

    def layers_of(self, units: Iterable[str]) -> list[Layer]:
        names = {layer.name for unit in units for layer in self.users[unit]}
        return [layer for layer in self.layers if layer.name in names]

    def who(self, units: Iterable[str], every_one: bool = False) -> Subject:
        """The layers of these units. Slivers have no label in the tiers, so only those with a number are listed."""
        units = list(units)
        layers, large = self.layers_of(units), self.layers_of(self.major(units))
        spoken = [layer for layer in layers if layer.number is not None or layer in large]
        slivers = len(layers) - len(spoken)
        if every_one or slivers > _MOST_PASSED_OVER:
            return subject(spoken, small_ones=slivers)
        return subject(spoken, passed_over=slivers)

    def mostly_in(self, units: Iterable[str]) -> list[str]:
        """Without those that are a lesser part of some layer, as a head's bias is beside its table."""
        among = dict.fromkeys(units)
        return [u for u in among if all(max(layer.units, key=self.size) in among for layer in self.users[u])]

    def computes_in(self, step: Step) -> list[Compute]:
        return computes_during(step, self.computes)

    def major_computes_in(self, step: Step) -> list[Compute]:
        return [compute for compute in self.computes_in(step) if any(map(self.is_major, compute.units))]

    def _has_room_ahead(self) -> bool:
        """Whether prefetch has more than one slot. With one, it copies only beside layers that leave room in it."""
        streamed, slots = {transfer.unit for transfer in self.streams}, self.tiers["gpu"].slot_bytes
        largest = max(sum(map(self.size, streamed.intersection(layer.units))) for layer in self.layers)
        return self.prefetches and (self.caches or slots != largest)

    def _needed_only_at_first(self) -> set[str]:
        """Units that no later pass uses, as an encoder's."""
        if len(self.steps) < 2:
            return set()
        step = self.steps[0]
        later = (compute for compute in self.computes if compute.t >= step.end)
        return units_of(self.computes_in(step)) - units_of(later)

    def _never_needed(self) -> frozenset[str]:
        """Units that no layer used, as an image tower's if the input is only text. Slivers alone do not count."""
        unused = frozenset(self.run.units) - units_of(self.computes)
        return unused if self.steps and any(map(self.is_major, unused)) else frozenset()

    def _encoder(self) -> list[Layer]:
        """Its layers, if this run shows what sets them apart: they ran for the first token, and for no later one."""
        layers = [layer for layer in self.layers if layer.part == "encoder"]
        names = {layer.name for layer in layers}
        times = [compute.t for compute in self.computes if compute.module in names]
        ran_once = times and len(self.steps) > 1 and max(times) < self.steps[0].end
        return layers if ran_once and self.summary.tokens and len(layers) < len(self.layers) else []
