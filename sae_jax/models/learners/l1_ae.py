"""A tied ReLU autoencoder with unit-norm filters and an L1 penalty on its codes."""

from typing import Any

import jax

from sae_jax.models.autoencoder import Params, autoencode, squared_error
from sae_jax.models.dictionary import linear_decode, tied_unit_init, with_unit_filters
from sae_jax.models.learners import Learner


def loss(s: Any, params: Params, _: jax.Array, patches: jax.Array) -> jax.Array:
    codes, outputs = autoencode(params, patches, "relu")
    return squared_error(outputs, patches) + s.l1 * codes.sum() / len(patches)


LEARNER = Learner(
    tied_unit_init,
    lambda _, drive: jax.nn.relu(drive),
    settings=("l1",),
    loss=loss,
    decode=linear_decode,
    constrain=with_unit_filters,
    rate=0.01,
)
