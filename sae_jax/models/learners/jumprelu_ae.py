"""The JumpReLU autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import State, drive
from sae_jax.models.sparse_coder import FIRST_ROWS, Thresholded
from sae_jax.ops.sparse_codes import cut_for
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
        params, x = super().init(key, x), x[:FIRST_ROWS]
        cut = cut_for(drive(super().constrain(params), x), self.active * len(x))
        params["encoder"]["log_threshold"] = jnp.full(self.hidden, jnp.log(cut + 1e-3))
        return params

    def constrain(self, params: Params) -> Params:
        params = super().constrain(params)
        params["encoder"]["threshold"] = jnp.exp(params["encoder"].pop("log_threshold"))
        return params

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array
    ) -> tuple[Terms, State]:
        encoder, typical = params["encoder"], stop_gradient(params["encoder"]["threshold"].mean())
        width = _BANDWIDTH * typical
        foot = encoder["threshold"] - width / 2
        near = self.candidates(params | {"encoder": encoder | {"bias": encoder["bias"] - foot}}, x)
        ramp = jnp.minimum(near.values / width, 1)
        gates = (ramp > 0.5) + ramp - stop_gradient(ramp)
        codes = near._replace(values=gates * (near.values + foot[near.units]))
        terms, state = self.fit(params, state, key, x, codes)
        excess = gates.sum() / len(x) - self.active
        return terms | {"sparsity": _STIFFNESS * typical**2 * excess**2 / self.active}, state


LEARNER = JumpReLUAutoencoder
