"""A control for the sparse autoencoder."""

import dataclasses

import jax
from jax.scipy.special import logit

from sae_jax.models.autoencoder import Params, init_autoencoder
from sae_jax.models.dictionary import filters_only
from sae_jax.models.learner import Learner, unitwise
from sae_jax.models.networks import Layer
from sae_jax.settings import Scalar, setting


@dataclasses.dataclass(frozen=True)
class Untrained(Learner):
    """h = sigmoid(x W + logit(rho)), with Glorot-uniform W that is never trained.

    See Saxe et al., "On random weights and unsupervised feature learning" (2011).
    """

    rho: Scalar = setting(0.02, "Target mean activation.", traced=True, above=0, below=1)
    solvers = ()
    decodes = False

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        kernel = init_autoencoder(key, x.shape[1], self.hidden)["encoder"]["kernel"]
        return filters_only(kernel, logit(self.rho))

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(preactivation)


LEARNER = Untrained
