"""What the learners whose codes have exact zeros share: their weights, and revival."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import tied_unit_init, with_scaled_codes, with_unit_filters
from sae_jax.models.learner import Learner, State
from sae_jax.ops.compiler import is_off
from sae_jax.ops.dense import amplified, unit_rows
from sae_jax.ops.sparse_codes import cut_for
from sae_jax.ops.sparse_products import top_k
from sae_jax.ops.whitening import whitening_matrix
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, Value, setting

TIED = "Decode with the filters themselves."
REVIVAL = "Weight of the loss in which dead units fit the residual."

USUAL_REVIVAL = 0.05

_DIRECTION_SIZE = 0.033
"""Of an entry of a direction before it is scaled to unit length. Adam's steps have one size, so
this sets how fast directions turn, whatever the number of inputs."""
_CORRECTION_PACE = 0.2
"""How fast a filter leaves its direction, compared with how fast that turns."""
_FILTER_PACE = 0.5
"""The same for a transcoder's filters, which follow no direction."""
_FIRST_ROWS = 256
_WHITENING_FLOOR = 0.01
_REVIVED_UNITS, _REVIVING_ROWS = 64, 256
_PATIENCE = 40
"""A unit is dead after a silence in which an average unit would have fired this often."""


def _first_directions(key: jax.Array, x: jax.Array, hidden: int) -> jax.Array:
    """Noise plus a whitened row each, with entries of size 1.

    Whitening leaves what is rare in a row, such as its token, and the noise parts equal rows. Its
    cost grows with the cube of the inputs, which only a wider dictionary makes up for.
    """
    noise = jax.random.normal(key, (hidden, width := x.shape[1]), x.dtype)
    if hidden < 2 * width:
        return noise
    whitening = whitening_matrix(x, "zca", _WHITENING_FLOOR * x.var(axis=0).mean() + 1e-30)
    rows = unit_rows(jnp.resize(x[::-1], noise.shape) @ whitening)
    return (noise + width**0.5 * rows) / 2**0.5


@dataclasses.dataclass(frozen=True)
class SparseCoder(Learner):
    """Rebuilds x, or predicts y, as h D + c, where the rows of D have unit length and h is sparse.

    Untied, the filters are g (D + E), with E starting at zero and one learnt gain g. A filter thus
    follows its direction as that turns, and only has to learn how the two should differ. With
    targets, the filters are g E.

    Dead units learn from the detached residual r, as in Gao et al., "Scaling and evaluating sparse
    autoencoders" (2024). Here each row goes to the dead unit j with the largest z = x W + b, at a
    cost of revival * ((z_j - a)^2 + ||r| D_j - r|^2) / 2. The aim a is |r|, or the row's weakest
    code if that is larger, so the unit is lifted until it competes.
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
    shrinks: ClassVar[bool] = False
    """Whether the bias alone keeps units silent."""

    @property
    def _pace(self) -> float:
        return _FILTER_PACE if self.target_width else _CORRECTION_PACE

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        if self.tied:
            return tied_unit_init(key, x, self.hidden)
        raw = _DIRECTION_SIZE * _first_directions(key, x, self.hidden)
        x, outputs = x[:_FIRST_ROWS], self.target_width or x.shape[1]
        # The gain starts where these filters, as directions, rebuild x best.
        scores = x @ (filters := unit_rows(raw)).T
        cut = cut_for(scores, self.active * len(x))
        rebuilt = jnp.where(scores > cut, scores - self.shrinks * cut, 0) @ filters
        gain = (jnp.sum(rebuilt * x) + 1e-12) / (jnp.sum(rebuilt**2) + 1e-12)
        bias, correction = jnp.full(self.hidden, -gain * cut * self.shrinks), jnp.zeros_like(raw)
        if self.target_width:
            correction, key = raw / _FILTER_PACE, jax.random.fold_in(key, 1)
            raw = _DIRECTION_SIZE * jax.random.normal(key, (self.hidden, outputs), x.dtype)
        return {
            "encoder": {"correction": correction, "log_gain": jnp.log(gain), "bias": bias},
            "decoder": {"kernel": raw, "bias": jnp.zeros(outputs, x.dtype)},
        }

    def constrain(self, params: Params) -> Params:
        if self.tied:
            return with_unit_filters(params)
        encoder, directions = dict(params["encoder"]), unit_rows(params["decoder"]["kernel"])
        correction, log_gain = encoder.pop("correction"), encoder.pop("log_gain")
        filters = correction * (self._pace / (_DIRECTION_SIZE * correction.shape[1] ** 0.5))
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
        correction *= _DIRECTION_SIZE * filters.shape[1] ** 0.5 / self._pace
        size = _DIRECTION_SIZE * directions.shape[1] ** 0.5
        return {
            "encoder": encoder | {"correction": correction, "log_gain": jnp.log(gain)},
            "decoder": params["decoder"] | {"kernel": size * directions},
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
        residual: jax.Array,
        usage: jax.Array,
        weakest: jax.Array | None = None,
    ) -> tuple[Terms, State]:
        """The revival term, and the state with how many rows each unit has been silent for.

        `weakest` is the code that a unit must exceed to be chosen in each row, if units compete.
        """
        if is_off(self.revival):
            return {}, state
        silence = jnp.where(usage > 0, 0, state["silence"] + len(x))
        dead = silence > _PATIENCE * self.hidden / self.active
        # A new draw at each step, or a few hopeless units would keep all the places.
        claims = dead + jax.random.uniform(key, dead.shape)
        (units,) = top_k(claims[None], min(_REVIVED_UNITS, self.hidden))[1]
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
        aim = size if weakest is None else jnp.maximum(size, weakest[:_REVIVING_ROWS, None])
        gaps = (preactivations - aim) ** 2 / 2 + size * (size - overlaps)
        return {"revival": self.revival * jnp.sum(won * gaps) / len(x)}, state | {
            "silence": silence
        }
