"""Observes plain and Accelerate-prepared DataLoaders."""

import copy
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any

from simulator.observers.passes import Observed, Pass, is_a, samplers_of
from simulator.observers.patches import Patches
from simulator.ranks.place import Place
from simulator.sharding.journal import OWN_LOADERS
from simulator.trace import events


class Loaders:
    def __init__(self, patches: Patches) -> None:
        self._observed: weakref.WeakKeyDictionary[Any, Observed] = weakref.WeakKeyDictionary()
        self._drawn: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._prepared: weakref.WeakKeyDictionary[Any, Pass | None] = weakref.WeakKeyDictionary()
        self._streams: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._broadcasts: list[tuple[int, int]] = []

    def _begin(self, loader: Any, engine: str, dispatcher: Any = None) -> Pass:
        if loader not in self._observed:
            self._observed[loader] = Observed(loader, engine, dispatcher)
        observed = self._observed[loader]
        observed.epochs += 1
        observed.journal.new_epoch()
        return Pass(observed, observed.epochs - 1)

    def iterate(self, original: Callable[..., Any], loader: Any) -> Any:
        if loader._iterator is not None:  # Persistent workers start over on the same iterator.
            self._drawn.pop(loader._iterator, None)
        iterator = original(loader)
        its_pass = self._prepared.get(loader)
        plain = (
            loader not in self._prepared and loader not in OWN_LOADERS and not is_a(loader.dataset, "IterableDataset")
        )
        if plain and (
            Place.of_this_process().ranks > 1 or any(is_a(s, "DistributedSampler") for s in samplers_of(loader))
        ):
            its_pass = self._begin(loader, "torch")
        # Workers that may overtake each other leave no way to match a batch with its indices.
        if its_pass is not None and (getattr(loader, "in_order", True) or not loader.num_workers):
            self._passes[iterator] = its_pass
            if not its_pass.loader.stream:
                self._drawn.setdefault(iterator, deque())
        else:
            self._drawn.pop(iterator, None)
        return iterator

    def draw(self, original: Callable[..., Any], iterator: Any) -> Any:
        index = original(iterator)
        # Workers are handed indices before the iterator is known to be wanted.
        if iterator in self._drawn or (iterator._num_workers and not iterator._num_yielded):
            self._drawn.setdefault(iterator, deque()).append(list(index) if isinstance(index, list) else index)
        return index

    def fetch(self, original: Callable[..., Any], iterator: Any) -> Any:
        if (its_pass := self._passes.get(iterator)) is None:
            return original(iterator)
        began = its_pass.begin_step()
        before, waiting = its_pass.read, len(its_pass.fetched)
        if its_pass.loader.stream:
            its_pass.fetched.append([])
        try:
            batch = original(iterator)
        except StopIteration:
            if not its_pass.looks_ahead:
                self._passes.pop(iterator).end()
            raise
        finally:
            drawn: Any = self._drawn[iterator].popleft() if self._drawn.get(iterator) else None
        if its_pass.loader.stream:
            its_pass.note(events.Read, began, waiting, samples=list(range(before, its_pass.read)))
            return batch
        try:
            samples = [
                operator.index(index) % (its_pass.loader.size or 2**63)
                for index in (
                    drawn if isinstance(drawn, list | tuple | range) or getattr(drawn, "shape", None) else [drawn]
                )
            ]
        except TypeError:  # Keys that are not numbers cannot be traced, and the script must go on all the same.
            del self._passes[iterator]
            self._drawn.pop(iterator, None)
            return batch
        its_pass.note(events.Read, began, waiting, samples=samples)
        its_pass.fetched.append(samples) if its_pass.looks_ahead else its_pass.deliver(samples)
        return batch

    def prepared(self, original: Callable[..., Any], outer: Any) -> Iterator[Any]:
        base = outer.base_dataloader
        if is_a(base.dataset, "IterableDataset") and (
            base.num_workers or not is_a(base.dataset, "IterableDatasetShard")
        ):
            self._prepared[base] = None
            yield from original(outer)
            return
        self._prepared[base] = its_pass = self._begin(base, "accelerate")
        its_pass.looks_ahead, skipped = True, outer.skip_batches
        its_pass.step = skipped + sum(getattr(sampler, "skip_batches", 0) for sampler in samplers_of(base))
        if its_pass.loader.stream:
            self._streams[base.dataset] = its_pass
        for batch in original(outer):
            while skipped and its_pass.fetched:
                skipped -= its_pass.fetched.popleft() is not None
            if its_pass.fetched:
                its_pass.deliver(its_pass.fetched.popleft())
            yield batch
        its_pass.end()

    def number_stream(self, original: Callable[..., Any], shard: Any) -> Iterator[Any]:
        its_pass = self._streams.get(shard)
        if its_pass is None:
            yield from original(shard)
            return
        stand_in = copy.copy(shard)
        stand_in.dataset = _Numbered(shard.dataset, its_pass)
        for position, sample in original(stand_in):
            its_pass.fetched[-1].append(position)
            yield sample

    def broadcast(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import find_batch_size

        began, received = perf_counter_ns(), original(batch, *args, **kwargs)
        self._broadcasts[:] = [(began, find_batch_size(received))] if received is not None else []
        return received

    def dispatched(self, original: Callable[..., Any], outer: Any) -> Iterator[Any]:
        """Only rank 0 knows the indices, so samples are numbered by their position in what it sends."""
        self._prepared[outer.base_dataloader] = None
        its_pass, slicer = self._begin(outer.base_dataloader, "accelerate", outer), outer.slice_fn
        cuts: list[tuple[slice, int, int]] = []

        def note_slice(batch: Any, cut: slice, **ranks: Any) -> Any:
            if not cuts or cuts[-1][1] != self._broadcasts[0][0]:
                its_pass.read += self._broadcasts[0][1]
            cuts[:] = [(cut, *self._broadcasts[0])]
            return slicer(batch, cut, **ranks)

        its_pass.step, batches = outer.skip_batches, original(outer)
        while True:
            its_pass.begin_step()
            outer.slice_fn = note_slice
            try:
                batch = next(batches)
            except StopIteration:
                break
            finally:
                outer.slice_fn = slicer
            cut, began, count = cuts[-1]
            sent = list(range(its_pass.read - count, its_pass.read))
            whole = sent + list(range(min(its_pass.loader.place.ranks, its_pass.read)))
            its_pass.note(events.Broadcast, began, src=0, samples=whole[: max(count, cut.stop)])
            own = whole[cut]
            its_pass.deliver(own, (cut.start, 1, [index for index in range(len(own)) if cut.start + index >= count]))
            yield batch
        its_pass.end()


class _Numbered:
    def __init__(self, stream: Any, its_pass: Pass) -> None:
        self._stream, self._pass = stream, its_pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for position, sample in enumerate(self._stream):
            self._pass.read = position + 1
            yield position, sample


def patch_torch(patches: Patches, module: Any) -> None:
    loaders = patches.shared(Loaders)
    patches.wrap(module.DataLoader, "__iter__", loaders.iterate)
    patches.wrap(module._BaseDataLoaderIter, "_next_index", loaders.draw)
    patches.wrap(module._BaseDataLoaderIter, "__next__", loaders.fetch)


def patch_accelerate(patches: Patches, module: Any) -> None:
    loaders = patches.shared(Loaders)
    patches.wrap(module.DataLoaderShard, "__iter__", loaders.prepared)
    patches.wrap(module.IterableDatasetShard, "__iter__", loaders.number_stream)
    patches.wrap(module.DataLoaderDispatcher, "__iter__", loaders.dispatched)
    patches.wrap(module, "broadcast", loaders.broadcast)
