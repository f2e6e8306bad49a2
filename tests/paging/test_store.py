import errno
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulator.paging import matrices, table
from tracereel import RowStore, TracereelError


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    """So that small tables fill, clean and reuse many segments, and are made in many chunks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "SEGMENT_BYTES", 64)
        patch.setattr(table, "_CHUNK_BYTES", 1000)
        yield


def whole(store):
    return store.get(np.arange(store.shape[0]))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16", ">f4"])
@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_any_number_type_goes_in_and_out_as_npy(tmp_path, dtype, store):
    np.save(tmp_path / "in.npy", array := np.asfortranarray(np.arange(300).reshape(100, 3) % 100).astype(dtype))
    rows = RowStore.from_array(tmp_path / "in.npy", store=store)
    rows.put([[7, 3], [7, 99]], array[:4].reshape(2, 2, 3))
    array[[3, 7, 99]] = array[[1, 2, 3]]
    rows.export(tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), array)
    assert np.array_equal(RowStore.open(tmp_path / "out.npy").get([[5]]), array[[[5]]])


@pytest.mark.parametrize(("init", "spread"), [("uniform", 2 / 3**0.5), ("normal", 2)])
def test_random_values_are_seeded_and_cover_every_row(init, spread):
    first, again, other = (
        whole(RowStore(1001, 8, init=init, scale=2, seed=seed, store=store))
        for seed, store in ((1, "cpu"), (1, "disk"), (2, "cpu"))
    )
    assert np.array_equal(first, again) and (first != other).all()
    assert len(np.unique(first, axis=0)) == 1001
    assert (first.mean(), first.std()) == pytest.approx((0, spread), abs=0.08)


def test_co_occurrence_counts():
    counts, expected = RowStore(5, 5, "int32", store="disk"), np.zeros((5, 5), np.int32)
    rows, columns = np.random.default_rng(0).integers(5, size=(2, 200))
    counts.add_at(rows, 1, columns)
    np.add.at(expected, (rows, columns), 1)
    assert np.array_equal(whole(counts), expected)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["save", "reopen"]) | st.lists(st.integers(0, 19), max_size=25), min_size=10, max_size=50)
)
def test_the_log_agrees_with_an_array_through_saves_and_reopenings(actions):
    with tempfile.TemporaryDirectory() as folder:
        now = saved = np.arange(40.0).reshape(20, 2)
        store = RowStore.from_array(now, store="disk", path=Path(folder, "t"))
        for action in actions:
            if action == "save":
                store.save()
                saved = now
            elif action == "reopen":
                store.close()
                store, now = RowStore.open(Path(folder, "t")), saved
            else:
                store.add_at(action, 1)
                now = now + np.bincount(np.array(action, int), minlength=20)[:, None]
            assert np.array_equal(whole(store), now)


def test_disk_use_stays_bounded(tmp_path):
    store, generator, sizes = RowStore(200, 2, "f8", store="disk", path=tmp_path / "t"), np.random.default_rng(0), []
    for step in range(1500):
        store.add_at(generator.integers(200, size=20), 1)
        if step % 300 == 0:
            store.save()
        sizes.append((tmp_path / "t/rows.log").stat().st_size)
    assert whole(store).sum() == 1500 * 20 * 2
    assert max(sizes) <= 5.5 * 200 * 16


def count_for_ever(path, saves):
    matrices.SEGMENT_BYTES = 64
    store = RowStore.open(path)
    while True:
        for half in np.arange(50).reshape(2, 25):
            store.add_at(half, 1)
        store.save()
        saves.value = int(store.get(0)[0])


@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_after_a_kill_at_any_moment_it_opens_as_of_its_last_save(tmp_path, store):
    RowStore(50, 2, "i8", store=store, path=tmp_path / "t").close()
    context = multiprocessing.get_context("fork")
    saves = context.RawValue("q", 0)
    for attempt, share in enumerate(np.random.default_rng(0).random(24)):
        before, started = saves.value, time.monotonic()
        (process := context.Process(target=count_for_ever, args=(tmp_path / "t", saves), daemon=True)).start()
        # Disks differ too much for a fixed delay. Every other writer gets to save, which times the kills.
        if attempt % 2 == 0:
            while saves.value == before:
                assert process.is_alive()
                time.sleep(0.001)
            until_a_save = time.monotonic() - started
        time.sleep(share * until_a_save)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        with RowStore.open(tmp_path / "t") as opened:
            (count,) = np.unique(whole(opened))
        assert count in (saves.value, saves.value + 1)
        saves.value = count
    assert count >= 12


@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_a_disk_that_fills_at_any_write_loses_nothing_that_was_saved(tmp_path, monkeypatch, store):
    def failing(original):
        def call(*args):
            nonlocal room
            if (room := room - 1) < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*args)

        return call

    room, expected = 10**9, 0
    RowStore(6, 2, "i8", store=store, path=tmp_path / "t").close()
    for name in ("pwrite", "fsync", "ftruncate"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for allowed in range(100):
        with RowStore.open(tmp_path / "t") as opened:
            (count,) = np.unique(whole(opened))
            assert count in (expected, expected + 1)
            room, expected = allowed, count
            try:
                opened.add_at(np.arange(6), 1)
                opened.save()
                break
            except TracereelError as error:
                assert "No space left" in str(error)
    assert 2 < allowed < 99


def test_nothing_is_overwritten_and_a_writer_is_alone(tmp_path):
    first = RowStore(3, 2, store="disk", path=tmp_path / "t")
    np.save(tmp_path / "a.npy", np.ones((2, 2)))
    for misuse, words in (
        (lambda: RowStore(9, 9, path=tmp_path / "t"), "never overwrites"),
        (lambda: RowStore(9, 9, path=tmp_path / "a.npy"), "never overwrites"),
        (lambda: RowStore.open(tmp_path / "t"), "open elsewhere"),
        (lambda: RowStore.open(tmp_path), "not a table"),
        (lambda: RowStore.open(tmp_path / "a.npy").put(0, 1), "reading only"),
        (lambda: RowStore(2, 2, "u1").put(0, 300), "do not fit"),
        (lambda: first.put([0, 1], np.ones((3, 2))), "shape"),
        (lambda: first.add_at(0, 1, columns=2), "no column 2"),
    ):
        with pytest.raises(TracereelError, match=words):
            misuse()
    first.close()
    assert RowStore.open(tmp_path / "t", readonly=True).shape == (3, 2)


def test_threads_take_turns_and_a_fork_may_read_but_not_write(tmp_path):
    store = RowStore(8, 1, "i8", store="disk", path=tmp_path / "t")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: store.add_at([row % 8], 1), range(800)))

    def in_a_fork():
        with pytest.raises(TracereelError, match="fork"):
            store.put(0, 0)
        assert (whole(store) == 100).all()

    (process := multiprocessing.get_context("fork").Process(target=in_a_fork)).start()
    process.join()
    assert process.exitcode == 0
