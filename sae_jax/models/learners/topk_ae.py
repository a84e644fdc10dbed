"""The k-sparse autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import State
from sae_jax.models.networks import Layer
from sae_jax.models.sparse_coder import REVIVAL, TIED, Selector
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting


@dataclasses.dataclass(frozen=True)
class TopKAutoencoder(Selector):
    """Minimises mean(|h D + c - x|^2) / 2, where h keeps the `active` largest of relu(x W + b).

    See Makhzani and Frey, "k-Sparse autoencoders" (2014), and Gao et al. (2024).
    """

    tied: bool = setting(True, TIED)
    revival: Scalar = setting(0.0, REVIVAL, traced=True, at_least=0)

    def activate(self, encoder: Layer, drive: jax.Array) -> jax.Array:
        leaders = jax.lax.top_k(jax.lax.stop_gradient(drive), self.room)[0]
        wanted = jnp.arange(self.room) < self.active
        cut = jnp.where(wanted, leaders, jnp.inf).min(axis=-1, keepdims=True)
        return jnp.where(drive >= cut, jax.nn.relu(drive), 0)

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array
    ) -> tuple[Terms, State]:
        return self.fit(params, state, key, x, self.strongest(params, x))


LEARNER = TopKAutoencoder
