"""What the learners whose codes have exact zeros share: their weights, and revival."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NewType, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.models.autoencoder import Params, decoder_of, squared_error
from sae_jax.models.dictionary import tied_unit_init, unit_length, with_unit_filters
from sae_jax.models.learner import PROGRESS, Learner, State, drive, unitwise
from sae_jax.models.networks import Layer
from sae_jax.ops.compiler import is_off
from sae_jax.ops.sparse_codes import (
    Sparse,
    as_drive,
    combine,
    cut_for,
    in_halves,
    largest,
    unit_sums,
)
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

TIED = "Decode with the filters themselves."
REVIVAL = "Weight of the loss in which dead units fit the residual."

_DIRECTION_SIZE = 0.033
"""Of an entry of a direction before it is scaled to unit length. Adam's steps have one size, so
this sets how fast directions turn, whatever the number of inputs."""
_CORRECTION_PACE = 0.33
"""How fast a filter leaves its direction, compared with how fast that turns."""
_FIRST_ROWS = 256
_REVIVED_UNITS, _REVIVING_ROWS = 64, 256
_PATIENCE = 80
"""A unit is dead after a silence in which an average unit would have fired this often."""
_FEWEST_SLOTS = 64
_MOST_SHARES = 4
_RELEASE = 0.1
"""The share of training over which a threshold learner's rows come to differ in their L0."""
Slots = NewType("Slots", int)
"""A count that is no setting."""
_NO_SLOTS = Slots(0)


@dataclasses.dataclass(frozen=True)
class SparseCoder(Learner):
    """Rebuilds x as h D + c, where the rows of D have unit length and h is sparse.

    Untied, the filters are g (D + E), with E starting at zero and a fixed gain g. A filter thus
    follows its direction as that turns, and only has to learn how the two should differ.

    Dead units learn from the detached residual r, as in Gao et al., "Scaling and evaluating sparse
    autoencoders" (2024). Here each row goes to the dead unit j with the largest z = x W + b, at a
    cost of revival * ((z_j - a)^2 + ||r| D_j - r|^2) / 2. The aim a is |r|, or the row's weakest
    code if that is larger, so the unit is lifted until it competes.
    """

    active: int = setting(5, "Units to use for each row.", traced=True, at_least=1)
    tied: bool = setting(False, TIED)
    revival: Scalar = setting(0.2, REVIVAL, traced=True, at_least=0)
    rate = 0.01
    shrinks: ClassVar[bool] = False
    """Whether the bias alone keeps units silent."""

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        if self.tied:
            return tied_unit_init(key, x, self.hidden)
        raw = _DIRECTION_SIZE * jax.random.normal(key, (self.hidden, x.shape[1]), x.dtype)
        x, directions = x[:_FIRST_ROWS], unit_length(raw, axis=1)
        scores = x @ directions.T
        cut = cut_for(scores, self.active * len(x))
        rebuilt = jnp.where(scores > cut, scores - self.shrinks * cut, 0) @ directions
        gain = (jnp.sum(rebuilt * x) + 1e-12) / (jnp.sum(rebuilt**2) + 1e-12)
        bias = jnp.full(self.hidden, -gain * cut * self.shrinks)
        return {
            "encoder": {"correction": jnp.zeros_like(raw), "gain": gain, "bias": bias},
            "decoder": {"kernel": raw, "bias": jnp.zeros_like(x[0])},
        }

    def constrain(self, params: Params) -> Params:
        if self.tied:
            return with_unit_filters(params)
        encoder, directions = dict(params["encoder"]), unit_length(params["decoder"]["kernel"], 1)
        pace = _CORRECTION_PACE / (_DIRECTION_SIZE * directions.shape[1] ** 0.5)
        gain = jax.lax.stop_gradient(encoder.pop("gain"))
        filters = gain * (directions + pace * encoder.pop("correction"))
        return {
            "encoder": encoder | {"kernel": filters.T},
            "decoder": params["decoder"] | {"kernel": directions},
        }

    def start(self, params: Params) -> State:
        return {"silence": jnp.zeros_like(params["encoder"]["bias"])}

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        return self.step(params, self.start(params), key, x)[0]

    def revive(
        self,
        params: Params,
        state: State,
        key: jax.Array,
        x: jax.Array,
        rebuilt: jax.Array,
        usage: jax.Array,
        weakest: jax.Array | None = None,
    ) -> tuple[Terms, State]:
        """The revival term, and how many rows each unit has been silent for.

        `weakest` is the code that a unit must exceed to be chosen in each row, if units compete.
        """
        if is_off(self.revival):
            return {}, {"silence": state["silence"]}
        silence = jnp.where(usage > 0, 0, state["silence"] + len(x))
        dead = silence > _PATIENCE * self.hidden / self.active
        # A new draw at each step, or a few hopeless units would keep all the places.
        claims = dead + jax.random.uniform(key, dead.shape)
        _, units = jax.lax.top_k(claims, min(_REVIVED_UNITS, self.hidden))
        x, residual = x[:_REVIVING_ROWS], jax.lax.stop_gradient(x - rebuilt)[:_REVIVING_ROWS]
        # The gradient of a gather is a scatter, which a GPU runs serially unless told it is unique.
        encoder = params["encoder"]
        filters, bias, directions = (
            part.at[units].get(unique_indices=True)
            for part in (encoder["kernel"].T, encoder["bias"], decoder_of(params)["kernel"])
        )
        drives = x @ filters.T + bias
        ranked = jnp.where(dead[units], drives, -jnp.inf)
        won = dead[units] & (ranked == ranked.max(axis=1, keepdims=True))
        size = jnp.linalg.norm(residual, axis=1, keepdims=True)
        overlaps = residual @ directions.T
        aim = size if weakest is None else jnp.maximum(size, weakest[:_REVIVING_ROWS, None])
        gaps = (drives - aim) ** 2 / 2 + size * (size - overlaps)
        return {"revival": self.revival * jnp.sum(won * gaps) / len(x)}, {"silence": silence}


