"""What `tracereel shard` runs on each rank: a small regression model under DistributedDataParallel."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset

from simulator.progress import Progress
from simulator.sharding.dealing import Rule
from simulator.sharding.loader import ShardedLoader, shard
from simulator.trace import events

Sample = tuple[torch.Tensor, torch.Tensor]
_FREQUENCIES = (0.9, 1.7, 2.3, 3.1)


def make_sample(index: int) -> Sample:
    """A point and its target, fixed by the index alone."""
    point = [math.sin(frequency * (index + 1)) for frequency in _FREQUENCIES]
    return torch.tensor(point), torch.tensor([0.5 + point[0] - point[1] * point[2]])


class Points(Dataset[Sample]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        return make_sample(index)


class PointStream(IterableDataset[Sample]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __iter__(self) -> Iterator[Sample]:
        return map(make_sample, range(self._count))


def make_model() -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(len(_FREQUENCIES), 16), nn.Tanh(), nn.Linear(16, 1))


class _Averager:
    """DDP's gradient all-reduce, done by hand so that it can be recorded. The model is small enough for one bucket."""

    def __init__(self, loader: ShardedLoader, watched: torch.Tensor) -> None:
        self._journal = loader.journal
        self._watched = watched
        self.epoch = self.step = 0

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        watched = next(g for p, g in zip(bucket.parameters(), bucket.gradients(), strict=True) if p is self._watched)
        before, began = watched.item(), perf_counter_ns()
        dist.all_reduce(gradients)
        gradients /= dist.get_world_size()
        after = watched.item()
        self._journal.note(
            events.AllReduce,
            began,
            epoch=self.epoch,
            step=self.step,
            bytes=gradients.nbytes,
            before=before,
            after=after,
        )
        self.step += 1
        devices: Any = [gradients.device] if gradients.is_cuda else None
        averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
        averaged.set_result(gradients)
        return averaged


@dataclass(frozen=True)
class Training:
    rule: Rule
    samples: int
    stream: bool = False
    shuffle: bool = False
    seed: int = 0
    epochs: int = 1

    def __call__(self, device: torch.device, progress: Progress) -> None:
        total = self.epochs * max(self.rule.steps(self.samples))
        for done, _ in enumerate(self.steps(device), start=1):
            if done % max(1, total // 100) == 0:
                progress(done, total)

    def steps(self, device: torch.device) -> Iterator[nn.Module]:
        """Yields the model in each step, with its gradients averaged and not yet applied."""
        rule, dataset = self.rule, (PointStream if self.stream else Points)(self.samples)
        whole = DataLoader(dataset, rule.batch_size, shuffle=self.shuffle, drop_last=rule.drop_last)
        with warnings.catch_warnings(action="ignore"):  # The command has warned already, once for all ranks.
            loader = shard(whole, rule.deal, even_batches=rule.even, dispatch=rule.dispatch, seed=self.seed)
        net = make_model().to(device)
        model = DistributedDataParallel(net)
        averager = _Averager(loader, net.get_parameter("2.bias"))
        model.register_comm_hook(averager, _Averager.hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        for epoch in range(self.epochs):
            averager.epoch, averager.step = epoch, 0
            # A rank that runs out of batches early keeps joining the all-reduce, with zeros.
            with model.join(enable=len(set(rule.steps(self.samples))) > 1):
                for points, targets in loader:
                    optimizer.zero_grad()
                    nn.functional.mse_loss(model(points.to(device)), targets.to(device)).backward()
                    yield net
                    optimizer.step()
