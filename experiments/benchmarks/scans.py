"""Scans of 64 small trials, beside PyTorch that takes each step for all trials at once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from experiments.benchmarks import features, learner_peers, networks, peers, training_peers
from experiments.benchmarks.harness import (
    Data,
    Row,
    cold,
    compute,
    fastest,
    stage_of,
    timed,
    with_inputs_ready,
)
from sae_jax.engine.tasks import Task

_CHECKED_TRIAL = 37


def _rows(
    work: str,
    tasks: list[Task],
    score: Callable[[Any], float],
    ways: dict[str, Callable[[], Sequence[float]]],
    best: str,
) -> Iterator[Row]:
    """With compilation against the eager peer, and without against the `best` way to run it."""
    tasks = with_inputs_ready(tasks)
    first, fits = cold(lambda: compute(tasks))
    again, _ = timed(lambda: compute(tasks))
    (alone,) = compute([tasks[_CHECKED_TRIAL]])
    gap = f"a trial alone differs by {abs(score(alone) / score(fits[_CHECKED_TRIAL]) - 1):.0e}"
    runs = {peer: timed(ways[peer]) for peer in dict.fromkeys([peers.EAGER, best])}
    for label, ours, peer in (("with compilation", first, peers.EAGER), ("compiled", again, best)):
        theirs, scores = runs[peer]
        quality = f"Mean {np.mean([*map(score, fits)]):.4f}, {np.mean(scores):.4f}; {gap}"
        yield Row(f"{work}, {label}", ours, f"Batched {peer}", theirs, quality)


def _autoencoders(data: Data) -> Iterator[Row]:
    base = features.settings(
        data, "ramesh", solver="adam", hidden=25, batch_size=100, iterations=2000
    )
    grid = [
        base.replace(rho=rho, beta=beta)
        for rho in np.geomspace(0.01, 0.2, 8).tolist()
        for beta in np.geomspace(0.1, 5, 8).tolist()
    ]
    patches = features.patches(base, data)
    starts = [features.start_of(s, patches) for s in grid]
    train = functools.partial(learner_peers.sparse_scan, starts, peers.tensor(patches))
    ways = {label: functools.partial(train, compiled=flag) for label, flag in peers.WAYS.items()}
    yield from _rows(
        "Sparse autoencoders, K=25, 2,000 steps of 100",
        [features.filters_task(s, data) for s in grid],
        lambda fit: fit.measures.cost,
        {label: functools.partial(way, grid) for label, way in ways.items()},
        fastest(ways, [s.replace(iterations=100) for s in grid]),
    )


def _classifiers(data: Data) -> Iterator[Row]:
    small = {"layers": 32, "batch_size": 20, "epochs": 5, "train_size": 10_000}
    rates = np.geomspace(0.05, 1, 64).tolist()
    plans = [networks.slides(data.mnist, "ann", **small, learning_rate=rate) for rate in rates]
    splits = networks.labelled(data.mnist.train, 10_000), networks.labelled(data.mnist.validation)
    yield from _rows(
        "MLPs, 32 units, 2,500 steps of 20",
        [stage_of(plan, "fine_tune") for _, plan in plans],
        lambda fit: fit.score,
        {peers.EAGER: lambda: training_peers.mlps(*splits, plans[0][0], rates)},
        peers.EAGER,
    )


def scans(data: Data) -> Iterator[Row]:
    """Scans of 64 trials."""
    yield from _autoencoders(data)
    yield from _classifiers(data)
