"""From the name that a user gives to a folder that holds the model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import get_safetensors_metadata, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, NotASafetensorsRepoError
from huggingface_hub.utils.tqdm import tqdm

from simulator.errors import InputError
from simulator.paths import PathLike, expanded

if TYPE_CHECKING:
    from simulator.models.checkpoint import Checkpoint

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_WAYS_OUT = "Give a Hub name such as openai-community/gpt2, a local folder, or `toy`."


@dataclass(frozen=True)
class Source:
    name: str  # fit for a trace: never a path
    folder: Path
    random_weights: bool = False
    trusted: bool = False  # to run the code that comes with it
    on_hub: bool = False


class _PatientBar(tqdm):
    """Shows only for a download that takes a while, and so not for a model that is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1.0})  # type: ignore[no-untyped-call]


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
    try:
        for wanted in [[pattern] for pattern in _WEIGHTS] if weights else [[]]:
            patterns = _SMALL_FILES + wanted + ["*.py"] * trusted
            folder = Path(
                snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_PatientBar)
            )
            if any(path for pattern in wanted for path in folder.glob(pattern)):
                break
        return Source(name, folder, trusted=trusted, on_hub=True)
    except HFValidationError:
        raise InputError(f"There is no folder {name!r}, and it is not a Hub name. {_WAYS_OUT}") from None
    except Exception as error:  # The Hub client lets its HTTP library's errors through.
        raise InputError(_hub_problem(name, error)) from error


def name_of(model: PathLike) -> str:
    """Fit for a trace: never a path. In the Hub's cache, a model's own folder is named by a hash."""
    if not os.path.isabs(model) and not os.path.isdir(model):  # noqa: PTH112, PTH117
        return os.fspath(model)
    folder = Path(model).resolve()
    if folder.parent.name == "snapshots" and (repository := folder.parent.parent.name).startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return folder.name


def read_headers(source: Source) -> "Checkpoint":
    """For a model that is not downloaded, the shapes alone, on the meta device."""
    import torch
    from safetensors.torch import _getdtype

    from simulator.models.checkpoint import Checkpoint, Stored, WeightsFile, open_checkpoint

    try:
        return open_checkpoint(source.folder)
    except InputError:
        if not source.on_hub:
            raise
    try:
        files = get_safetensors_metadata(source.name).files_metadata
    except NotASafetensorsRepoError:
        raise InputError(
            f"{source.name} has no safetensors headers to plan from. Download it, and give its folder."
        ) from None
    except Exception as error:
        raise InputError(_hub_problem(source.name, error)) from error
    tensors = {
        key: Stored.whole(name, torch.empty(info.shape, dtype=_getdtype(info.dtype), device="meta"))
        for name, file in files.items()
        for key, info in file.tensors.items()
    }
    sizes = {name: max(info.data_offsets[1] for info in file.tensors.values()) for name, file in files.items()}
    return Checkpoint({name: WeightsFile(size) for name, size in sizes.items()}, tensors)


def _hub_problem(name: str, error: Exception) -> str:
    answer = next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)
    if isinstance(answer, GatedRepoError):
        return f"The model {name} is gated. Accept its terms on the Hub, then run `hf auth login`."
    if answer is not None and answer.response.status_code in (401, 403, 404):
        return f"Unknown model {name!r}: there is no such folder, and the Hub has none that you can read. {_WAYS_OUT}"
    if isinstance(error, OSError) and error.strerror:
        return f"Cannot store {name} in the Hub cache: {error.strerror}. Set HF_HOME to a writable folder with room."
    return f"The Hub cannot be reached, and {name} is not in its cache. Connect, or use a local folder or `toy`."
