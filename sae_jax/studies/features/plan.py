"""The tasks of one trial of `features`, and the model that they leave."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import UNLABELLED, Dataset
from sae_jax.engine.tasks import Cost, Task, given, host_stage
from sae_jax.models.extraction import Extraction, Extractor, Filters
from sae_jax.ops.batches import Report
from sae_jax.ops.scaling import Scaling, fit_scaling
from sae_jax.optimize.process import Status
from sae_jax.settings import Config
from sae_jax.studies.features import classifier, filters
from sae_jax.studies.features.classifier import Classifier, Head, Labelled
from sae_jax.studies.features.filters import Learnt
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.holdout import Part, View, scale, whole_part
from sae_jax.studies.study import Predictor


class Weights(NamedTuple):
    scaling: Scaling
    svm: Head
    filters: Filters | None = None


@dataclasses.dataclass(frozen=True)
class PatchClassifier(Predictor):
    extractor: Extractor
    classifier: str
    weights: Weights

    @property
    def _extraction(self) -> Extraction:
        return Extraction(self.extractor, self.weights.scaling, self.weights.filters)

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return jax.tree.map(jax.numpy.asarray, self._extraction).encode(x)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return self._extraction.extract(x)

    def outputs(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        return classifier.svm_scores(self.classifier, self.weights.svm, features)


class Trained(NamedTuple):
    weights: Weights
    status: Status
    classifier: Classifier
    learnt: Learnt | None
    test_scores: np.ndarray


@host_stage
def extract_training(
    extractor: Extractor, report: Report, part: Part, scaling: Scaling, learnt: Learnt | None = None
) -> Labelled:
    train, known = part.train, part.train.y != UNLABELLED
    extraction = Extraction(extractor, scaling, learnt.filters if learnt else None)
    x = extraction.extract(train.x if known.all() else train.x[known], report)
    columns = fit_scaling(x)
    return classifier.labelled(columns.rows(x, out=x), train.y[known], train.groups[known], columns)


@host_stage
def extract_test(
    extractor: Extractor,
    report: Report,
    images: np.ndarray,
    scaling: Scaling,
    learnt: Learnt | None = None,
) -> np.ndarray:
    return Extraction(extractor, scaling, learnt.filters if learnt else None).extract(
        images, report
    )


class Deciding(Config):
    classifier: str


@host_stage
def conclude(
    c: Deciding,
    _: Report,
    fit: Classifier,
    test: np.ndarray,
    scaling: Scaling,
    learnt: Learnt | None = None,
) -> Trained:
    weights = Weights(scaling, fit.head, learnt.filters if learnt else None)
    status = Status.first_fault(learnt.status if learnt else Status.OK, fit.solution.status)
    return Trained(
        weights, status, fit, learnt, classifier.svm_scores(c.classifier, fit.head, test)
    )


def plan(s: FeaturesSettings, data: Dataset) -> Task[Trained]:
    part, extractor, shape = whole_part(s, data), filters.extractor_of(s), data.schemas[0].shape
    scaling, width, learnt = scale(View(), part.task), extractor.width(shape), []
    flops = 200 * width
    if extractor.convolution is not None:
        learnt = [filters.filters_task(s, part)]
        patches = (1 + s.flip) * math.prod(extractor.convolution.grid(shape))
        flops += 2 * patches * filters.patch_width(s, part) * s.hidden
    rows = int(np.count_nonzero(part.train.y != UNLABELLED))
    cost = Cost(rows * flops, 4 * rows * width)
    training = extract_training(extractor, part.task, scaling, *learnt, cost=cost)
    fit = classifier.classifier_task(s, training, rows, width, len(data.classes))
    images = given(f"test images of {part.name}", data.test.x)
    cost = Cost(len(data.test) * flops, 4 * len(data.test) * width)
    test = extract_test(extractor, images, scaling, *learnt, cost=cost)
    # The SVM comes first, so that the training features are gone before the test's are made.
    return conclude(Deciding.of(s), fit, test, scaling, *learnt)
