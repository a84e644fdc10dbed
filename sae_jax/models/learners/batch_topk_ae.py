"""The BatchTopK autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import PROGRESS, Export, State, unitwise
from sae_jax.models.learners.topk_ae import TopKAutoencoder
from sae_jax.models.networks import Layer
from sae_jax.models.sparse_coder import REVIVAL, TIED, USUAL_REVIVAL
from sae_jax.ops.sparse_codes import SparseCodes, cut_for
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting

_MEMORY = 0.9
_RELEASE = 0.1
"""The share of training over which rows come to differ in their L0."""


@dataclasses.dataclass(frozen=True)
class BatchTopKAutoencoder(TopKAutoencoder):
    """Minimises mean(|h D + c - x|^2) / 2, where h keeps the `active * rows` largest of a whole
    batch's relu(x W + b). Afterwards, a moving average of that cut is every unit's threshold.

    It trains as TopK for most of its steps. While the directions are still wrong, a threshold
    gives most units to the longest rows, and rare directions are never found.

    See Bussmann, Leask and Nanda, "BatchTopK sparse autoencoders" (2024).
    """

    tied: bool = setting(False, TIED)
    revival: Scalar = setting(USUAL_REVIVAL, REVIVAL, traced=True, at_least=0)
    as_topk: Scalar = setting(
        0.8, "Share of the steps that train as TopK.", traced=True, at_least=0, at_most=0.9
    )
    solvers = ("adam",)
    busiest = 4

    def start(self, params: Params) -> State:
        return super().start(params) | {"cut": jnp.zeros((), params["encoder"]["bias"].dtype)}

    def freedom(self, state: State) -> jax.Array:
        """From 0, while every row takes as many units as in TopK, to 1."""
        return jnp.clip((state[PROGRESS] - self.as_topk) / _RELEASE, 0, 1)

    def select(
        self, params: Params, state: State, x: jax.Array
    ) -> tuple[SparseCodes, Terms, State]:
        k = self.k(state)
        most = k * jnp.maximum(self.busiest * self.active / k, 1) ** self.freedom(state)
        candidates = self.strongest(params["encoder"], x, jnp.round(most).astype(jnp.int32))
        cut = cut_for(candidates.values, k * len(x))
        is_settled = (state["cut"] > 0) & (self.freedom(state) == 1)
        average = jnp.where(is_settled, _MEMORY * state["cut"] + (1 - _MEMORY) * cut, cut)
        return candidates.where(~(candidates.values <= cut)), {}, state | {"cut": average}

    def finish(self, params: Params, state: State) -> Params:
        threshold = jnp.full(self.hidden, state["cut"])
        return params | {"encoder": params["encoder"] | {"threshold": threshold}}

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return jnp.where(preactivation > encoder["threshold"], jax.nn.relu(preactivation), 0)

    def export(self) -> Export:
        return Export("jumprelu", arrays=("threshold",))


LEARNER = BatchTopKAutoencoder
