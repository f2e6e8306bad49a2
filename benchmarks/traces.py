"""What large traces and live views cost.

python -m benchmarks.traces
"""

import json
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import tracereel
from simulator.trace.events import Step

COMMAND = [sys.executable, "-m", "tracereel"]


def repeated(source: Path, target: Path, events: int) -> None:
    """A real run's second token, over and over."""
    header, *lines = map(json.loads, source.read_text().splitlines())
    first, second = [line for line in lines if line["type"] == "step"][:2]
    start, period = first["t"] + first["dur"] + 1, second["t"] + second["dur"] - first["t"] - first["dur"]
    token = [line for line in lines if start <= line["t"] < start + period]
    with target.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in [header, *(line for line in lines if line["t"] < start)])
        for turn in range(events // len(token)):
            file.writelines(json.dumps(line | {"t": line["t"] + turn * period}) + "\n" for line in token)
        file.write(json.dumps({"type": "end", "t": start + events * period, "status": "ok"}) + "\n")


def inspecting(folder: Path) -> None:
    print("tracereel inspect (target: 1,000,000 events in under 15 s and 1 GB)")
    print("   events  seconds  peak MB  times as long as json.loads of its lines")
    for events in (250_000, 1_000_000, 2_000_000):
        repeated(Path(__file__).parent.parent / "assets/offload.jsonl", trace := folder / "long.jsonl", events)
        start = time.perf_counter()
        process = subprocess.Popen([*COMMAND, "inspect", str(trace)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, start = time.perf_counter() - start, time.perf_counter()
        assert status == 0
        with trace.open() as file:
            sum(1 for _ in map(json.loads, file))
        print(f"{events:9,}{seconds:9.1f}{usage.ru_maxrss / 1000:9.0f}{seconds / (time.perf_counter() - start):7.1f}")


def drain(terminal: int) -> None:
    with suppress(OSError):
        while os.read(terminal, 65536):
            pass


def watching(folder: Path) -> None:
    times: dict[str, list[float]] = {"--no": [], "--live": []}
    for _ in range(5):
        for option, results in times.items():
            reader, terminal = pty.openpty()
            threading.Thread(target=drain, args=[reader], daemon=True).start()
            run = [
                "offload",
                "openai-community/gpt2",
                "--gpu",
                "256MB",
                "--tokens",
                "60",
                "-o",
                str(folder / "run.jsonl"),
            ]
            subprocess.run(
                [*COMMAND, *run, *[option] * (option == "--live")],
                stdout=terminal,
                stderr=terminal,
                env=os.environ | {"TERM": "xterm"},
                check=True,
            )
            os.close(terminal)
            steps = tracereel.read(folder / "run.jsonl").run().select(Step)
            results.append((steps[-1].end - steps[1].t) / len(steps[1:]) / 1e6)
    plain, live = map(statistics.median, times.values())
    print(
        f"GPT-2 in a terminal: {plain:.1f} ms per token, {live:.1f} with --live: {live / plain - 1:+.1%} "
        "(target: under 5%)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part in sys.argv[1:] or ["inspecting", "watching"]:
            {"inspecting": inspecting, "watching": watching}[part](Path(temporary))
