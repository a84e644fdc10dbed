"""The `features` study, up to its classifier, as a transformer of images."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags, _safe_indexing
from sklearn.utils.validation import validate_data

from sae_jax.data import from_arrays
from sae_jax.engine.scheduler import Scheduler
from sae_jax.errors import UsageError
from sae_jax.estimators.base import LEARNING, Transformer, is_frame, parameters
from sae_jax.models.extraction import FeatureExtractor
from sae_jax.optimize.process import Status, recorded
from sae_jax.studies.features import filters
from sae_jax.studies.features.resolve import resolve_filters
from sae_jax.studies.features.settings import FeaturesSettings as Settings
from sae_jax.studies.holdout import scaling_of, training_data


@parameters(
    Settings,
    LEARNING,
    "patch_size stride patches patch_images grayscale normalise extract_normalise whiten",
    "whiten_epsilon decoder encoder threshold pool pool_overlap pool_by pool_power flip precision",
    "map_size map_channels map_patch_size map_directions map_whiten image_shape",
)
class PatchFeatures(Transformer[Settings]):
    """Image features from filters that are learnt on patches, with no labels.

    It samples and whitens patches, learns filters from them, convolves each image with the
    filters, and pools the responses, as in Coates, Ng and Lee (2011).

    These are the main parameters. `help()` lists them all, and the manual's Settings page describes
    them under `features`. None means that the value is chosen from the data.

    Keyword Args:
        learner (str | type): What learns the filters, such as "sparse_ae" (the default), "kmeans"
            or a `Learner` of your own.
        hidden (int | tuple[int, ...]): The number of filters. A tuple gives several layers.
        patch_size (int | None): The side of a patch.
        patches (int): The number of patches to learn from.
        iterations (int | None): The number of training steps.
        encoder (str): The function from responses to features: the learner's "own", "triangle" or
            "soft_threshold".
        pool (int | None): The side of the grid of regions that are pooled.
        image_shape (tuple[int, ...] | None): For flat rows, their (height, width) or (height,
            width, channels).
        random_state (int | None): The seed of every random choice. None or a `RandomState` draws
            one.

    Attributes:
        filters_ (ndarray | None): The first layer's filters, as images.
        history_ (dict): That layer's training curves.
        measures_ (dict): Its final cost, its number of dead units and similar statistics.
    """

    image_shape: tuple[int, ...] | None

    def fit(self, X: npt.ArrayLike, y: object = None) -> Self:
        """Learn the filters.

        Args:
            X: Images, as (n, height, width) or (n, height, width, channels), or as flat rows if
                `image_shape` is set.
            y: Ignored.

        Returns:
            The fitted estimator.
        """
        images = self._images(validate_data(self, X, allow_nd=True))
        data = from_arrays(images, None, paired=False, validation=False)
        s, schema = resolve_filters(self._settings(), data.schemas[0]), data.schemas[0]
        (finished,) = Scheduler([filters.layer_tasks(s, training_data(s, data))])
        layers = finished.results
        self._accept(s, Status.first_fault(*(layer.status for layer in layers)))
        extractor, scaling = filters.extractor_of(s, schema.shape), scaling_of(data.train.x, schema)
        self._extraction = FeatureExtractor(extractor, scaling, [layer.filters for layer in layers])
        self._schema, self._n_features_out = schema, extractor.width(schema.shape)
        first = layers[0] if layers else None  # `learner="pixels"` has no layer.
        self.filters_ = filters.filter_images(s, first) if first else None
        self.history_ = recorded(first.history if first else {})
        self.measures_ = {n: v.item() for n, v in first.measures._asdict().items()} if first else {}
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """Compute the pooled features.

        Args:
            X: Images in the form of the training examples.

        Returns:
            An array of shape (n, regions * filters), or twice as wide with "soft_threshold".
        """
        x = self._new_examples(X)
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
