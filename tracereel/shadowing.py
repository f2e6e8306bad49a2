"""Finds out when a user's own `scenes.py` or `simulator.py` hides our package of that name."""

import sys
from importlib.util import find_spec
from pathlib import Path


def require_own(package: str) -> None:
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) or (None if module else find_spec(package))
    places = [spec.origin or next(iter(spec.submodule_search_locations or ()), "")] if spec else []
    found = Path(next(iter(places), None) or getattr(module, "__file__", None) or package).resolve()
    if found == (Path(__file__).parent.parent / package / "__init__.py").resolve():
        return
    message = (
        f"{found.parent if found.name == '__init__.py' else found} hides tracereel's own `{package}` package. "
        "Rename it, or use the `tracereel` command, which does not look in the current folder "
        "(unless PYTHONPATH names it)."
    )
    if package == "simulator":  # Our own errors live in it.
        raise ImportError(message)
    from simulator.errors import InputError

    raise InputError(message)
