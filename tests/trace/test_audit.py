import pytest

from simulator.trace.audit import audit, violations
from tests.recordings import RECORDINGS, cases
from tests.trace import by_hand
from tracereel import read


def test_a_sound_trace_passes(tmp_path):
    assert audit(by_hand.read(tmp_path).run()) == []


@pytest.mark.parametrize("name", cases(RECORDINGS))
def test_real_runs_pass(recording, name):
    assert violations(audit(read(recording(name)).run())) == []


@pytest.mark.parametrize(
    ("changes", "rule", "culprit"),
    [
        ({"gpu": {"capacity": 199}}, "capacity", "fetch"),
        ({"disk": {"capacity": 150}}, "capacity", "b"),
        ({"place": {"src": "cpu"}}, "source", "place"),
        ({"fetch": {"t": 119}}, "source", "fetch"),
        ({"run b": {"t": 129}}, "residency", "run b"),
        ({"run a": {"units": ["a", "b"]}}, "residency", "run a"),
        ({"run b": {"t": 141}}, "residency", "run b"),
        ({"run b": {"t": 100, "units": []}}, "residency", "run b"),
        ({"loaded": {"type": "slot", "tier": "gpu", "bytes": 101}}, "capacity", "loaded"),
        ({"drop": {"t": 139}}, "in-use", "drop"),
        ({"unstage": {"t": 129}}, "in-use", "unstage"),
        ({"drop": {"t": 125}}, "in-use", "drop"),
        ({"drop": {"tier": "cpu"}}, "not-held", "drop"),
        ({"a": {"also_in": ["gpu"]}}, "already-held", "place"),
        ({"place": {"offset": 0}, "fetch": {"offset": 99}}, "overlap", "fetch"),
        ({"fetch": {"bytes": 1}}, "size", "fetch"),
        ({"drop": {"unit": "c"}}, "undeclared", "drop"),
        ({"drop": {"tier": "tpu"}}, "undeclared", "drop"),
        ({"run b": {"module": "C"}}, "undeclared", "run b"),
        ({"B": {"name": "A"}}, "declared-twice", "B"),
    ],
)
def test_each_way_of_breaking_the_physics_is_found_at_its_line(tmp_path, changes, rule, culprit):
    first, *_ = violations(audit(by_hand.read(tmp_path, changes).run()))
    assert (first.rule, first.line) == (rule, by_hand.line_of(culprit))


def test_overrunning_an_unenforced_capacity_is_a_finding_and_no_violation(tmp_path):
    findings = audit(by_hand.read(tmp_path, {"gpu": {"capacity": 199, "enforced": False}}).run())
    assert [finding.rule for finding in findings] == ["over-budget"]
    assert violations(findings) == []
