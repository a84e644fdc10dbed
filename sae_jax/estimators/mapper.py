"""The `map` study as a regressor."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from sae_jax.data import from_arrays
from sae_jax.estimators.base import Estimator
from sae_jax.estimators.fitting import in_python_terms
from sae_jax.estimators.inputs import new_examples
from sae_jax.estimators.parameters import (
    CHOOSE_EPOCH,
    all_but,
    settings_of,
    switch,
    with_parameters,
)
from sae_jax.studies import STUDIES, runner
from sae_jax.studies.map.settings import MapSettings


def _holds_out(s: MapSettings, choose_epoch: bool) -> bool:
    """Whether anything is left to choose. If not, every pair can train."""
    closed_form = {
        "mean": False,
        "ridge": s.ridge is None,
        "kernel_ridge": s.ridge is None or s.gamma is None,
    }
    return closed_form.get(s.method, choose_epoch)


# `loss` and `warp` need a second view of images, which scikit-learn's scorers do not take.
@with_parameters(MapSettings, all_but(MapSettings, "loss", "warp"), choose_epoch=CHOOSE_EPOCH)
class Mapper(MultiOutputMixin, RegressorMixin, Estimator):
    """Predicts a vector or a matrix `y`, in its own units, from a matrix or from images.

    After `fit`, `model_` is the trained model.
    """

    @in_python_terms()
    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Self:
        x, targets = validate_data(
            self, X, y, allow_nd=True, ensure_min_samples=2, multi_output=True, y_numeric=True
        )
        s = settings_of(self)
        holds_out = _holds_out(s, switch(self, "choose_epoch"))
        data = from_arrays(x, targets, paired=True, validation=holds_out)
        model, results = runner.fit(STUDIES["map"], s, data)
        self._accept(model.settings, results)
        self.model_, self._target_shape = model, targets.shape[1:]
        return self

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        x = new_examples(self, X, allow_nd=True)
        return self.model_.predict(x).reshape(len(x), *self._target_shape)
