"""The stages from a feature matrix to a cross-validated SVM."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.engine.tasks import Cost, Task, device_stage, host_stage, kept
from sae_jax.models import svm
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Process, once
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.features.settings import FeaturesSettings

GAMMAS = (0.25, 1.0, 4.0)
_HOLD_OUT_PARTS = 5


class Labelled(NamedTuple):
    """The input of `classifier_task`."""

    examples: svm.Examples
    scaling: Scaling
    basis: kernels.Basis | None = None
    factor: jax.Array | None = None


class Head(NamedTuple):
    """From features to class scores."""

    scaling: Scaling
    weights: jax.Array
    basis: kernels.Basis | None = None


class Classifier(NamedTuple):
    head: Head
    solution: svm.Solution
    gamma: float | None = None


def labelled(x: np.ndarray, labels: np.ndarray, groups: np.ndarray, scaling: Scaling) -> Labelled:
    """`x` is scaled already."""
    groups = groups if len(np.unique(groups)) > 1 else np.arange(len(x))
    _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
    # Dealing the groups of each class out in turn stratifies the folds.
    turn = np.lexsort((first, labels[first])).argsort()[unit].astype(np.int32)
    return Labelled(svm.Examples(*jax.device_put((x, labels, turn))), scaling)


class Kernel(Config):
    classifier: str
    landmarks: int
    gamma: Scalar = traced()


@device_stage
def kernel_features(c: Kernel, given: Labelled) -> Process[Labelled]:
    def embed() -> Labelled:
        space = kernels.nystrom(given.examples.x, c.classifier, c.gamma, c.landmarks)
        examples = given.examples._replace(x=space.features)
        return Labelled(examples, given.scaling, space.basis, space.factor)

    return once(embed)


class Margin(Config):
    classes: int
    folds: int
    svm_c: Scalar | None = traced()


@kept
@device_stage
def fit_svm(c: Margin, given: Labelled) -> Process[Classifier]:
    fold = given.examples.fold % (c.folds if c.folds > 1 else _HOLD_OUT_PARTS)

    def with_head(solution: svm.Solution) -> Classifier:
        weights = solution.weights
        if given.factor is not None:
            weights = weights.at[:-1].set(kernels.to_landmark_weights(given.factor, weights[:-1]))
        return Classifier(Head(given.scaling, weights, given.basis), solution)

    return svm.fit(given.examples._replace(fold=fold), c.classes, c.folds, c.svm_c).then(with_head)


class Gammas(Config):
    values: Sequence[float]


@host_stage
def choose_gamma(c: Gammas, _: Report, *fits: Classifier) -> Classifier:
    best = int(np.argmax([fit.solution.score for fit in fits]))
    return fits[best]._replace(gamma=c.values[best])


def classifier_task(
    s: FeaturesSettings, features: Task[Labelled], rows: int, width: int, classes: int
) -> Task[Classifier]:
    """An SVM on the (rows, width) matrix of `features`; for a kernel, the best of its gammas."""

    def svm_on(source: Task[Labelled], width: int) -> Task[Classifier]:
        columns, rank = (s.folds + 1) * classes, min(width, svm.PRECONDITIONER_RANK)
        passes = 40 if s.svm_c else 120
        cost = Cost(
            flops=rows * width * (4 * passes * (columns + 40) + rank),
            memory=4 * (rows * (width + columns) + width * (4 * rank + 64 * columns)),
        )
        return fit_svm(Margin.of(s, classes=classes), source, cost=cost)

    if s.classifier == "linear":
        return svm_on(features, width)
    marks, gammas = min(s.landmarks, rows), GAMMAS if s.gamma is None else (s.gamma,)
    cost = Cost(
        flops=rows * marks * (2 * width + 2 * marks),
        memory=4 * (rows * (width + marks) + marks * (width + 3 * marks)),
    )
    spaces = [kernel_features(Kernel.of(s, gamma=gamma), features, cost=cost) for gamma in gammas]
    return choose_gamma(Gammas(values=gammas), *(svm_on(space, marks) for space in spaces))


class _Decision(Config):
    classifier: str
    weights: jax.Array = traced()
    basis: kernels.Basis | None = traced()

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.basis is not None:
            x = kernels.similarities(x, self.classifier, self.basis)
        return svm.decision(self.weights, x)


def svm_scores(classifier: str, head: Head, features: np.ndarray) -> np.ndarray:
    decision = _Decision(classifier=classifier, weights=head.weights, basis=head.basis)
    size = min(1024, 2 ** (24 - min(features.shape[1].bit_length(), 20)))
    return in_batches(_Decision.__call__, decision, features, prepare=head.scaling.rows, size=size)
