"""The TopK autoencoder, whose training step BatchTopK, JumpReLU and Matryoshka share.

`select` and `activate` give the same code in two forms. Training calls `select`, which stores only
each row's k values and their units. `encode` calls `activate`, which gives a dense matrix.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NewType, cast

import jax
import jax.numpy as jnp

from sae_jax.kernels.sparse_codes import SparseCodes, decode_sparse, kth_largest, largest, unit_sums
from sae_jax.models.autoencoder import Params, decoder_of, squared_error
from sae_jax.models.learner import PROGRESS, Export, LearnerState
from sae_jax.models.networks import Layer
from sae_jax.models.sparse_coder import REVIVAL, TIED, SparseCoder
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

K_ANNEAL = "How many times `active` a row uses at the first step."
_ANNEALING_SHARE = 0.8
"""The share of training after which a row uses `active` units."""
_SHARED_ACTIVE = 32
"""Every `active` up to this gets the same shapes, so a scan of them compiles once."""
Slots = NewType("Slots", int)
"""An integer field that `derived` fills in. Its type keeps it from becoming a setting."""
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
    most_times_active: ClassVar[int] = 1
    """The most units that one row may use after annealing, as a multiple of `active`."""

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        times = max(cls.most_times_active, cast(float, settings["k_anneal"]))
        most = math.ceil(times * cast(int, settings["active"]))
        fewest = max(cls.most_times_active, 2) * _SHARED_ACTIVE
        return {"slots": max(fewest, 1 << (most - 1).bit_length())}

    @property
    def capacity(self) -> int:
        """The most units that one row's code can hold."""
        return min(self.slots or self.most_times_active * self.active, self.hidden)

    def start(self, params: Params) -> LearnerState:
        return super().start(params) | {PROGRESS: jnp.ones(())}

    def current_k(self, state: LearnerState) -> jax.Array:
        """Return k at this point of training. It falls linearly to `active`."""
        remaining = jnp.maximum(1 - state.get(PROGRESS, 1) / _ANNEALING_SHARE, 0)
        return jnp.round(self.active * (1 + (self.k_anneal - 1) * remaining)).astype(jnp.int32)

    def top_codes(self, encoder: Layer, x: jax.Array, k: jax.Array) -> SparseCodes:
        """Keep the `k` largest values in each row of relu(x W + b)."""
        return largest(x, encoder["kernel"].T, encoder["bias"], self.capacity, k)

    def select(
        self, params: Params, state: LearnerState, x: jax.Array
    ) -> tuple[SparseCodes, Terms, LearnerState]:
        """Return a batch's sparse codes, any penalties on them, and the next state."""
        return self.top_codes(params["encoder"], x, self.current_k(state)), {}, state

    def extra_losses(
        self, decoder: Layer, state: LearnerState, codes: SparseCodes, y: jax.Array
    ) -> Terms:
        """Return any reconstruction terms besides that of the whole code."""
        return {}

    def step(
        self,
        params: Params,
        state: LearnerState,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array | None = None,
    ) -> tuple[Terms, LearnerState]:
        """Select each row's codes, decode them, and compare the result with the target."""
        y, decoder = x if y is None else y, decoder_of(params)
        codes, penalties, selected = self.select(params, state, x)
        predicted = decode_sparse(codes, decoder["kernel"]) + decoder["bias"]
        fired = unit_sums(jax.lax.stop_gradient(codes), self.hidden) != 0
        revival, after = self.revive(params, selected, key, x, y - predicted, fired, codes.smallest)
        others = self.extra_losses(decoder, state, codes, y) | penalties | revival
        return {"reconstruction": squared_error(predicted, y)} | others, after

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        """Keep the `active` largest positive values in each row, and zero the rest."""
        cut = kth_largest(preactivation, self.capacity, self.active)
        return jnp.where(preactivation >= cut, jax.nn.relu(preactivation), 0)

    def export(self) -> Export:
        return Export("topk", config={"k": self.active})


LEARNER = TopKAutoencoder
