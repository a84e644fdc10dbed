"""The tasks of one trial of `features`, and the model that they leave."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import UNLABELLED, Dataset
from sae_jax.engine import matrix
from sae_jax.engine.saved_parts import SavedParts, resumable_stage
from sae_jax.engine.tasks import Cost, Task, given, host_stage
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.kernels.blocks import pack
from sae_jax.kernels.compiler import compile_program, on_cpu
from sae_jax.models.convolution import Filters
from sae_jax.models.extraction import ExtractorConfig, FeatureExtractor
from sae_jax.ops.scaling import Scaling, fit_scaling
from sae_jax.optimize.process import Status
from sae_jax.settings import Config
from sae_jax.studies.features import classifier, filters
from sae_jax.studies.features.classifier import FittedSVM, SVMHead, SVMInput
from sae_jax.studies.features.filters import LearntLayer
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.holdout import TrainingData, ViewConfig, scale, training_data
from sae_jax.studies.predictor import Predictor

_SCALING_VALUES, _FEWEST_SCALING_ROWS = 2**25, 1024
_VALUES_AT_ONCE = 2**26


@resumable_stage
def extract(
    extractor: ExtractorConfig,
    saved_parts: SavedParts,
    images: np.ndarray,
    scaling: Scaling,
    *learnt: LearntLayer,
) -> jax.Array:
    extraction = FeatureExtractor(extractor, scaling, [layer.filters for layer in learnt])
    shape = len(images), extractor.width(images.shape[1:])
    return matrix.fill(
        shape, jnp.result_type(float), lambda n: extraction.blocks(images[n:]), saved_parts
    )


@compile_program
def _packed(columns: Scaling, features: jax.Array | np.ndarray) -> jax.Array:
    return pack(columns.traced(jnp.asarray(features)))


@resumable_stage
def extract_training(
    extractor: ExtractorConfig,
    saved_parts: SavedParts,
    part: TrainingData,
    first: jax.Array,
    scaling: Scaling,
    *learnt: LearntLayer,
) -> SVMInput:
    """Extract the labelled rows' features, standardised by those of the `first` rows.

    They are rounded to 16 bits only afterwards, so that a column's mean costs no precision.
    """
    extraction = FeatureExtractor(extractor, scaling, [layer.filters for layer in learnt])
    labelled = part.train.y != UNLABELLED
    train = part.train if labelled.all() else part.train[labelled]
    columns = fit_scaling(np.asarray(first))
    size, placed = extraction.batch_size(train.x.shape[1:]), jax.device_put(columns)
    held = np.asarray(first) if on_cpu() else first

    def blocks_from(row: int) -> Iterable[jax.Array | np.ndarray]:
        done = (held[start : start + size] for start in range(row, len(first), size))
        rest = extraction.blocks(train.x[max(row, len(first)) :])
        return (_packed(placed, block) for block in itertools.chain(done, rest))

    dtype = jax.eval_shape(pack, first).dtype
    x = matrix.fill((len(train), first.shape[1]), dtype, blocks_from, saved_parts)
    return classifier.svm_input(x, train.y, train.groups, columns)


def _training_task(
    extractor: ExtractorConfig, part: TrainingData, flops: float, *inputs: Task[object]
) -> Task[SVMInput]:
    """Plan the training features. `inputs` are the scaling and the layers; `flops` is per image."""
    labelled = np.flatnonzero(part.train.y != UNLABELLED)
    width = extractor.width(part.train.x.shape[1:])
    first = labelled[: max(_FEWEST_SCALING_ROWS, _SCALING_VALUES // width)]
    is_prefix = first[-1] == len(first) - 1
    images = part.train.x[: len(first)] if is_prefix else part.train.x[first]
    cost = Cost(len(first) * flops, 6 * len(first) * width)
    source = given(f"{len(first)} labelled images of {part.name}", images)
    start = extract(extractor, source, *inputs, cost=cost)
    cost = cost._replace(flops=(len(labelled) - len(first)) * flops + 200 * len(labelled) * width)
    return extract_training(extractor, part.task, start, *inputs, cost=cost)


class FeaturesWeights(NamedTuple):
    scaling: Scaling
    svm: SVMHead
    filters: Filters | None = None
    """The first layer's."""
    later: list[Filters] | None = None


@dataclasses.dataclass(frozen=True)
class FeaturesPredictor(Predictor):
    extractor: ExtractorConfig
    classifier: str
    weights: FeaturesWeights

    @property
    def _extraction(self) -> FeatureExtractor:
        scaling, _, first, later = self.weights
        return FeatureExtractor(self.extractor, scaling, [first, *(later or [])] if first else [])

    @property
    def examples_at_once(self) -> int:
        return max(64, min(4096, _VALUES_AT_ONCE // self.weights.svm.scaling.offset.size))

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return jax.tree.map(jnp.asarray, self._extraction).encode(x)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return self._extraction.extract(x)

    def head(self, features: np.ndarray) -> np.ndarray:
        return classifier.svm_scores(self.classifier, self.weights.svm, features)


class FeaturesResult(NamedTuple):
    weights: FeaturesWeights
    status: Status
    classifier: FittedSVM
    learnt: list[LearntLayer]
    test_scores: np.ndarray


class FeaturesResultConfig(Config):
    classifier: str


@host_stage
def conclude(
    c: FeaturesResultConfig,
    _: ProgressCallback,
    fit: FittedSVM,
    test: jax.Array,
    scaling: Scaling,
    *learnt: LearntLayer,
) -> FeaturesResult:
    layers = [layer.filters for layer in learnt]
    weights = FeaturesWeights(scaling, fit.head, layers[0] if layers else None, layers[1:] or None)
    status = Status.first_fault(*(layer.status for layer in learnt), fit.solution.status)
    scores = classifier.svm_scores(c.classifier, fit.head, test)
    return FeaturesResult(weights, status, fit, [*learnt], scores)


def plan(s: FeaturesSettings, data: Dataset) -> Task[FeaturesResult]:
    part, shape = training_data(s, data), data.schemas[0].shape
    extractor = filters.extractor_of(s, shape)
    inputs = scale(ViewConfig(), part.task), *filters.layer_tasks(s, part)
    width, rows = extractor.width(shape), int(np.count_nonzero(part.train.y != UNLABELLED))
    matrix.check_room(width * max(2 * rows, 4 * len(data.test)))
    flops = filters.extraction_flops(s, extractor, shape) if extractor.layers else width
    training = _training_task(extractor, part, flops, *inputs)
    fit = classifier.classifier_task(s, training, rows, width, len(data.classes))
    images = given(f"test images of {part.name}", data.test.x)
    test = extract(extractor, images, *inputs, cost=Cost(len(data.test) * flops))
    # The SVM comes first, so that the training features are gone before the test's are made.
    return conclude(FeaturesResultConfig.of(s), fit, test, *inputs)
