import getpass
import json
import os
import signal
import socket
import stat
from pathlib import Path

import pytest

import tracereel
from simulator.trace.audit import audit
from simulator.trace.events import FORMAT, VERSION, Step, Sync
from tests.commands import assert_bad_input
from tests.models import generate, ids, llama_config, save_model
from tests.offloading.nets import X, offloaded
from tests.recordings import stop_mid_run


@pytest.mark.parametrize(
    ("how", "status", "name"),
    [
        (signal.SIGINT, "interrupted", "run.jsonl"),
        pytest.param(signal.SIGTERM, "interrupted", "run.jsonl", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "unfinished", "run.jsonl.gz", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_command_leaves_a_sound_trace(tmp_path, how, status, name):
    code, errors = stop_mid_run(tmp_path / name, how)
    trace = tracereel.read(tmp_path / name)
    assert code != 0
    assert "Traceback" not in errors
    assert (trace.status, len(trace.warnings), audit(trace.run())) == (status, 1, [])
    assert len(trace.run().select(Step)) >= 3
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_run_that_raises_says_so(recording):
    trace = tracereel.read(recording("failed"))
    assert trace.status == "error"
    assert "ZeroDivisionError" in trace.warnings[0]


def test_a_failed_start_keeps_the_old_trace(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text("precious")
    with pytest.raises(tracereel.TracereelError), tracereel.record(path):
        tracereel.load("toy", gpu=1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_an_empty_recording_keeps_the_old_trace_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.jsonl").write_text("precious")
    with pytest.warns(UserWarning, match="Nothing was recorded"), tracereel.record("~/run.jsonl"):
        pass
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with tracereel.record(pipe):
        pass
    assert b'"format": "tracereel"' in os.read(reader, 4096)
    assert stat.S_ISFIFO(pipe.stat().st_mode)
    os.close(reader)


def test_recordings_do_not_nest(tmp_path):
    with tracereel.record(tmp_path / "a"), pytest.raises(tracereel.TracereelError, match="already"):
        tracereel.record(tmp_path / "b").__enter__()


def test_a_trace_names_no_user_host_or_path(tmp_path, llama):
    with tracereel.record(tmp_path / "run.jsonl"):
        generate(tracereel.load(llama), 1)
    text = (tmp_path / "run.jsonl").read_text()
    for private in (str(llama.parent), str(Path.home()), f'"{socket.gethostname()}"', f'"{getpass.getuser()}"'):
        assert private not in text
    assert tracereel.read(tmp_path / "run.jsonl").header["provenance"]["cores"] == os.cpu_count()


def test_each_model_is_a_run_and_no_sync_claims_unwritten_work(tmp_path):
    with tracereel.record(tmp_path / "run.jsonl"):
        outer, inner = tracereel.load("toy"), tracereel.load("toy", cpu=0)
        outer.transformer.h[4].mlp.register_forward_hook(lambda *_: inner(ids()) and None)
        outer(ids())
    trace = tracereel.read(tmp_path / "run.jsonl")
    assert [(len(run.select(Step)), audit(run)) for run in trace.runs] == [(1, []), (1, [])]
    for sync in (event for event in trace.events if isinstance(event, Sync)):
        assert all(event.line < sync.line for event in trace.events if event.t < sync.t)
    with pytest.raises(tracereel.TracereelError, match="--run"):
        trace.run()


def test_a_model_outlives_its_recording_and_joins_the_next(tmp_path):
    with tracereel.record(tmp_path / "first.jsonl"):
        model = tracereel.load("toy")
    model(ids())
    with tracereel.record(tmp_path / "second.jsonl"):
        model(ids())
    first, second = (tracereel.read(tmp_path / f"{name}.jsonl").run() for name in ("first", "second"))
    assert (len(first.select(Step)), len(second.select(Step)), audit(second)) == (0, 1, [])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_that_is_not_a_trace_is_never_replaced(cli, tmp_path, name):
    path = save_model(tmp_path / "model", llama_config()) / name
    before = path.read_bytes()
    assert_bad_input(cli("offload", path.parent, "-o", path), "not a trace, and would be lost")
    assert path.read_bytes() == before


@pytest.mark.parametrize("before", ["", json.dumps({"format": FORMAT, "version": VERSION + 1}) + "\n"])
@pytest.mark.parametrize("name", ["run.txt", "run.gz"])
def test_an_empty_file_or_a_trace_of_any_version_is_replaced_under_any_name(tmp_path, name, before):
    (path := tmp_path / name).write_text(before)
    for passes in (1, 2):
        with tracereel.record(path):
            net = offloaded()
            for _ in range(passes):
                net(X)
        assert len(list(tracereel.read(path).run().select(Step))) == passes
