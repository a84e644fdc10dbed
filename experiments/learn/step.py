"""Time a large step on an accelerator, fed from shards: python -m experiments.learn.step.

A step's time is the difference between a long run and a short one, so it leaves out compiling and
the first weights, and counts reading, shuffling and the copy to the card.
"""

import os

# PyTorch shares the card, so JAX must not take most of it at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.benchmarks.dictionaries import ACTIVE, fvu_on_test, in_memory
from experiments.benchmarks.harness import timed
from experiments.learn.planted import LEARNERS, Kind, generate
from sae_jax.data import Dataset, Source
from sae_jax.engine.scheduler import compute
from sae_jax.studies.learn.plan import training_tasks
from sae_jax.studies.learn.study import STUDY

ROWS = Kind(16_384, 768, 1_000_000, 24, 0.6, 0.3, 0.02)
HIDDEN, BATCH, SHORT, LONG = 24_576, 4096, 200, 1200


def ours(data: Dataset, learner: str) -> tuple[float, float]:
    """Seconds a step, and the long run's test FVU."""
    seconds, sizes = {}, {"hidden": HIDDEN, "active": ACTIVE, "batch_size": BATCH}
    for steps in (SHORT, LONG):
        s = STUDY.resolve(
            STUDY.settings.of(sizes | {"learner": learner, "iterations": steps}), data
        )
        sample, training = training_tasks(s, data)
        seconds[steps], fit = timed(functools.partial(compute, training), repeats=2)
    fvu = fvu_on_test(s, data, compute(sample), fit)
    return (seconds[LONG] - seconds[SHORT]) / (LONG - SHORT), fvu


def sparsify(data: Dataset) -> tuple[float, float]:
    """The same, with its rows on the card."""
    from experiments.benchmarks import dictionary_peers as peers

    ((rows,), (test,)), seconds = in_memory(data, data.test), {}
    sizes = {"hidden": HIDDEN, "active": ACTIVE, "batch_size": BATCH}
    recipe = {"optimizer": "adam", "rate": 0.002, "bfloat16": True}
    for steps in (SHORT, SHORT, LONG):
        train = functools.partial(peers.train_sparsify, rows, steps=steps, **sizes, **recipe)
        seconds[steps], rebuild = timed(train)
    return (seconds[LONG] - seconds[SHORT]) / (LONG - SHORT), peers.unexplained(rebuild, test)


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number, rows in enumerate(np.split(generate(ROWS)[1], 16)):
            np.save(Path(folder, f"{number:02}.npy"), rows.astype(np.float16))
        data = STUDY.load(Source(folder), None)
        for name in names or (*LEARNERS, "l1_ae", "sparsify"):
            seconds, fvu = sparsify(data) if name == "sparsify" else ours(data, name)
            print(f"| {name} | {1000 * seconds:.2f} ms | {fvu:.4f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
