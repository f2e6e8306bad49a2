import io
import os
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

import tracereel
from simulator.trace.audit import audit
from simulator.trace.replay import Replay
from tests.sharding.parts import (
    Buckets,
    GlobalShuffle,
    PrivateShuffle,
    ShuffledStream,
    Stream,
    flat,
    loader_of,
    on_each_rank,
    seed_everything,
)


def with_pid(samples):
    return {"samples": samples, "pid": os.getpid()}


def noisy(samples):
    """Draws an amount that depends on the samples, so the ranks' generators drift apart."""
    for _ in range(sum(samples) % 5):
        random.random()
    return samples


@pytest.mark.parametrize("persistent", [False, True])
def test_collate_runs_in_the_loaders_workers(persistent):
    loader = DataLoader(range(22), 3, True, num_workers=2, collate_fn=with_pid, persistent_workers=persistent)
    sharded, plain = (tracereel.shard(each, rank=1, world_size=2) for each in (loader, loader_of(22, 3, shuffle=True)))
    next(iter(sharded)), next(iter(plain))
    pids = set()
    for _ in range(2):
        batches = [(batch, sharded.samples) for batch in sharded]
        assert [batch["samples"] for batch, _ in batches] == [samples for _, samples in batches] == list(plain)
        pids |= {batch["pid"] for batch, _ in batches}
    assert len(pids - {os.getpid()}) == (2 if persistent else 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_shuffles_itself_is_dealt_whole_whatever_the_ranks_seeds(workers):
    loaders = on_each_rank(3, DataLoader(ShuffledStream(31), 2, num_workers=workers, collate_fn=noisy))
    epochs = []
    for _ in range(2):
        epochs.append([])
        for rank, loader in enumerate(loaders):
            seed_everything(rank)
            epochs[-1] += [
                s for batch in loader for s, padding in zip(batch, loader.padded, strict=True) if not padding
            ]
        assert sorted(epochs[-1]) == list(range(31))
    assert epochs[0] != epochs[1]


SHUFFLERS = {
    "shuffle": lambda: loader_of(24, 3, shuffle=True),
    "global generators": lambda: loader_of(24, 3, sampler=GlobalShuffle(24)),
    "weighted": lambda: loader_of(24, 3, sampler=WeightedRandomSampler([1] * 24, 24, replacement=False)),
    "batches as items": lambda: DataLoader(
        torch.arange(24), None, sampler=BatchSampler(RandomSampler(range(24)), 3, False), collate_fn=torch.Tensor.tolist
    ),
    "stream": lambda: DataLoader(ShuffledStream(24), 3, collate_fn=list),
}


@pytest.mark.parametrize("name", SHUFFLERS)
def test_ranks_agree_and_reshuffle_even_after_an_early_break(name):
    epochs = [[], []]
    for rank in range(4):
        seed_everything(rank)
        loader = tracereel.shard(SHUFFLERS[name](), rank=rank, world_size=4)
        for batch in loader:
            epochs[0] += batch
            break
        epochs[1] += loader
    assert len(set(epochs[0])) == 12
    assert sorted(flat(epochs[1])) == list(range(24))
    assert flat(epochs[1][::2]) != epochs[0]


def test_the_users_own_random_numbers_are_left_alone():
    seed_everything(0)
    expected = random.random()
    seed_everything(0)
    assert len(list(tracereel.shard(SHUFFLERS["global generators"]()))) == 8
    assert random.random() == expected


def test_the_seed_is_the_argument_or_else_the_generators():
    def order(generator_seed, **options):
        generator = torch.Generator().manual_seed(generator_seed)
        return list(tracereel.shard(loader_of(20, 5, shuffle=True, generator=generator), **options))

    assert order(1) == order(2, seed=1) != order(2)


RESUMABLE = SHUFFLERS | {"private generator": lambda: loader_of(24, 3, sampler=PrivateShuffle(24))}


@pytest.mark.parametrize("taken", [1, 3, 4])
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_saved_state_resumes_in_mid_epoch(name, taken):
    first, second = (tracereel.shard(RESUMABLE[name](), rank=1, world_size=2) for _ in range(2))
    list(first)
    batches = iter(first)
    list(islice(batches, taken))
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.set_epoch(1)
    assert name == "stream" or len(second) == 4 - taken
    assert list(second) == list(batches)
    assert first.state_dict() == second.state_dict()
    assert name == "private generator" or list(second) == list(first)


def test_a_state_from_another_layout_is_refused():
    loader = tracereel.shard(loader_of(24, 3), rank=0, world_size=2)
    next(iter(loader))
    with pytest.raises(tracereel.TracereelError, match="ranks=2"):
        tracereel.shard(loader_of(24, 3), rank=0, world_size=4).load_state_dict(loader.state_dict())
    with pytest.raises(tracereel.TracereelError, match="not the"):
        loader.load_state_dict({})


def test_len_is_right_where_the_samplers_own_is_wrong():
    class Changing(Buckets):
        def set_epoch(self, epoch):
            self.sizes = [2] * (3 + 2 * epoch)

        def __len__(self):
            return 1

    loader = tracereel.shard(DataLoader(range(99), batch_sampler=Changing([])), rank=1, world_size=2)
    for expected in (2, 3, 4):
        assert [len(loader), *(len(loader) for _ in loader)] == [expected] * (1 + expected)


def test_an_endless_sampler_is_dealt_lazily():
    loader = tracereel.shard(loader_of(5, 2, sampler=(index % 5 for index in count())), rank=1, world_size=2)
    assert list(islice(loader, 2)) == [[2, 3], [1, 2]]
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.parametrize("dataset", [range(3), Stream(3)])
def test_a_loader_without_batching_deals_its_items(dataset):
    assert [list(each) for each in on_each_rank(2, DataLoader(dataset, None, collate_fn=str))] == [
        ["0", "2"],
        ["1", "0"],
    ]


def accelerated():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader_of(8, 2), num_processes=2, process_index=0)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: tracereel.shard(loader_of(8, 2)), {}, "sharded already"),
        (lambda: loader_of(8, 2, sampler=DistributedSampler(range(8), 2, 0)), {}, "by its DistributedSampler"),
        (accelerated, {}, "sharded already"),
        (lambda: range(8), {}, "not a range"),
        (lambda: loader_of(8, 3), {"deal": "split", "rank": 0, "world_size": 2}, "multiple of 2"),
        (lambda: loader_of(8, 2), {"deal": "cards"}, "Unknown deal"),
        (lambda: loader_of(8, 2), {"deal": "stride", "dispatch": True}, "cannot deal by 'stride'"),
        (lambda: loader_of(8, 2), {"dispatch": True, "rank": 0, "world_size": 2}, "needs a process group"),
        (lambda: loader_of(8, 2), {"rank": 2, "world_size": 2}, "no rank 2"),
        (lambda: loader_of(8, 2), {"world_size": 2}, "Give rank="),
        (lambda: DataLoader(range(8), batch_sampler=Buckets([8])), {"deal": "stride"}, "break up"),
        (lambda: DataLoader(range(8), batch_sampler=Buckets([8])), {"deal": "split"}, "batch_size"),
    ],
)
def test_what_makes_no_sense_is_refused(make, options, words):
    with pytest.raises(tracereel.TracereelError, match=words):
        tracereel.shard(make(), **options)


