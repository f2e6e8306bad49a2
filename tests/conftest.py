import os
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from tests.models import llama_config, save_model
from tests.recordings import RECORDINGS, ROOT

with suppress(ImportError):  # A GPU machine may have only pytest, and runs only the `gpu` tests.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """Gives the path of a named trace from `tests.recordings`."""
    folder = tmp_path_factory.mktemp("recordings")

    def path_of(name):
        path = folder / f"{name}.jsonl"
        if not path.exists():
            RECORDINGS[name](path)
        return path

    return path_of


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A small sharded checkpoint. Copy it before changing it."""
    return save_model(tmp_path_factory.mktemp("llama"), llama_config(layers=6), max_shard_size="300kB")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which spares importing torch each time."""
    from tracereel.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracereel", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return subprocess.CompletedProcess(arguments, exit.value.code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


@pytest.fixture
def python():
    """Runs Python in a process of its own, from the checkout."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900, **options)

    return run


@pytest.fixture
def manim_config(tmp_path):
    from manim import tempconfig

    with tempconfig({"media_dir": str(tmp_path / "media"), "pixel_width": 1920, "pixel_height": 1080}):
        yield


def pytest_configure(config):
    """The other tests compare with references on the CPU, so `auto` must not find a GPU for them."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` then imports no test file that needs Manim or a browser."""
    if config.option.markexpr == "gpu" and collection_path.name.startswith("test_"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None
