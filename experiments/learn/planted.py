"""Find planted directions with the defaults: python -m experiments.learn.planted."""

import tempfile

import numpy as np

import sae_jax
from sae_jax.studies.learn.scores import agreement

FEATURES, INPUTS, ROWS, ACTIVE = 512, 128, 100_000, 8


def main() -> None:
    rng = np.random.default_rng(1)
    planted = rng.standard_normal((FEATURES, INPUTS), "f4")
    fires = rng.random((ROWS, FEATURES), "f4") < ACTIVE / FEATURES
    x = (fires * (0.5 + rng.random(fires.shape, "f4"))) @ planted
    x += 0.1 * rng.standard_normal(x.shape, "f4")
    for settings in ({"hidden": FEATURES, "active": ACTIVE}, {}):
        with tempfile.TemporaryDirectory() as out:
            run = sae_jax.run("learn", x, out=out, baseline=False, report=False, **settings)
            directions, dead = run.model.dictionary, run.results[0]["dead_units"]
        cosine = agreement(planted, directions)
        print(f"{settings}: mean cosine {cosine:.3f}; {dead} of {len(directions)} units dead")


if __name__ == "__main__":
    main()
