"""A learnt dictionary at work: codes of examples, and examples from codes."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import filters_only
from sae_jax.models.learner import Learner, skip_path
from sae_jax.models.learners import learner_named
from sae_jax.models.networks import Layer
from sae_jax.ops.batches import batches, in_batches
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import ComponentConfig, not_none
from sae_jax.studies.learn.settings import BASELINES, PCA, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.predictor import Predictor, ViewEncoder

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CODES_AT_ONCE, _SPARSE_AT_ONCE = 2**25, 2**22
Coding = tuple[ComponentConfig[Learner], Params, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _PrincipalComponents(Learner):
    """The baseline: the best code that uses the same few directions for every row."""

    solvers = ()

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return filters_only(jnp.linalg.eigh(exact_dot(x.T, x))[1][:, ::-1][:, : self.hidden])

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return preactivation


@dataclasses.dataclass(frozen=True)
class _Ridge(Learner):
    """A transcoder's baseline: the skip path alone, beside one unit that never fires."""

    solvers = ()


def learner_of(s: LearnSettings, target_width: int | None = None) -> ComponentConfig[Learner]:
    if s.learner not in BASELINES:
        return learner_named(s.learner, not_none(s.hidden), s.values, target_width)
    kind, fixed = _PrincipalComponents if s.learner == PCA else _Ridge, (("hidden", s.hidden),)
    return ComponentConfig[Learner](name=s.learner, code="", kind=kind, fixed=fixed, varied={})


class Sharing(NamedTuple):
    """How each unit of a crosscoder divides among the views."""

    norms: np.ndarray
    """(hidden, views): the lengths of its direction's parts, whose squares sum to 1."""
    ratios: np.ndarray
    """(hidden, 2): how much it explains of another view's reconstruction, and of that view's
    error, as a share of what it explains in the view where it is longest."""
    only_in: np.ndarray
    """The view that it belongs to, or `SHARED_UNIT`, or `RARE_UNIT` if that cannot be told."""


SHARED_UNIT, RARE_UNIT = -1, -2


class Weights(NamedTuple):
    params: Params
    scaling: Scaling
    """From a row in the data's units to what `params` act on."""
    gain: np.ndarray = np.array(1.0, np.float32)
    """What the learner's codes are multiplied by, so that directions have unit length."""
    target: Scaling | None = None
    """The scaling of a transcoder's target."""
    sharing: Sharing | None = None

    @property
    def outputs(self) -> Scaling:
        """The scaling of what it predicts."""
        return self.target or self.scaling


def in_units(weights: Weights, inputs: Scaling, outputs: Scaling) -> Params:
    """The parameters, in float64, for rows and predictions that have these scalings."""

    def change(old: Scaling, new: Scaling) -> tuple[np.ndarray, np.ndarray]:
        return new.scale / old.scale, (new.offset - old.offset) / old.scale

    (ratio, shift), (gain, level) = (
        change(weights.scaling, inputs),
        change(weights.outputs, outputs),
    )
    params = jax.tree.map(np.float64, weights.params)
    encoder, decoder, ratio = params["encoder"], decoder_of(params), np.reshape(ratio, (-1, 1))
    bias = decoder.get("bias", 0) - level
    if "skip" in params:
        bias = bias + shift @ params["skip"]["kernel"]
        params["skip"] = {"kernel": params["skip"]["kernel"] * ratio / gain}
    moved = {
        "kernel": encoder["kernel"] * ratio,
        "bias": encoder["bias"] + shift @ encoder["kernel"],
    }
    return params | {
        "encoder": encoder | moved,
        "decoder": {"kernel": decoder["kernel"] / gain, "bias": bias / gain},
    }


def _encode(coding: Coding, rows: jax.Array) -> jax.Array:
    return coding[0].build().encode(coding[1], rows) * coding[2]


def _decode(coding: Coding, codes: jax.Array) -> jax.Array:
    return coding[0].build().decode(coding[1], codes / coding[2])


def _rebuild(coding: Coding, rows: jax.Array) -> jax.Array:
    return _decode(coding, _encode(coding, rows)) + skip_path(coding[1], rows)


@dataclasses.dataclass(frozen=True)
class Coder(Predictor):
    """An image's features are the codes of its tiles, in reading order."""

    learner: ComponentConfig[Learner]
    weights: Weights
    tiling: Tiling
    shape: tuple[int, ...]
    """Of what it predicts for one example."""

    @property
    def _coding(self) -> Coding:
        return self.learner, self.weights.params, self.weights.gain

    @property
    def _hidden(self) -> int:
        return self.learner.build().hidden

    @property
    def _width(self) -> int:
        return self._hidden * self.tiling.tiles

    @property
    def joins_views(self) -> bool:
        return bool(self.tiling.views)

    @property
    def examples_at_once(self) -> int:
        return max(1, _CODES_AT_ONCE // self._width)

    @property
    def dictionary(self) -> np.ndarray:
        directions = decoder_of(self.weights.params)["kernel"]
        gain = np.reshape(self.weights.gain, (-1, 1))
        return np.asarray(directions * self.weights.outputs.scale / gain, directions.dtype)

    def encoder(self, view: int) -> ViewEncoder[Coding]:
        return ViewEncoder(self.weights.scaling, _encode, self._coding)

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return super().encode(self.tiling.rows(x), view).reshape(len(x), self._width)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return super().features(self.tiling.rows(x), view).reshape(len(x), self._width)

    def sparse_codes(self, rows: np.ndarray) -> csr_array:
        """Of rows in the data's units. Only a batch of codes is ever held with its zeros."""
        from scipy.sparse import csr_array

        size, scale = (
            int(np.clip(_SPARSE_AT_ONCE // self._hidden, 64, 1024)),
            self.weights.scaling.rows,
        )
        values, units, counts = [np.empty(0, "f4")], [np.empty(0, "i4")], [np.zeros(1, int)]
        for codes in (
            batches(_encode, self._coding, rows, prepare=scale, size=size) if len(rows) else ()
        ):
            codes = np.asarray(codes)
            own_rows, own_units = np.divmod(places := np.flatnonzero(codes != 0), self._hidden)
            values.append(codes.ravel()[places])
            units.append(own_units.astype("i4"))
            counts.append(np.bincount(own_rows, minlength=len(codes)))
        starts = np.cumsum(np.concatenate(counts), dtype="i4")
        return csr_array((*map(np.concatenate, (values, units)), starts), (len(rows), self._hidden))

    def outputs(self, x: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        if features is None or self.tiling.target:  # A skip path needs more than the codes.
            rows = self.rebuilt(self.tiling.rows(x))
        else:
            rows = self.decoded(features.reshape(-1, self._hidden))
        examples = rows if self.tiling.target else self.tiling.examples(rows)
        return examples.reshape(len(x), *self.shape)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        return self._restored(in_batches(_decode, self._coding, codes))

    def rebuilt(self, rows: np.ndarray) -> np.ndarray:
        """The rows, or their targets, through the codes, of which only a batch is held at once."""
        scale = self.weights.scaling.rows
        return self._restored(in_batches(_rebuild, self._coding, rows, prepare=scale))

    def _restored(self, rows: np.ndarray) -> np.ndarray:
        scaling = self.weights.outputs
        # Single precision cannot hold a small spread about a large offset.
        exact = (np.abs(scaling.offset) > 1e3 * scaling.scale).any()
        kind = np.float64 if exact else rows.dtype
        return Scaling(*(np.asarray(part, kind) for part in scaling)).restore(rows)
