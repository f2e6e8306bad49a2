"""Iterates one rank's share of a dataset of indices, beside Accelerate's shard in the same run.

python -m benchmarks.sharding
"""

import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

import tracereel
from benchmarks.timing import race


def plain(size: int, batch_size: int, shuffle: bool) -> DataLoader[Any]:
    """Reading and collating cost next to nothing here, so that the dealing shows."""
    return DataLoader(range(size), batch_size, shuffle=shuffle, collate_fn=len)  # type: ignore[arg-type]


def contestants(size: int, batch_size: int, ranks: int, shuffle: bool, trace: Path) -> dict[str, Callable[[], int]]:
    def accelerate() -> int:
        return sum(prepare_data_loader(plain(size, batch_size, shuffle), num_processes=ranks, process_index=0))

    def unrecorded() -> int:
        return sum(tracereel.shard(plain(size, batch_size, shuffle), rank=0, world_size=ranks))

    def recorded() -> int:
        with tracereel.record(trace):
            return unrecorded()

    return {"accelerate": accelerate, "unrecorded": unrecorded, "recorded": recorded}


def peak_megabytes(run: Callable[[], int]) -> float:
    """Python's own allocations. The shuffled order is a tensor of 8 bytes a sample on top."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(trace: Path) -> None:
    print("1,000,000 indices; time as a multiple of Accelerate's (targets: 1.0 unrecorded, 1.5 recorded)")
    print("batch  ranks  shuffle  Accelerate  unrecorded  recorded")
    for batch_size, ranks, shuffle in ((32, 8, False), (32, 8, True), (32, 2, True), (4, 4, True), (1024, 2, False)):
        runners = contestants(10**6, batch_size, ranks, shuffle, trace)
        assert len({run() for run in runners.values()}) == 1, "all must deliver the same number of samples"
        theirs, off, on = race(runners, rounds=7).values()
        print(f"{batch_size:5}  {ranks:5}  {shuffle!s:>7}  {theirs:8.3f} s  {off / theirs:10.2f}  {on / theirs:8.2f}")

    print("\nGrowth, recorded, with batch 32, 8 ranks and shuffling")
    print("   indices   seconds   ns per index   peak MB in Python")
    for size in (10**6, 3 * 10**6, 10**7):
        run = contestants(size, 32, 8, True, trace)["recorded"]
        (seconds,) = race({"recorded": run}, rounds=3).values()
        print(f"{size:10,}  {seconds:8.2f}  {seconds / size * 1e9:13.0f}  {peak_megabytes(run):18.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "run.jsonl")
