"""The KL penalty among the sparse learners: python -m experiments.learn.frontier SHARDS OUT.

A sigmoid is never zero, so the L0 of `sparse_ae` is its number of units. To place it at a low L0,
each row keeps the codes that most exceed their unit's usual value, and the rest take that value.
"""

import sys
from pathlib import Path

import numpy as np

import sae_jax
from sae_jax.data import Source
from sae_jax.studies.learn.study import STUDY

SIZES = {"hidden": 1024, "batch_size": 256, "iterations": 600, "report": False}
ACTIVE = 32
KL_SCAN = {"rho": [0.003, 0.01, 0.03], "beta": [1, 3, 30]}


def cut_fvu(model: sae_jax.Model, usual: np.ndarray, x: np.ndarray) -> float:
    gaps = model.features(x) - usual
    kept = gaps >= np.partition(gaps, -ACTIVE)[:, -ACTIVE, None]
    rebuilt = model.predictor.decoded(usual + gaps * kept)
    return STUDY.metric.score(rebuilt[:, None], x[:, None])


def main(shards: str, out: Path) -> None:
    sparse = {"preset": "learners", "active": ACTIVE, "out": out / "sparse"}
    print(sae_jax.run("learn", shards, **sparse, **SIZES))
    kl = sae_jax.run("learn", shards, learner="sparse_ae", scan=KL_SCAN, out=out / "kl", **SIZES)
    print(kl)
    data = STUDY.load(Source(shards), None)
    for row in kl.results:
        model = sae_jax.load(kl.folder / "models" / str(row["trial"]))
        usual = np.median(model.features(data.validation.x[:4096]), axis=0)
        val, test = (cut_fvu(model, usual, split.x) for split in (data.validation, data.test))
        print(f"rho {row['rho']}, beta {row['beta']}, L0 {ACTIVE}: val {val:.3f}, test {test:.3f}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
