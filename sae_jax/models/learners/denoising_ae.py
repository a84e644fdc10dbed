"""A tied autoencoder that restores patches from masked copies (Vincent et al., 2008)."""

from typing import Any

import jax

from sae_jax.models.autoencoder import (
    Params,
    autoencode,
    init_autoencoder,
    squared_error,
    squared_weights,
)
from sae_jax.models.dictionary import linear_decode
from sae_jax.models.learners import Learner
from sae_jax.ops.random import mask_out


def loss(s: Any, params: Params, key: jax.Array, patches: jax.Array) -> jax.Array:
    _, outputs = autoencode(
        params, mask_out(key, patches, s.corruption) / (1 - s.corruption), "relu"
    )
    return squared_error(outputs, patches) + s.weight_decay * squared_weights(params)


LEARNER = Learner(
    lambda s, key, patches: init_autoencoder(key, patches.shape[1], s.hidden, tied=True),
    lambda _, drive: jax.nn.relu(drive),
    settings=("corruption", "weight_decay"),
    loss=loss,
    decode=linear_decode,
)
