"""The BatchTopK autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.kernels.sparse_codes import SparseCodes, threshold_for
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import PROGRESS, Export, LearnerState, unitwise
from sae_jax.models.learners.topk_ae import TopKAutoencoder
from sae_jax.models.networks import Layer
from sae_jax.models.sparse_coder import REVIVAL, TIED, USUAL_REVIVAL
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting

_THRESHOLD_DECAY = 0.9
_RELEASE_SHARE = 0.1
"""The share of training over which it changes from TopK to BatchTopK."""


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
    most_times_active = 4

    def start(self, params: Params) -> LearnerState:
        return super().start(params) | {"cut": jnp.zeros((), params["encoder"]["bias"].dtype)}

    def release(self, state: LearnerState) -> jax.Array:
        """Return 0 while training as TopK, rising to 1 once rows may differ fully in their L0."""
        return jnp.clip((state[PROGRESS] - self.as_topk) / _RELEASE_SHARE, 0, 1)

    def select(
        self, params: Params, state: LearnerState, x: jax.Array
    ) -> tuple[SparseCodes, Terms, LearnerState]:
        k = self.current_k(state)
        most = k * jnp.maximum(self.most_times_active * self.active / k, 1) ** self.release(state)
        candidates = self.top_codes(params["encoder"], x, jnp.round(most).astype(jnp.int32))
        cut = threshold_for(candidates.values, k * len(x))
        is_settled = (state["cut"] > 0) & (self.release(state) == 1)
        average = _THRESHOLD_DECAY * state["cut"] + (1 - _THRESHOLD_DECAY) * cut
        state = state | {"cut": jnp.where(is_settled, average, cut)}
        # Negating the comparison keeps a NaN, so that a divergence shows in the loss.
        return candidates.where(~(candidates.values <= cut)), {}, state

    def finish(self, params: Params, state: LearnerState) -> Params:
        threshold = jnp.full(self.hidden, state["cut"])
        return params | {"encoder": params["encoder"] | {"threshold": threshold}}

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return jnp.where(preactivation > encoder["threshold"], jax.nn.relu(preactivation), 0)

    def export(self) -> Export:
        return Export("jumprelu", arrays=("threshold",))


LEARNER = BatchTopKAutoencoder
