"""The tasks of one trial of `features`, and the model that they leave."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import UNLABELLED, Dataset
from sae_jax.engine import matrix
from sae_jax.engine.tasks import Cost, Task, given, host_stage
from sae_jax.models.convolution import Filters
from sae_jax.models.extraction import Extraction, Extractor
from sae_jax.ops.batches import Report
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Status
from sae_jax.settings import Config
from sae_jax.studies.features import classifier, filters, matrices
from sae_jax.studies.features.classifier import Classifier, Head
from sae_jax.studies.features.samples import Learnt
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.holdout import View, scale, whole_part
from sae_jax.studies.predictor import Predictor

_VALUES_AT_ONCE = 2**26


class Weights(NamedTuple):
    scaling: Scaling
    svm: Head
    filters: Filters | None = None
    """Of the first layer."""
    later: list[Filters] | None = None


@dataclasses.dataclass(frozen=True)
class PatchClassifier(Predictor):
    extractor: Extractor
    classifier: str
    weights: Weights

    @property
    def _extraction(self) -> Extraction:
        scaling, _, first, later = self.weights
        return Extraction(self.extractor, scaling, [first, *(later or [])] if first else [])

    @property
    def examples_at_once(self) -> int:
        return max(64, min(4096, _VALUES_AT_ONCE // self.weights.svm.scaling.offset.size))

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return jax.tree.map(jax.numpy.asarray, self._extraction).encode(x)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return self._extraction.extract(x)

    def head(self, features: np.ndarray) -> np.ndarray:
        return classifier.svm_scores(self.classifier, self.weights.svm, features)


class Trained(NamedTuple):
    weights: Weights
    status: Status
    classifier: Classifier
    learnt: list[Learnt]
    test_scores: np.ndarray


class Deciding(Config):
    classifier: str


@host_stage
def conclude(
    c: Deciding, _: Report, fit: Classifier, test: jax.Array, scaling: Scaling, *learnt: Learnt
) -> Trained:
    layers = [layer.filters for layer in learnt]
    weights = Weights(scaling, fit.head, layers[0] if layers else None, layers[1:] or None)
    status = Status.first_fault(*(layer.status for layer in learnt), fit.solution.status)
    scores = classifier.svm_scores(c.classifier, fit.head, test)
    return Trained(weights, status, fit, [*learnt], scores)


def plan(s: FeaturesSettings, data: Dataset) -> Task[Trained]:
    part, shape = whole_part(s, data), data.schemas[0].shape
    extractor = filters.extractor_of(s, shape)
    inputs = scale(View(), part.task), *filters.filters_tasks(s, part)
    width, rows = extractor.width(shape), int(np.count_nonzero(part.train.y != UNLABELLED))
    matrix.check_room(width * max(2 * rows, 4 * len(data.test)))
    flops = filters.extraction_flops(s, extractor, shape) if extractor.layers else width
    training = matrices.training_task(extractor, part, flops, *inputs)
    fit = classifier.classifier_task(s, training, rows, width, len(data.classes))
    images = given(f"test images of {part.name}", data.test.x)
    test = matrices.extract(extractor, images, *inputs, cost=Cost(len(data.test) * flops))
    # The SVM comes first, so that the training features are gone before the test's are made.
    return conclude(Deciding.of(s), fit, test, *inputs)
