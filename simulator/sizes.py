"""Memory sizes, read as people type them."""

import re
from dataclasses import dataclass
from fractions import Fraction

from simulator.errors import InputError

_LARGEST = 2**63 - 1  # what a trace can hold
_SIZE = re.compile(
    r"(?P<number>(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?)\s*"
    r"(?:(?P<percent>%)|(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?)"
)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of a total that is not known yet."""

    amount: Fraction
    relative: bool = False

    def of(self, total: int) -> int:
        return min(_LARGEST, int(self.amount * total if self.relative else self.amount))


def parse_size(size: str | float, name: str = "size") -> Size:
    """Letter case never matters: `2Gb` is bytes too, since nobody budgets memory in bits."""
    match = _SIZE.fullmatch(str(size).strip().lower().replace("_", ""))
    if match is None:
        raise InputError(
            f"Cannot read {name} {size!r}. Write it like 2GB, 1.5GiB, 512B, 2e9 or 40% (of the model's bytes)."
        )
    amount = Fraction(match["number"])
    if match["percent"]:
        return Size(amount / 100, relative=True)
    if match["prefix"]:
        amount *= (1024 if match["binary"] else 1000) ** ("kmgt".index(match["prefix"]) + 1)
    elif amount.denominator != 1:
        raise InputError(f"The {name} {size!r} is not a whole number of bytes. Add a unit, as in 0.5GB or 50%.")
    return Size(amount)


def parse_rate(rate: str | float) -> int:
    """Bytes a second, from `2GB/s` or `2GB`."""
    try:
        size = parse_size(re.sub(r"\s*/\s*s(ec)?\s*$", "", str(rate), flags=re.IGNORECASE))
    except InputError:
        size = None
    if size is None or size.relative or size.of(0) < 1000:
        raise InputError(f"Cannot use the link speed {rate!r}. Write it like 2GB/s or 500MB/s, and from 1kB/s.")
    return size.of(0)
