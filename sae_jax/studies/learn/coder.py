"""A learnt dictionary at work: codes of examples, and examples from codes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import filters_only
from sae_jax.models.learner import Learner
from sae_jax.models.learners import learner_named
from sae_jax.models.networks import Layer
from sae_jax.ops.batches import in_batches
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Chosen, known
from sae_jax.studies.learn.settings import PCA, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.predictor import Encoder, Predictor

_CODES_AT_ONCE = 2**25
Coding = tuple[Chosen[Learner], Params]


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


def _encode(coding: Coding, rows: jax.Array) -> jax.Array:
    return coding[0].build().encode(coding[1], rows)


def _decode(coding: Coding, codes: jax.Array) -> jax.Array:
    return coding[0].build().decode(coding[1], codes)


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
        return self.learner, self.weights.params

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
        return np.asarray(directions * self.weights.scaling.scale, directions.dtype)

    def encoder(self, view: int) -> Encoder[Coding]:
        return Encoder(self.weights.scaling, _encode, self._coding)

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        return super().encode(self.tiling.rows(x), view).reshape(len(x), self._width)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return super().features(self.tiling.rows(x), view).reshape(len(x), self._width)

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
