"""The JumpReLU autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from sae_jax.kernels.sparse_codes import SparseCodes, gather_units
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import LearnerState
from sae_jax.models.learners.batch_topk_ae import BatchTopKAutoencoder
from sae_jax.optimize.process import Terms

_BANDWIDTH = 0.4
"""The width of the straight-through estimator's ramp, as a share of the mean threshold."""
_L0_WEIGHT = 8.0
"""A unit at the threshold t lowers the error by t^2 / 2. The L0 therefore settles above `active` by
a share of about 1 / (4 * this)."""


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

    def start(self, params: Params) -> LearnerState:
        return super().start(params) | {"cut": jnp.ones(())}

    def finish(self, params: Params, state: LearnerState) -> Params:
        """Thresholds are learnt as multiples of the mean k-th code at the end of TopK training."""
        encoder = params["encoder"]
        return params | {"encoder": encoder | {"threshold": state["cut"] * encoder["threshold"]}}

    def select(
        self, params: Params, state: LearnerState, x: jax.Array
    ) -> tuple[SparseCodes, Terms, LearnerState]:
        encoder, is_released = self.finish(params, state)["encoder"], self.release(state) > 0
        mean_threshold, k = stop_gradient(encoder["threshold"].mean()), self.current_k(state)
        width = _BANDWIDTH * mean_threshold
        ramp_start = jnp.where(is_released, encoder["threshold"] - width / 2, 0)
        most = jnp.maximum(k, is_released * self.most_times_active * self.active)
        candidates = self.top_codes(encoder | {"bias": encoder["bias"] - ramp_start}, x, most)
        ramp = jnp.where(is_released, jnp.minimum(candidates.values / width, 1), candidates.live)
        # The straight-through estimator: a step in value, and a ramp in gradient.
        gates = (ramp > 0.5) + ramp - stop_gradient(ramp)
        codes = candidates._replace(
            values=gates * (candidates.values + gather_units(candidates, ramp_start))
        )
        excess = is_released * (gates.sum() / len(x) - k)
        cut = jnp.where(is_released, state["cut"], candidates.smallest.mean())
        penalty = _L0_WEIGHT * mean_threshold**2 * excess**2 / k
        return codes, {"sparsity": penalty}, state | {"cut": cut}


LEARNER = JumpReLUAutoencoder
