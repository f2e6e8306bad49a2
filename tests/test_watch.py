import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from importlib import import_module

import pyte
import pytest

from tests.commands import assert_bad_input
from tests.recordings import ROOT


def screens_of(*arguments):
    """Runs the command in a pseudo-terminal of 80 columns, and gives what an emulator shows after each write."""
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    screen, shown = pyte.Screen(80, 50), []
    stream = pyte.ByteStream(screen)
    command = [sys.executable, "-m", "tracereel", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment | {"TERM": "xterm"}, **streams) as process:
        os.close(terminal)
        with suppress(OSError):
            while data := os.read(reader, 65536):
                stream.feed(data)
                shown.append([line.rstrip() for line in screen.display if line.strip()])
    os.close(reader)
    assert process.returncode == 0, shown[-1]
    return shown


def test_a_replay_is_redrawn_in_place_within_80_columns(recording):
    screens = screens_of("watch", recording("on_demand"), "--speed", 0.1)
    assert len({tuple(screen) for screen in screens}) > 4
    assert any(
        line.startswith(("running transformer.", "waiting for transformer.")) for screen in screens for line in screen
    )
    last = screens[-1]
    assert [line[:4] for line in last[:4]] == ["toy ", "gpu ", "cpu ", "disk"]
    assert "GPU emulated in RAM · link paced to 1 GB/s" in last[0]
    assert all(line.endswith("B") for line in last[1:4]), "nothing is cut off"
    assert last[-2].startswith("5 tokens · ")


def test_live_shows_each_ranks_batches_and_then_the_report(tmp_path):
    last = screens_of("shard", "--samples", 7, "--batch-size", 2, "--ranks", 2, "--live", "-o", tmp_path / "run.jsonl")[
        -1
    ]
    assert "rank 1   [2 3] [6 0*]" in last
    assert any(line.startswith("Audit passed") for line in last)


def test_live_prints_plain_lines_to_a_log_and_not_the_trace_it_replaces(cli, recording, tmp_path):
    (tmp_path / "run.jsonl").write_bytes(recording("shuffled").read_bytes())
    output = cli("offload", "toy", "--live", "--tokens", 3).stdout
    assert ": 3 tokens · " in output
    assert "\x1b" not in output
    assert "epoch" not in output


def test_a_growing_file_is_followed_to_its_end(cli, recording, tmp_path):
    content = recording("toy").read_bytes()

    def grow(file):
        with file:
            for start in range(0, len(content), 9001):
                file.write(content[start : start + 9001])
                time.sleep(0.3)

    writer = threading.Thread(target=grow, args=[(tmp_path / "run.jsonl").open("wb", buffering=0)])
    writer.start()
    lines = cli("watch", "run.jsonl").stdout.splitlines()
    writer.join()
    assert len(lines) > 2
    assert ": 4 tokens · " in lines[-1]


def test_a_killed_run_is_given_up_on(cli, recording, monkeypatch):
    monkeypatch.setattr(import_module("tracereel.cli.watch"), "_PATIENCE", 0.1)
    assert "stopped growing" in cli("watch", recording("killed"), "--speed", 1000).stderr


@pytest.mark.parametrize(("arguments", "words"), [(["--speed", 0], "speed"), (["--run", 4, "--speed", 99], "no run 4")])
def test_bad_options(cli, recording, arguments, words):
    assert_bad_input(cli("watch", recording("toy"), *arguments), words)
