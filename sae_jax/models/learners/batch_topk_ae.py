"""The BatchTopK autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import State
from sae_jax.models.sparse_coder import Thresholded
from sae_jax.ops.sparse_codes import Sparse, cut_for
from sae_jax.optimize.process import Terms

_MEMORY = 0.9


@dataclasses.dataclass(frozen=True)
class BatchTopKAutoencoder(Thresholded):
    """Minimises mean(|h D + c - x|^2) / 2, where h keeps the `active * rows` largest of a whole
    batch's relu(x W + b). Afterwards, a moving average of that cut is every unit's threshold.

    See Bussmann, Leask and Nanda, "BatchTopK sparse autoencoders" (2024).
    """

    def start(self, params: Params) -> State:
        return super().start(params) | {"cut": jnp.zeros((), params["encoder"]["bias"].dtype)}

    def select(self, params: Params, state: State, x: jax.Array) -> tuple[Sparse, State]:
        candidates = self.candidates(params, x, self.freedom(state))
        cut = cut_for(candidates.values, self.active * len(x))
        average = jnp.where(state["cut"] > 0, _MEMORY * state["cut"] + (1 - _MEMORY) * cut, cut)
        return candidates.where(~(candidates.values <= cut)), state | {"cut": average}

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array
    ) -> tuple[Terms, State]:
        codes, state = self.select(params, state, x)
        return self.fit(params, state, key, x, codes)

    def finish(self, params: Params, state: State) -> Params:
        threshold = jnp.full(self.hidden, state["cut"])
        return params | {"encoder": params["encoder"] | {"threshold": threshold}}


LEARNER = BatchTopKAutoencoder
