"""The k-sparse autoencoder (Makhzani and Frey, 2014), tied and with unit-norm filters."""

from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params, squared_error
from sae_jax.models.dictionary import drive, linear_decode, tied_unit_init, with_unit_filters
from sae_jax.models.learners import Learner


def activate(s: Any, scores: jax.Array) -> jax.Array:
    cut = jax.lax.top_k(jax.lax.stop_gradient(scores), s.active)[0].min(axis=-1, keepdims=True)
    return jnp.where(scores >= cut, jax.nn.relu(scores), 0)


def loss(s: Any, params: Params, _: jax.Array, patches: jax.Array) -> jax.Array:
    return squared_error(linear_decode(s, params, activate(s, drive(params, patches))), patches)


LEARNER = Learner(
    tied_unit_init,
    activate,
    settings=("active",),
    loss=loss,
    decode=linear_decode,
    constrain=with_unit_filters,
    competitive=True,
    rate=0.01,
)
