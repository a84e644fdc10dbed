"""The stages from a feature matrix to a cross-validated SVM."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data.splitter import inner_fold_ranks
from sae_jax.engine import matrix
from sae_jax.engine.tasks import Cost, Task, device_stage, host_stage, kept
from sae_jax.kernels.batches import ProgressCallback, in_batches
from sae_jax.models import svm
from sae_jax.ops import nystrom
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Process, once
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.features.settings import FeaturesSettings

GAMMAS = (0.25, 1.0, 4.0)
_HOLD_OUT_PARTS = 5
_EXACT_ROWS, _EXACT_VALUES = 25_000, 2**27
"""Up to these sizes, the whole kernel takes 2.5 GB, and the rows that its model keeps 0.5 GB."""
_LANDMARKS = 4096


class SVMInput(NamedTuple):
    """The input of `classifier_task`."""

    examples: svm.SVMExamples
    scaling: Scaling
    basis: nystrom.KernelBasis | None = None
    factor: jax.Array | None = None
    """The Nystrom factor. With a basis and no factor, the examples are the Gram matrix itself."""


class SVMHead(NamedTuple):
    """The weights that turn features into class scores."""

    scaling: Scaling
    weights: jax.Array
    basis: nystrom.KernelBasis | None = None


class FittedSVM(NamedTuple):
    head: SVMHead
    solution: svm.SVMSolution
    gamma: float | None = None


def svm_input(
    x: jax.Array | np.ndarray, labels: np.ndarray, groups: np.ndarray, scaling: Scaling
) -> SVMInput:
    """Assign the rows to folds, and put them on the device. `x` has had `scaling` applied."""
    folds = inner_fold_ranks(groups, labels).astype(np.int32)
    return SVMInput(svm.SVMExamples(*jax.device_put((x, labels, folds))), scaling)


class KernelFeaturesConfig(Config):
    classifier: str
    landmarks: int
    gamma: Scalar = traced()


@device_stage
def kernel_features(c: KernelFeaturesConfig, data: SVMInput) -> Process[SVMInput]:
    def embed() -> SVMInput:
        if c.landmarks >= len(data.examples.x):
            basis = nystrom.basis_of(data.examples.x, c.gamma)
            examples = data.examples._replace(x=nystrom.gram_matrix(c.classifier, basis))
            return SVMInput(examples, data.scaling, basis)
        space = nystrom.nystrom_features(data.examples.x, c.classifier, c.gamma, c.landmarks)
        examples = data.examples._replace(x=space.features)
        return SVMInput(examples, data.scaling, space.basis, space.factor)

    return once(embed)


class SVMConfig(Config):
    classes: int
    folds: int
    svm_c: Scalar | None = traced()


@kept
@device_stage
def fit_svm(c: SVMConfig, data: SVMInput) -> Process[FittedSVM]:
    fold = data.examples.fold % (c.folds if c.folds > 1 else _HOLD_OUT_PARTS)

    def with_head(solution: svm.SVMSolution) -> FittedSVM:
        weights = solution.weights
        if data.factor is not None:
            weights = weights.at[:-1].set(nystrom.to_landmark_weights(data.factor, weights[:-1]))
        return FittedSVM(SVMHead(data.scaling, weights, data.basis), solution)

    examples = data.examples._replace(fold=fold)
    is_kernel = data.basis is not None and data.factor is None
    return svm.fit(examples, c.classes, c.folds, c.svm_c, is_kernel=is_kernel).then(with_head)


class GammaSearchConfig(Config):
    values: Sequence[float]


@host_stage
def choose_gamma(c: GammaSearchConfig, _: ProgressCallback, *fits: FittedSVM) -> FittedSVM:
    best = int(np.argmax([fit.solution.score for fit in fits]))
    return fits[best]._replace(gamma=c.values[best])


def classifier_task(
    s: FeaturesSettings, features: Task[SVMInput], rows: int, width: int, classes: int
) -> Task[FittedSVM]:
    """Plan an SVM on the (rows, width) matrix of `features`. A kernel gets its best gamma."""

    def svm_on(source: Task[SVMInput], width: int, size: float) -> Task[FittedSVM]:
        columns, rank = (s.folds + 1) * classes, svm.rank_for(width)
        passes = 20 if s.svm_c else 60
        cost = Cost(
            flops=rows * width * (4 * passes * (columns + 40) + rank),
            memory=size + 4 * (8 * rows * columns + width * (4 * rank + 8 * columns)),
        )
        return fit_svm(SVMConfig.of(s, classes=classes), source, cost=cost)

    size = matrix.resident_bytes(2 * rows * width)
    if s.classifier == "linear":
        return svm_on(features, width, size)
    is_small = rows <= _EXACT_ROWS and rows * width <= _EXACT_VALUES
    landmarks = min(rows, s.landmarks or (rows if is_small else _LANDMARKS))
    gammas, factors = GAMMAS if s.gamma is None else (s.gamma,), 3 * landmarks * (landmarks < rows)
    cost = Cost(
        flops=rows * landmarks * (2 * width + factors),
        memory=size + 4 * landmarks * (rows + 2 * width + factors),
    )
    configs = (KernelFeaturesConfig.of(s, gamma=gamma, landmarks=landmarks) for gamma in gammas)
    spaces = (kernel_features(config, features, cost=cost) for config in configs)
    fits = (svm_on(space, landmarks, 4 * rows * landmarks) for space in spaces)
    return choose_gamma(GammaSearchConfig(values=gammas), *fits)


class _DecisionFunction(Config):
    classifier: str
    scaling: Scaling | None = traced()
    weights: jax.Array = traced()
    basis: nystrom.KernelBasis | None = traced()

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.scaling is None else self.scaling.traced(x)
        if self.basis is not None:
            x = nystrom.similarities(x, self.classifier, self.basis)
        return svm.decision(self.weights, x)


def svm_scores(classifier: str, head: SVMHead, features: np.ndarray | jax.Array) -> np.ndarray:
    """Compute class scores. Features more precise than JAX's floats are scaled on the host."""
    is_native = features.dtype == jnp.result_type(float)
    decision = _DecisionFunction.of(
        head, classifier=classifier, scaling=head.scaling if is_native else None
    )
    size = min(1024, 2 ** (23 - min(features.shape[1].bit_length(), 20)))
    prepare = None if is_native else head.scaling.rows
    return in_batches(_DecisionFunction.__call__, decision, features, prepare=prepare, size=size)
