"""The base of the learners whose codes have exact zeros: their weights, and reviving dead units."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from sae_jax.kernels.compiler import is_off
from sae_jax.kernels.dense import amplified, unit_rows
from sae_jax.kernels.sparse_codes import threshold_for
from sae_jax.kernels.sparse_products import top_k
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import filters_only, noisy_rows, unit_columns, with_scaled_codes
from sae_jax.models.learner import Learner, LearnerState
from sae_jax.ops.whitening import whitening_matrix
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

TIED = "Decode with the filters themselves."
REVIVAL = "Weight of the loss in which dead units fit the residual."

USUAL_REVIVAL = 0.05

_DIRECTION_SIZE = 0.033
"""The size of a direction's entries before it is normalised. Adam's steps have a fixed size, so
this sets how fast directions turn, whatever the number of inputs."""
_CORRECTION_RATE = 0.2
"""How fast a filter moves away from its direction, relative to how fast that direction turns."""
_FILTER_RATE = 0.5
"""The same for a transcoder's filters, which are independent of its directions."""
_FIRST_ROWS = 256
_WHITENING_FLOOR = 0.01
_REVIVED_UNITS, _REVIVING_ROWS = 64, 256
_PATIENCE = 40
"""A unit is dead after a silence in which an average unit would have fired this often."""


def _first_directions(key: jax.Array, x: jax.Array, hidden: int, *, from_rows: bool) -> jax.Array:
    """Draw each direction as noise, with entries of size 1. `from_rows` adds a whitened row.

    Whitening brings out what is rare in a row, such as its token, and the noise separates equal
    rows. It costs the cube of the inputs, so it is used only for a dictionary at least twice as
    wide.
    """
    noise = jax.random.normal(key, (hidden, width := x.shape[1]), x.dtype)
    if not from_rows or hidden < 2 * width:
        return noise
    whitening = whitening_matrix(x, "zca", _WHITENING_FLOOR * x.var(axis=0).mean() + 1e-30)
    rows = unit_rows(jnp.resize(x[::-1], noise.shape) @ whitening)
    return (noise + width**0.5 * rows) / 2**0.5


