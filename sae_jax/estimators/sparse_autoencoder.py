"""A sparse code for the rows of any matrix."""

from typing import Self

import jax
import numpy as np
import numpy.typing as npt
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from sae_jax.data import from_arrays
from sae_jax.engine.scheduler import compute
from sae_jax.engine.tasks import Cost, device_stage, given
from sae_jax.errors import UsageError
from sae_jax.estimators.base import Transformer, parameters
from sae_jax.estimators.inputs import FLOATS, first_examples, new_examples
from sae_jax.estimators.shared import LearnerParameters
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import Learner
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.batches import in_batches
from sae_jax.ops.scaling import fit_scaling
from sae_jax.optimize.process import Fit, Process, Status, recorded
from sae_jax.settings import Chosen
from sae_jax.studies.features.filters import learning_of
from sae_jax.studies.features.resolve import resolve_learner
from sae_jax.studies.features.settings import FeaturesSettings as Settings


@device_stage
def learn_code(
    c: learning.Learning, rows: jax.Array
) -> Process[tuple[Fit[Params], learning.Measures]]:
    return learning.learn(c, rows).then(lambda fit: (fit, learning.measure(c, fit.params, rows)))


def _encode(model: tuple[Chosen[Learner], Params], rows: jax.Array) -> jax.Array:
    return model[0].build().encode(model[1], rows)


def _decode(model: tuple[Chosen[Learner], Params], codes: jax.Array) -> jax.Array:
    return model[0].build().decode(model[1], codes)


@parameters
class SparseAutoencoder(LearnerParameters, Transformer[Settings]):
    """A learner of the `features` study, on rows in place of patches.

    It scales each column itself, and `inverse_transform` gives the data's own units back. The
    `learner` must have a decoder. After `fit`, `params_` acts on `scaling_.rows(X)`, `history_`
    has the cost by step, and `measures_` the final cost, dead units and so on.
    """

    _settings_class = Settings

    def fit(self, X: npt.ArrayLike, y: object = None) -> Self:
        x = first_examples(self, X, dtype=FLOATS, ensure_min_samples=2)
        data = from_arrays(x, None, paired=False, validation=False)
        s = self._settings(patches=len(data.train))
        if s.learner not in (
            decoding := [name for name in LEARNERS.names if LEARNERS[name].decodes]
        ):
            raise UsageError(f"learner={s.learner} has no decoder. Use {', '.join(decoding)}.")
        s, scaling = resolve_learner(s), fit_scaling(data.train.x)
        rows, config = scaling.rows(data.train.x), learning_of(s)
        cost = Cost(1, rows.nbytes + 12 * len(rows) * s.hidden)
        fit, measures = compute(learn_code(config, given("rows", rows), cost=cost))
        self._accept(s, Status(int(fit.status)))
        self.scaling_, self.params_, self.history_ = scaling, fit.params, recorded(fit.history)
        self.measures_ = {name: value.item() for name, value in measures._asdict().items()}
        self._schema, self._learner, self._n_features_out = (
            data.schemas[0],
            config.learner,
            s.hidden,
        )
        return self

    def transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The codes, (n, hidden)."""
        x, model = new_examples(self, X, dtype=FLOATS), (self._learner, self.params_)
        return in_batches(_encode, model, self._schema.convert(x), prepare=self.scaling_.rows)

    def inverse_transform(self, X: npt.ArrayLike) -> np.ndarray:
        """The rows that these codes stand for."""
        check_is_fitted(self)
        codes, hidden = check_array(X, dtype=FLOATS), self.settings_.hidden
        if codes.shape[1] != hidden:
            raise UsageError(f"Codes have {hidden} columns, but X has {codes.shape[1]}.")
        return self.scaling_.restore(in_batches(_decode, (self._learner, self.params_), codes))
