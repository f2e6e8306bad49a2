import os
import shutil
import subprocess
import sys

import pytest

from tests.recordings import ROOT

BASH = shutil.which("bash")


def install_headers(folder, user_id, manager):
    """Runs that step among stand-ins for the system's programs. Its `pkg-config` finds Cairo once it is installed."""
    programs = {
        "id": f"echo {user_id}",
        "sudo": "exit 1",
        "cc": "",
        "python": "",
        "pkg-config": f"test -e {folder}/log",
        manager: f'echo "$@" >>{folder}/log',
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!{BASH}\n{body}\n")
        (folder / name).chmod(0o755)
    command = [BASH, "-euc", "source scripts/setup.sh; install_headers python"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("user_id", "manager", "package"),
    [(0, "apt-get", "libpango1.0-dev"), (0, "dnf", "pango-devel"), (501, "brew", "cairo")],
)
def test_missing_headers_are_installed_where_that_is_allowed(tmp_path, user_id, manager, package):
    assert install_headers(tmp_path, user_id, manager).returncode == 0
    assert package in (tmp_path / "log").read_text()


def test_without_the_right_to_install_the_command_is_printed(tmp_path):
    result = install_headers(tmp_path, 1000, "apt-get")
    assert result.returncode == 2
    assert "sudo apt-get install -y build-essential" in result.stderr
    assert not (tmp_path / "log").exists()


def test_an_unknown_lesson_is_refused_before_any_set_up():
    result = subprocess.run([ROOT / "render.sh", "alchemy"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "offload" in result.stderr


@pytest.mark.slow
def test_without_the_hub_the_script_says_so_and_uses_the_toy(tmp_path):
    shutil.copy(ROOT / "render.sh", tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    # This environment stands in for the one that the script would build.
    (tmp_path / "scripts/setup.sh").write_text(f'setup() {{ PATH="{sys.prefix}/bin:$PATH"; }}')
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = subprocess.run(
        [tmp_path / "render.sh", "--quality", "preview"], env=offline, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "The Hub cannot be reached" in result.stderr
    assert "run a toy model on" in (tmp_path / "out/offload/offload.vtt").read_text()
    assert (tmp_path / "out/offload/offload.mp4").stat().st_size > 100_000
