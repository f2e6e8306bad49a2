import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn, optim

import tracereel
from simulator.paging import shuttles
from simulator.trace.audit import audit, violations
from tests.commands import assert_bad_input
from tests.recordings import ROOT
from tracereel import PagedEmbedding, PagedOptimizer, TracereelError

WEIGHT = torch.randn(30, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
OPTIMIZERS = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    (optim.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),  # At 0.1, this loss makes rounding grow chaotically.
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    (optim.Adadelta, {}),
    (optim.Adam, {"lr": 0.05}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "foreach": True}),
    (optim.AdamW, {"lr": 0.05, "amsgrad": True}),
    (optim.Adamax, {}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"momentum": 0.8, "centered": True}),
    (optim.Rprop, {"lr": 0.03}),
    (optim.ASGD, {"lr": 0.1, "t0": 3, "lambd": 0.1}),
    (optim.SparseAdam, {"lr": 0.05}),
]


def reference(kind, options):
    """Each row a parameter of its own; or for SparseAdam, a sparse embedding."""
    if kind is optim.SparseAdam:
        table = nn.Embedding.from_pretrained(WEIGHT.clone(), freeze=False, sparse=True)
        return table, kind(table.parameters(), **options), lambda: table.weight.detach()
    rows = [nn.Parameter(row.clone()) for row in WEIGHT]

    def lookup(ids):
        return torch.stack([rows[id] for id in ids.flatten()]).view(*ids.shape, -1)

    return lookup, kind(rows, **options), lambda: torch.stack(rows).detach()


def train(table, optimizer, steps, scheduled=False):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.97) if scheduled else None
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        near, far, _never_used = (table(torch.randint(30, shape, generator=generator)) for shape in ((2, 3), (4,), ()))
        optimizer.zero_grad()
        (near @ far.T).sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def check_optimizer(kind, options, **placing):
    table = PagedEmbedding.from_pretrained(WEIGHT, **placing)
    train(table, PagedOptimizer(table, kind, **options), range(60), scheduled=True)
    lookup, stock, weight = reference(kind, options)
    train(lookup, stock, range(60), scheduled=True)
    assert (weight() - WEIGHT).abs().max() > 1e-3
    torch.testing.assert_close(table.to_tensor(), weight(), rtol=0, atol=1e-12 if placing["device"] == "cpu" else 1e-9)
    return table


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_each_optimizer_matches_its_reference_and_its_trace_passes_the_audit(tmp_path, kind, options, store):
    with tracereel.record(tmp_path / "run.jsonl"):
        check_optimizer(kind, options, store=store, device="cpu")
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize(("store", "kernels"), [("cpu", "cupy"), ("cpu", "torch"), ("disk", "torch")])
def test_on_a_gpu_each_optimizer_matches_its_reference(tmp_path, monkeypatch, kind, options, store, kernels):
    if kernels == "cupy":
        pytest.importorskip("cupy")
    monkeypatch.setattr(shuttles, "round_trip_seconds", lambda shuttle, *_: shuttle.name != kernels)
    with tracereel.record(tmp_path / "run.jsonl"), torch.cuda.stream(torch.cuda.Stream()):
        assert check_optimizer(kind, options, store=store, device="cuda:0").pager.shuttle.name == kernels
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


@pytest.mark.parametrize(("kind", "options"), [OPTIMIZERS[index] for index in (1, 5, 12, 13)])
@pytest.mark.parametrize(("first", "second"), [("disk", None), ("cpu", None), ("cpu", "disk"), ("disk", "cpu")])
def test_reopening_resumes_training_exactly(tmp_path, kind, options, first, second):
    whole, saved = (
        PagedEmbedding.from_pretrained(WEIGHT),
        PagedEmbedding.from_pretrained(WEIGHT, store=first, path=tmp_path / "t"),
    )
    train(whole, PagedOptimizer(whole, kind, **options), range(20))
    train(saved, optimizer := PagedOptimizer(saved, kind, **options), range(10))
    saved.save()
    train(saved, optimizer, range(50, 53))
    saved.close()
    resumed = PagedEmbedding.open(tmp_path / "t", store=second)
    train(resumed, PagedOptimizer(resumed, kind, **options), range(10, 20))
    assert torch.equal(resumed.to_tensor(), whole.to_tensor())
    with pytest.raises(TracereelError, match=f"holds the state of {kind.__name__}"):
        PagedOptimizer(resumed, optim.Adadelta)


