"""k-means."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import assignment_sums, filters_only, noisy_rows, one_hot_max
from sae_jax.models.learner import Learner
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms


def _from_centroids(centroids: jax.Array) -> Params:
    # With this bias, the nearest centroid has the largest pre-activation.
    return filters_only(centroids, -0.5 * jnp.sum(centroids**2, axis=0))


@dataclasses.dataclass(frozen=True)
class KMeans(Learner):
    """Minimises mean(min_j |x - c_j|^2) / 2. Its code is the hard assignment.

    See Lloyd, "Least squares quantization in PCM" (1982).
    """

    solvers = ("lloyd",)

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        # Short centroids all compete; full-length ones leave many clusters with a single patch.
        return _from_centroids(0.1 * noisy_rows(key, x, self.hidden))

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return one_hot_max(preactivation)

    def refit(self, params: Params, x: jax.Array) -> tuple[Params, Terms]:
        sums, counts, cost = assignment_sums(jnp.positive, jnp.ones_like, params, x)
        means = jnp.where(counts > 0, sums / jnp.maximum(counts, 1), params["encoder"]["kernel"])
        return _from_centroids(means), {"reconstruction": cost}


LEARNER = KMeans
