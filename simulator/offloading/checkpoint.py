"""A safetensors checkpoint, single or sharded, read in place."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from simulator.errors import InputError
from simulator.trace.quantities import listed

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. `view` maps the file: nothing is read until it is used, and then into the page cache."""

    file: str
    view: torch.Tensor


@dataclass(frozen=True)
class Checkpoint:
    file_sizes: dict[str, int]
    tensors: dict[str, Stored]


def open_checkpoint(folder: Path) -> Checkpoint:
    names = _file_names(folder)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"The checkpoint in {folder} lacks {listed(missing)}, named in {_INDEX}. Download it again.")
    tensors: dict[str, Stored] = {}
    for name in names:
        try:
            with safe_open(folder / name, framework="pt") as file:
                tensors |= {key: Stored(name, file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {folder / name}: {error}. If it is damaged, download it again.") from None
    return Checkpoint({name: (folder / name).stat().st_size for name in names}, tensors)


def _file_names(folder: Path) -> list[str]:
    if (folder / _SINGLE).is_file():
        return [_SINGLE]
    if not (folder / _INDEX).is_file():
        raise InputError(f"{folder} has no {_SINGLE} or {_INDEX}. Save the model with `save_pretrained`.")
    try:
        return sorted({str(name) for name in json.loads((folder / _INDEX).read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / _INDEX} is not JSON with a 'weight_map'. Download it again.") from None
