"""The `map` study as a regressor."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import MultiOutputMixin, RegressorMixin

from sae_jax.data import from_arrays
from sae_jax.estimators.base import PRETRAINING, Estimator, is_frame, parameters, second_view
from sae_jax.studies.map.settings import MapSettings as Settings
from sae_jax.studies.map.study import STUDY


def _holds_out(s: Settings, choose_epoch: bool) -> bool:
    """Whether the fit needs validation rows, because an epoch or a setting is left to choose."""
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
    """A regressor from one view to another: ridge, kernel ridge or a neural network.

    These are the main parameters. `help()` lists them all, and the manual's Settings page describes
    them under `map`. None means that the value is chosen from the data.

    Keyword Args:
        method (str | None): "mean", "ridge", "kernel_ridge" or "mlp", or a network that starts from
            autoencoders: "ae", "ae_dcca" or "correlated_ae". The default is "mlp".
        ridge (float | None): The penalty of the ridge methods.
        gamma (float | None): The RBF kernel's gamma, times the total variance.
        layers (int | tuple[int, ...] | None): The widths of the hidden layers.
        epochs (int | None): The number of passes over the data.
        learning_rate (float | None): The peak learning rate.
        fallback (bool | None): Whether to keep ridge regression unless the network beats it on
            held-out rows. By default this is on if no parameter of the model is given.
        choose_epoch (bool): Whether a network holds out a fifth of the rows to choose its epoch.
        random_state (int | None): The seed of every random choice. None or a `RandomState` draws
            one.

    Attributes:
        model_ (Model): The trained model.
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Learn to predict `y` from `X`.

        Args:
            X: The inputs, as a matrix, a data frame or images.
            y: The targets, as a vector, a matrix or a data frame.
            groups: A value for each row. Rows that share one are held out together.

        Returns:
            The fitted estimator.
        """
        x, s = self._training_examples(X, fewest=2), self._settings()
        holds_out, targets = _holds_out(s, self._boolean("choose_epoch")), second_view(y)
        data = from_arrays(x, targets, paired=True, validation=holds_out, groups=groups)
        self._fit_study(STUDY, s, data)
        self._is_vector = np.ndim(targets) == 1
        return self

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        """Predict the targets.

        Args:
            X: Inputs in the form of the training examples.

        Returns:
            The predictions in the targets' own units, as a vector if `y` was one.
        """
        x = self._new_examples(X)
        predictions = np.asarray(self.model_.predict(x))
        return predictions[:, 0] if self._is_vector else predictions

    def score(
        self, X: npt.ArrayLike, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> float:
        """Measure the share of the targets' variance that the predictions explain.

        Args:
            X: Inputs in the form of the training examples.
            y: The true targets. A data frame's columns are matched by name.
            sample_weight: A weight for each row.

        Returns:
            R squared, as a mean over the targets' columns.
        """
        truth = self.model_.schemas[1].convert(y) if is_frame(y) else y
        return super().score(X, truth, sample_weight)
