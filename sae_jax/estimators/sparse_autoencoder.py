"""A sparse code for the rows of any matrix."""

import os
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from sae_jax.data import Dataset, ImageSchema, Source, from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import (
    FLOATS,
    LEARNING,
    Transformer,
    first_examples,
    new_examples,
    parameters,
)
from sae_jax.models import learning
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.compiler import compile_program
from sae_jax.optimize.process import recorded
from sae_jax.settings import not_none
from sae_jax.studies import runner
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.plan import learning_of
from sae_jax.studies.learn.settings import LearnSettings as Settings
from sae_jax.studies.learn.study import STUDY
from sae_jax.studies.learner_settings import with_solver

_DEFAULTS = {"scale": "columns"} | {
    name: FeaturesSettings.spec(name).default
    for name in ("learner", "hidden", "l1", "active", "batch_size")
}
"""A matrix in scikit-learn is usually a small table, which `learn`'s own defaults do not suit."""
_measure = compile_program(learning.measure)


@parameters(
    Settings,
    LEARNING,
    "scale tied revival k_anneal optimizer beta1 beta2 precondition devices",
    **_DEFAULTS,
)
class SparseAutoencoder(Transformer[Settings]):
    """The `learn` study's autoencoders, on a matrix or on the path of shards too large for one.

    It scales each column itself, and `inverse_transform` gives the data's own units back. For a
    network's activations, pass `scale="shared"`. The `learner` must have a decoder.

    After `fit`, `dictionary_` has the directions in the data's units, `params_` acts on
    `scaling_.rows(X)`, `history_` has the cost by step, and `measures_` the final cost, dead units
    and so on. `model_.export(folder)` writes what SAELens loads.
    """

    def _data(self, X: npt.ArrayLike | os.PathLike[str]) -> Dataset:
        if not isinstance(X, str | os.PathLike):
            x = first_examples(self, X, dtype=FLOATS, ensure_min_samples=2)
            return from_arrays(x, None, paired=False, validation=False, screens=True)
        data = STUDY.load(Source(os.fspath(X)), None)
        if isinstance(data.schemas[0], ImageSchema):
            raise UsageError(f'{X} holds images. Use PatchFeatures, or sae_jax.run("learn", ...).')
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = data.validation.x.shape[1]
        return data

    def fit(self, X: npt.ArrayLike | os.PathLike[str], y: object = None) -> Self:
        s, decoding = self._settings(), [name for name in LEARNERS.names if LEARNERS[name].decodes]
        if s.learner not in decoding:
            raise UsageError(f"learner={s.learner} has no decoder. Use {', '.join(decoding)}.")
        data = self._data(X)
        s = with_solver(s, LEARNERS[s.learner], rows=len(data.train))
        model, result = runner.fit(STUDY, s, data)
        self._accept(model.settings, result.status)
        self.model_, self.dictionary_, self.history_ = (
            model,
            model.dictionary,
            recorded(result.history),
        )
        self.params_, self.scaling_ = result.weights.params, result.weights.scaling
        rows = self.scaling_.rows(data.train[: learning.MEASURED_ROWS].x)
        measures = _measure(learning_of(self.settings_), self.params_, jnp.asarray(rows))
        self.measures_ = {name: value.item() for name, value in measures._asdict().items()}
        self._n_features_out = not_none(self.settings_.hidden)
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The codes, (n, hidden)."""
        x = new_examples(self, X, dtype=FLOATS)
        return self.model_.features(x)

    def inverse_transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The rows that these codes stand for."""
        check_is_fitted(self)
        codes, hidden = check_array(X, dtype=FLOATS), self.settings_.hidden
        if codes.shape[1] != hidden:
            raise UsageError(f"Codes have {hidden} columns, but X has {codes.shape[1]}.")
        return cast(Coder, self.model_.predictor).decoded(codes)

    def score(self, X: npt.ArrayLike, y: object = None) -> float:
        """The share of the variance that the reconstruction explains: 1 - FVU."""
        x = new_examples(self, X, dtype=FLOATS)
        rows = self.model_.schema().convert(x)
        rebuilt = cast(Coder, self.model_.predictor).rebuilt(rows)
        return 1 - not_none(STUDY.metric.score(rebuilt[:, None], rows[:, None]))
