"""The stages from a feature matrix to a cross-validated SVM."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data.splitter import inner_turns
from sae_jax.engine import matrix
from sae_jax.engine.tasks import Cost, Task, device_stage, host_stage, kept
from sae_jax.models import svm, svm_spaces
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Process, once
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.features.settings import FeaturesSettings

GAMMAS = (0.25, 1.0, 4.0)
_HOLD_OUT_PARTS = 5
_EXACT_ROWS, _EXACT_VALUES = 25_000, 2**27
"""Up to these, the whole kernel takes 2.5 GB, and the rows that its model keeps 0.5 GB."""
_LANDMARKS = 4096


class Labelled(NamedTuple):
    """The input of `classifier_task`."""

    examples: svm.Examples
    scaling: Scaling
    basis: kernels.Basis | None = None
    factor: jax.Array | None = None
    """Of Nystrom features. With a basis and no factor, the examples are the kernel itself."""


class Head(NamedTuple):
    """From features to class scores."""

    scaling: Scaling
    weights: jax.Array
    basis: kernels.Basis | None = None


class Classifier(NamedTuple):
    head: Head
    solution: svm.Solution
    gamma: float | None = None


def labelled(
    x: jax.Array | np.ndarray, labels: np.ndarray, groups: np.ndarray, scaling: Scaling
) -> Labelled:
    """`x` is scaled already."""
    turn = inner_turns(groups, labels).astype(np.int32)
    return Labelled(svm.Examples(*jax.device_put((x, labels, turn))), scaling)


class Kernel(Config):
    classifier: str
    landmarks: int
    gamma: Scalar = traced()


@device_stage
def kernel_features(c: Kernel, given: Labelled) -> Process[Labelled]:
    def embed() -> Labelled:
        if c.landmarks >= len(given.examples.x):
            basis = kernels.basis_of(given.examples.x, c.gamma)
            examples = given.examples._replace(x=kernels.gram_matrix(c.classifier, basis))
            return Labelled(examples, given.scaling, basis)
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

    examples = given.examples._replace(fold=fold)
    is_kernel = given.basis is not None and given.factor is None
    return svm.fit(examples, c.classes, c.folds, c.svm_c, is_kernel=is_kernel).then(with_head)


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

    def svm_on(source: Task[Labelled], width: int, size: float) -> Task[Classifier]:
        columns, rank = (s.folds + 1) * classes, svm_spaces.rank_for(width)
        passes = 20 if s.svm_c else 60
        cost = Cost(
            flops=rows * width * (4 * passes * (columns + 40) + rank),
            memory=size + 4 * (8 * rows * columns + width * (4 * rank + 8 * columns)),
        )
        return fit_svm(Margin.of(s, classes=classes), source, cost=cost)

    size = matrix.resident(2 * rows * width)
    if s.classifier == "linear":
        return svm_on(features, width, size)
    is_small = rows <= _EXACT_ROWS and rows * width <= _EXACT_VALUES
    marks = min(rows, s.landmarks or (rows if is_small else _LANDMARKS))
    gammas, factors = GAMMAS if s.gamma is None else (s.gamma,), 3 * marks * (marks < rows)
    cost = Cost(
        flops=rows * marks * (2 * width + factors),
        memory=size + 4 * marks * (rows + 2 * width + factors),
    )
    configs = (Kernel.of(s, gamma=gamma, landmarks=marks) for gamma in gammas)
    spaces = (kernel_features(config, features, cost=cost) for config in configs)
    fits = (svm_on(space, marks, 4 * rows * marks) for space in spaces)
    return choose_gamma(Gammas(values=gammas), *fits)


class _Decision(Config):
    classifier: str
    scaling: Scaling | None = traced()
    weights: jax.Array = traced()
    basis: kernels.Basis | None = traced()

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.scaling is None else self.scaling.traced(x)
        if self.basis is not None:
            x = kernels.similarities(x, self.classifier, self.basis)
        return svm_spaces.decision(self.weights, x)


def svm_scores(classifier: str, head: Head, features: np.ndarray | jax.Array) -> np.ndarray:
    """Features of JAX's own type are scaled where they are, and finer ones on the host."""
    is_native = features.dtype == jnp.result_type(float)
    decision = _Decision.of(
        head, classifier=classifier, scaling=head.scaling if is_native else None
    )
    size = min(1024, 2 ** (23 - min(features.shape[1].bit_length(), 20)))
    prepare = None if is_native else head.scaling.rows
    return in_batches(_Decision.__call__, decision, features, prepare=prepare, size=size)
