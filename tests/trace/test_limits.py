import gzip
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracereel
from simulator.trace import reader
from simulator.trace.perfetto import chrome_events
from tests.recordings import ROOT
from tests.trace import by_hand
from tracereel.cli.inspect import report

SAMPLES = [by_hand.text().encode(), *(path.read_bytes() for path in sorted((ROOT / "tests/samples").glob("*.jsonl")))]
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 5, 2**63 - 1, 2**70]) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def damaged(draw):
    lines = draw(st.sampled_from(SAMPLES)).splitlines(keepends=True)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, len(lines) - 1))
        with suppress(ValueError):
            record = json.loads(lines[index])
            inner = record["settings"] if isinstance(record.get("settings"), dict) and record["settings"] else record
            inner[draw(st.sampled_from(sorted(inner)))] = draw(VALUES)
            lines[index] = draw(st.sampled_from([json.dumps(record).encode() + b"\n"] * 3 + [b"", lines[index] * 2]))
    data = gzip.compress(b"".join(lines), mtime=0) if draw(st.booleans()) else b"".join(lines)
    if draw(st.integers(0, 3)) == 0:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.sampled_from([0, 1, len(data)])) :]
    return data


@settings(max_examples=600)
@given(st.binary(max_size=40) | damaged() | damaged())
def test_any_bytes_give_a_trace_that_can_be_reported_or_a_clear_error(data):
    with tempfile.TemporaryDirectory() as folder, suppress(tracereel.TracereelError):
        trace = tracereel.read(by_hand.write(Path(folder), data))
        json.dumps(list(chrome_events(trace)))
        report(trace)
        report(trace, as_json=True)


@given(st.sampled_from(SAMPLES), st.booleans(), st.integers(1, 500))
def test_the_size_of_the_pieces_makes_no_difference(data, packed, size):
    whole, pieces = reader.Parser("a"), reader.Parser("a")
    whole.feed(data)
    data = gzip.compress(data[:100]) + gzip.compress(data[100:]) if packed else data
    for start in range(0, len(data), size):
        pieces.feed(data[start : start + size])
    assert pieces.finish().events == whole.finish().events


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        (lambda: b"[" * 100_000 + b"\n", "line 2: it is nested deeper"),
        (lambda: b'{"type":"x","a":' + b"[" * 40 + b"]" * 40 + b"}\n", "line 2: it is nested deeper"),
        (lambda: b'{"type":"' + b"x" * reader.LONGEST_LINE, "line 2: it is longer than the limit of 64 MB"),
    ],
)
def test_a_line_beyond_the_limits_is_refused(tmp_path, tail, words):
    with pytest.raises(tracereel.TracereelError, match=words):
        tracereel.read(by_hand.write(tmp_path, SAMPLES[0].splitlines(keepends=True)[0] + tail()))


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path):
    bomb = gzip.compress(SAMPLES[0]) + gzip.compress(b"\n" * 10**7) * 1000
    with pytest.raises(tracereel.TracereelError, match="over the limit"):
        tracereel.read(by_hand.write(tmp_path, bomb))
    with (tmp_path / "run.jsonl").open("wb") as file:
        file.truncate(reader.LARGEST_TRACE + 1)
    with pytest.raises(tracereel.TracereelError, match="4 GB unpacked"):
        tracereel.read(tmp_path / "run.jsonl")
