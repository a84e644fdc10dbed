"""The k-sparse autoencoder, whose step the threshold learners build on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NewType, cast

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params, decoder_of, squared_error
from sae_jax.models.learner import PROGRESS, Export, State
from sae_jax.models.networks import Layer
from sae_jax.models.sparse_coder import REVIVAL, TIED, SparseCoder
from sae_jax.ops.sparse_codes import SparseCodes, combine, kth_largest, largest, unit_sums
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

K_ANNEAL = "How many times `active` a row uses at the first step."
_ANNEALED = 0.8
"""The share of training after which a row uses `active` units."""
_SHARED_ACTIVE = 32
"""Every `active` up to this gets the same shapes, so a scan of them compiles once."""
Slots = NewType("Slots", int)
"""A field of this type is not offered as a setting."""
_NO_SLOTS = Slots(0)


@dataclasses.dataclass(frozen=True)
class TopKAutoencoder(SparseCoder):
    """Minimises mean(|h D + c - y|^2) / 2, where h keeps the k largest of relu(x W + b).

    Without targets, y is x. While training, k falls from `k_anneal * active` to `active`: units
    that nearly win then learn too, so fewer die and rare directions are found sooner.

    See Makhzani and Frey, "k-Sparse autoencoders" (2014), and Gao et al. (2024).
    """

    tied: bool = setting(True, TIED)
    revival: Scalar = setting(0.0, REVIVAL, traced=True, at_least=0)
    k_anneal: Scalar = setting(1.0, K_ANNEAL, traced=True, at_least=1, at_most=8)
    slots: Slots = _NO_SLOTS
    """The most units that a row can hold. It sets shapes, so that `active` can be traced."""
    defaults = {**SparseCoder.defaults, "k_anneal": 2.0}
    busiest: ClassVar[int] = 1
    """How many times `active` one row may use."""

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        times = max(cls.busiest, cast(float, settings["k_anneal"]))
        most = math.ceil(times * cast(int, settings["active"]))
        fewest = max(cls.busiest, 2) * _SHARED_ACTIVE
        return {"slots": max(fewest, 1 << (most - 1).bit_length())}

    @property
    def room(self) -> int:
        return min(self.slots or self.busiest * self.active, self.hidden)

    def start(self, params: Params) -> State:
        return super().start(params) | {PROGRESS: jnp.ones(())}

    def k(self, state: State) -> jax.Array:
        left = jnp.maximum(1 - state.get(PROGRESS, 1) / _ANNEALED, 0)
        return jnp.round(self.active * (1 + (self.k_anneal - 1) * left)).astype(jnp.int32)

    def strongest(self, encoder: Layer, x: jax.Array, k: jax.Array) -> SparseCodes:
        return largest(x, encoder["kernel"].T, encoder["bias"], self.room, k)

    def select(
        self, params: Params, state: State, x: jax.Array
    ) -> tuple[SparseCodes, Terms, State]:
        """The codes of a batch, any penalty on them, and the next state."""
        return self.strongest(params["encoder"], x, self.k(state)), {}, state

    def errors(self, decoder: Layer, state: State, codes: SparseCodes, y: jax.Array) -> Terms:
        """Any terms beside the error of the whole code."""
        return {}

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array, y: jax.Array | None = None
    ) -> tuple[Terms, State]:
        y, decoder = x if y is None else y, decoder_of(params)
        codes, penalties, after = self.select(params, state, x)
        rebuilt = combine(codes, decoder["kernel"]) + decoder["bias"]
        usage = unit_sums(jax.lax.stop_gradient(codes), self.hidden) != 0
        revival, after = self.revive(params, after, key, x, y - rebuilt, usage, codes.weakest)
        others = self.errors(decoder, state, codes, y) | penalties | revival
        return {"reconstruction": squared_error(rebuilt, y)} | others, after

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        cut = kth_largest(preactivation, self.room, self.active)
        return jnp.where(preactivation >= cut, jax.nn.relu(preactivation), 0)

    def export(self) -> Export:
        return Export("topk", config={"k": self.active})


LEARNER = TopKAutoencoder
