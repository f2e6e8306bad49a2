"""Each rank's samples against Accelerate's and torch's, over every small case."""

import os
from functools import partial
from itertools import product

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import tracereel
from simulator.ranks.launcher import launch
from simulator.sharding.dealing import Rule
from simulator.sharding.forecast import forecast
from simulator.trace.audit import audit
from simulator.trace.replay import Replay
from tests.sharding.parts import Buckets, Stream, flat, loader_of, on_each_rank, quietly_shard

BOTH = (False, True)
SWEEPS = [(14, 4, 3), pytest.param((41, 8, 6), marks=pytest.mark.slow)]


def cases(sweep):
    size, batch_size, ranks = sweep
    return product(range(size + 1), range(1, batch_size + 1), range(1, ranks + 1), BOTH)


def accelerates(loader, ranks, rank, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=ranks, process_index=rank, **options)


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("shuffle", BOTH)
@pytest.mark.parametrize("even", BOTH)
@pytest.mark.parametrize("deal", ["batches", "split"])
def test_indexed_datasets_are_dealt_as_accelerate_deals_them(sweep, deal, even, shuffle):
    for size, batch_size, ranks, drop_last in cases(sweep):
        # With one rank, Accelerate leaves the loader as it is.
        if ranks == 1 or (deal == "split" and batch_size % ranks) or (shuffle and not size):
            continue
        make = partial(loader_of, size, batch_size, drop_last=drop_last, shuffle=shuffle)
        for rank, ours in enumerate(on_each_rank(ranks, make(), deal=deal, even_batches=even, seed=7)):
            options = {"split_batches": deal == "split", "even_batches": even}
            theirs = accelerates(make(), ranks, rank, use_seedable_sampler=True, data_seed=7, **options)
            for epoch in range(1 + shuffle):
                theirs.set_epoch(epoch)
                length, expected = len(ours), [batch for batch in theirs if batch is not None]
                assert (list(ours), length) == (expected, len(expected)), (size, batch_size, ranks, drop_last, rank)


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("deal", ["batches", "split"])
def test_streams_are_dealt_as_accelerate_deals_them(sweep, deal):
    for size, batch_size, ranks, drop_last in cases(sweep):
        if ranks == 1 or (deal == "split" and batch_size % ranks):
            continue
        loader = loader_of(size, batch_size, stream=True, drop_last=drop_last)
        for rank, ours in enumerate(on_each_rank(ranks, loader, deal=deal)):
            theirs = accelerates(loader, ranks, rank, split_batches=deal == "split")
            assert list(ours) == [batch for batch in theirs if batch is not None]


@pytest.mark.parametrize("sweep", SWEEPS)
@pytest.mark.parametrize("shuffle", BOTH)
def test_stride_deals_as_distributed_sampler(sweep, shuffle):
    for size, batch_size, ranks, drop_last in cases(sweep):
        if not size:
            continue
        loader = loader_of(size, batch_size, drop_last=drop_last, shuffle=shuffle)
        for rank, ours in enumerate(on_each_rank(ranks, loader, deal="stride")):
            sampler = DistributedSampler(range(size), ranks, rank, shuffle=shuffle, drop_last=drop_last)
            theirs = loader_of(size, batch_size, drop_last=drop_last, sampler=sampler)
            for epoch in range(2):
                sampler.set_epoch(epoch)
                assert (len(ours), list(ours)) == (len(theirs), list(theirs))


@pytest.mark.parametrize("even", BOTH)
def test_batches_of_unequal_size_are_dealt_as_accelerate_deals_them(even):
    for count, ranks, drop_last in product(range(1, 9), (2, 3, 4), BOTH):
        sampler = Buckets([3, 1, 4, 1, 5, 2, 6, 2][:count], drop_last=drop_last)
        loader = DataLoader(range(24), batch_sampler=sampler, collate_fn=list)
        for rank, ours in enumerate(on_each_rank(ranks, loader, even_batches=even)):
            expected = [batch for batch in accelerates(loader, ranks, rank, even_batches=even) if batch is not None]
            assert (len(ours), list(ours)) == (len(expected), expected)