def test_a_stored_version_1_table_opens_whole_and_resumes(tmp_path):
    """It was saved after five steps of Adam."""
    stored = PagedEmbedding.open(shutil.copytree(ROOT / "tests/samples/table-v1", tmp_path / "t"), device="cpu")
    fresh = PagedEmbedding.from_pretrained(WEIGHT, device="cpu")
    train(fresh, PagedOptimizer(fresh, optim.Adam), range(9))
    train(stored, PagedOptimizer(stored, optim.Adam), range(5, 9))
    torch.testing.assert_close(stored.to_tensor(), fresh.to_tensor(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "ids", [torch.tensor(3), torch.zeros(0, 2, dtype=torch.long), torch.tensor([[1, 1], [29, 0]], dtype=torch.int32)]
)
def test_it_is_called_like_nn_embedding(ids):
    table = PagedEmbedding.from_pretrained(WEIGHT, store="disk", device="cpu")
    output = table(ids)
    assert torch.equal(output, nn.functional.embedding(ids, WEIGHT))
    output.sum().backward()
    PagedOptimizer(table, optim.Adam).step()
    assert (table.to_tensor() != WEIGHT).any(dim=1).nonzero().flatten().tolist() == ids.unique().tolist()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda table: table(torch.tensor([30])), "no row 30"),
        (lambda table: table(torch.tensor([-1])), "no row -1"),
        (lambda table: table(torch.tensor([1.0])), "integers"),
        (lambda table: PagedOptimizer(table, optim.LBFGS), "LBFGS cannot be paged"),
        (lambda table: PagedOptimizer(table, optim.NAdam), "NAdam cannot be paged"),
        (lambda table: PagedOptimizer(table, optim.Adam, lr=-1), "options"),
        (lambda table: table.save(), "no path"),
        (lambda table: PagedEmbedding(3, 3, dtype=torch.bfloat16), "bfloat16"),
    ],
)
def test_misuse_is_refused(misuse, words):
    with pytest.raises(TracereelError, match=words):
        misuse(PagedEmbedding.from_pretrained(WEIGHT))


def test_a_step_uses_its_gradients_up_and_a_frozen_table_has_none():
    table = PagedEmbedding(2, 1, init="zeros")
    model, optimizer = nn.Sequential(table), PagedOptimizer(table, optim.SGD, lr=1)
    for _ in range(4):
        model.zero_grad()
        model(torch.tensor([0])).sum().backward()
        optimizer.step()
    assert table.to_tensor().tolist() == [[-4], [0]]
    assert not table.requires_grad_(False)(torch.tensor([0])).requires_grad


def test_the_audit_notices_a_row_that_is_not_written_back(recording, tmp_path):
    lines = recording("words").read_text().splitlines()
    lines.remove(next(line for line in lines if json.loads(line).get("type") == "page_out"))
    (tmp_path / "run.jsonl").write_text("\n".join(lines))
    assert [finding.rule for finding in violations(audit(tracereel.read(tmp_path / "run.jsonl").run()))] == [
        "write-back"
    ]


def test_the_command_learns_from_a_text_and_keeps_its_table(cli, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(["red green blue"] * 50 + ["cat dog émeu"] * 50), encoding="utf-16")
    arguments = (
        "table",
        "--text",
        "text.txt",
        "--dim",
        8,
        "--store",
        "disk",
        "--optimizer",
        "adamw",
        "--path",
        "vectors",
        "--live",
    )
    assert "written back" in cli(*arguments).stdout
    with tracereel.RowStore.open(tmp_path / "vectors") as store:
        blue, cat, dog, green = store.get(np.arange(4))
    assert min(blue @ green, cat @ dog) > max(blue @ cat, dog @ green)
    assert_bad_input(cli(*arguments), "never overwrites")
    assert_bad_input(cli("table", "--optimizer", "lion"), "lion", "SparseAdam")
    assert_bad_input(cli("table", "--text", "absent.txt"), "absent.txt")
