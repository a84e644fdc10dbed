"""The `correlate` study as a transformer of two views."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.utils import Tags

from sae_jax.data import from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import NETWORK, Transformer, parameters, second_view
from sae_jax.models.dcca import column_correlations
from sae_jax.optimize.process import recorded
from sae_jax.studies.correlate.settings import CorrelateSettings as Settings
from sae_jax.studies.correlate.study import STUDY


@parameters(
    Settings,
    NETWORK,
    "method components ridge keep layers2 objective leverage outputs solver correlation_weight",
    "gamma landmarks",
)
class CCA(Transformer[Settings]):
    """Canonical correlation analysis: linear, sparse, kernel or deep.

    It learns a code for each of two views, such that the codes of a pair correlate. Deep CCA
    follows Andrew et al. (2013).

    These are the main parameters. `help()` lists them all, and the manual's Settings page describes
    them under `correlate`. None means that the value is chosen from the data.

    Keyword Args:
        method (str | None): "cca", "pls", "sparse", "kcca", "dcca" or "correlated_ae". The default
            is "dcca", or "sparse" if `keep` is given.
        components (int | None): The width of the codes.
        ridge (float | None): The amount added to the diagonal of each scaled covariance.
        keep (int | None): The number of columns of each view in a sparse component.
        layers (int | tuple[int, ...] | None): The widths of the networks' hidden layers.
        epochs (int | None): The number of passes over the data.
        fallback (bool | None): Whether to keep linear CCA unless the network beats it on held-out
            rows. By default this is on if no parameter of the model is given.
        choose_epoch (bool): Whether deep CCA holds out a fifth of the rows to choose its epoch.
        random_state (int | None): The seed of every random choice. None or a `RandomState` draws
            one.

    Attributes:
        model_ (Model): The trained model.
        history_ (dict): A network's training curves.
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Learn the codes from pairs of examples.

        Args:
            X: The first view, as a matrix, a data frame or images.
            y: The second view, in any of those forms, with a row for each row of `X`.
            groups: A value for each row. Rows that share one are held out together.

        Returns:
            The fitted estimator.
        """
        x, s = self._training_examples(X, fewest=2), self._settings()
        has_epochs = s.method in (None, "dcca") and s.solver == "minibatch"
        holds_out = self._boolean("choose_epoch") and has_epochs
        data = from_arrays(
            x, second_view(y), paired=True, validation=holds_out, groups=groups, has_target=False
        )
        self.history_ = recorded(self._fit_study(STUDY, s, data).choices.history)
        self._n_features_out = self.settings_.components
        return self

    def transform(
        self, X: npt.ArrayLike, y: npt.ArrayLike | None = None
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Compute the codes of one view or of both.

        Args:
            X: Examples of the first view.
            y: Examples of the second view, if its codes are wanted too.

        Returns:
            The codes of `X`, as (n, components). With `y`, a pair of such arrays.
        """
        x = self._new_examples(X)
        codes = self.model_.features(x)
        return codes if y is None else (codes, self.model_.features(second_view(y), view=1))

    def fit_transform(
        self, X: npt.ArrayLike, y: npt.ArrayLike
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Fit, and return the codes of both views, as scikit-learn's `CCA` does.

        Args:
            X: The first view.
            y: The second view.

        Returns:
            The codes of `X` and those of `y`. In a pipeline, this must therefore be the last step.
        """
        return self.fit(X, y).transform(X, y)

    def score(self, X: npt.ArrayLike, y: npt.ArrayLike) -> float:
        """Measure how well the fitted codes correlate on some pairs.

        Args:
            X: Examples of the first view.
            y: Their partners in the second view.

        Returns:
            The sum of the components' correlations, which is at most `components`.
        """
        x = self._new_examples(X)
        a, b = self.model_.features(x), self.model_.features(second_view(y), view=1)
        if len(a) != len(b):
            raise UsageError(f"X has {len(a):,} rows and y has {len(b):,}, but they must be pairs.")
        return float(column_correlations(a.astype(np.float64), b.astype(np.float64)).sum())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags
