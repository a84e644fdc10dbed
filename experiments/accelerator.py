"""Check an accelerator, then time it against PyTorch on it.

python -m experiments.accelerator [--data_dir=DIR] uses DIR/mnist if it is there, and generated
images otherwise. It needs no network and no tensorflow-datasets.
"""

import os

# PyTorch shares the card, so JAX must not take most of it at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import sys
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
import scipy.linalg
from absl import app

import sae_jax
from experiments import benchmark
from sae_jax.data import Source

SCANS = {
    "features": {"hidden": 32, "solver": "adam", "iterations": 300, "svm_c": 0.01, "folds": 1},
    "classify": {"layers": 64, "epochs": 5, "pretrain_epochs": 2, "dropout": 0.1},
    "correlate": {"layers": 64, "epochs": 5, "components": 10},
    "map": {"layers": 64, "epochs": 5},
    "learn": {"hidden": 256, "active": 8, "iterations": 300},
}
_SCORE_TOLERANCE = 0.01


def _scores(name: str, source: Source, seeds: list[int]) -> dict[int, float]:
    quiet = {"baseline": False, "report": False, "train_size": 5000}
    with tempfile.TemporaryDirectory() as out:
        run = sae_jax.run(name, source.data, **SCANS[name], scan={"seed": seeds}, out=out, **quiet)
    return {row["seed"]: row[run.stored.test] for row in run.results}


def checks(data: benchmark.Data) -> Iterator[tuple[str, float, float]]:
    """Each check's name, its relative error and the most that it may be."""
    rng = np.random.default_rng(0)
    a = rng.normal(size=(4000, 50)) @ rng.normal(size=(50, 50)) + rng.normal(size=(4000, 50))
    b = a[:, :40] + 9 * rng.normal(size=(4000, 40))
    expected = np.cos(scipy.linalg.subspace_angles(a - a.mean(axis=0), b - b.mean(axis=0))).sum()
    error = abs(sae_jax.total_correlation(a, b, ridge=0.0) / expected - 1)
    yield "total_correlation against float64", float(error), 1e-3
    for name in SCANS:
        source = data.mnist_source
        scanned, alone = _scores(name, source, [0, 1, 2])[1], _scores(name, source, [1])[1]
        yield f"{name}: scanned against alone", abs(scanned / alone - 1), _SCORE_TOLERANCE
        yield f"{name}: repeated", abs(_scores(name, source, [1])[1] / alone - 1), 0.0


def main(_: list[str]) -> None:
    if jax.default_backend() == "cpu":
        sys.exit("JAX finds no accelerator. Install the cuda or tpu extra.")
    data, failed = benchmark.load_data(), False
    for name, error, most in checks(data):
        failed |= not error <= most
        print(f"{'ok    ' if error <= most else 'FAILED'} {name}: {error:.1e}", flush=True)
    if jax.default_backend() == "gpu":
        failed |= not benchmark.report(data, ["sparse_autoencoder", "convolve_and_pool", "scans"])
    sys.exit(int(failed))


if __name__ == "__main__":
    app.run(main)
