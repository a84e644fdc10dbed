"""How often `correlate` finds a relation where there is none, and where there is one.

python -m experiments.null_data [--sets=200] [--seed=1] [--method=cca] [KIND ...]

Every set draws its own sizes and shapes. Seed 0 is for development, and the others for reporting.
"""

import argparse
import tempfile
from collections.abc import Callable
from unittest import mock

import numpy as np
import pandas as pd
import scipy.signal

import sae_jax
from sae_jax.studies import holdout

Rng = np.random.Generator
Keywords = dict[str, object]


def _views(
    rng: Rng, rows: int, strength: float, widths: tuple[int, int] = (4, 40)
) -> list[np.ndarray]:
    """Two or three views, each with factors of its own, and one shared factor of this strength."""
    shared, views = rng.normal(size=(rows, 1)), []
    for width in rng.integers(*widths, size=rng.integers(2, 4)):
        own = 0.5 * rng.normal(size=(rows, 2)) @ rng.normal(size=(2, width))
        signal = strength * shared * rng.choice([-1, 1], width) / width**0.5
        views.append(own + rng.standard_t(6, (rows, width)) + signal)
    return views


def _named(views: list[np.ndarray], **sheet: np.ndarray) -> Keywords:
    given: Keywords = {"views": dict(zip("abc", views, strict=False))}
    return given | ({"sheet": pd.DataFrame(sheet)} if sheet else {})


def plain(rng: Rng, signal: bool) -> Keywords:
    return _named(_views(rng, int(rng.choice([50, 80, 150, 600])), 1.2 * signal))


def grouped(rng: Rng, signal: bool) -> Keywords:
    """Groups of unequal size, whose rows are nearly alike."""
    count = int(rng.choice([30, 45, 150]))
    groups = rng.permutation(np.arange(count).repeat(rng.integers(2, 9, count)))
    views = [x[groups] for x in _views(rng, count, 2.0 * signal)]
    views = [x + 0.4 * rng.normal(size=x.shape) for x in views]
    return _named(views, patient=groups) | {"group": "patient"}


def confounded(rng: Rng, signal: bool) -> Keywords:
    """A batch and an age act on every view."""
    rows = int(rng.choice([60, 100, 150, 600]))
    batch, age = rng.integers(rng.integers(2, 6), size=rows), rng.normal(50, 10, rows).round(1)
    views = [
        x
        + 1.5 * rng.normal(size=(6, x.shape[1]))[batch]
        + np.outer(age, rng.normal(0, 0.1, x.shape[1]))
        for x in _views(rng, rows, 1.3 * signal)
    ]
    return _named(views, batch=batch, age=age) | {"confounds": ["batch", "age"]}


def drifting(rng: Rng, signal: bool) -> Keywords:
    """Series that forget slowly or, as random walks, never. They are measured with some noise."""
    memory, rows = rng.choice([0.8, 0.95, 0.99, 1]), int(rng.choice([100, 300, 600, 1500]))
    steps = _views(rng, rows, 0.9 * signal, (3, 12))
    series = [scipy.signal.lfilter([1], [1, -memory], x, axis=0) for x in steps]
    return _named([x + 0.3 * rng.normal(size=x.shape) for x in series])


def counts(rng: Rng, signal: bool) -> Keywords:
    """Skewed compositions with many zeros. A sample has one depth in all views."""
    rows, views = int(rng.choice([60, 100, 150, 600])), []
    depths = rng.lognormal(np.log(1000), 1, (rows, 1)) + 30
    for x in _views(rng, rows, 1.8 * signal, (12, 50)):
        amounts = np.exp(0.6 * x + 1.5 * rng.normal(size=x.shape[1]))
        views.append(np.float64(rng.poisson(depths * amounts / amounts.sum(1, keepdims=True))))
    return _named(views) | {"transform": str(rng.choice(["log", "clr"]))}


KINDS = {kind.__name__: kind for kind in (plain, grouped, confounded, drifting, counts)}


def outcome(given: Keywords, method: str) -> dict[str, float | None]:
    settings = {"method": method, "components": 2, "baseline": False, "report": False}
    # Resampling the loadings takes most of a run's time, and no p-value depends on it.
    with tempfile.TemporaryDirectory() as out, mock.patch.object(holdout, "_RESAMPLES", 0):
        return sae_jax.run("correlate", out=out, **given, **settings).results[0]


def shares(kind: Callable[[Rng, bool], Keywords], sets: int, seed: int, method: str) -> list[float]:
    """Of null sets: those with a significant component, with no p-value, and with an interval that
    covers 0. Then the power, from a quarter as many sets with one shared factor, and how often
    those show a second component."""
    rng = np.random.default_rng([seed, *kind.__name__.encode()])
    null = [outcome(kind(rng, False), method) for _ in range(sets)]
    related = [outcome(kind(rng, True), method) for _ in range(sets // 4)]
    intervals = [(row["test_correlation_low"], row["test_correlation_high"]) for row in null]
    return [
        np.mean([bool(row["significant_components"]) for row in null]),
        np.mean([row["significant_components"] is None for row in null]),
        np.mean([low <= 0 <= high for low, high in intervals if low is not None]),
        np.mean([bool(row["significant_components"]) for row in related]),
        np.mean([row["significant_components"] == 2 for row in related]),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*KINDS])
    for name, default in {"sets": 200, "seed": 1, "method": "cca"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    asked = parser.parse_args()
    print("| Data | Rejected | No p-value | Interval covers 0 | Power | A second component |")
    for name in asked.kinds:
        found = shares(KINDS[name], asked.sets, asked.seed, asked.method)
        print(f"| {name} |", *(f"{share:.1%} |" for share in found), flush=True)