def test_uneven_steps_and_empty_epochs_are_reported_before_the_run():
    with pytest.warns(UserWarning, match="1 step on rank 1, and 2 on the others"):
        tracereel.shard(loader_of(10, 4), even_batches=False, rank=0, world_size=2)
    with pytest.warns(UserWarning, match="will be empty"):
        tracereel.shard(loader_of(7, 4, drop_last=True), rank=0, world_size=2)


def test_part_of_an_epoch_claims_nothing_dropped(tmp_path):
    loader = tracereel.shard(loader_of(9, 2, sampler=GlobalShuffle(9)))
    batches = iter(loader)
    next(batches)
    with tracereel.record(tmp_path / "run.jsonl"):
        list(batches), next(iter(loader)), list(loader)
    run = tracereel.read(tmp_path / "run.jsonl").run()
    ledgers = [epoch.ledger(run) for epoch in Replay(run).at_end().epochs.all]
    assert [(ledger.delivered, ledger.dropped) for ledger in ledgers] == [(7, None), (2, None), (9, 0)]
    assert audit(run) == []


def test_a_sampler_may_be_changed_until_its_epoch_starts_and_its_state_loads_safely(tmp_path):
    sampler = torch.utils.data.SubsetRandomSampler(np.arange(4))
    loader = tracereel.shard(loader_of(20, 2, sampler=sampler))
    assert len(loader) == 2
    sampler.indices = np.arange(10, 16)
    batches = iter(loader)
    first = next(batches)
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    assert sorted(first + flat(batches)) == list(range(10, 16))
    assert torch.load(tmp_path / "state.pt")["step"] == 1


def test_a_dataset_that_grows_starts_a_new_run(tmp_path):
    data = [0, 1, 2]
    loader = tracereel.shard(DataLoader(data, 2))
    with tracereel.record(tmp_path / "run.jsonl"):
        for _ in range(2):
            data += flat(batch.tolist() for batch in loader)
    assert [(run.settings["samples"], audit(run)) for run in tracereel.read(tmp_path / "run.jsonl").runs] == [
        (3, []),
        (6, []),
    ]
