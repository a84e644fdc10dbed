"""The `learn` study as a transformer of the rows of a matrix."""

import os
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from sae_jax.data import Dataset, ImageSchema, Source, from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import FLOATS, LEARNING, Transformer, parameters
from sae_jax.kernels.compiler import compile_program
from sae_jax.models import learning
from sae_jax.models.learners import LEARNERS
from sae_jax.optimize.process import recorded
from sae_jax.settings import not_none
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.plan import learning_of
from sae_jax.studies.learn.settings import LearnSettings as Settings
from sae_jax.studies.learn.study import STUDY
from sae_jax.studies.learner_settings import resolve_solver

_DEFAULTS = {"scale": "columns"} | {
    name: FeaturesSettings.spec(name).default
    for name in ("learner", "hidden", "l1", "active", "batch_size")
}
"""`learn`'s own defaults are for activations, and scikit-learn's users mostly have small tables."""
_measure = compile_program(learning.code_metrics)


@parameters(
    Settings,
    LEARNING,
    "scale tied revival k_anneal optimizer beta1 beta2 precondition devices",
    **_DEFAULTS,
)
class SparseAutoencoder(Transformer[Settings]):
    """A sparse autoencoder, which codes each row by a few of many learnt directions.

    It scales the data itself. Its defaults suit a small table: for a network's activations, pass
    `scale="shared"` and a learner such as "topk_ae".

    These are the main parameters. `help()` lists them all, and the manual's Settings page describes
    them under `learn`. None means that the value is chosen from the data.

    Keyword Args:
        learner (str | type): Any learner that has a decoder, such as "sparse_ae" (the default,
            with a KL penalty), "topk_ae", "l1_ae" or a `Learner` of your own.
        hidden (int): The number of units.
        rho (float): For "sparse_ae", the target mean activation of a unit.
        beta (float): For "sparse_ae", the weight of the KL penalty.
        active (int): For "topk_ae" and its relatives, the number of units that a row uses.
        scale (str): "columns" scales each column separately, and "shared" scales all alike.
        solver (str | None): "lbfgs" trains on the full batch, and "adam" on minibatches.
        iterations (int | None): The number of training steps.
        random_state (int | None): The seed of every random choice. None or a `RandomState` draws
            one.

    Attributes:
        dictionary_ (ndarray): The directions, as (hidden, inputs) in the data's units.
        params_ (dict): The learner's parameters, which act on `scaling_.rows(X)`.
        scaling_ (Scaling): The scaling of the columns.
        history_ (dict): The training curves.
        measures_ (dict): The final cost, the number of dead units and similar statistics.
        model_ (Model): The trained model. Its `export` writes the files that SAELens loads.
    """

    _array_checks = {"dtype": FLOATS}

    def _data(self, X: npt.ArrayLike | os.PathLike[str]) -> Dataset:
        if not isinstance(X, str | os.PathLike):
            x = self._training_examples(X, fewest=2)
            return from_arrays(x, None, paired=False, validation=False, drops_outliers=True)
        data = STUDY.load(Source(os.fspath(X)), None)
        if isinstance(data.schemas[0], ImageSchema):
            raise UsageError(f'{X} holds images. Use PatchFeatures, or sae_jax.run("learn", ...).')
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = data.validation.x.shape[1]
        return data

    def fit(self, X: npt.ArrayLike | os.PathLike[str], y: object = None) -> Self:
        """Learn the dictionary.

        Args:
            X: A matrix or a data frame, or the path of shards that are too large for memory.
            y: Ignored.

        Returns:
            The fitted estimator.
        """
        s, decoding = self._settings(), [name for name in LEARNERS.names if LEARNERS[name].decodes]
        if s.learner not in decoding:
            raise UsageError(f"learner={s.learner} has no decoder. Use {', '.join(decoding)}.")
        data = self._data(X)
        s = resolve_solver(s, LEARNERS[s.learner], rows=len(data.train))
        result = self._fit_study(STUDY, s, data)
        self.dictionary_, self.history_ = self.model_.dictionary, recorded(result.history)
        self.params_, self.scaling_ = result.weights.params, result.weights.scaling
        rows = self.scaling_.rows(data.train[: learning.MEASURED_ROWS].x)
        measures = _measure(learning_of(self.settings_), self.params_, jnp.asarray(rows))
        self.measures_ = {name: value.item() for name, value in measures._asdict().items()}
        self._n_features_out = not_none(self.settings_.hidden)
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """Encode some rows.

        Args:
            X: Rows in the form of the training examples.

        Returns:
            The codes, as (n, hidden).
        """
        x = self._new_examples(X)
        return self.model_.features(x)

    def inverse_transform(self, X: npt.ArrayLike) -> np.ndarray:
        """Decode some codes.

        Args:
            X: Codes, as (n, hidden).

        Returns:
            The reconstructed rows, in the data's own units.
        """
        check_is_fitted(self)
        codes, hidden = check_array(X, dtype=FLOATS), self.settings_.hidden
        if codes.shape[1] != hidden:
            raise UsageError(f"Codes have {hidden} columns, but X has {codes.shape[1]}.")
        return cast(Coder, self.model_.predictor).decoded(codes)

    def score(self, X: npt.ArrayLike, y: object = None) -> float:
        """Measure how well some rows are reconstructed.

        Args:
            X: Rows in the form of the training examples.
            y: Ignored.

        Returns:
            The fraction of their variance that is explained, which is 1 - FVU.
        """
        x = self._new_examples(X)
        rows = self.model_.schema().convert(x)
        rebuilt = cast(Coder, self.model_.predictor).rebuilt(rows)
        return 1 - not_none(STUDY.metric.score(rebuilt[:, None], rows[:, None]))
