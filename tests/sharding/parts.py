"""Datasets and samplers for the tests. They are in a module so that ranks and workers can unpickle them."""

import random
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import tracereel


class Stream(IterableDataset):
    """Each worker takes its share, as torch's documentation advises."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(self.size) if worker is None else range(worker.id, self.size, worker.num_workers))


class ShuffledStream(Stream):
    """Draws from all three global generators as it goes, as a shuffle buffer does."""

    def __iter__(self):
        left = list(super().__iter__())
        while left:
            yield left.pop((random.randrange(99) + np.random.randint(99) + torch.randint(99, ()).item()) % len(left))


class Buckets:
    """A batch sampler with batches of the given sizes."""

    def __init__(self, sizes, **attributes):
        self.sizes = sizes
        vars(self).update(attributes)

    def __len__(self):
        return len(self.sizes)

    def __iter__(self):
        indices = iter(range(sum(self.sizes)))
        return ([next(indices) for _ in range(size)] for size in self.sizes)


class GlobalShuffle:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        order = np.random.permutation(self.size)[torch.randperm(self.size).numpy()].tolist()
        return iter(random.sample(order, self.size))


class PrivateShuffle(GlobalShuffle):
    """No seed can reach this one."""

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


def loader_of(size, batch_size, stream=False, **options):
    return DataLoader(Stream(size) if stream else range(size), batch_size, collate_fn=list, **options)


def quietly_shard(loader, *arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return tracereel.shard(loader, *arguments, **options)


def on_each_rank(ranks, loader, **options):
    return [quietly_shard(loader, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def run_listing(code, device, progress):
    batches = []
    names = {"DataLoader": DataLoader, "IterableDataset": IterableDataset, "tracereel": tracereel}
    exec(code, names | {"train": lambda batch: batches.append(batch.tolist())})
    return batches
