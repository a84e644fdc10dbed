"""A trained dictionary, which encodes examples and decodes codes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sae_jax.kernels.batches import batches, in_batches
from sae_jax.kernels.compiler import exact_dot
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import filters_only
from sae_jax.models.learner import Learner, skip_path
from sae_jax.models.learners import learner_named
from sae_jax.models.networks import Layer
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import ComponentConfig, not_none
from sae_jax.studies.learn.settings import BASELINES, PCA, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.predictor import Predictor, ViewEncoder

_CODES_AT_ONCE, _CODES_PER_SPARSE_BATCH = 2**25, 2**22
SHARED_UNIT, RARE_UNIT = -1, -2


@dataclasses.dataclass(frozen=True)
class _PCABaseline(Learner):
    """PCA, which is the best code that uses the same few directions for every row."""

    solvers = ()

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return filters_only(jnp.linalg.eigh(exact_dot(x.T, x))[1][:, ::-1][:, : self.hidden])

    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return preactivation


@dataclasses.dataclass(frozen=True)
class _RidgeBaseline(Learner):
    """Ridge regression as a transcoder: a skip path, beside one unit that never fires."""

    solvers = ()


def learner_of(s: LearnSettings, target_width: int | None = None) -> ComponentConfig[Learner]:
    if s.learner not in BASELINES:
        return learner_named(s.learner, not_none(s.hidden), s.values, target_width)
    kind, fixed = _PCABaseline if s.learner == PCA else _RidgeBaseline, (("hidden", s.hidden),)
    return ComponentConfig[Learner](name=s.learner, code="", kind=kind, fixed=fixed, varied={})


class Sharing(NamedTuple):
    """Which views each unit of a crosscoder belongs to."""

    norms: np.ndarray
    """(hidden, views): the length of the unit's direction in each view. The squares sum to 1."""
    ratios: np.ndarray
    """(hidden, 2): the reconstruction ratio and the error ratio of latent scaling."""
    only_in: np.ndarray
    """The number of the unit's only view, or `SHARED_UNIT`, or `RARE_UNIT` if it rarely fires."""


class CoderWeights(NamedTuple):
    """What a model of `learn` saves."""

    params: Params
    scaling: Scaling
    """Converts a row in the data's units to an input of `params`."""
    gain: np.ndarray = np.array(1.0, np.float32)
    """Multiplies the learner's codes, so that the directions have unit length."""
    target: Scaling | None = None
    """The scaling of a transcoder's target."""
    sharing: Sharing | None = None

    @property
    def output_scaling(self) -> Scaling:
        return self.target or self.scaling

    def rescaled(self, inputs: Scaling, outputs: Scaling) -> Params:
        """Equivalent parameters, in float64, for inputs and outputs with other scalings."""

        def conversion(old: Scaling, new: Scaling) -> tuple[np.ndarray, np.ndarray]:
            return new.scale / old.scale, (new.offset - old.offset) / old.scale

        in_ratio, in_shift = conversion(self.scaling, inputs)
        out_ratio, out_shift = conversion(self.output_scaling, outputs)
        params, in_ratio = jax.tree.map(np.float64, self.params), np.reshape(in_ratio, (-1, 1))
        encoder, decoder = params["encoder"], decoder_of(params)
        bias = decoder.get("bias", 0) - out_shift
        if "skip" in params:
            bias = bias + in_shift @ params["skip"]["kernel"]
            params["skip"] = {"kernel": params["skip"]["kernel"] * in_ratio / out_ratio}
        params["decoder"] = {"kernel": decoder["kernel"] / out_ratio, "bias": bias / out_ratio}
        encoder["bias"] = encoder["bias"] + in_shift @ encoder["kernel"]
        encoder["kernel"] = encoder["kernel"] * in_ratio
        return params


