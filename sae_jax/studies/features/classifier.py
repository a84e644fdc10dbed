"""The stages from a feature matrix to a cross-validated SVM."""

from typing import Any

import jax
import numpy as np

from sae_jax.engine.tasks import StageSettings, Task, device_stage
from sae_jax.models import svm
from sae_jax.ops import kernels
from sae_jax.optimize.process import Process, once
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.model import in_blocks

GAMMAS = (0.25, 1.0, 4.0)
_HOLD_OUT_PARTS = 5
_VARIANCE_FLOOR = 1e-4
"""Of the mean variance: a constant column stays zero, and a nearly constant one stays small."""
_BLOCK_VALUES = 2**18


def standardise(x: np.ndarray) -> dict[str, np.ndarray]:
    """Give the columns of `x` zero mean and unit variance in place; returns what it took."""
    blocks = np.array_split(x, min(len(x), max(1, x.size // _BLOCK_VALUES)))
    total = sum((block.sum(axis=0) for block in blocks), np.zeros(x.shape[1]))
    mean = (total / len(x)).astype(x.dtype)
    squares = np.zeros(x.shape[1])
    for block in blocks:
        block -= mean
        squares += np.einsum("ij,ij->j", block, block)
    spread = np.sqrt((squares + _VARIANCE_FLOOR * squares.mean()) / len(x))
    scale = np.where(spread > 0, spread, 1).astype(x.dtype)
    x /= scale
    return {"mean": mean, "scale": scale}


def labelled_features(x: np.ndarray, labels: np.ndarray, moments: dict[str, Any]) -> dict[str, Any]:
    """The input of `classifier_tasks`."""
    # Dealing the examples of each class out in turn stratifies the folds.
    turn = np.argsort(np.argsort(labels, kind="stable")).astype(np.int32)
    return {"examples": svm.Examples(x, labels, turn), "moments": moments}


@device_stage()
def kernel_features(s: StageSettings, given: dict[str, Any]) -> Process:
    def embed() -> dict[str, Any]:
        space = kernels.nystrom(given["examples"].x, s.classifier, s.gamma, s.landmarks)
        return given | {"examples": given["examples"]._replace(x=space.pop("features"))} | space

    return once(embed)


@device_stage(keep=True)
def fit_svm(s: StageSettings, given: dict[str, Any]) -> Process:
    examples = given["examples"]
    examples = examples._replace(fold=examples.fold % (s.folds if s.folds > 1 else _HOLD_OUT_PARTS))

    def to_head(fit: dict[str, Any]) -> dict[str, Any]:
        head = given["moments"] | {"weights": fit.pop("weights")}
        if "basis" in given:
            on_landmarks = kernels.to_landmark_weights(given["factor"], head["weights"][:-1])
            head |= {"weights": head["weights"].at[:-1].set(on_landmarks), "basis": given["basis"]}
        return fit | {"head": head}

    return svm.fit(examples, s.classes, s.folds, s.svm_c).then(to_head)


def gammas(s: Any) -> tuple[float, ...]:
    return GAMMAS if s.gamma is None else (s.gamma,)


def classifier_tasks(
    s: FeaturesSettings, features: Task, rows: int, width: int, classes: int
) -> dict[str, Task]:
    """One SVM, or one for each gamma, on the (rows, width) matrix of `features`."""

    def svm_on(source: Task, width: int) -> Task:
        columns, rank = (s.folds + 1) * classes, min(width, svm.PRECONDITIONER_RANK)
        passes = 40 if s.svm_c else 120
        return fit_svm(
            s.pick("svm_c", "folds", classes=classes),
            source,
            flops=rows * width * (4 * passes * (columns + 40) + rank),
            memory=4 * (rows * (width + columns) + width * (4 * rank + 64 * columns)),
        )

    if s.classifier == "linear":
        return {"svm": svm_on(features, width)}
    marks = min(s.landmarks, rows)
    spaces = [
        kernel_features(
            s.pick("classifier", "landmarks", gamma=gamma),
            features,
            flops=rows * marks * (2 * width + 2 * marks),
            memory=4 * (rows * (width + marks) + marks * (width + 3 * marks)),
        )
        for gamma in gammas(s)
    ]
    return {f"svm{index}": svm_on(space, marks) for index, space in enumerate(spaces)}


def chosen_svm(s: FeaturesSettings, results: dict[str, Any]) -> dict[str, Any]:
    """The fit with the best held-out score, with the `gamma` of a kernel."""
    if s.classifier == "linear":
        return results["svm"]
    fits = [results[f"svm{index}"] | {"gamma": gamma} for index, gamma in enumerate(gammas(s))]
    return max(fits, key=lambda fit: np.nan_to_num(fit["score"]))


def _decide(classifier: str, head: dict[str, Any], x: jax.Array) -> jax.Array:
    x = (x - head["mean"]) / head["scale"]
    if classifier != "linear":
        x = kernels.similarities(x, classifier, head["basis"])
    return svm.decision(head["weights"], x)


def svm_scores(classifier: str, head: dict[str, Any], features: np.ndarray) -> np.ndarray:
    return in_blocks(_decide, classifier, head, features, lambda block: block)
