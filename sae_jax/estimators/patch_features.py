"""Pooled responses of filters learnt from patches."""

from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from sae_jax.errors import UsageError
from sae_jax.estimators.base import Transformer
from sae_jax.estimators.fitting import compute, in_python_terms
from sae_jax.estimators.inputs import new_examples, without_labels
from sae_jax.estimators.parameters import Parameter, all_but, settings_of, with_parameters
from sae_jax.estimators.svm import SVM_SETTINGS
from sae_jax.models.extraction import feature_count
from sae_jax.studies.features import filters
from sae_jax.studies.features.resolve import resolve_filters
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.model import Model, describe_view


@with_parameters(
    FeaturesSettings,
    all_but(FeaturesSettings, *SVM_SETTINGS),
    image_shape=Parameter(None, "(height, width) or (height, width, channels) of a flat row."),
)
class PatchFeatures(Transformer):
    """The `features` study up to its classifier. It needs no labels.

    `X` is images, (n, height, width) or (n, height, width, channels), or flat rows with
    `image_shape`. After `fit`, `filters_` holds the filters as images, `history_` the learner's
    cost by step, and `measures_` its final cost, dead units and so on.
    """

    image_shape: tuple[int, ...] | None

    @in_python_terms()
    def fit(self, X: npt.ArrayLike, y: Any = None) -> Self:
        data = without_labels(self._images(validate_data(self, X, allow_nd=True)))
        s, images = resolve_filters(settings_of(self), data), data.train.x
        results = compute({"filters": filters.filters_task(s, data)}, data)
        self._accept(s, results)
        learnt, x64 = results["filters"], bool(jax.enable_x64.value)
        weights = {"filters": learnt["weights"]}
        self._model = Model("features", s, weights, [], [describe_view(images)], data.reading, x64)
        self._n_features_out = feature_count(filters.extractor_of(s), images.shape[1:], s.hidden)
        self.filters_ = (
            None if s.learner == "pixels" else filters.filter_images(s, learnt, s.hidden)
        )
        self.history_ = learnt.get("history", {})
        self.measures_ = {name: value.item() for name, value in learnt.get("measures", {}).items()}
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The pooled features, (n, regions * filters); `soft_threshold` gives two per filter."""
        images = self._images(new_examples(self, X, allow_nd=True))
        return self._model.features(images)

    def _images(self, x: np.ndarray) -> np.ndarray:
        if x.ndim > 2:
            return x
        if self.image_shape is None or np.shape(self.image_shape) not in ((2,), (3,)):
            raise UsageError(
                f"X is flat rows of {x.shape[1]} values, and image_shape is {self.image_shape}. "
                "Set it to (height, width) or (height, width, channels), or reshape X."
            )
        try:
            return x.reshape(len(x), *self.image_shape)
        except ValueError:
            raise UsageError(
                f"image_shape={self.image_shape} does not fit rows of {x.shape[1]} values."
            ) from None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
