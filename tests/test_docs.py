"""The docs' examples run, and their lists are complete."""

import os
import re
import socket
import subprocess
import sys

import pytest

import tracereel
from tests.models import GPT2, hub_folder
from tests.recordings import ROOT
from tracereel.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(note, language, code, id=f"{page.stem}-{language}-{index}")
    for page in PAGES
    for index, (note, language, code) in enumerate(
        re.findall(r"(?:<!-- (.*) -->\n)?```(bash|python)\n((?:.*\n)*?)```", page.read_text())
    )
    # The two scripts have tests of their own.
    if not note.startswith("not run") and not code.startswith("./")
]


@pytest.mark.slow
@pytest.mark.parametrize(("note", "language", "code"), EXAMPLES)
def test_an_example_runs(tmp_path, note, language, code):
    if GPT2 in code:
        hub_folder(GPT2)
    (tmp_path / "example").write_text(code)
    runner = ["bash", "-e"] if language == "bash" else [sys.executable]
    if note == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            runner = [
                "torchrun",
                "--nproc-per-node=2",
                "--master-addr=127.0.0.1",
                f"--master-port={probe.getsockname()[1]}",
            ]
    environment = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([*runner, "example"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_reference_names_every_command_and_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [command.callback.__name__ for command in app.registered_commands] + tracereel.__all__
    assert [name for name in names if f"`{name}" not in reference] == ["__version__"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_in_the_repository(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert [target for target in re.findall(r"\]\(([^)\s]+)", prose) if not (page.parent / target).exists()] == []


def test_the_gallery_is_under_25_mb():
    assert sum(path.stat().st_size for path in (ROOT / "assets").iterdir()) < 25_000_000
