"""The `correlate` study as a transformer of two views."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags

from sae_jax.data import from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import (
    NETWORK,
    Transformer,
    first_examples,
    new_examples,
    parameters,
    second_view,
)
from sae_jax.ops.correlation import column_correlations
from sae_jax.optimize.process import recorded
from sae_jax.studies import runner
from sae_jax.studies.correlate.settings import CorrelateSettings as Settings
from sae_jax.studies.correlate.study import STUDY


@parameters(
    Settings,
    NETWORK,
    "method components ridge keep layers2 objective leverage outputs solver correlation_weight",
    "gamma landmarks",
)
class CCA(Transformer[Settings]):
    """Codes of two views that correlate: linear, kernel or deep CCA, or correlated autoencoders.

    Each view is a matrix, a data frame or images, and `y` is the second. After `fit`, `model_` is
    the trained model and `history_` a network's learning curve.
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Rows that share a value of `groups` are held out together."""
        x, s = first_examples(self, X, allow_nd=True, ensure_min_samples=2), self._settings()
        holds_out = self._switch("choose_epoch") and (s.method or "dcca", s.solver) == (
            "dcca",
            "minibatch",
        )
        data = from_arrays(
            x, second_view(y), paired=True, validation=holds_out, groups=groups, has_target=False
        )
        model, result = runner.fit(STUDY, s, data)
        self._accept(model.settings, result.status)
        self.model_, self.history_ = model, recorded(result.choices.history)
        self._n_features_out = self.settings_.components
        return self

    def transform(
        self, X: npt.ArrayLike, y: npt.ArrayLike | None = None
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The codes of `X`; with `y`, the codes of both views."""
        x = new_examples(self, X, allow_nd=True)
        codes = self.model_.features(x)
        return codes if y is None else (codes, self.model_.features(second_view(y), view=1))

    def fit_transform(
        self, X: npt.ArrayLike, y: npt.ArrayLike
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The codes of both views, as scikit-learn's `CCA` gives them."""
        return self.fit(X, y).transform(X, y)

    def score(self, X: npt.ArrayLike, y: npt.ArrayLike) -> float:
        """The total correlation of these pairs under the fitted projections."""
        x = new_examples(self, X, allow_nd=True)
        a, b = self.model_.features(x), self.model_.features(second_view(y), view=1)
        if len(a) != len(b):
            raise UsageError(f"X has {len(a):,} rows and y has {len(b):,}, but they must be pairs.")
        return float(column_correlations(a.astype(np.float64), b.astype(np.float64)).sum())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags
