"""The `correlate` study as a transformer of two views."""

from typing import Any, Self

import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import validate_data

from sae_jax.data import from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import Transformer
from sae_jax.estimators.fitting import in_python_terms
from sae_jax.estimators.inputs import new_examples
from sae_jax.estimators.parameters import (
    CHOOSE_EPOCH,
    all_but,
    settings_of,
    switch,
    with_parameters,
)
from sae_jax.ops.correlation import column_correlations
from sae_jax.studies import STUDIES, runner
from sae_jax.studies.correlate.settings import CorrelateSettings

_SECOND_VIEW = {"allow_nd": True, "ensure_2d": False}


@with_parameters(CorrelateSettings, all_but(CorrelateSettings, "warp"), choose_epoch=CHOOSE_EPOCH)
class CCA(Transformer):
    """Codes of two views that correlate: linear, kernel or deep CCA, or correlated autoencoders.

    Each view is a matrix or images, and `y` is the second. After `fit`, `model_` is the trained
    model and `history_` a network's learning curve.
    """

    @in_python_terms()
    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Self:
        checks = {"allow_nd": True, "ensure_min_samples": 2}, _SECOND_VIEW
        first, second = validate_data(self, X, y, validate_separately=checks)
        s = settings_of(self)
        holds_out = switch(self, "choose_epoch") and (s.method, s.solver) == ("dcca", "minibatch")
        data = from_arrays(first, second, paired=True, validation=holds_out)
        model, results = runner.fit(STUDIES["correlate"], s, data)
        self._accept(model.settings, results)
        self.model_, self.history_ = model, results["codes"].get("history", {})
        self._n_features_out = model.settings.components
        return self

    def transform(self, X: npt.ArrayLike, y: npt.ArrayLike | None = None) -> Any:
        """The codes of `X`; with `y`, the codes of both views."""
        codes = self._first_codes(X)
        return codes if y is None else (codes, self._second_codes(y))

    def fit_transform(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Any:
        """The codes of both views, as scikit-learn's `CCA` gives them."""
        return self.fit(X, y).transform(X, y)

    def score(self, X: npt.ArrayLike, y: npt.ArrayLike) -> float:
        """The total correlation of these pairs under the fitted projections."""
        a, b = self._first_codes(X), self._second_codes(y)
        if len(a) != len(b):
            raise UsageError(f"X has {len(a):,} rows and y has {len(b):,}, but they must be pairs.")
        return float(column_correlations(a.astype(np.float64), b.astype(np.float64)).sum())

    def _first_codes(self, X: npt.ArrayLike) -> np.ndarray:
        x = new_examples(self, X, allow_nd=True)
        return self.model_.features(x)

    def _second_codes(self, y: npt.ArrayLike) -> np.ndarray:
        view = check_array(y, input_name="y", **_SECOND_VIEW)
        return self.model_.features(view[:, None] if view.ndim == 1 else view, view=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags
