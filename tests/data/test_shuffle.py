import threading
import time

import numpy as np
import pytest

from sae_jax.data import Samples, Split, lazy
from sae_jax.data.shuffle import ReadAhead, Shuffle
from sae_jax.studies.learn.tiling import Tiling

ROWS = np.r_[:50_000, 60_000:100_003][:, None]


@pytest.mark.parametrize("window_rows", [10_000, 10**6])
def test_each_epoch_has_each_row_once_in_a_new_order(window_rows):
    stream = Shuffle(ROWS, window_rows).read(0, 2 * 90_003).reshape(2, -1)
    for epoch in stream:
        np.testing.assert_array_equal(np.sort(epoch), np.r_[:50_000, 60_000:100_003])
    assert np.mean(stream[0] == stream[1]) < 0.001


def test_any_position_is_found_again_without_the_ones_before():
    stream = Shuffle(ROWS, 10_000).read(0, 130_000)
    for start in (120_000, 89_000):
        again = Shuffle(ROWS, 10_000).read(start, 10_000)
        np.testing.assert_array_equal(again, stream[start : start + 10_000])


def test_every_batch_mixes_sorted_sources_about_as_well_as_a_full_shuffle():
    stream = Shuffle(np.arange(100_000)[:, None], 10_000).read(0, 100_000)
    counts = np.array([np.bincount(b // 10_000, minlength=10) for b in stream.reshape(-1, 500)])
    assert counts.std() < 1.25 * (500 * 0.1 * 0.9) ** 0.5


def test_the_next_read_starts_unasked_and_readers_share_it():
    calls, started = [], threading.Event()

    def read(number):
        calls.append(number)
        if number == 1:
            started.set()
        return -number

    ahead = ReadAhead(read)
    ahead(0)
    assert started.wait(30)
    assert [ahead(number) for number in (1, 0, 1, 2, 2)] == [-1, 0, -1, -2, -2]
    assert calls[:3] == [0, 1, 2]


def test_patch_rows_are_all_the_patches():
    images = np.random.default_rng(0).integers(256, size=(3, 5, 4, 2), dtype=np.uint8)
    split = Split(Samples(*[np.arange(3)] * 3), np.arange(3), {"x": images})
    rows = Tiling((5, 4, 2), (2, 3, 2)).training_rows(split)
    expected = [i[y : y + 2, x : x + 3].ravel() for x in range(2) for y in range(4) for i in images]
    np.testing.assert_array_equal(np.asarray(rows), expected)


def test_after_a_slow_read_all_blocks_are_read_side_by_side_and_then_in_turn_again():
    everyone, threads = threading.Barrier(7, timeout=30), []

    def read(numbers):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            time.sleep(0.05)
        elif len(threads) <= 8:
            everyone.wait()  # Reads in turn would never all arrive.
        return numbers[:, None]

    shards = [lazy.LazyArray(read, (size, 1), np.dtype(int)) for size in (1, 70)]
    rows = lazy.concatenated(shards, np.dtype(int), "The shards")
    wanted = np.r_[61:0:-10, 0]
    np.testing.assert_array_equal(np.asarray(rows[wanted])[:, 0], (wanted - 1).clip(0))
    for _ in range(50):
        np.asarray(rows[:1])
    assert threading.current_thread() in threads[8:]


@pytest.mark.parametrize(
    "numbers", [[], [7], [0, 1, 3, 7, 12, 13, 99], [5, 5, 4, 8, 2, 90, 91], [*range(0, 100, 2)]]
)
def test_rows_are_read_through_short_gaps_and_in_any_order(tmp_path, numbers):
    rows = np.arange(300.0).reshape(100, 3)
    (path := tmp_path / "rows").write_bytes(b"head" + rows.tobytes())
    stored = lazy.stored(path, 4, rows.shape, rows.dtype)
    for array in (stored, lazy.concatenated([stored[:50], stored[50:]], rows.dtype, "The rows")):
        np.testing.assert_array_equal(array[np.array(numbers, int)], rows[numbers])
