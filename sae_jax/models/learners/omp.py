"""Orthogonal matching pursuit with one atom a row."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import assignment_sums, filters_only, one_hot_max, unit_columns
from sae_jax.models.learner import Learner
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms


@dataclasses.dataclass(frozen=True)
class MatchingPursuit(Learner):
    """Minimises mean(min_j |x - (x . w_j) w_j|^2) / 2 over unit-length filters.

    This is OMP-1 of Coates and Ng, "The importance of encoding versus training with sparse coding
    and vector quantization" (2011).
    """

    solvers = ("lloyd",)

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return filters_only(
            unit_columns(jax.random.normal(key, (x.shape[1], self.hidden), x.dtype))
        )

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return preactivation * one_hot_max(jnp.abs(preactivation))

    def refit(self, params: Params, x: jax.Array) -> tuple[Params, Terms]:
        sums, weights, cost = assignment_sums(jnp.abs, jnp.positive, params, x)
        kernel = unit_columns(jnp.where(weights > 0, sums, params["encoder"]["kernel"]))
        return filters_only(kernel), {"reconstruction": cost}


LEARNER = MatchingPursuit
