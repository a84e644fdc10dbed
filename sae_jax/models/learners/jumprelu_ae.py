"""The JumpReLU autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import State
from sae_jax.models.learners.batch_topk_ae import BatchTopKAutoencoder
from sae_jax.ops.sparse_codes import SparseCodes, at_units
from sae_jax.optimize.process import Terms

_BANDWIDTH = 0.4
"""Of the straight-through estimate, as a share of the mean threshold."""
_STIFFNESS = 8.0
"""A unit at the threshold t is worth t^2 / 2, so the L0 settles about 1 / (4 * this) too high."""


@dataclasses.dataclass(frozen=True)
class JumpReLUAutoencoder(BatchTopKAutoencoder):
    """Codes h = z [z > t] for z = x W + b, with a learnt threshold t for each unit:

        mean(|h D + c - x|^2) / 2 + 8 mean(t)^2 (L0 - active)^2 / active

    L0 is the batch's mean. The step's gradient is that of a narrow ramp. See Rajamanoharan et al.,
    "Jumping ahead: improving reconstruction fidelity with JumpReLU sparse autoencoders" (2024).
    """

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        params = super().init(key, x)
        params["encoder"]["log_threshold"] = jnp.zeros(self.hidden)
        return params

    def constrain(self, params: Params) -> Params:
        params = super().constrain(params)
        params["encoder"]["threshold"] = jnp.exp(params["encoder"].pop("log_threshold"))
        return params

    def unconstrain(self, params: Params) -> Params:
        params = super().unconstrain(params)
        thresholds = params["encoder"].pop("threshold")
        floor = 1e-3 * jnp.abs(thresholds).mean() + 1e-9
        params["encoder"]["log_threshold"] = jnp.log(jnp.maximum(thresholds, floor))
        return params

    def start(self, params: Params) -> State:
        return super().start(params) | {"cut": jnp.ones(())}

    def finish(self, params: Params, state: State) -> Params:
        """The thresholds are learnt as multiples of the cut that the TopK start ended with."""
        encoder = params["encoder"]
        return params | {"encoder": encoder | {"threshold": state["cut"] * encoder["threshold"]}}

    def select(
        self, params: Params, state: State, x: jax.Array
    ) -> tuple[SparseCodes, Terms, State]:
        encoder, is_free = self.finish(params, state)["encoder"], self.freedom(state) > 0
        typical, k = stop_gradient(encoder["threshold"].mean()), self.k(state)
        width = _BANDWIDTH * typical
        foot = jnp.where(is_free, encoder["threshold"] - width / 2, 0)
        most = jnp.maximum(k, is_free * self.busiest * self.active)
        near = self.strongest(encoder | {"bias": encoder["bias"] - foot}, x, most)
        ramp = jnp.where(is_free, jnp.minimum(near.values / width, 1), near.live)
        gates = (ramp > 0.5) + ramp - stop_gradient(ramp)
        codes = near._replace(values=gates * (near.values + at_units(near, foot)))
        excess = is_free * (gates.sum() / len(x) - k)
        cut = jnp.where(is_free, state["cut"], near.weakest.mean())
        return codes, {"sparsity": _STIFFNESS * typical**2 * excess**2 / k}, state | {"cut": cut}


LEARNER = JumpReLUAutoencoder
