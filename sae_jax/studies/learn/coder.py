"""A learnt dictionary at work: codes of examples, and examples from codes."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import ImageSchema, Schema, Split
from sae_jax.data.lazy import Lazy
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import filters_only
from sae_jax.models.learner import Learner
from sae_jax.models.learners import learner_named
from sae_jax.models.networks import Layer
from sae_jax.ops.batches import batches, in_batches
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Chosen, known
from sae_jax.studies.learn.settings import PCA, LearnSettings
from sae_jax.studies.predictor import Encoder, Predictor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CODES_AT_ONCE, _SPARSE_AT_ONCE = 2**25, 2**22
Coding = tuple[Chosen[Learner], Params, np.ndarray]


class Tiling(NamedTuple):
    """An example as a grid of rows that cover it once. Past an image's edge, the edge repeats."""

    example: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def of(cls, schema: Schema, patch_size: int | None) -> Tiling:
        if not isinstance(schema, ImageSchema):
            return cls((1, 1, *schema.shape), (1, 1, *schema.shape))
        height, width, channels = schema.shape
        side = patch_size or max(height, width)
        return cls(schema.shape, (min(side, height), min(side, width), channels))

    @property
    def width(self) -> int:
        return math.prod(self.tile)

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.example[0] // self.tile[0]), -(-self.example[1] // self.tile[1])

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    def rows[Array: (np.ndarray, jax.Array)](self, x: Array) -> Array:
        """(examples * tiles, width)."""
        if self.tiles == 1:
            return x.reshape(len(x), self.width)
        (down, across), (height, width, channels) = self.grid, self.tile
        x = x[:, np.arange(down * height).clip(max=self.example[0] - 1)]
        x = x[:, :, np.arange(across * width).clip(max=self.example[1] - 1)]
        tiles = x.reshape(len(x), down, height, across, width, channels).swapaxes(2, 3)
        return tiles.reshape(-1, self.width)

    def examples(self, rows: np.ndarray) -> np.ndarray:
        (down, across), (height, width, channels) = self.grid, self.tile
        tiles = rows.reshape(-1, down, across, height, width, channels).swapaxes(2, 3)
        whole = tiles.reshape(-1, down * height, across * width, channels)
        return whole[:, : self.example[0], : self.example[1]]

    @property
    def patches(self) -> int:
        """How many rows an example gives training, which takes a patch at every position."""
        return math.prod(n - side + 1 for n, side in zip(self.example, self.tile, strict=True))

    def training_rows(self, split: Split) -> Lazy:
        """In an order that is quick to read, and the same whether rows are read now or later."""
        (x,) = split.views.values()
        if x.ndim == 2:
            places = np.full(split.numbers.max() + 1, -1)  # Quicker than sorting them.
            places[split.numbers] = np.arange(len(x))
            order = places[places >= 0]
            return Lazy(lambda numbers: np.asarray(x[order[numbers]]), x.shape, x.dtype)
        windows = np.lib.stride_tricks.sliding_window_view(split.x, (1, *self.tile))[:, :, :, 0, 0]

        def read(numbers: np.ndarray) -> np.ndarray:
            """Neighbouring numbers are in different images."""
            places = np.unravel_index(numbers, windows.shape[:3], order="F")
            return windows[places].reshape(len(numbers), -1)

        return Lazy(read, (len(x) * self.patches, self.width), x.dtype)


@dataclasses.dataclass(frozen=True)
class _PrincipalComponents(Learner):
    """The baseline: the best code that uses the same few directions for every row."""

    solvers = ()

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return filters_only(jnp.linalg.eigh(exact_dot(x.T, x))[1][:, ::-1][:, : self.hidden])

    def activate(self, encoder: Layer, drive: jax.Array) -> jax.Array:
        return drive


def learner_of(s: LearnSettings) -> Chosen[Learner]:
    if s.learner != PCA:
        return learner_named(s.learner, known(s.hidden), s.values)
    fixed = (("hidden", s.hidden),)
    return Chosen[Learner](name=PCA, code="", kind=_PrincipalComponents, fixed=fixed, varied={})


class Weights(NamedTuple):
    params: Params
    scaling: Scaling
    """From a row in the data's units to what `params` act on."""
    gain: np.ndarray = np.array(1.0, np.float32)
    """What the learner's codes are multiplied by, so that directions have unit length."""


def _encode(coding: Coding, rows: jax.Array) -> jax.Array:
    return coding[0].build().encode(coding[1], rows) * coding[2]


def _decode(coding: Coding, codes: jax.Array) -> jax.Array:
    return coding[0].build().decode(coding[1], codes / coding[2])


def _rebuild(coding: Coding, rows: jax.Array) -> jax.Array:
    return _decode(coding, _encode(coding, rows))


@dataclasses.dataclass(frozen=True)
class Coder(Predictor):
    """An image's features are the codes of its tiles, in reading order."""

    learner: Chosen[Learner]
    weights: Weights
    tiling: Tiling
    shape: tuple[int, ...]
    """Of one example."""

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
    def examples_at_once(self) -> int:
        return max(1, _CODES_AT_ONCE // self._width)

    @property
    def dictionary(self) -> np.ndarray:
        directions = decoder_of(self.weights.params)["kernel"]
        gain = np.reshape(self.weights.gain, (-1, 1))
        return np.asarray(directions * self.weights.scaling.scale / gain, directions.dtype)

    def encoder(self, view: int) -> Encoder[Coding]:
        return Encoder(self.weights.scaling, _encode, self._coding)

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

    def head(self, features: np.ndarray) -> np.ndarray:
        rows = self.decoded(features.reshape(-1, self._hidden))
        return self.tiling.examples(rows).reshape(len(features), *self.shape)

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        return self._restored(in_batches(_decode, self._coding, codes))

    def rebuilt(self, rows: np.ndarray) -> np.ndarray:
        """Rows in the data's units, through their codes, of which only a batch is held at once."""
        scale = self.weights.scaling.rows
        return self._restored(in_batches(_rebuild, self._coding, rows, prepare=scale))

    def _restored(self, rows: np.ndarray) -> np.ndarray:
        scaling = self.weights.scaling
        # Single precision cannot hold a small spread about a large offset.
        exact = (np.abs(scaling.offset) > 1e3 * scaling.scale).any()
        kind = np.float64 if exact else rows.dtype
        return Scaling(*(np.asarray(part, kind) for part in scaling)).restore(rows)
