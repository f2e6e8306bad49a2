import gzip
import json

import jsonschema
import pytest

from simulator.trace.audit import audit
from simulator.trace.codec import json_schema
from simulator.trace.events import EVENT_TYPES
from simulator.trace.replay import Replay
from simulator.trace.summary import summarise_offload
from tests.recordings import ROOT
from tests.trace import by_hand
from tracereel import TracereelError, read

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "all three": lambda text: ("\n" + text.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, form):
    expected = by_hand.read(tmp_path)
    trace = read(by_hand.write(tmp_path, SAVED_AS[form](by_hand.text())))
    assert (trace.events, trace.status, trace.warnings) == (expected.events, "ok", [])


def test_unknown_types_and_fields_are_skipped(tmp_path):
    later = {"drop": {"mood": "calm"}, "new": {"type": "weather", "t": "soon"}}
    assert by_hand.read(tmp_path, later).events == by_hand.read(tmp_path).events


@pytest.mark.parametrize(
    ("header", "message"),
    [({"version": 2}, "version 2"), ({"requires": ["warp"]}, "requires warp"), ({"format": "x"}, "not a trace")],
)
def test_what_this_version_cannot_read_is_refused_by_name(tmp_path, header, message):
    with pytest.raises(TracereelError, match=message):
        by_hand.read(tmp_path, header=header)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dur": -1}, "'dur'"),
        ({"t": 1.5}, "'t'"),
        ({"bytes": True}, "'bytes'"),
        ({"unit": None}, "'unit'"),
        ({"reason": "whim"}, "one of place"),
        ({"type": "compute"}, "no 'module'"),
        ({"type": 3}, "no 'type'"),
        ({"run": 7}, "run 7"),
    ],
)
def test_a_bad_field_is_named_with_its_line(tmp_path, fields, message):
    with pytest.raises(TracereelError, match=f"line {by_hand.line_of('fetch')}: .*{message}"):
        by_hand.read(tmp_path, {"fetch": fields})


@pytest.mark.parametrize("junk", [b'{"type": "ev', b"[]", b"\xff\xfe\xfd", b"[" * 100_000])
def test_a_damaged_line_is_named_counting_blank_ones(tmp_path, junk):
    lines = by_hand.text().encode().splitlines()
    with pytest.raises(TracereelError, match="damaged at line 7"):
        read(by_hand.write(tmp_path, b"\n".join([*lines[:5], b"", junk, *lines[5:]])))


def test_junk_after_the_end_is_damage_and_no_kill(tmp_path):
    with pytest.raises(TracereelError, match="damaged"):
        read(by_hand.write(tmp_path, by_hand.text() + "{"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_at_any_byte_reads_up_to_a_sync(tmp_path, pack):
    whole, lengths = pack(by_hand.text().encode()), set()
    for size in range(len(whole) // 2, len(whole) - 14):
        trace = read(by_hand.write(tmp_path, whole[:size]))
        assert trace.status == "unfinished"
        assert "last sync" in trace.warnings[0]
        assert not any(audit(run) for run in trace.runs)
        lengths.add(len(trace.events))
    assert (
        {by_hand.line_of("loaded") - 1} <= lengths <= {0, by_hand.line_of("loaded") - 1, by_hand.line_of("stepped") - 1}
    )


def test_the_published_schema_is_current_and_describes_real_traces(recording):
    schema = json.loads((ROOT / "docs/trace.schema.json").read_text())
    assert schema == json_schema(), "run: python -m simulator.trace.codec > docs/trace.schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    for line in (recording("toy").read_text() + by_hand.text()).splitlines():
        validator.validate(json.loads(line))
    assert not validator.is_valid(by_hand.events()["fetch"] | {"dur": -1})


def test_the_docs_name_every_event_type():
    page = (ROOT / "docs/trace-format.md").read_text()
    assert [name for name in EVENT_TYPES if f"| `{name}` |" not in page] == []


def test_a_stored_version_1_trace_opens_whole():
    path = ROOT / "tests/samples/offload-v1.jsonl"
    trace = read(path)
    assert len(trace.events) == len(path.read_text().splitlines()) - 1
    assert audit(trace.run()) == []
    summary = summarise_offload(trace.run())
    assert (summary.steps, summary.totals.copied) == (2, 2 * 6 * 3_159_040)


def test_a_stored_version_1_loader_trace_opens_whole():
    path = ROOT / "tests/samples/dataloader-v1.jsonl"
    trace = read(path)
    assert len(trace.events) == len(path.read_text().splitlines()) - 1
    assert audit(trace.run()) == []
    (epoch,) = Replay(trace.run()).at_end().epochs.all
    assert (epoch.batches[1, 1].samples, epoch.dropped_samples()) == ([6, 7], [8, 9, 10])


@pytest.mark.parametrize(("kind", "count"), [("pipeline", 8), ("paging", 2)])
def test_the_other_stored_version_1_traces_open_whole(kind, count):
    path = ROOT / f"tests/samples/{kind}-v1.jsonl"
    trace = read(path)
    assert (len(trace.events), audit(trace.run())) == (len(path.read_text().splitlines()) - 1, [])
    assert sum(event.type in ("work", "update") for event in trace.events) == count
