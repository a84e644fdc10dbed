"""Find planted directions with the defaults: python -m experiments.learn.planted [KIND...]."""

import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import scipy.sparse

import sae_jax
from sae_jax.studies.learn.scores import agreement

LEARNERS = ("topk_ae", "batch_topk_ae", "jumprelu_ae", "matryoshka_ae")


class Kind(NamedTuple):
    """Directions fire independently, so rows have `active` of them on average."""

    directions: int
    inputs: int
    rows: int
    active: int
    power: float
    """The direction of rank r fires in proportion to r to the minus this."""
    spread: float
    """The deviation of the logarithm of a firing's size."""
    noise: float


KINDS = {
    "usual": Kind(2048, 128, 300_000, 12, 0.6, 0.3, 0.02),
    "steep": Kind(2048, 128, 200_000, 8, 1.0, 0.5, 0.01),
    "crowded": Kind(1024, 96, 100_000, 16, 0.4, 0.2, 0.05),
    "noisy": Kind(1536, 192, 250_000, 10, 0.8, 0.4, 0.1),
    "narrow": Kind(512, 48, 150_000, 5, 0.7, 0.6, 0.03),
    "busy": Kind(1024, 256, 150_000, 36, 0.5, 0.3, 0.05),
}


def generate(kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    """The directions, and rows that mix them."""
    rng = np.random.default_rng(7)
    planted = rng.standard_normal((kind.directions, kind.inputs), "f4")
    planted /= np.linalg.norm(planted, axis=1, keepdims=True)
    shares = np.arange(1, kind.directions + 1) ** -kind.power
    shares = np.minimum(kind.active * shares / shares.sum(), 0.3)
    counts = rng.binomial(kind.rows, kind.active * shares / shares.sum())
    units = np.arange(kind.directions).repeat(counts)
    sizes = rng.lognormal(0, kind.spread, len(units)).astype("f4")
    places = rng.integers(kind.rows, size=len(units)), units
    x = scipy.sparse.csr_array((sizes, places), (kind.rows, kind.directions)) @ planted
    return planted, x + kind.noise * rng.standard_normal(x.shape, "f4")


def main(names: list[str]) -> None:
    for name in names or KINDS:
        (planted, x), cells = generate(kind := KINDS[name]), []
        for learner in LEARNERS:
            started = time.monotonic()
            settings = {"learner": learner, "hidden": kind.directions, "active": kind.active}
            with tempfile.TemporaryDirectory() as out:
                run = sae_jax.run("learn", x, out=out, baseline=False, report=False, **settings)
                seconds, found = time.monotonic() - started, run.model.dictionary
            cells.append(f"{agreement(planted, found):.3f} in {seconds:.0f} s")
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
