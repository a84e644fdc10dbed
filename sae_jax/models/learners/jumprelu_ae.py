"""The JumpReLU autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import State
from sae_jax.models.sparse_coder import Thresholded
from sae_jax.ops.sparse_codes import at_units
from sae_jax.optimize.process import Terms

_BANDWIDTH = 0.4
"""Of the straight-through estimate, as a share of the mean threshold."""
_STIFFNESS = 8.0
"""A unit at the threshold t is worth t^2 / 2, so the L0 settles about 1 / (4 * this) too high."""


@dataclasses.dataclass(frozen=True)
class JumpReLUAutoencoder(Thresholded):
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

    def start(self, params: Params) -> State:
        return super().start(params) | {"cut": jnp.ones(())}

    def finish(self, params: Params, state: State) -> Params:
        """The thresholds are learnt as multiples of the cut that the TopK start ended with."""
        encoder = params["encoder"]
        return params | {"encoder": encoder | {"threshold": state["cut"] * encoder["threshold"]}}

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array
    ) -> tuple[Terms, State]:
        encoder, is_free = self.finish(params, state)["encoder"], self.freedom(state) > 0
        typical = stop_gradient(encoder["threshold"].mean())
        width = _BANDWIDTH * typical
        foot = jnp.where(is_free, encoder["threshold"] - width / 2, 0)
        shifted = params | {"encoder": encoder | {"bias": encoder["bias"] - foot}}
        near = self.candidates(shifted, x, 1.0 * is_free)
        ramp = jnp.where(is_free, jnp.minimum(near.values / width, 1), near.live)
        gates = (ramp > 0.5) + ramp - stop_gradient(ramp)
        codes = near._replace(values=gates * (near.values + at_units(near, foot)))
        terms, after = self.fit(params, state, key, x, codes)
        excess = is_free * (gates.sum() / len(x) - self.active)
        after["cut"] = jnp.where(is_free, state["cut"], near.weakest.mean())
        return terms | {"sparsity": _STIFFNESS * typical**2 * excess**2 / self.active}, after


LEARNER = JumpReLUAutoencoder
