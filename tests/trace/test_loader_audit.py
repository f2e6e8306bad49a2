import json

import pytest

import tracereel
from simulator.trace.audit import audit, violations


@pytest.mark.parametrize(
    ("event_type", "change", "rule"),
    [
        ("batch", {"samples": [29]}, "source"),
        ("broadcast", {"samples": [29], "src": 1}, "source"),
        ("batch", {"padded": [3]}, "padding"),
        ("batch", {"step": 1}, "declared-twice"),
        ("broadcast", {"samples": [*range(31)]}, "undeclared"),
        ("allreduce", {"after": 99.0}, "average"),
        ("allreduce", {"rank": 4}, "undeclared"),
    ],
)
def test_each_way_of_breaking_a_loader_trace_is_found(recording, tmp_path, event_type, change, rule):
    lines = [json.loads(line) for line in recording("dispatched").read_text().splitlines()]
    next(line for line in lines if line.get("type") == event_type and line.get("rank") == 1).update(change)
    if "rank" in change:
        lines.append({"type": "end", "t": 0, "rank": change["rank"], "status": "ok"})
    (tmp_path / "run.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert violations(audit(tracereel.read(tmp_path / "run.jsonl").run()))[0].rule == rule
