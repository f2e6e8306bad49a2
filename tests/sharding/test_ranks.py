"""Real processes in a process group."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

import tracereel
from simulator.ranks.launcher import launch
from simulator.sharding.dealing import Rule
from simulator.sharding.forecast import forecast
from simulator.sharding.training import Training, make_model, make_sample
from simulator.trace.audit import audit
from simulator.trace.events import Batch, Clock
from simulator.trace.replay import Replay
from tests.commands import assert_bad_input
from tests.recordings import ROOT
from tests.sharding.parts import PrivateShuffle, flat, loader_of, quietly_shard, seed_everything


def gradients_of(model):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


def all_gradients(training, device, progress):
    return [gradients_of(model).tolist() for model in training.steps(device)]


def check_gradients(rule, gpus=()):
    results = launch(partial(all_gradients, Training(rule, samples=3 * rule.round_size)), rule.ranks, gpus)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(3):
        points, targets = default_collate([make_sample(step * rule.round_size + i) for i in range(rule.round_size)])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(points), targets).backward()
        for gradients in results:
            torch.testing.assert_close(torch.tensor(gradients[step]), gradients_of(model))
        optimizer.step()


@pytest.mark.parametrize(
    "rule", [Rule("batches", 3, 2), Rule("split", 2, 6), Rule("stride", 4, 2), Rule("batches", 2, 3, dispatch=True)]
)
def test_the_averaged_gradient_is_one_processs_on_the_global_batch(rule):
    check_gradients(rule)


@pytest.mark.gpu
@pytest.mark.parametrize("dispatch", [False, True])
def test_the_averaged_gradient_on_nccl(dispatch):
    gpus = range(min(2, torch.cuda.device_count()))
    check_gradients(Rule("batches", len(gpus), 3, dispatch=dispatch), gpus)


def gather_every_way(device, progress):
    seed_everything(dist.get_rank())
    gathered = {}
    for name, size, options in (
        ("batches", 10, {}),
        ("fewer samples than ranks", 2, {}),
        ("split", 10, {"deal": "split"}),
        ("stride", 10, {"deal": "stride"}),
        ("none", 10, {"deal": "none"}),
        ("dispatch", 10, {"dispatch": True}),
    ):
        loader = quietly_shard(DataLoader(range(size), 3), **options)
        steps = [
            (loader.gather(b), loader.gather({"text": [str(i) for i in b.tolist()], "rows": b[:, None]}))
            for b in loader
        ]
        assert all(
            also["text"] == list(map(str, ids.tolist())) and also["rows"][:, 0].equal(ids) for ids, also in steps
        )
        gathered[name] = size, torch.cat([ids for ids, _ in steps]).tolist()
        uneven = quietly_shard(loader_of(size, 3), even_batches=False, **options)
        gathered[f"{name}, uneven"] = size, uneven.gather(flat(uneven))
    with pytest.raises(tracereel.TracereelError, match="Rank 1 has had 3 samples"):
        loader.gather(next(iter(loader))[: 2 if dist.get_rank() == 1 else 3])
    pairs = tracereel.shard(DataLoader([(i, str(i), -i) for i in range(10)], 3))
    columns = [pairs.gather(batch) for batch in pairs]
    gathered["collated"] = 10, [int(name) for _, names, _ in columns for name in names]
    seen = flat(batch[0].tolist() for batch in pairs)
    gathered["twice"] = 10, pairs.gather(seen) and pairs.gather(seen)
    with pytest.raises(tracereel.TracereelError, match="cannot tell"):
        pairs.gather([*next(iter(pairs))[0].expand(3, 3)])
    return gathered


def test_a_gather_returns_each_sample_once_in_order():
    for gathered in launch(gather_every_way, 3):
        assert {name: ids for name, (size, ids) in gathered.items() if ids != list(range(size))} == {}


def disagree(device, progress):
    rank = dist.get_rank()
    with pytest.raises(tracereel.TracereelError, match="samples is 10 on rank 0 and 11 on rank 1"):
        tracereel.shard(loader_of(10 + rank, 2))
    private = tracereel.shard(loader_of(12, 2, sampler=PrivateShuffle(12)))
    seeded = tracereel.shard(loader_of(12, 2, shuffle=True, generator=torch.Generator().manual_seed(rank)))
    dispatched = tracereel.shard(loader_of(12, 2, shuffle=True), dispatch=True)
    batches = iter(dispatched)
    first, state, rest = next(batches), dispatched.state_dict(), list(batches)
    dispatched.load_state_dict(state)
    assert list(dispatched) == rest
    with pytest.raises(Exception, match="ZeroDivisionError" if rank else "division"):
        list(tracereel.shard(DataLoader(range(4), 2, collate_fn=lambda batch: 1 / 0), dispatch=True))
    return flat(private), flat(seeded), flat([first, *rest])


def test_ranks_that_would_disagree_follow_rank_0():
    for shares in zip(*launch(disagree, 2), strict=True):
        assert sorted(flat(shares)) == list(range(12))


@pytest.mark.parametrize(
    ("rule", "stream"),
    [
        (Rule("batches", 3, 2, even=False), False),
        (Rule("batches", 3, 2, even=False, dispatch=True), False),
        (Rule("batches", 3, 2, dispatch=True), True),
        (Rule("split", 3, 6, drop_last=True, dispatch=True), True),
    ],
)
def test_a_training_run_gives_one_sound_trace_with_the_forecast_ledger(tmp_path, rule, stream):
    launch(Training(rule, 13, stream, epochs=2), 3, trace=tmp_path / "run.jsonl")
    trace = tracereel.read(tmp_path / "run.jsonl")
    run = trace.run()
    assert (trace.status, audit(run)) == ("ok", [])
    assert sorted(event.rank for event in trace.events if isinstance(event, Clock)) == [0, 1, 2]
    epochs = Replay(run).at_end().epochs.all
    assert [epoch.ledger(run) for epoch in epochs] == [forecast(rule, 13, stream)] * 2
    steps = 3 * max(rule.steps(13))
    assert [(len(epoch.all_reduces), len(epoch.broadcasts)) for epoch in epochs] == [(steps, steps * rule.dispatch)] * 2


def train_until_rank_1_raises(device, progress):
    for step, _ in enumerate(Training(Rule("batches", 3, 2), 600).steps(device)):
        if step == 3 and dist.get_rank() == 1:
            raise ValueError("bad [red]sample")


def test_a_rank_that_raises_ends_the_run_with_its_own_error(tmp_path):
    with pytest.raises(tracereel.TracereelError, match=r"Rank 1 failed with ValueError: bad \[red\]sample"):
        launch(train_until_rank_1_raises, 3, trace=tmp_path / "run.jsonl")
    trace = tracereel.read(tmp_path / "run.jsonl")
    assert "ValueError, first on rank 1" in trace.warnings[-1]
    assert (len(trace.run().select(Batch)) >= 12, audit(trace.run())) == (True, [])


@pytest.mark.parametrize(
    ("victim", "how", "message"),
    [
        ("rank", signal.SIGKILL, "was killed by SIGKILL"),
        pytest.param("launcher", signal.SIGTERM, "", marks=pytest.mark.slow),
        pytest.param("launcher", signal.SIGKILL, "", marks=pytest.mark.slow),
    ],
)
def test_a_killed_process_ends_the_run_and_leaves_no_other_behind(tmp_path, victim, how, message):
    path = tmp_path / "run.jsonl"
    command = [
        sys.executable,
        "-m",
        "tracereel",
        "shard",
        *["--samples", "9999999", "--batch-size", "2", "--ranks", "3", "-o"],
        path,
    ]
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as launcher:
        try:
            while not (path.exists() and path.read_text().count("allreduce") > 9):
                assert launcher.poll() is None, launcher.stderr.read()
                time.sleep(0.1)
            family = launcher.children(recursive=True)
            listening = [c.laddr.ip for p in (launcher, *family) for c in p.net_connections() if c.status == "LISTEN"]
            ranks = [process for process in family if process.ppid() != launcher.pid]
            (ranks[1] if victim == "rank" else launcher).send_signal(how)
            errors = launcher.communicate(timeout=30)[1]
        finally:
            if launcher.poll() is None:
                launcher.kill()
    _, alive = psutil.wait_procs(family, timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert (len(ranks), set(listening)) == (3, {"127.0.0.1"})
    assert launcher.returncode != 0
    assert message in errors
    assert "Traceback" not in errors
    run = tracereel.read(path).run()
    assert (run.status != "ok", len(run.select(Batch)) > 6, audit(run)) == (True, True, [])


SCRIPT = """
import torch.distributed as dist, tracereel
from torch.utils.data import DataLoader

