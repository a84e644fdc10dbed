"""A sparse Gaussian-binary restricted Boltzmann machine, by one step of contrastive divergence."""

from typing import Any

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
from sae_jax.models.dictionary import drive, linear_decode
from sae_jax.models.learners import Learner

_NOISE_SHARE = 0.5
"""The variance of the visible units, as a share of the patches' own."""


def init(s: Any, key: jax.Array, patches: jax.Array) -> Params:
    params = init_autoencoder(key, patches.shape[1], s.hidden, tied=True)
    params["encoder"]["bias"] += logit(s.rho)
    return params | {"variance": _NOISE_SHARE * jnp.mean(patches**2) + 1e-12}


def decode(s: Any, params: Params, codes: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(params["variance"]) * linear_decode(s, params, codes)


def loss(s: Any, params: Params, key: jax.Array, patches: jax.Array) -> jax.Array:
    """Its value is the one-step reconstruction error; its gradient is contrastive divergence's."""

    def energy(visible: jax.Array) -> jax.Array:
        hidden = jax.nn.softplus(drive(params, visible)).sum(axis=1)
        return -jnp.mean(hidden + visible @ params["decoder"]["bias"])

    hidden_key, visible_key = jax.random.split(key)
    chances = jax.nn.sigmoid(drive(params, patches))
    mean = decode(s, params, jax.random.bernoulli(hidden_key, chances).astype(patches.dtype))
    noise = jnp.sqrt(params["variance"]) * jax.random.normal(visible_key, mean.shape, mean.dtype)
    surrogate = (
        energy(patches)
        - energy(jax.lax.stop_gradient(mean + noise))
        + s.beta * sparsity(params, patches, chances, s.rho)
        + s.weight_decay * squared_weights({"encoder": params["encoder"]})
    )
    return surrogate + jax.lax.stop_gradient(squared_error(mean, patches) - surrogate)


LEARNER = Learner(
    init,
    lambda _, drive: jax.nn.sigmoid(drive),
    settings=("rho", "beta", "weight_decay"),
    loss=loss,
    decode=decode,
    rate=0.01,
)
