"""What a recorded run copied."""

import tracereel
from simulator.trace.events import Copy


def streamed(path):
    return [copy for copy in tracereel.read(path).run().select(Copy) if copy.dst == "gpu" and copy.reason != "place"]