with tracereel.record("run.jsonl"):
    dist.init_process_group("gloo")
    for loader in [tracereel.shard(DataLoader(range(size), batch_size=3, shuffle=True)) for size in (22, 5)]:
        for batch in loader:
            dist.all_reduce(batch)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_script_under_two_torchrun_agents_yields_one_merged_trace(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agents = []
    for node in range(2):
        # Each agent has a folder of its own, as on machines that share no disk.
        (folder := tmp_path / f"node{node}").mkdir()
        options = f"--nnodes 2 --node-rank {node} --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        command = [sys.executable, "-m", "torch.distributed.run", *options.split(), tmp_path / "train.py"]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        agents.append(subprocess.Popen(command, cwd=folder, env=env))
    try:
        assert [agent.wait(timeout=180) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert list(tmp_path.glob("node*/*")) == [tmp_path / "node0/run.jsonl"]
    trace = tracereel.read(tmp_path / "node0/run.jsonl")
    ledgers = [Replay(run).at_end().epochs.all[0].ledger(run) for run in trace.runs]
    assert ledgers == [forecast(Rule("batches", 4, 3), size, stream=False) for size in (22, 5)]
    assert (trace.status, flat(map(audit, trace.runs))) == ("ok", [])


def test_the_command_prints_the_ledger_and_inspect_repeats_it(cli):
    result = cli("shard", *["--samples", "10", "--batch-size", "4", "--ranks", "2", "--device", "cpu"])
    assert "Repeated   6 (6 as padding): samples 0–5" in result.stdout
    (epoch,) = json.loads(cli("inspect", "run.jsonl", "--json").stdout)["runs"][0]["epochs"]
    assert (epoch["dropped"], [rank["reads"] for rank in epoch["ranks"]]) == (0, [8, 8])


def test_a_dry_run_needs_no_process_no_torch_and_no_file(python, tmp_path):
    program = "import sys; sys.modules['torch'] = None; import tracereel.__main__ as m; m.main()"
    options = ["--samples", "1000000001", "--batch-size", "32", "--ranks", "1024", "--drop-last", "--dry-run", "-o"]
    result = python("-c", program, "shard", *options, tmp_path / "run.jsonl")
    assert f"Dropped    {1000000001 % (32 * 1024):,}" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--stream --shuffle", ["stream", "shuffle"]),
        ("--deal none --dispatch", ["Dispatch"]),
        ("--deal split", ["multiple of 2"]),
        ("--drop-last --samples 5", ["empty"]),
        ("--ranks 1024", ["--dry-run"]),
        ("--device cuda:99", ["cuda:99"]),
        ("-o .", ["Cannot write"]),
    ],
)
def test_bad_settings_are_refused_before_any_process_starts(cli, tmp_path, options, words):
    (tmp_path / "run.jsonl").write_text("precious")
    assert_bad_input(cli("shard", *f"--samples 12 --batch-size 3 --ranks 2 {options}".split()), *words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
