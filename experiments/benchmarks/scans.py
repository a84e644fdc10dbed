"""Scans of 64 small trials against a loop over PyTorch, with our compilation counted."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from experiments.benchmarks import features, networks, peers
from experiments.benchmarks.harness import Data, Row, cold, compute, stage_of, timed, warm
from experiments.benchmarks.peers import tensor
from sae_jax.engine.tasks import Task
from sae_jax.ops.compiler import on_cpu

_CHECKED_TRIAL = 37


def _compare(
    work: str,
    trials: list[tuple[Any, Task]],
    score: Callable[[Any], float],
    peer: Callable[[Any], float],
) -> Row:
    tasks = [task for _, task in trials]
    ours, fits = cold(lambda: compute(tasks))
    again, _ = timed(lambda: compute(tasks))
    single, (alone,) = warm(lambda: compute([tasks[_CHECKED_TRIAL]]), 1)
    peer(trials[0][0])
    # Every trial costs PyTorch the same, so a GPU's short lease times one in eight.
    step = 1 if on_cpu() else 8
    theirs, scores = timed(lambda: [peer(settings) for settings, _ in trials[::step]])
    quality = (
        f"mean {np.mean([score(fit) for fit in fits[::step]]):.4f} against {np.mean(scores):.4f}; "
        f"compiled, {again / len(tasks):.3f} s a trial against {single:.3f} s alone, "
        f"scores {abs(score(alone) - score(fits[_CHECKED_TRIAL])):.1e} apart"
    )
    return Row(
        work,
        ours,
        "PyTorch" + (f" (1 trial in {step} timed)" if step > 1 else ""),
        theirs * step,
        quality,
    )


def scans(data: Data) -> Iterator[Row]:
    base = features.settings(
        data, "ramesh", solver="adam", hidden=25, batch_size=100, iterations=2000
    )
    grid = [
        base.replace(rho=r, beta=b)
        for r in np.geomspace(0.01, 0.2, 8)
        for b in np.geomspace(0.1, 5, 8)
    ]
    trials = [(s, features.filters_task(s, data)) for s in grid]
    patches = features.patches(base, data)
    starts, x = {s.rho: features.start_of(s, patches) for s in grid}, tensor(patches)
    yield _compare(
        "Scan of 64 sparse AEs, K=25, 2,000 steps of 100",
        trials,
        lambda fit: fit.measures.cost,
        lambda s: peers.sparse_adam(starts[s.rho], x, s),
    )

    small = {"layers": 32, "batch_size": 20, "epochs": 5, "train_size": 10_000}
    plans = [
        networks.slides(data.mnist, "ann", **small, learning_rate=rate, seed=seed)
        for rate in np.geomspace(0.05, 1, 16)
        for seed in range(4)
    ]
    train, validation = (
        networks.labelled(data.mnist.train, 10_000),
        networks.labelled(data.mnist.validation),
    )
    yield _compare(
        "Scan of 64 MLPs, 32 units, 2,500 steps of 20",
        [(s, stage_of(plan, "fine_tune")) for s, plan in plans],
        lambda fit: fit.score,
        functools.partial(peers.mlp, train, validation),
    )
