"""Voice conversion: python -m experiments.voices PAIRS.npz [presets] [sentences].

The file has aligned mel-cepstral frames as x_train, y_train, groups_train (the sentence), and the
same for the test split. The score is the mel-cepstral distortion in dB.
"""

import dataclasses
import sys
import tempfile

import numpy as np

import sae_jax
from sae_jax.data import Source, load_paired
from sae_jax.engine.scheduler import Scheduler
from sae_jax.studies import jobs
from sae_jax.studies.map.study import STUDY
from sae_jax.studies.model import Model

METHODS = ("ridge", "mlp", "ae", "ae_dcca", "correlated_ae")


def distortion(predictions: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(10 / np.log(10) * np.sqrt(2 * np.sum((predictions - truth) ** 2, axis=1))))


def presets(path: str) -> None:
    test = load_paired(Source(path)).test
    for choice in ({"method": "ridge"}, {}, {"preset": "best_table"}):
        with tempfile.TemporaryDirectory() as out:
            model = sae_jax.run("map", path, **choice, out=out, baseline=False, report=False).model
        print(
            f"| {choice or 'defaults'} | {distortion(model.predict(test.x), test.y):.2f} |",
            flush=True,
        )


def sentences(path: str) -> None:
    """The slides' methods alone, with no linear share, when only some sentences are paired."""
    whole = load_paired(Source(path))
    spoken = np.unique(whole.train.groups)
    for count in (2, 10, len(spoken)):
        is_paired = np.isin(whole.train.groups, spoken[:count])
        data = dataclasses.replace(whole, train=whole.train[np.argsort(~is_paired, kind="stable")])
        shared = {"labelled": int(is_paired.sum()), "linear": 0.0}
        asked = [jobs.TrialRequest(m, STUDY.settings(method=m, **shared)) for m in METHODS]
        trials = jobs.prepare(STUDY, data, asked, [], baseline=False).trials
        scores = {}
        for position, (result,), _ in Scheduler([trial.plan for trial in trials]):
            model = Model.trained(STUDY, trials[position].settings, result, data)
            scores[position] = distortion(model.predict(data.test.x), data.test.y)
        print(f"| {count} |", *(f"{scores[n]:.2f} |" for n in sorted(scores)), flush=True)


if __name__ == "__main__":
    parts = {"presets": presets, "sentences": sentences}
    for part in sys.argv[2:] or parts:
        parts[part](sys.argv[1])
