"""k-means by Lloyd's algorithm. Its own encoder is the hard assignment."""

from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import (
    assignment_sums,
    filters_only,
    linear_decode,
    some_patches,
    winner,
)
from sae_jax.models.learners import Learner


def _from_centroids(centroids: jax.Array) -> Params:
    # With this bias, the nearest centroid has the largest pre-activation.
    return filters_only(centroids, -0.5 * jnp.sum(centroids**2, axis=0))


def init(s: Any, key: jax.Array, patches: jax.Array) -> Params:
    # Short centroids all compete; full-length ones leave many clusters with a single patch.
    return _from_centroids(0.1 * some_patches(key, patches, s.hidden))


def activate(_: Any, drive: jax.Array) -> jax.Array:
    return winner(drive)


def _nearest(drive: jax.Array) -> tuple[jax.Array, jax.Array]:
    return drive.argmax(axis=1), jnp.ones_like(drive[:, 0])


def refit(_: Any, params: Params, patches: jax.Array) -> tuple[Params, jax.Array]:
    sums, counts, cost = assignment_sums(_nearest, params, patches)
    centroids = jnp.where(counts > 0, sums / jnp.maximum(counts, 1), params["encoder"]["kernel"])
    return _from_centroids(centroids), cost


LEARNER = Learner(init, activate, refit=refit, decode=linear_decode, competitive=True)
