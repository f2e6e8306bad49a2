"""`tracereel doctor`."""

import os
import platform
from collections.abc import Callable
from importlib import metadata

from simulator import __version__
from simulator.errors import RunError
from simulator.trace.quantities import format_bytes, listed
from tracereel.cli.terminal import importing, say
from tracereel.shadowing import require_own


def doctor() -> None:
    """Check what this machine can record and render."""
    say(
        f"tracereel {__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        "bold",
    )
    checks: dict[str, Callable[[], str]] = {
        "torch": _torch,
        "transformers": lambda: metadata.version("transformers"),
        "CUDA": _cuda,
        "CuPy": _cupy,
        "Manim": _manim,
        "Cairo": _cairo,
        "Fonts": _fonts,
    }
    broken = []
    for name, check in checks.items():
        try:
            say(f"{name:13}{check()}")
        except Exception as error:  # A broken installation can raise anything, and this is the place to say what.
            broken.append(name)
            say(f"{name:13}not usable: {error}", "red")
    cannot = ["record"] * bool({"torch", "transformers"} & {*broken}) + ["render"] * bool(
        {"Manim", "Cairo", "Fonts"} & {*broken}
    )
    if len(cannot) == 2:
        raise RunError(f"This machine can neither record nor render. Reinstall {listed(broken, 8)}.")
    say(f"This machine cannot {cannot[0]}; do that on another." if cannot else "Ready to record and render.")


def _torch() -> str:
    with importing("torch"):
        import torch
    return str(torch.__version__)


def _cuda() -> str:
    import torch

    from simulator.devices.choice import choose_gpus

    choice = choose_gpus("auto")
    if not choice.gpus:
        return f"none ({choice.reason}), so the GPU is emulated in RAM"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    described = "; ".join(
        f"cuda:{index} {card.name}, {format_bytes(card.total_memory)}" for index, card in enumerate(cards)
    )
    return f"{torch.version.cuda}: {described}" + (f" (CUDA_VISIBLE_DEVICES={mask})" if mask is not None else "")


def _cupy() -> str:
    import torch

    names = {(each.name or "").lower().replace("_", "-") for each in metadata.distributions()}
    return cupy_advice(torch.version.cuda, sorted(name for name in names if name.partition("-")[0] == "cupy"))


def cupy_advice(cuda: str | None, installed: list[str]) -> str:
    if cuda is None:
        return "not needed without CUDA" + (f" ({listed(installed)} installed)" if installed else "")
    major = cuda.partition(".")[0]
    wanted = f"cupy-cuda{major}x"
    if installed in ([wanted], ["cupy"]):
        return f"{installed[0]}, which suits torch's CUDA {cuda}"
    if not installed:
        return f"optional, for paged tables: pip install {wanted}"
    return (
        f"{listed(installed)} installed, but torch's CUDA {cuda} needs {wanted} alone. Uninstall all, then "
        "install that."
    )


def _manim() -> str:
    import manim

    return str(manim.__version__)


def _cairo() -> str:
    import cairo
    import manimpango

    return f"{cairo.cairo_version_string()}, with Pango {manimpango.pango_version()}"


def _fonts() -> str:
    require_own("scenes")
    from scenes.widgets.typesetting import outline

    if not all(len(outline("Ag", mono=mono).points) for mono in (False, True)):
        raise RunError("the packaged fonts draw nothing")
    return "Source Sans 3 and Source Code Pro, from their packages; other scripts use the system's fonts"