@dataclasses.dataclass(frozen=True)
class Selector(SparseCoder):
    """A coder that picks a few units for each row, and trains without forming dense codes."""

    slots: Slots = _NO_SLOTS
    """Room for a traced `active`. It sets shapes: trials that need the same room compile once."""

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        return {"slots": max(_FEWEST_SLOTS, 1 << (cast(int, settings["active"]) - 1).bit_length())}

    @property
    def room(self) -> int:
        return min(self.slots or self.active, self.hidden)

    def strongest(
        self, params: Params, x: jax.Array, times: int = 1, freedom: ArrayLike = 1
    ) -> Sparse:
        """Each row's largest positive pre-activations, `times**freedom * active` at most."""
        count = jnp.round(self.active * jnp.power(times, freedom)).astype(jnp.int32)
        chosen = in_halves(lambda x: largest(drive(params, x), times * self.room, count), x)
        filters, bias = params["encoder"]["kernel"].T, params["encoder"]["bias"]
        return chosen._replace(values=as_drive(chosen, x, filters, bias))

    def rebuild(self, params: Params, codes: Sparse) -> jax.Array:
        return combine(codes, decoder_of(params)["kernel"]) + params["decoder"]["bias"]

    def fit(
        self, params: Params, state: State, key: jax.Array, x: jax.Array, codes: Sparse
    ) -> tuple[Terms, State]:
        """The reconstruction and revival terms of these codes."""
        rebuilt = self.rebuild(params, codes)
        usage = unit_sums(jax.lax.stop_gradient(codes), self.hidden)
        terms, silence = self.revive(params, state, key, x, rebuilt, usage, codes.weakest)
        return {"reconstruction": squared_error(rebuilt, x)} | terms, state | silence


@dataclasses.dataclass(frozen=True)
class Thresholded(Selector):
    """A coder whose trained code is z [z > threshold], for z = x W + b.

    It trains as TopK for most of its steps. While the directions are still wrong, a threshold
    gives most units to the longest rows, and rare directions are never found.
    """

    as_topk: Scalar = setting(
        0.8, "Share of the steps that train as TopK.", traced=True, at_least=0, at_most=0.9
    )
    solvers = ("adam",)

    @unitwise
    def activate(self, encoder: Layer, drive: jax.Array) -> jax.Array:
        return jnp.where(drive > encoder["threshold"], jax.nn.relu(drive), 0)

    def start(self, params: Params) -> State:
        return super().start(params) | {PROGRESS: jnp.ones(())}

    def freedom(self, state: State) -> jax.Array:
        """From 0, while every row takes `active` units as in TopK, to 1."""
        return jnp.clip((state[PROGRESS] - self.as_topk) / _RELEASE, 0, 1)

    def candidates(self, params: Params, x: jax.Array, freedom: ArrayLike = 1) -> Sparse:
        """The units that a row may use while training: its share, and later a few times that."""
        return self.strongest(params, x, _MOST_SHARES, freedom)
