"""From the name that a user gives to a folder that holds the model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import get_safetensors_metadata
from huggingface_hub.errors import NotASafetensorsRepoError

from simulator.errors import InputError
from simulator.models.hub import download, hub_problem, named_weights
from simulator.paths import PathLike, expanded

if TYPE_CHECKING:
    from simulator.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Source:
    name: str  # fit for a trace: never a path
    folder: Path
    random_weights: bool = False
    trusted: bool = False  # to run the code that comes with it
    on_hub: bool = False


def locate(model: PathLike, trusted: bool = False, weights: bool = True) -> Source:
    """`toy`, else a local folder, else a Hub name, which is downloaded unless it is cached."""
    if model == "toy":
        from simulator.models.toy import toy_folder  # imports torch, which a download does not need

        return Source("toy", toy_folder(), random_weights=True)
    path = expanded(model)
    if model and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return Source(name_of(path), path.absolute(), trusted=trusted)
    if os.path.lexists(path) and model:
        raise InputError(f"{model} is not a folder. Give the folder that holds config.json and the weights.")
    name = os.fspath(model)
    return Source(name, download(name, weights, code=trusted), trusted=trusted, on_hub=True)


def name_of(model: PathLike) -> str:
    """Fit for a trace: never a path. In the Hub's cache, a model's own folder is named by a hash."""
    if not os.path.isabs(model) and not os.path.isdir(model):  # noqa: PTH112, PTH117
        return os.fspath(model)
    folder = Path(model).resolve()
    if folder.parent.name == "snapshots" and (repository := folder.parent.parent.name).startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return folder.name


def weights_path(source: Source) -> Path:
    """The file that the config names, or else the folder."""
    name = named_weights(source.folder)
    if name and not (source.folder / name).is_file():
        raise InputError(f"{source.folder} lacks {name}, which transformers_weights in its config.json names.")
    return source.folder / (name or "")


def read_headers(source: Source) -> "Checkpoint":
    """For a model that is not downloaded, the shapes alone, on the meta device."""
    import torch
    from safetensors.torch import _getdtype

    from simulator.models.checkpoint import Checkpoint, Stored, WeightsFile, open_checkpoint

    try:
        return open_checkpoint(weights_path(source))
    except InputError:
        if not source.on_hub:
            raise
    no_headers = InputError(f"{source.name} has no safetensors headers to plan from. Download it, and give its folder.")
    if named_weights(source.folder) not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise no_headers  # The Hub gives those of the usual files only.
    try:
        headers = get_safetensors_metadata(source.name)
    except NotASafetensorsRepoError:
        raise no_headers from None
    except Exception as error:
        raise InputError(hub_problem(source.name, error)) from error
    files, dtype_name = headers.files_metadata, (headers.metadata or {}).get("dtype")
    tensors = {
        key: Stored.whole(name, torch.empty(info.shape, dtype=_getdtype(info.dtype), device="meta"))
        for name, file in files.items()
        for key, info in file.tensors.items()
    }
    sizes = {name: max(info.data_offsets[1] for info in file.tensors.values()) for name, file in files.items()}
    return Checkpoint({name: WeightsFile(size) for name, size in sizes.items()}, tensors, dtype_name=dtype_name)
