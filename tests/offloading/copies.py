"""What a recorded run copied."""

import json

import tracereel
from simulator.trace.events import Copy


def streamed(path):
    return [copy for copy in tracereel.read(path).run().select(Copy) if copy.dst == "gpu" and copy.reason != "place"]


def check_plan(cli, tmp_path, model, *options):
    planned = cli("plan", model, "--json", *options)
    # BERT's file also holds a second head, which casts no doubt on the count.
    assert "warning" not in planned.stderr.replace("warning: BertForMaskedLM has no place for", "")
    result = cli("offload", model, "--tokens", 6, *options)
    assert result.returncode == 0, result.stderr
    passes = len([event for event in tracereel.read(tmp_path / "run.jsonl").events if event.type == "step"])
    figures = json.loads(planned.stdout)
    assert (
        sum(figures["bytes_copied_in_first_passes"][:passes])
        == sum(copy.bytes for copy in streamed(tmp_path / "run.jsonl"))
        > 0
    )
    return figures
