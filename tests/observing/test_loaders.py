"""Other people's loaders and scripts."""

import json
import socket

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

import tracereel
from simulator.trace.audit import audit
from simulator.trace.events import Batch
from tests.commands import assert_bad_input
from tests.sharding.parts import Stream


def strided(rank, size=10, shuffle=True, **options):
    return DataLoader(range(size), 2, sampler=DistributedSampler(range(size), 3, rank, shuffle), **options)


def prepared(loader, rank, **options):
    return prepare_data_loader(loader, num_processes=3, process_index=rank, dispatch_batches=False, **options)


def record_ranks(path, make, set_epoch=True):
    """Three ranks, one after another in this process, for two epochs. Checks the trace against what they got."""
    got = []
    with tracereel.record(path):
        for loader in map(make, range(3)):
            for epoch in range(2):
                if set_epoch and hasattr(loader.sampler, "set_epoch"):
                    loader.sampler.set_epoch(epoch)
                got += [batch.tolist() for batch in loader]
    run = tracereel.read(path).run()
    assert [batch.samples for batch in run.select(Batch)] == got
    assert audit(run) == []


@pytest.mark.parametrize(
    ("make", "set_epoch", "mistakes", "padding"),
    [
        (lambda rank: strided(rank, 12), True, [], 0),
        (lambda rank: strided(rank, 12), False, ["set_epoch"], 0),
        (lambda rank: strided(rank, 12, shuffle=False), False, [], 0),
        (lambda rank: strided(rank, num_workers=2, persistent_workers=True), True, ["padding"], 2),
        (lambda rank: prepared(DataLoader(range(10), 3), rank), True, ["padding"], 8),
        (lambda rank: prepared(DataLoader(range(10), 6), rank, split_batches=True), True, ["padding"], 2),
        (lambda rank: prepared(DataLoader(Stream(10), 2), rank), True, ["padding"], 2),
        (lambda rank: prepared(strided(rank, 36, shuffle=False), rank), True, ["double-sharding"], 0),
    ],
)
def test_the_trace_holds_what_each_rank_got_and_the_ledger_names_the_mistake(
    cli, tmp_path, make, set_epoch, mistakes, padding
):
    record_ranks(tmp_path / "run.jsonl", make, set_epoch)
    (run,) = json.loads(cli("inspect", "run.jsonl", "--json").stdout)["runs"]
    assert (list(run["mistakes"]), run["epochs"][0]["padding"]) == (mistakes, padding)
    assert all(advice in " ".join(cli("inspect", "run.jsonl").stdout.split()) for advice in run["mistakes"].values())


def test_a_script_keeps_its_arguments_output_and_exit_status(python, tmp_path):
    (tmp_path / "beside.py").write_text("STATUS = 7")
    (script := tmp_path / "script.py").write_text(
        "import sys, beside\nprint(__name__, sys.argv[1:])\nsys.exit(beside.STATUS)"
    )
    result = python("-m", "tracereel", "record", "-o", tmp_path / "run.jsonl", "--", script, "-o", "--help", "a b")
    assert (result.returncode, result.stdout) == (7, "__main__ ['-o', '--help', 'a b']\n")
    assert "Nothing was recorded. What can be:" in result.stderr
    script.write_text("1 / 0")
    result = python("-m", "tracereel", "record", "-o", tmp_path / "run.jsonl", script)
    assert (result.returncode, result.stderr.partition("Traceback")[2]) == (
        1,
        python(script).stderr.partition("Traceback")[2],
    )


def test_a_missing_script_is_bad_input(cli):
    assert_bad_input(cli("record", "--", "absent.py"), "absent.py")


SCRIPT = """
import json, sys
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

accelerator = Accelerator(cpu=True)
loaders = [
    DataLoader(range(11), 2, sampler=DistributedSampler(range(11))),
    accelerator.prepare(DataLoader(range(11), 2, shuffle=True)),
    prepare_data_loader(DataLoader(range(11), 2), dispatch_batches=True, put_on_device=True),
    DataLoader(range(4), 2),
]
got = [[batch.tolist() for batch in loader] for loader in loaders]
json.dump(got, open(f"{sys.argv[1]}/{accelerator.process_index}.json", "w"))
torch.distributed.barrier()
"""


@pytest.mark.slow
def test_an_unmodified_script_under_torchrun(python, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    result = python(
        "-m", "tracereel", "record", "-o", tmp_path / "run.jsonl", "--", *torchrun, tmp_path / "script.py", tmp_path
    )
    assert result.returncode == 0, result.stderr
    runs = tracereel.read(tmp_path / "run.jsonl").runs
    for rank in (0, 1):
        recorded = [[batch.samples for batch in run.select(Batch) if batch.rank == rank] for run in runs]
        assert recorded == json.loads((tmp_path / f"{rank}.json").read_text())
    assert [(audit(run), sum(len(batch.padded) for batch in run.select(Batch))) for run in runs] == [([], 1)] * 3 + [
        ([], 0)
    ]
    assert "Shard the loader" in python("-m", "tracereel", "inspect", tmp_path / "run.jsonl").stdout