@dataclasses.dataclass(frozen=True)
class SparseCoder(Learner):
    """Reconstructs x, or predicts y, as h D + c. The code h is sparse, and D has unit rows.

    Tied, the filters are the directions D. Untied, they are g (D + E), with one learnt gain g and a
    correction E that starts at zero. A filter thus turns with its direction, and has to learn only
    how the two should differ. With targets, the filters are g E.

    Dead units learn from the detached residual r, as in Gao et al., "Scaling and evaluating sparse
    autoencoders" (2024). Each row goes to the dead unit j with the largest z = x W + b, at a cost
    of revival * ((z_j - a)^2 + ||r| D_j - r|^2) / 2. The target a is |r|, or the row's smallest
    code if that is larger, so that the unit rises until it can compete.
    """

    active: int = setting(5, "Units to use for each row.", traced=True, at_least=1)
    tied: bool = setting(False, TIED)
    revival: Scalar = setting(USUAL_REVIVAL, REVIVAL, traced=True, at_least=0)
    rate = 0.01
    defaults: ClassVar[Mapping[str, Value]] = {
        "tied": False,
        "revival": USUAL_REVIVAL,
        "optimizer": "row_adam",
    }
    sparse_by_bias: ClassVar[bool] = False
    """Whether only a negative bias keeps units at zero, as there is no selection or threshold."""

    @property
    def _relative_rate(self) -> float:
        return _FILTER_RATE if self.target_width else _CORRECTION_RATE

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        if self.tied:
            # With this bias few units are active, so that the reconstruction does not overshoot.
            kernel = unit_columns(noisy_rows(key, x, self.hidden))
            params = filters_only(kernel, -2 * jnp.std(x[:1000] @ kernel))
            return params | {"decoder": {"bias": jnp.zeros_like(x[0])}}
        # A start from rows helps the learners that select units, but harms those with a penalty.
        from_rows = not self.sparse_by_bias
        raw = _DIRECTION_SIZE * _first_directions(key, x, self.hidden, from_rows=from_rows)
        x, outputs = x[:_FIRST_ROWS], self.target_width or x.shape[1]
        # The gain starts at the value with which these directions reconstruct x best.
        scores = x @ (filters := unit_rows(raw)).T
        threshold = threshold_for(scores, self.active * len(x))
        rebuilt = (
            jnp.where(scores > threshold, scores - self.sparse_by_bias * threshold, 0) @ filters
        )
        gain = (jnp.sum(rebuilt * x) + 1e-12) / (jnp.sum(rebuilt**2) + 1e-12)
        bias, correction = (
            jnp.full(self.hidden, -gain * threshold * self.sparse_by_bias),
            jnp.zeros_like(raw),
        )
        if self.target_width:
            correction, key = raw / _FILTER_RATE, jax.random.fold_in(key, 1)
            raw = _DIRECTION_SIZE * jax.random.normal(key, (self.hidden, outputs), x.dtype)
        return {
            "encoder": {"correction": correction, "log_gain": jnp.log(gain), "bias": bias},
            "decoder": {"kernel": raw, "bias": jnp.zeros(outputs, x.dtype)},
        }

    def constrain(self, params: Params) -> Params:
        if self.tied:
            kernel = unit_columns(params["encoder"]["kernel"])
            return params | {"encoder": params["encoder"] | {"kernel": kernel}}
        encoder, directions = dict(params["encoder"]), unit_rows(params["decoder"]["kernel"])
        correction, log_gain = encoder.pop("correction"), encoder.pop("log_gain")
        filters = correction * (
            self._relative_rate / (_DIRECTION_SIZE * correction.shape[1] ** 0.5)
        )
        filters = filters if self.target_width else filters + directions
        return {
            "encoder": encoder | {"kernel": amplified(filters, log_gain).T},
            "decoder": params["decoder"] | {"kernel": directions},
        }

    def unconstrain(self, params: Params) -> Params:
        lengths = jnp.linalg.norm(params["decoder"]["kernel"], axis=1)
        params = with_scaled_codes(params, jnp.where(lengths > 0, lengths, 1))
        encoder, directions = dict(params["encoder"]), params["decoder"]["kernel"]
        filters = encoder.pop("kernel").T
        gain = jnp.linalg.norm(filters, axis=1).mean()
        correction = filters / gain - (0 if self.target_width else directions)
        correction *= _DIRECTION_SIZE * filters.shape[1] ** 0.5 / self._relative_rate
        size = _DIRECTION_SIZE * directions.shape[1] ** 0.5
        return {
            "encoder": encoder | {"correction": correction, "log_gain": jnp.log(gain)},
            "decoder": params["decoder"] | {"kernel": size * directions},
        }

    def start(self, params: Params) -> LearnerState:
        return {"silence": jnp.zeros_like(params["encoder"]["bias"])}

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        return self.step(params, self.start(params), key, x)[0]

    def revive(
        self,
        params: Params,
        state: LearnerState,
        key: jax.Array,
        x: jax.Array,
        residual: jax.Array,
        usage: jax.Array,
        smallest: jax.Array | None = None,
    ) -> tuple[Terms, LearnerState]:
        """Return the revival term, and the state with each unit's count of rows since it last
        fired.

        `usage` is positive for the units that fired in this batch. If units compete, `smallest` is
        each row's smallest code, which a unit must exceed to be selected.
        """
        if is_off(self.revival):
            return {}, state
        silence = jnp.where(usage > 0, 0, state["silence"] + len(x))
        dead = silence > _PATIENCE * self.hidden / self.active
        # Only some dead units train at a step. They are drawn anew, so that every one gets a turn.
        priority = dead + jax.random.uniform(key, dead.shape)
        (units,) = top_k(priority[None], min(_REVIVED_UNITS, self.hidden))[1]
        x, residual = x[:_REVIVING_ROWS], jax.lax.stop_gradient(residual[:_REVIVING_ROWS])
        # The gradient of a gather is a scatter, which a GPU runs serially unless told it is unique.
        encoder = params["encoder"]
        filters, bias, directions = (
            part.at[units].get(unique_indices=True)
            for part in (encoder["kernel"].T, encoder["bias"], decoder_of(params)["kernel"])
        )
        preactivations = x @ filters.T + bias
        ranked = jnp.where(dead[units], preactivations, -jnp.inf)
        won = dead[units] & (ranked == ranked.max(axis=1, keepdims=True))
        size = jnp.linalg.norm(residual, axis=1, keepdims=True)
        overlaps = residual @ directions.T
        target = size if smallest is None else jnp.maximum(size, smallest[:_REVIVING_ROWS, None])
        costs = (preactivations - target) ** 2 / 2 + size * (size - overlaps)
        term = self.revival * jnp.sum(won * costs) / len(x)
        return {"revival": term}, state | {"silence": silence}
