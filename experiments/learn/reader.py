"""Time the way from shards to batches: python -m experiments.learn.reader.

The shards are in the page cache. For a network disk, each read of a file first sleeps for 30 ms.
"""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from sae_jax.data import Dataset, Source
from sae_jax.engine.scheduler import compute
from sae_jax.studies.learn import plan
from sae_jax.studies.learn.study import STUDY

SHARDS, ROWS, WIDTH, LATENCY = 16, 65_536, 768, 0.03
_OPEN = Path.open


def open_slowly(path: Path, *arguments: str) -> object:
    file = _OPEN(path, *arguments)

    class Slow:
        seek, __exit__ = file.seek, file.__exit__

        def __enter__(self) -> object:
            return self

        def readinto(self, buffer: memoryview) -> int:
            time.sleep(LATENCY)
            return file.readinto(buffer)

    return Slow()


def opened(folder: Path) -> tuple[float, Dataset]:
    started = time.monotonic()
    data = STUDY.load(Source(str(folder)), None)
    return time.monotonic() - started, data


def gigabytes_a_second(data: Dataset, *, slow: bool) -> float:
    s = STUDY.resolve(STUDY.settings.of({"batch_size": 4096, "hidden": 64, "active": 8}), data)
    feed = compute(plan.training_tasks(s, data)[1].inputs[1])
    with mock.patch.object(Path, "open", open_slowly if slow else _OPEN):
        size, number, started = 0, 0, time.monotonic()
        while time.monotonic() - started < 10:
            size += jax.block_until_ready(jax.device_put(feed.read(number))).rows.nbytes
            number += 1
    return size / (time.monotonic() - started) / 1e9


def main() -> None:
    rng = np.random.default_rng(0)
    for kind in ("float32", "float16"):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"], folder = scratch, Path(scratch, "shards")
            folder.mkdir()
            for number in range(SHARDS):
                rows = rng.standard_normal((ROWS, WIDTH), "f4")
                np.save(folder / f"{number}.npy", rows.astype(kind))
            os.sync()
            time.sleep(3)  # What was found in a file this new is not remembered.
            (first, _), (again, data) = opened(folder), opened(folder)
            quick, slow = (gigabytes_a_second(data, slow=slow) for slow in (False, True))
            cells = f"{quick:.1f} GB/s | {slow:.2f} GB/s | {first:.1f} s | {again:.1f} s"
            print(f"| {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
