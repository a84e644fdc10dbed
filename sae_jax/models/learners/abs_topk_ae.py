"""The AbsTopK autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.kernels.sparse_codes import SparseCodes, kth_largest, largest
from sae_jax.models.learner import Export
from sae_jax.models.learners.topk_ae import TopKAutoencoder
from sae_jax.models.networks import Layer


@dataclasses.dataclass(frozen=True)
class AbsTopKAutoencoder(TopKAutoencoder):
    """TopK by size: h keeps the k entries of x W + b that are furthest from 0, with their signs.

    One unit can then stand for both ends of a contrast. See Zhu et al., "AbsTopK: rethinking
    sparse autoencoders for bidirectional features" (2025).
    """

    def top_codes(self, encoder: Layer, x: jax.Array, k: jax.Array) -> SparseCodes:
        return largest(x, encoder["kernel"].T, encoder["bias"], self.capacity, k, signed=True)

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        sizes = jnp.abs(preactivation)
        return jnp.where(sizes >= kth_largest(sizes, self.capacity, self.active), preactivation, 0)

    def export(self) -> Export:
        return Export("abstopk", config={"k": self.active})


LEARNER = AbsTopKAutoencoder
