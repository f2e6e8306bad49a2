"""The package as users install it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.recordings import ROOT

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True)


def test_help_imports_nothing_heavy(python):
    imported = python("-X", "importtime", "-m", "tracereel", "--help").stderr
    assert " typer" in imported
    assert not [name for name in ("torch", "manim", "numpy", "transformers") if f" {name}\n" in imported]


@pytest.mark.parametrize("own", ["scenes.py", "scenes/__init__.py", "simulator.py"])
def test_a_users_own_scenes_are_harmless_to_the_command_and_named_where_they_hide_ours(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("raise SystemExit('the file of the user was run')")
    arguments = ["render", ROOT / "assets/offload.jsonl", "--quality", "preview", "--chapter", "skeleton"]
    assert run(f"{sys.prefix}/bin/tracereel", *arguments, cwd=tmp_path).returncode == 0
    for hidden in (["-m", "tracereel", *arguments], ["-c", "import tracereel; tracereel.render"]):
        message = run(sys.executable, *hidden, cwd=tmp_path).stderr.splitlines()[-1]
        assert f"{tmp_path / own.removesuffix('/__init__.py')} hides" in message
        assert "Rename it" in message


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_in_a_clean_environment(tmp_path, source):
    def must(*command, cwd=tmp_path):
        result = run(*command, cwd=cwd)
        assert result.returncode == 0, result.stdout + result.stderr

    # A repository of its own, so that this tests the files as they are now, committed or not.
    left_out = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".git", *left_out))
    if source == "wheel":
        must(sys.executable, "-m", "build", "--outdir", "dist", "source")
        (target,) = tmp_path.glob("dist/*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
        ):
            must("git", *step, cwd=tmp_path / "source")
        target = f"git+file://{tmp_path}/source"
    must(sys.executable, "-m", "venv", "env")
    must("env/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", target)
    (tmp_path / "scenes.py").write_text("raise SystemExit(1)")
    must("env/bin/tracereel", "offload", "toy", "--tokens", "2")
    must("env/bin/tracereel", "render", "run.jsonl", "--quality", "preview", "--chapter", "token")
    assert (tmp_path / "out/offload.mp4").stat().st_size > 50_000
    shutil.rmtree(tmp_path / "env")