def test_a_custom_batch_sampler_with_a_batch_size_is_dealt_like_torchs_own():
    for size, deal, even, ranks in product(range(1, 20), ("batches", "split", "none"), BOTH, (1, 2, 4)):
        sampler = Buckets([4] * (size // 4) + [size % 4] * bool(size % 4), batch_size=4)
        custom, stock = DataLoader(range(size), batch_sampler=sampler, collate_fn=list), loader_of(size, 4)
        ours, expected = (on_each_rank(ranks, loader, deal=deal, even_batches=even) for loader in (custom, stock))
        assert [(len(each), list(each)) for each in ours] == [(len(each), list(each)) for each in expected]


def test_none_and_a_lone_rank_yield_the_loaders_own_batches():
    for (size, batch_size, ranks, drop_last), stream in product(cases((9, 4, 3)), BOTH):
        loader = loader_of(size, batch_size, stream, drop_last=drop_last)
        for ours in (*on_each_rank(ranks, loader, deal="none"), quietly_shard(loader)):
            assert list(ours) == list(loader)


def test_uneven_dealing_is_even_dealing_without_the_padding():
    for (size, batch_size, ranks, _), deal, stream in product(cases((10, 3, 3)), ("batches", "stride"), BOTH):
        loader = loader_of(size, batch_size, stream)
        evens, unevens = (on_each_rank(ranks, loader, deal=deal, even_batches=even) for even in (True, False))
        for even, uneven in zip(evens, unevens, strict=True):
            real = [[s for s, padding in zip(batch, even.padded, strict=True) if not padding] for batch in even]
            assert list(uneven) == [batch for batch in real if batch]
        assert sorted(flat(flat(unevens))) == list(range(size))


def dispatch_both_ways(sweep, device, progress):
    from accelerate import PartialState

    ranks, rank = dist.get_world_size(), dist.get_rank()
    os.environ.update(WORLD_SIZE=str(ranks), RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    assert PartialState(cpu=True).num_processes == ranks
    outcomes = {}
    for case in product(range(ranks, sweep[0] + 1), range(1, sweep[1] + 1), BOTH, BOTH, BOTH):
        size, batch_size, split, drop_last, stream = case
        # Accelerate raises where the epoch is empty.
        if (split and batch_size % ranks) or (drop_last and size < batch_size * (1 if split else ranks)):
            continue
        loader = DataLoader(Stream(size) if stream else range(size), batch_size, drop_last=drop_last)
        ours = quietly_shard(loader, "split" if split else "batches", dispatch=True)
        options = {"split_batches": split, "dispatch_batches": True, "put_on_device": True, "device": device}
        theirs = accelerates(loader, ranks, rank, **options)
        outcomes[case] = [[batch.tolist() for batch in each] for each in (ours, theirs)], stream or len(ours)
    return outcomes


@pytest.mark.parametrize(
    ("ranks", "sweep"), [(3, (10, 3)), *(pytest.param(ranks, (21, 4), marks=pytest.mark.slow) for ranks in (2, 3, 4))]
)
def test_dispatch_deals_as_accelerates_dispatcher_on_real_ranks(ranks, sweep):
    for outcomes in launch(partial(dispatch_both_ways, sweep), ranks):
        assert len(outcomes) > 50
        for case, ((ours, theirs), length) in outcomes.items():
            assert ours == theirs, case
            assert length is True or length == len(ours)


def test_the_dry_runs_ledger_is_that_of_the_real_loaders(tmp_path):
    expected = []
    with tracereel.record(tmp_path / "run.jsonl"):
        for (size, batch_size, ranks, drop_last), even, stream in product(cases((7, 2, 3)), BOTH, BOTH):
            for deal in ("batches", "stride", "none", *["split"] * (batch_size % ranks == 0)):
                loader = loader_of(size, batch_size, stream, drop_last=drop_last)
                flat(on_each_rank(ranks, loader, deal=deal, even_batches=even))
                expected.append(forecast(Rule(deal, ranks, batch_size, drop_last, even), size, stream))
    runs = tracereel.read(tmp_path / "run.jsonl").runs
    assert [Replay(run).at_end().epochs.all[0].ledger(run) for run in runs] == expected
    assert flat(map(audit, runs)) == []
