"""A sparse code for the rows of any matrix."""

import functools
from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from sae_jax.engine.tasks import StageSettings, device_stage
from sae_jax.errors import UsageError
from sae_jax.estimators.base import Transformer
from sae_jax.estimators.fitting import compute, given_data, in_python_terms
from sae_jax.estimators.inputs import FLOATS, new_examples, without_labels
from sae_jax.estimators.parameters import settings_of, with_parameters
from sae_jax.models import filter_learning, learners
from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import drive
from sae_jax.optimize.process import Process
from sae_jax.studies.features.filters import learner_settings
from sae_jax.studies.features.resolve import resolve_learner
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.model import in_blocks
from sae_jax.studies.scaling import fit_scaling, to_rows

LEARNERS = tuple(name for name in learners.NAMES if learners.get(name).decode)
"""Those with a decoder of their own, which `inverse_transform` needs."""
_SETTINGS = (
    "learner", "hidden", "rho", "beta", "weight_decay", "l1", "corruption", "active", "solver",
    "iterations", "batch_size", "learning_rate", "seed",
)  # fmt: skip


@device_stage()
def learn_code(s: StageSettings, rows: jax.Array) -> Process:
    return filter_learning.learn(s, rows).then(
        lambda fit: fit | {"measures": filter_learning.measure(s, fit["params"], rows)}
    )


def _encode(s: FeaturesSettings, params: Params, rows: jax.Array) -> jax.Array:
    return learners.get(s.learner).activate(s, drive(params, rows))


def _decode(s: FeaturesSettings, params: Params, codes: jax.Array) -> jax.Array:
    decode = learners.get(s.learner).decode
    assert decode is not None
    return decode(s, params, codes)


@with_parameters(FeaturesSettings, _SETTINGS)
class SparseAutoencoder(Transformer):
    """A learner of the `features` study, on rows in place of patches.

    It scales each column itself, and `inverse_transform` gives the data's own units back. The
    `learner` must have a decoder. After `fit`, `params_` acts on the rows scaled by `scaling_`,
    `history_` has the cost by step, and `measures_` the final cost, dead units and so on.
    """

    @in_python_terms()
    def fit(self, X: npt.ArrayLike, y: Any = None) -> Self:
        x = validate_data(self, X, dtype=FLOATS, ensure_min_samples=2)
        s = settings_of(self, patches=len(x))
        if s.learner not in LEARNERS:
            raise UsageError(f"learner={s.learner} has no decoder. Use {', '.join(LEARNERS)}.")
        s, scaling = resolve_learner(s), fit_scaling(x)
        rows = to_rows(without_labels(x).train.x, scaling)
        memory = rows.nbytes + 12 * len(rows) * s.hidden
        task = learn_code(learner_settings(s), given_data(), flops=1, memory=memory)
        results = compute({"code": task}, rows)
        self._accept(s, results)
        fit = results["code"]
        self.scaling_, self.params_, self.history_ = scaling, fit["params"], fit["history"]
        self.measures_ = {name: value.item() for name, value in fit["measures"].items()}
        self._n_features_out = s.hidden
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The codes, (n, hidden)."""
        x = new_examples(self, X, dtype=FLOATS)
        scale = functools.partial(to_rows, scaling=self.scaling_)
        return in_blocks(_encode, self.settings_, self.params_, x, scale)

    def inverse_transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The rows that these codes stand for."""
        check_is_fitted(self)
        codes, hidden = check_array(X, dtype=FLOATS), self.settings_.hidden
        if codes.shape[1] != hidden:
            raise UsageError(f"Codes have {hidden} columns, but X has {codes.shape[1]}.")
        rows = in_blocks(_decode, self.settings_, self.params_, codes, lambda block: block)
        return rows * self.scaling_["scale"] + self.scaling_["offset"]
