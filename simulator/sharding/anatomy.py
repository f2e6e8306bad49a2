"""Takes a user's DataLoader apart, and refuses one that cannot be sharded."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from simulator.errors import InputError

_SHARDERS = {"ShardedLoader", "DistributedSampler"} | {
    "DataLoaderShard",
    "DataLoaderDispatcher",
    "BatchSamplerShard",
    "IterableDatasetShard",
}
_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """The sampler, the one that it wraps, and so on."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


def require_shardable(loader: Any) -> None:
    for part in (*nested_samplers(loader), getattr(loader, "dataset", None)):
        by_name = _SHARDERS.intersection(cls.__name__ for cls in type(part).__mro__)
        # Home-made distributed samplers keep torch's attribute; `datasets` marks a stream that is split by node.
        if by_name or getattr(part, "num_replicas", 1) != 1 or getattr(part, "_distributed", None) is not None:
            raise InputError(
                f"This loader is sharded already, by its {type(part).__name__}. Sharding it again would lose most "
                "of the data. Give `shard` a loader over the whole dataset."
            )
    if not isinstance(loader, DataLoader):
        raise InputError(f"`shard` takes a torch DataLoader, not a {type(loader).__name__}. Wrap the dataset in one.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(f"{type(loader).__name__} has its own __iter__, which sharding would skip. Use a DataLoader.")


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def batch_sampler_of(loader: DataLoader[Any]) -> Any:
    """What makes the batches, or None if the loader hands out its items one by one."""
    if loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler):
        return loader.sampler
    return loader.batch_sampler


def kept_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """`in_order` is not among them: the ranks must take the steps in one order."""
    return {name: getattr(loader, name) for name in _KEPT}
