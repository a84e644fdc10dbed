"""The `map` study as a regressor."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import MultiOutputMixin, RegressorMixin

from sae_jax.data import from_arrays
from sae_jax.data.examples import is_tabular
from sae_jax.estimators.base import Estimator, parameters
from sae_jax.estimators.inputs import first_examples, new_examples, second_view
from sae_jax.estimators.shared import PretrainingParameters
from sae_jax.models.objectives import Objective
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
    return closed_form.get(s.method, choose_epoch)


@parameters
class Mapper(PretrainingParameters, MultiOutputMixin, RegressorMixin, Estimator[Settings]):
    """Predicts a vector or a matrix `y`, in its own units, from a matrix, a data frame or images.

    After `fit`, `model_` is the trained model.
    """

    # `loss` and `warp` need a second view of images, which scikit-learn's scorers do not take.
    _settings_class = Settings
    method: str = Settings.method
    mixup: float = Settings.mixup
    blend: float | None = Settings.blend
    ridge: float | None = Settings.ridge
    gamma: float | None = Settings.gamma
    landmarks: int = Settings.landmarks
    objective: str | type[Objective] = Settings.objective
    correlation_weight: float = Settings.correlation_weight
    correlation_ridge: float = Settings.correlation_ridge
    correlation_batch: int = Settings.correlation_batch
    correlation_steps: int = Settings.correlation_steps
    correlation_rate: float = Settings.correlation_rate
    correlate_all_pairs: bool = Settings.correlate_all_pairs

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
        predictions = self.model_.predict(x)
        return predictions[:, 0] if self._is_vector else predictions

    def score(
        self, X: npt.ArrayLike, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> float:
        """R squared, with the columns of a data frame `y` matched by name."""
        truth = self.model_.schemas[1].convert(y) if is_tabular(y) and np.ndim(y) == 2 else y
        return super().score(X, truth, sample_weight)
