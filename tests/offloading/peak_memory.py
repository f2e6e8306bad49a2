"""Prints how far anonymous memory rises while a model loads and generates: FOLDER GPU CPU WARM_UP_FOLDER."""

import json
import re
import sys
import tempfile
import threading
from pathlib import Path

import tracereel
from tests.models import generate


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(folder, gpu, cpu, warm_up_folder):
    # A tiny model of the same family does the lazy imports first.
    generate(tracereel.load(warm_up_folder), 1)
    samples, done = [anonymous_bytes()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch, tracereel.record(Path(scratch) / "run.jsonl"):
        generate(tracereel.load(folder, gpu=gpu, cpu=cpu), 4)
    done.set()
    print(json.dumps({"growth": max(samples) - samples[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
