"""The L1-sparse autoencoder."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from sae_jax.kernels.dense import product
from sae_jax.models.autoencoder import Params, decoder_of, squared_error
from sae_jax.models.learner import LearnerState
from sae_jax.models.sparse_coder import REVIVAL, TIED, SparseCoder
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

_MOST_L1_STEP = 0.03
"""The most that the penalty's logarithm moves in a step."""


@dataclasses.dataclass(frozen=True)
class L1Autoencoder(SparseCoder):
    """Codes h = relu(x W + b), and directions D of unit length:

        mean(|h D + c - x|^2 / 2 + l1 sum_j h_j)

    This is the cost of sparse coding (Olshausen and Field, 1997), with a one-step encoder. On
    `auto`, l1 rises while rows use more than `active` units, and falls while they use fewer.
    """

    l1: float | None = setting(
        1.0, "Weight of the penalty on the codes; auto aims at `active`.", traced=True, at_least=0
    )
    tied: bool = setting(True, TIED)
    revival: Scalar = setting(0.0, REVIVAL, traced=True, at_least=0)
    sparse_by_bias = True

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        # With a fixed l1, `active` only sets the initial bias, so a rough guess serves.
        return {} if settings["l1"] is None else {"active": 1 + hidden // 64}

    def start(self, params: Params) -> LearnerState:
        # An L1 penalty shrinks codes as a negative bias does, so the initial bias sets its scale.
        return super().start(params) | {"l1": 1e-3 - params["encoder"]["bias"].mean() / 2}

    def reconstruction_losses(
        self, params: Params, codes: jax.Array, rebuilt: jax.Array, y: jax.Array
    ) -> Terms:
        return {"reconstruction": squared_error(rebuilt, y)}

    def step(
        self,
        params: Params,
        state: LearnerState,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array | None = None,
    ) -> tuple[Terms, LearnerState]:
        y, encoder, decoder = x if y is None else y, params["encoder"], decoder_of(params)
        codes = jax.nn.relu(product(x, encoder["kernel"]) + encoder["bias"])
        rebuilt = codes @ decoder["kernel"] + decoder["bias"]
        weight = state["l1"] if self.l1 is None else self.l1
        revival, state = self.revive(params, state, key, x, y - rebuilt, codes.sum(axis=0))
        if self.l1 is None:
            excess = jnp.sum(codes > 0) / (len(x) * self.active) - 1
            state = state | {"l1": weight * jnp.exp(_MOST_L1_STEP * jnp.minimum(excess, 1))}
        penalty = {"sparsity": weight * codes.sum() / len(x)}
        return self.reconstruction_losses(params, codes, rebuilt, y) | penalty | revival, state


LEARNER = L1Autoencoder
