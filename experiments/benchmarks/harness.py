"""Timing, data and the rows of the table."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import torch
import torch._dynamo  # Or the first optimiser would import it on the clock.

from experiments.benchmarks.peers import DEVICE
from sae_jax.data import Dataset, Source, load_labelled, load_paired
from sae_jax.engine.scheduler import Scheduler
from sae_jax.engine.tasks import Task, given, walk
from sae_jax.kernels.compiler import compile_program, on_cpu


class Row(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float
    quality: str

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        times = f"{self.ours:.2f} s | {self.peer} {self.theirs:.2f} s | {self.ratio:.1f}x"
        return f"| {self.work} | {times} | {self.quality} |"


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least wall time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = jax.block_until_ready(function())
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times), result


def cold(function: Callable[[], Any]) -> tuple[float, Any]:
    """One call that traces and compiles everything anew."""
    jax.clear_caches()
    return timed(function)


def warm(function: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    function()
    return timed(function, repeats)


def fastest(ways: Mapping[Any, Callable[[Any], Any]], sample: object) -> Any:
    """The way that does a short `sample` of the work soonest, once it is compiled."""
    return min(ways, key=lambda name: warm(functools.partial(ways[name], sample))[0])


def compute(tasks: list[Task]) -> list[Any]:
    """These tasks, through the engine."""
    finished = sorted(Scheduler([[task] for task in tasks]), key=lambda done: done.position)
    return [done.results[0] for done in finished]


def with_inputs_ready(tasks: list[Task]) -> list[Task]:
    """The same work with its inputs computed now, as a peer's are before its clock starts."""
    parents = list({parent.key: parent for task in tasks for parent in task.inputs}.values())
    ready = {p.key: given(p.key, made) for p, made in zip(parents, compute(parents), strict=True)}
    return [dataclasses.replace(t, inputs=tuple(ready[p.key] for p in t.inputs)) for t in tasks]


def stage_of(final: Task, name: str) -> Task:
    """The first task of this stage in a trial's plan."""
    return next(task for task in walk([final]) if task.stage.name == name)


@functools.cache
def product_rate(dtype: str) -> float:
    """The machine's matrix-product rate, in operations a second."""
    side = 2048 if on_cpu() else 8192
    a = jax.random.normal(jax.random.key(0), (side, side)).astype(dtype)
    square = compile_program(lambda a: jnp.dot(a, a, preferred_element_type=jnp.float32))
    return 2 * side**3 / warm(lambda: square(a), 5)[0]


def _generated(shape: tuple[int, ...], validation: int) -> dict[str, np.ndarray]:
    """Smooth noise around ten smooth patterns, for machines with no copy of the real sets."""
    rng, count = np.random.default_rng(0), 60_000 + validation
    noise = scipy.ndimage.gaussian_filter(
        rng.standard_normal((count + 10, *shape), np.float32), (0, 1.5, 1.5, 0)
    )
    y = rng.integers(10, size=count, dtype=np.int32)
    x = np.uint8(np.clip(128 + 250 * (noise[10:] + 0.3 * noise[y]), 0, 255))
    splits = {"train": slice(50_000), "val": slice(50_000, -10_000), "test": slice(-10_000, None)}
    arrays = {
        f"{n}_{split}": a[rows] for split, rows in splits.items() for n, a in (("x", x), ("y", y))
    }
    return {name: array for name, array in arrays.items() if len(array)}


@dataclasses.dataclass(frozen=True)
class Data:
    """The real sets under `folder` where they are there, else generated ones of the same size."""

    folder: Path | None

    def _source(self, name: str, shape: tuple[int, ...], validation: int) -> Source:
        if self.folder and (self.folder / name).exists():
            return Source(self.folder / name)
        print(f"(no {name}: using generated images)", file=sys.stderr)
        return Source(_generated(shape, validation))

    @functools.cached_property
    def cifar(self) -> Dataset:
        return load_labelled(self._source("cifar-10-batches-bin", (32, 32, 3), 0), validation=False)

    @functools.cached_property
    def mnist_source(self) -> Source:
        return self._source("mnist", (28, 28, 1), 10_000)

    @functools.cached_property
    def mnist(self) -> Dataset:
        return load_labelled(self.mnist_source, validation=True)

    @functools.cached_property
    def halves(self) -> Dataset:
        return load_paired(self.mnist_source)
