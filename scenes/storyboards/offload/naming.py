"""What the lesson calls a model's layers: on their cells, and in a sentence."""

import re
from collections import Counter
from dataclasses import dataclass
from string import ascii_uppercase

from simulator.trace.events import Module
from simulator.trace.quantities import counted, listed, number_ranges, printable

_ROLE_LABELS = {"embedding": "embed", "position": "pos", "norm": "norm", "head": "head"}
_SHORT_FORMS = {
    "attention": "attn",
    "convolution": "conv",
    "embedding": "embed",
    "normalization": "norm",
    "position": "pos",
    "prediction": "predict",
    "projection": "proj",
}
_MOST_NAMED_LAYERS = 8
_LONGEST_LABEL = 9
_LONGEST_SUBJECT = 48  # characters
_MOST_LISTED = 5


@dataclass(frozen=True)
class Layer:
    name: str
    label: str
    number: int | None
    units: list[str]
    part: str | None = None


@dataclass(frozen=True)
class Subject:
    """Some layers as the subject of a sentence."""

    text: str
    plural: bool
    layers: list[Layer]

    def __str__(self) -> str:
        return self.text

    def verb(self, one: str, many: str) -> str:
        return many if self.plural else one


def subject(layers: list[Layer], small_ones: int = 0, passed_over: int = 0) -> Subject:
    """Lists the layers, and mentions the `small_ones` without names.

    If that gets long, all are only counted. A count must be exact, so it includes those that a list has `passed_over`.
    """
    numbers = [layer.number for layer in layers if layer.number is not None]
    ranges = number_ranges(numbers)
    if ranges:
        ranges[0] = f"layer{'s' * (len(numbers) > 1)} {ranges[0]}"
    items = ranges + [f"“{layer.label}”" for layer in layers if layer.number is None]
    unnamed = ["a small one" if small_ones == 1 else "some small ones"] * bool(small_ones)
    text, count = listed(items + unnamed, _MOST_LISTED + 1), len(layers) + small_ones
    is_short = 0 < len(items) <= _MOST_LISTED and len(text) <= _LONGEST_SUBJECT
    if not is_short:
        count += passed_over
        text = counted(count, "layer")
        if len(ranges) > _MOST_LISTED and count > len(numbers):  # Their block counts the numbered ones alone.
            text = f"{len(numbers)} numbered layers and {counted(count - len(numbers), 'other')}"
    return Subject(text, count != 1, layers)


def labelled(modules: list[Module]) -> list[Layer]:
    """Blocks keep their own numbers where those are unique; the few other layers get short names, no two alike."""
    numbers = _numbers(modules)
    names = {module.name: _short_name(module) for module in modules if module.name not in numbers}
    bearers = Counter(names.values())
    letters = {name: iter(ascii_uppercase) for name, count in bearers.items() if count > 1}
    labels = {key: f"{name} {next(letters[name])}" if name in letters else name for key, name in names.items()}
    labels |= {key: str(number) for key, number in numbers.items()}
    return [Layer(m.name, labels[m.name], numbers.get(m.name), m.units, m.part) for m in modules]


def _numbers(modules: list[Module]) -> dict[str, int]:
    matches = {m.name: re.fullmatch(r"(?:.*\.)?(\d{1,4})", m.name) for m in modules if m.role != "head"}
    numbers = {name: int(match[1]) for name, match in matches.items() if match}
    if len(modules) - len(numbers) > _MOST_NAMED_LAYERS:
        ends = {
            module.name for module in (*modules[:2], modules[-1]) if module.role in ("embedding", "position", "head")
        }
        numbers = {module.name: 0 for module in modules if module.name not in ends}
    if len(set(numbers.values())) < len(numbers):
        return {name: index for index, name in enumerate(numbers)}
    return numbers


def _short_name(module: Module) -> str:
    """Its role, or else its own name, with common words shortened before it is cut."""
    if module.role in _ROLE_LABELS:
        return _ROLE_LABELS[module.role]
    name = module.name.rpartition(".")[2]
    words = [_SHORT_FORMS.get(word.removesuffix("s"), word) for word in name.split("_")]
    options = [name, "_".join(words), _SHORT_FORMS.get(name.rpartition("_")[2].removesuffix("s"), "")]
    return (
        printable(next((each for each in options if 0 < len(each) <= _LONGEST_LABEL), name), _LONGEST_LABEL) or "model"
    )
