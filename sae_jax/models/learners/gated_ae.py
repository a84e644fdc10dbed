"""The gated autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params, decoder_of, squared_error
from sae_jax.models.learner import Export, unitwise
from sae_jax.models.learners.l1_ae import L1Autoencoder
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms


@dataclasses.dataclass(frozen=True)
class GatedAutoencoder(L1Autoencoder):
    """The L1 autoencoder's code g = relu(x W + b) only says which units fire. Their sizes are
    h = relu(g e^r + s), which escape the penalty and so are not shrunk:

        mean(|h D + c - x|^2 / 2 + |g D + c - x|^2 / 2 + l1 sum_j g_j)

    See Rajamanoharan et al., "Improving dictionary learning with gated sparse autoencoders" (2024).
    """

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        params, zeros = super().init(key, x), jnp.zeros(self.hidden)
        return params | {"encoder": params["encoder"] | {"log_slope": zeros, "shift": zeros}}

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        sizes = preactivation * jnp.exp(encoder["log_slope"]) + encoder["shift"]
        return jnp.where(preactivation > 0, jax.nn.relu(sizes), 0)

    def reconstruction_losses(
        self, params: Params, codes: jax.Array, rebuilt: jax.Array, y: jax.Array
    ) -> Terms:
        decoder = decoder_of(params)
        gated = self.activate(params["encoder"], codes) @ decoder["kernel"] + decoder["bias"]
        return {"reconstruction": squared_error(gated, y), "gates": squared_error(rebuilt, y)}

    def export(self) -> Export:
        return Export("gated", arrays=("log_slope", "shift"))


LEARNER = GatedAutoencoder
