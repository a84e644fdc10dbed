"""OMP-1: unit-norm filters, of which each patch uses the one that matches it best."""

from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import (
    assignment_sums,
    filters_only,
    linear_decode,
    unit_columns,
    winner,
)
from sae_jax.models.learners import Learner


def init(s: Any, key: jax.Array, patches: jax.Array) -> Params:
    kernel = jax.random.normal(key, (patches.shape[1], s.hidden), patches.dtype)
    return filters_only(unit_columns(kernel))


def activate(_: Any, drive: jax.Array) -> jax.Array:
    return drive * winner(jnp.abs(drive))


def _best_match(drive: jax.Array) -> tuple[jax.Array, jax.Array]:
    units = jnp.abs(drive).argmax(axis=1)
    return units, drive[jnp.arange(len(drive)), units]


def refit(_: Any, params: Params, patches: jax.Array) -> tuple[Params, jax.Array]:
    sums, weights, cost = assignment_sums(_best_match, params, patches)
    return filters_only(
        unit_columns(jnp.where(weights > 0, sums, params["encoder"]["kernel"]))
    ), cost


LEARNER = Learner(init, activate, refit=refit, decode=linear_decode, competitive=True)
