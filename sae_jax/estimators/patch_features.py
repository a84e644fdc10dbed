"""Pooled responses of filters learnt from patches."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags, _safe_indexing
from sklearn.utils.validation import validate_data

from sae_jax.data import from_arrays
from sae_jax.engine.scheduler import Scheduler
from sae_jax.errors import UsageError
from sae_jax.estimators.base import LEARNING, Transformer, is_frame, new_examples, parameters
from sae_jax.models.extraction import Extraction
from sae_jax.optimize.process import Status, recorded
from sae_jax.studies.features import filters
from sae_jax.studies.features.resolve import resolve_filters
from sae_jax.studies.features.settings import FeaturesSettings as Settings
from sae_jax.studies.holdout import scaling_of, whole_part


@parameters(
    Settings,
    LEARNING,
    "patch_size stride patches patch_images grayscale normalise extract_normalise whiten",
    "whiten_epsilon decoder encoder threshold pool pool_overlap pool_by pool_power flip precision",
    "map_size map_channels map_patch_size map_directions map_whiten image_shape",
)
class PatchFeatures(Transformer[Settings]):
    """The `features` study up to its classifier. It needs no labels.

    `X` is images, (n, height, width) or (n, height, width, channels), or flat rows with
    `image_shape`. After `fit`, `filters_` holds the filters as images, `history_` the learner's
    cost by step, and `measures_` its final cost, dead units and so on; all are the first layer's.
    """

    image_shape: tuple[int, ...] | None

    def fit(self, X: npt.ArrayLike, y: object = None) -> Self:
        images = self._images(validate_data(self, X, allow_nd=True))
        data = from_arrays(images, None, paired=False, validation=False)
        s, schema = resolve_filters(self._settings(), data.schemas[0]), data.schemas[0]
        (finished,) = Scheduler([filters.filters_tasks(s, whole_part(s, data))])
        layers, learnt = finished.results, next(iter(finished.results), None)
        self._accept(s, Status.first_fault(*(layer.status for layer in layers)))
        extractor, scaling = filters.extractor_of(s, schema.shape), scaling_of(data.train.x, schema)
        self._extraction = Extraction(extractor, scaling, [layer.filters for layer in layers])
        self._schema, self._n_features_out = schema, extractor.width(schema.shape)
        self.filters_ = filters.filter_images(s, learnt) if learnt else None
        self.history_ = recorded(learnt.history if learnt else {})
        self.measures_ = (
            {n: v.item() for n, v in learnt.measures._asdict().items()} if learnt else {}
        )
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The pooled features, (n, regions * filters); `soft_threshold` gives two per filter."""
        x = new_examples(self, X, allow_nd=True)
        if hasattr(self, "feature_names_in_") and is_frame(x):
            x = _safe_indexing(x, list(self.feature_names_in_), axis=1)
        return self._extraction.extract(self._schema.convert(self._images(np.asarray(x))))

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
