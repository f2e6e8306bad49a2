"""A checkpoint, single or sharded, safetensors or `.bin`, read in place."""

import copy
import json
import os
import pickle
import warnings
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from simulator.errors import InputError, RunError
from simulator.trace.quantities import listed

# As transformers and diffusers save them, in the order in which they look for them.
_USUAL_NAMES = [
    name + ending
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for ending in ("", ".index.json")
]


class Part(NamedTuple):
    file: str
    # Maps the file: nothing is read until it is used, and then into the page cache.
    view: torch.Tensor
    place: tuple[slice, ...] = ()  # where it lies in the whole tensor


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor on disk. It has several parts if the model fuses what the checkpoint holds apart."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @classmethod
    def whole(cls, file: str, view: torch.Tensor) -> "Stored":
        return cls(tuple(view.shape), (Part(file, view),))

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].view.dtype

    def problem(self, name: str, wanted: torch.Tensor) -> str | None:
        for part in self.parts:
            refuse_quantised(name, part.view.dtype, wanted)
        return (
            None
            if self.shape == tuple(wanted.shape)
            else f"{name} has shape {list(self.shape)}, not {list(wanted.shape)}"
        )


def is_quantised(stored: torch.dtype, wanted: torch.Tensor) -> bool:
    return stored.itemsize == 1 and stored != torch.bool and wanted.is_floating_point() and wanted.itemsize > 1


def refuse_quantised(name: str, stored: torch.dtype, wanted: torch.Tensor) -> None:
    if is_quantised(stored, wanted):
        kind = str(stored).removeprefix("torch.")
        raise InputError(
            f"{name} is stored as {kind}: tracereel cannot run a quantised checkpoint. Use the unquantised one."
        )


class WeightsFile:
    def __init__(self, size: int, mapped: Path | None = None) -> None:
        """`mapped` is left out where nobody can write to what the views read."""
        self.size, self._path = size, mapped
        if mapped is not None:
            # A descriptor follows the file as its mapping does, when it is renamed, deleted or replaced.
            self._descriptor = os.open(mapped, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._modified = os.fstat(self._descriptor).st_mtime_ns

    def require_unchanged(self) -> None:
        if self._path is None:
            return
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._modified):
            raise RunError(
                f"{self._path} has changed since the model was loaded, and weights are read from it in place. "
                "Load the model again, and save new checkpoints under another name."
            )


@dataclass(frozen=True)
class Checkpoint:
    files: dict[str, WeightsFile]
    tensors: dict[str, Stored]
    extra_state: dict[str, Any] = field(default_factory=dict)  # from `get_extra_state`, and other plain values
    dtype_name: str | None = None  # as an index of shards may give it
    module_versions: Any = None  # the `_metadata` of a pickled state dict, which loading code may go by


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is a file of weights, an index of shards, or a folder with one of those under its usual name."""
    if path.is_dir():
        path = _usual_file(path)
    elif not path.is_file():
        raise InputError(
            f"There is no checkpoint at {path}. Give a .safetensors or .bin file, its index, or its folder."
        )
    folder = path.parent
    names, dtype_name = _read_index(path) if path.suffix == ".json" else ([path.name], None)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(
            f"The checkpoint in {folder} lacks {listed(missing)}, named in {path.name}. Download it again."
        )
    tensors: dict[str, Stored] = {}
    files: dict[str, WeightsFile] = {}
    extra: dict[str, Any] = {}
    module_versions = None
    for name in names:
        file, is_safetensors = folder / name, name.endswith(".safetensors")
        try:
            mappable = is_safetensors or zipfile.is_zipfile(file)
            files[name] = WeightsFile(file.stat().st_size, file if mappable else None)
            content, module_versions = (_safetensors(file), None) if is_safetensors else _pickled(file, mappable)
            extra |= {key: content.pop(key) for key in list(content) if _is_extra(key, content[key])}
            tensors |= {key: Stored.whole(name, view) for key, view in content.items()}
        except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
            raise InputError(f"Cannot read {file}: {error}. If it is damaged, download it again.") from None
    return Checkpoint(files, tensors, extra, dtype_name, module_versions)


def _usual_file(folder: Path) -> Path:
    if found := next((folder / name for name in _USUAL_NAMES if (folder / name).is_file()), None):
        return found
    others = sorted(file.name for file in folder.glob("*") if file.suffix in (".safetensors", ".bin", ".pt", ".pth"))
    advice = "Save it with `save_pretrained`."
    if others:
        advice = (
            f"It holds {listed(others)}. Rename the model's own file or index, or in Python, give it as checkpoint=."
        )
    raise InputError(f"{folder} has no model.safetensors or pytorch_model.bin, and no index of either. {advice}")


def restore_extra_state(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    for prefix, module in model.named_modules():
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            if (key := f"{prefix}._extra_state".lstrip(".")) not in checkpoint.extra_state:
                require_extra_state([key])
            module.set_extra_state(copy.deepcopy(checkpoint.extra_state[key]))  # Its tensors map the file.


def require_extra_state(missing_keys: Iterable[str]) -> None:
    if key := next((key for key in missing_keys if key.endswith("_extra_state")), None):
        raise InputError(f"The checkpoint lacks {key}. Save the model's whole state_dict() with torch.save.")


def absent_counters(model: torch.nn.Module, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Checkpoints from before torch 0.4.1 lack BatchNorm's count of batches, which torch's own loader starts at 0."""
    return {
        name: Stored.whole("", torch.zeros((), dtype=torch.long))
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.modules.batchnorm._NormBase)
        and (name := f"{prefix}.num_batches_tracked".lstrip(".")) not in stored
        and f"{prefix}.running_mean".lstrip(".") in stored
    }


def _is_extra(key: str, value: object) -> bool:
    return key.endswith("_extra_state") or not isinstance(value, torch.Tensor)


def _read_index(index: Path) -> tuple[list[str], str | None]:
    """The shards, and the dtype if it gives one."""
    try:
        content = json.loads(index.read_bytes())
        shards = sorted({str(name) for name in content["weight_map"].values()})
        return shards, (content.get("metadata") or {}).get("dtype")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is not JSON with a 'weight_map'. Download it again.") from None


def _safetensors(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, framework="pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def _pickled(path: Path, mappable: bool) -> tuple[dict[str, torch.Tensor], Any]:
    try:
        content: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and loading that could run code. Save only the state dict."
        ) from None
    if not mappable:
        warnings.warn(
            f"{path.name} is in torch's oldest format, and was read whole into RAM. Save it anew.", stacklevel=1
        )
    tensors = (
        {key: v for key, v in content.items() if isinstance(v, torch.Tensor)} if isinstance(content, Mapping) else {}
    )
    if not tensors:
        raise InputError(f"{path} is not a state dict: it maps no names to tensors. Save `model.state_dict()` alone.")
    if odd := next(
        (key for key, tensor in tensors.items() if tensor.is_quantized or tensor.layout != torch.strided), None
    ):
        raise InputError(f"{odd} in {path} is quantised or sparse, which tracereel cannot run. Use plain tensors.")
    extra = {key: value for key, value in content.items() if isinstance(key, str) and _is_extra(key, value)}
    return {key: tensor.detach() for key, tensor in tensors.items()} | extra, getattr(content, "_metadata", None)
