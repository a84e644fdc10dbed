"""The L1-sparse autoencoder."""

import dataclasses

import jax

from sae_jax.models.autoencoder import (
    Params,
    autoencode,
    squared_error,
)
from sae_jax.models.dictionary import (
    tied_unit_init,
    with_unit_filters,
)
from sae_jax.models.learner import Learner
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting


@dataclasses.dataclass(frozen=True)
class L1Autoencoder(Learner):
    """A tied autoencoder with unit-length filters and codes h = relu(x W + b):

        mean(|h W^T + c - x|^2 / 2 + l1 sum_j h_j)

    This is the cost of sparse coding (Olshausen and Field, 1997), with a one-step encoder.
    """

    l1: Scalar = setting(1.0, "Weight of the penalty on the codes.", traced=True, at_least=0)
    rate = 0.01

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return tied_unit_init(key, x, self.hidden)

    def constrain(self, params: Params) -> Params:
        return with_unit_filters(params)

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        codes, outputs = autoencode(params, x, "relu")
        return {
            "reconstruction": squared_error(outputs, x),
            "sparsity": self.l1 * codes.sum() / len(x),
        }


LEARNER = L1Autoencoder
