"""The KL-sparse autoencoder."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from sae_jax.models.autoencoder import Params, init_autoencoder, sparse_cost
from sae_jax.models.dictionary import linear_decode
from sae_jax.models.learners import Learner


def init(s: Any, key: jax.Array, patches: jax.Array) -> Params:
    params = init_autoencoder(key, patches.shape[1], s.hidden)
    # Units that start at their target rate skip the long first descent of the KL term.
    params["encoder"]["bias"] += logit(s.rho)
    return params


def loss(s: Any, params: Params, _: jax.Array, patches: jax.Array) -> jax.Array:
    if s.decoder == "sigmoid":
        # A sigmoid reaches [0.1, 0.9], so shift the patches there and the biases to match.
        kernel, bias = params["encoder"]["kernel"], params["encoder"]["bias"]
        params = params | {"encoder": {"kernel": kernel, "bias": bias - 0.5 * kernel.sum(axis=0)}}
        patches = patches + 0.5
    return sparse_cost(
        params, patches, rho=s.rho, beta=s.beta, weight_decay=s.weight_decay, decoder=s.decoder
    )


def decode(s: Any, params: Params, codes: jax.Array) -> jax.Array:
    outputs = linear_decode(s, params, codes)
    return jnp.tanh(outputs / 2) / 2 if s.decoder == "sigmoid" else outputs


LEARNER = Learner(
    init,
    lambda _, drive: jax.nn.sigmoid(drive),
    settings=("rho", "beta", "weight_decay", "decoder"),
    loss=loss,
    decode=decode,
    rate=0.02,
)