class _Codec(NamedTuple):
    """The part of a coder that is compiled. It works on scaled rows."""

    learner: ComponentConfig[Learner]
    params: Params
    gain: np.ndarray

    def encode(self, rows: jax.Array) -> jax.Array:
        return self.learner.build().encode(self.params, rows) * self.gain

    def decode(self, codes: jax.Array) -> jax.Array:
        return self.learner.build().decode(self.params, codes / self.gain)

    def predict(self, rows: jax.Array) -> jax.Array:
        return self.decode(self.encode(rows)) + skip_path(self.params, rows)

    def encode_and_decode(self, rows: jax.Array) -> jax.Array:
        return jnp.hstack([codes := self.encode(rows), self.decode(codes)])


def _to_sparse(codes: np.ndarray) -> sparse.csr_array:
    """Several times faster than SciPy's own conversion."""
    rows, units = np.int32(np.divmod(np.flatnonzero(codes != 0), codes.shape[1]))
    return sparse.csr_array((codes[rows, units], (rows, units)), codes.shape)


@dataclasses.dataclass(frozen=True)
class Coder(Predictor):
    """Works in the data's units. An image's features are its tiles' codes, in reading order."""

    learner: ComponentConfig[Learner]
    weights: CoderWeights
    tiling: Tiling

    @property
    def _codec(self) -> _Codec:
        return _Codec(self.learner, self.weights.params, self.weights.gain)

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
        return np.asarray(directions * self.weights.output_scaling.scale / gain, directions.dtype)

    def encoder(self, view: int) -> ViewEncoder[_Codec]:
        return ViewEncoder(self.weights.scaling, _Codec.encode, self._codec)

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return super().encode(self.tiling.rows(x), view).reshape(len(x), self._width)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return super().features(self.tiling.rows(x), view).reshape(len(x), self._width)

    def outputs(self, x: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        if features is None or self.tiling.target:  # A skip path needs the rows too.
            rows = self.rebuilt(self.tiling.rows(x))
        else:
            rows = self.decoded(features.reshape(-1, self._hidden))
        return rows if x.ndim == 2 else self.tiling.join_tiles(rows)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        return self._unscale(in_batches(_Codec.decode, self._codec, codes))

    def rebuilt(self, rows: np.ndarray) -> np.ndarray:
        """Reconstruct the rows or predict their targets, holding one batch of codes at a time."""
        scale = self.weights.scaling.rows
        return self._unscale(in_batches(_Codec.predict, self._codec, rows, prepare=scale))

    def sparse_codes(self, rows: np.ndarray) -> sparse.csr_array:
        """Encode the rows, holding one batch of dense codes at a time."""
        if not len(rows):
            return sparse.csr_array((0, self._hidden), dtype="f4")
        return sparse.vstack([*map(_to_sparse, self._batches(_Codec.encode, rows))])

    def encode_and_decode(self, rows: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The sparse codes and what they decode to, from one pass through the encoder."""
        codes, decoded = [], []
        for batch in self._batches(_Codec.encode_and_decode, rows):
            codes.append(_to_sparse(batch[:, : self._hidden]))
            decoded.append(self._unscale(batch[:, self._hidden :]))
        return sparse.vstack(codes), np.vstack(decoded)

    def _batches(
        self, function: Callable[[_Codec, jax.Array], jax.Array], rows: np.ndarray
    ) -> Iterator[np.ndarray]:
        size = int(np.clip(_CODES_PER_SPARSE_BATCH // self._hidden, 64, 1024))
        scale = self.weights.scaling.rows
        return map(np.asarray, batches(function, self._codec, rows, prepare=scale, size=size))

    def _unscale(self, rows: np.ndarray) -> np.ndarray:
        scaling = self.weights.output_scaling
        # Single precision cannot hold a small spread about a large offset.
        has_large_offset = (np.abs(scaling.offset) > 1e3 * scaling.scale).any()
        dtype = np.float64 if has_large_offset else rows.dtype
        return Scaling(*(np.asarray(part, dtype) for part in scaling)).restore(rows)
