"""The k-sparse autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import (
    Params,
)
from sae_jax.models.dictionary import (
    tied_unit_init,
    with_unit_filters,
)
from sae_jax.models.learner import Learner
from sae_jax.models.networks import Layer
from sae_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class TopKAutoencoder(Learner):
    """Tied, with unit-length filters. It minimises mean(|h W^T + c - x|^2) / 2, where h keeps the
    `active` largest of relu(x W + b).

    See Makhzani and Frey, "k-Sparse autoencoders" (2014).
    """

    active: int = setting(5, "Units kept for each row.", at_least=1)
    rate = 0.01

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return tied_unit_init(key, x, self.hidden)

    def constrain(self, params: Params) -> Params:
        return with_unit_filters(params)

    def activate(self, encoder: Layer, drive: jax.Array) -> jax.Array:
        largest = jax.lax.top_k(jax.lax.stop_gradient(drive), self.active)[0]
        return jnp.where(drive >= largest.min(axis=-1, keepdims=True), jax.nn.relu(drive), 0)


LEARNER = TopKAutoencoder
