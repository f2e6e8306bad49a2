"""Against the rules of Chrome's trace format. No package has Perfetto's own trace processor offline."""

import json
from collections import defaultdict

import pytest

import tracereel
from simulator.trace.events import Span
from simulator.trace.replay import Replay
from tests.commands import assert_bad_input
from tests.trace import by_hand


def exported(cli, tmp_path, trace):
    assert cli("export", trace, "-o", "out.json").returncode == 0
    return json.loads((tmp_path / "out.json").read_text())["traceEvents"]


def check_rules(records):
    processes = {record["pid"] for record in records if record["name"] == "process_name"}
    threads = {(record["pid"], record["tid"]) for record in records if record["name"] == "thread_name"}
    open_spans = defaultdict(list)
    for record in (record for record in records if record["ph"] != "M"):
        assert record["pid"] in processes and record["ts"] >= 0 and isinstance(record["name"], str)
        if record["ph"] == "C":
            assert all(type(value) is int for value in record["args"].values())
            continue
        assert record["ph"] in "Xi" and (record["pid"], record["tid"]) in threads
        if record["ph"] == "X":
            start, ends = round(record["ts"] * 1000), open_spans[record["pid"], record["tid"]]
            ends[:] = [end for end in ends if end > start]
            assert all(start + round(record["dur"] * 1000) <= end for end in ends), "spans on one thread nest"
            ends.append(start + round(record["dur"] * 1000))


@pytest.mark.parametrize("name", ["prefetched", "awkward_module", "dispatched", "accelerate", "1f1b", "words"])
def test_an_export_keeps_the_rules_and_every_span_and_peak(cli, tmp_path, recording, name):
    records, run = exported(cli, tmp_path, recording(name)), tracereel.read(recording(name)).run()
    check_rules(records)
    spans = [(round(record["ts"] * 1000), round(record["dur"] * 1000)) for record in records if record["ph"] == "X"]
    assert spans == [(span.t, span.dur) for span in run.select(Span)]
    assert len({record["pid"] for record in records}) == run.rank_count
    for tier, peak in Replay(run).at_end().peak.items():
        assert max(record["args"]["bytes"] for record in records if record["name"] == f"{tier} memory") == peak


def test_spans_that_straddle_get_lanes_of_their_own(cli, tmp_path):
    check_rules(exported(cli, tmp_path, by_hand.write(tmp_path, by_hand.text({"run a": {"dur": 35}}))))


def test_the_trace_is_never_overwritten(cli, tmp_path):
    trace = by_hand.write(tmp_path, by_hand.text())
    assert_bad_input(cli("export", trace, "-o", "run.jsonl"), "trace itself")
    assert_bad_input(cli("export", trace, "-o", "."), "Cannot write")
