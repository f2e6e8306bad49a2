"""Downloads a model from the Hub or a mirror of it, or finds it in the cache.

Files are fetched one by one, as `from_pretrained` does. `snapshot_download` needs a listing that some mirrors lack, and
without it fails, or returns a cached folder that may be incomplete.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from uuid import uuid4

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from simulator.errors import InputError

_CONFIG = "config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_CODE = ["*.py", "custom_generate/*"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_DOWNLOADS_AT_ONCE = 8
_WAYS_OUT = "Give a Hub name such as openai-community/gpt2, a local folder, or `toy`."


class _PatientBar(tqdm):
    """Shows only for a download that takes a while."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1.0})  # type: ignore[no-untyped-call]


def download(name: str, weights: bool, code: bool) -> Path:
    """The model's folder in the cache, with its small files, and its weights and code if asked."""
    try:
        listing = model_info(name)
    except HFValidationError:
        raise InputError(f"There is no folder {name!r}, and it is not a Hub name. {_WAYS_OUT}") from None
    except Exception as error:  # The Hub client lets its HTTP library's errors through.
        if folder := _cached(name, weights):
            return folder
        raise InputError(hub_problem(name, error)) from error
    files = [file.rfilename for file in listing.siblings or []]
    if _CONFIG not in files:
        raise InputError(f"{name} has no {_CONFIG} on the Hub, so it is not a transformers model.")
    try:
        small = _matching(files, _SMALL_FILES + _CODE * code)
        folder = _fetch(name, small, listing.sha)[small.index(_CONFIG)].parent
        # Weights come last, so that a download cut short does not pass for a cached model.
        if weights:
            _fetch(name, _weights_among(files, folder), listing.sha)
    except InputError:
        raise
    except Exception as error:
        raise InputError(hub_problem(name, error, listed=True)) from error
    _note_as_latest(folder)
    return folder


def named_weights(folder: Path) -> str | None:
    """The file of weights, or the index, that the config names in place of the usual one."""
    try:
        name = json.loads((folder / _CONFIG).read_bytes()).get("transformers_weights")
    except (OSError, ValueError, AttributeError):
        return None  # Reading the config says what is wrong with it.
    if name is None or (isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts):
        return name
    raise InputError(f"transformers_weights in {folder / _CONFIG} must name a file in that folder, not {name!r}.")


def hub_problem(name: str, error: Exception, listed: bool = False) -> str:
    answer = next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)
    if isinstance(answer, GatedRepoError):
        return f"The model {name} is gated. Accept its terms on the Hub, then run `hf auth login`."
    if answer is not None and answer.response.status_code in (401, 403, 404):
        if listed:
            return f"The Hub lists {name}, but does not serve {answer.response.url.path}. Try later, or use a folder."
        return f"Unknown model {name!r}: there is no such folder, and the Hub has none that you can read. {_WAYS_OUT}"
    if isinstance(error, OSError) and error.strerror:
        return f"Cannot store {name} in the Hub cache: {error.strerror}. Set HF_HOME to a writable folder with room."
    return f"The Hub cannot be reached, and {name} is not in its cache. Connect, or use a local folder or `toy`."


def _fetch(name: str, files: list[str], commit: str | None) -> list[Path]:
    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=commit, tqdm_class=_PatientBar))

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return list(pool.map(fetch, files))


def _note_as_latest(snapshot: Path) -> None:
    """Offline, the cache finds a model through `refs/main`, which a download by commit does not write."""
    latest = snapshot.parent.parent / "refs" / "main"
    with suppress(OSError):  # A cache may be read-only.
        if not latest.exists() or latest.read_text() != snapshot.name:
            latest.parent.mkdir(exist_ok=True)
            draft = latest.with_name(f"main.{uuid4().hex}")
            draft.write_text(snapshot.name)
            draft.replace(latest)


def _cached(name: str, weights: bool) -> Path | None:
    config = try_to_load_from_cache(name, _CONFIG)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    return folder if not weights or _weights_among(files, folder) else None


def _weights_among(files: list[str], folder: Path) -> list[str]:
    """In one format only."""
    if named := named_weights(folder):
        return _matching(files, [named.replace(".safetensors.index.json", "-*.safetensors")])
    return next((found for pattern in _WEIGHTS if (found := _matching(files, [pattern]))), [])


def _matching(files: list[str], patterns: list[str]) -> list[str]:
    """A `*` does not reach into folders."""
    return [f for f in files if any(fnmatchcase(f, each) and f.count("/") == each.count("/") for each in patterns)]
