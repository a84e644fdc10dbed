"""The `map` study as a regressor."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import MultiOutputMixin, RegressorMixin

from sae_jax.data import from_arrays
from sae_jax.estimators.base import (
    PRETRAINING,
    Estimator,
    first_examples,
    is_frame,
    new_examples,
    parameters,
    second_view,
)
from sae_jax.studies import runner
from sae_jax.studies.map.settings import MapSettings as Settings
from sae_jax.studies.map.study import STUDY


def _holds_out(s: Settings, choose_epoch: bool) -> bool:
    """Whether anything is left to choose. If not, every pair can train."""
    closed_form = {
        "mean": False,
        "ridge": s.ridge is None,
        "kernel_ridge": s.ridge is None or s.gamma is None,
    }
    return closed_form.get(s.method or "mlp", choose_epoch)


# `loss` and `warp` need a second view of images, which scikit-learn's scorers do not take.
@parameters(
    Settings,
    PRETRAINING,
    "method mixup blend ridge gamma landmarks objective correlation_weight correlation_ridge",
    "correlation_batch correlation_steps correlation_rate correlate_all_pairs",
)
class Mapper(MultiOutputMixin, RegressorMixin, Estimator[Settings]):
    """Predicts a vector or a matrix `y`, in its own units, from a matrix, a data frame or images.

    After `fit`, `model_` is the trained model.
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Rows that share a value of `groups` are held out together."""
        x, s = first_examples(self, X, allow_nd=True, ensure_min_samples=2), self._settings()
        holds_out, targets = _holds_out(s, self._switch("choose_epoch")), second_view(y)
        data = from_arrays(x, targets, paired=True, validation=holds_out, groups=groups)
        model, result = runner.fit(STUDY, s, data)
        self._accept(model.settings, result.status)
        self.model_, self._is_vector = model, np.ndim(targets) == 1
        return self

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        x = new_examples(self, X, allow_nd=True)
        predictions = np.asarray(self.model_.predict(x))
        return predictions[:, 0] if self._is_vector else predictions

    def score(
        self, X: npt.ArrayLike, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> float:
        """R squared, with the columns of a data frame `y` matched by name."""
        truth = self.model_.schemas[1].convert(y) if is_frame(y) else y
        return super().score(X, truth, sample_weight)
