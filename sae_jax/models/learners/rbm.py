"""The sparse restricted Boltzmann machine."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from sae_jax.models.autoencoder import (
    Params,
    init_autoencoder,
    sparsity,
    squared_error,
    squared_weights,
)
from sae_jax.models.learner import Learner, preactivation, unitwise
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting

_NOISE_SHARE = 0.5
"""The variance of the visible units, as a share of the data's own."""


@jax.custom_jvp
def _with_gradient_of(surrogate: jax.Array, value: jax.Array) -> jax.Array:
    """Return `value`, with the gradient of `surrogate`, whose own value is never computed."""
    return value


_with_gradient_of.defjvp(lambda given, tangents: (given[1], tangents[0]))


@dataclasses.dataclass(frozen=True)
class BoltzmannMachine(Learner):
    """Gaussian visible and binary hidden units, by one step of contrastive divergence.

    With the free energy F(x) = -sum_j softplus(x W + b)_j - x . c, and x' one Gibbs step from x,
    it descends

        mean(F(x) - F(x')) + weight_decay |W|^2 / 2 + beta sum_j KL(rho || rho_hat_j)

    See Lee, Ekanadham and Ng, "Sparse deep belief net model for visual area V2" (2008).
    """

    rho: Scalar = setting(0.02, "Target mean activation.", traced=True, above=0, below=1)
    beta: Scalar = setting(3.0, "Weight of the KL penalty.", traced=True, at_least=0)
    weight_decay: Scalar = setting(0.003, "Weight of the squared kernels.", traced=True, at_least=0)
    solvers = ("adam",)
    rate = 0.01

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        params = init_autoencoder(key, x.shape[1], self.hidden, tied=True)
        params["encoder"]["bias"] += logit(self.rho)
        return params | {"noise": {"variance": _NOISE_SHARE * jnp.mean(x**2) + 1e-12}}

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(preactivation)

    def decode(self, params: Params, codes: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(params["noise"]["variance"]) * super().decode(params, codes)

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        """The gradient is contrastive divergence's. The value is the reconstruction error."""

        def energy(visible: jax.Array, preactivations: jax.Array) -> jax.Array:
            """A stand-in that has the gradient of F, and needs no logarithm."""
            hidden = jnp.sum(jax.lax.stop_gradient(jax.nn.sigmoid(preactivations)) * preactivations)
            return -hidden / len(x) - visible.mean(axis=0) @ params["decoder"]["bias"]

        hidden_key, visible_key = jax.random.split(key)
        preactivations = preactivation(params, x)
        probabilities = self.activate(params["encoder"], preactivations)
        mean = self.decode(params, jax.random.bernoulli(hidden_key, probabilities).astype(x.dtype))
        deviation = jnp.sqrt(params["noise"]["variance"])
        noise = deviation * jax.random.normal(visible_key, mean.shape, mean.dtype)
        sample = jax.lax.stop_gradient(mean + noise)
        surrogate = (
            energy(x, preactivations)
            - energy(sample, preactivation(params, sample))
            + self.beta * sparsity(params, x, probabilities, self.rho)
            + self.weight_decay * squared_weights({"encoder": params["encoder"]})
        )
        return {"reconstruction": _with_gradient_of(surrogate, squared_error(mean, x))}


LEARNER = BoltzmannMachine
