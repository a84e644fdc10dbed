"""The two forms of an SVM's weights: one for each feature, or one for each row of a kernel."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from sae_jax.ops.blocks import narrow_product, unpack
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.whitening import leading_spectrum

_KERNEL_RANK, _KERNEL_SAMPLE = 32, 256
"""A kernel's later eigenvectors are local, and preconditioning along them slows the solver."""


def rank_for(width: int) -> int:
    """Return the preconditioner's rank. On very wide features, a high one costs what it saves."""
    return min(width + 1, 1025) if width <= 4096 else 256


class Point(NamedTuple):
    """A linear function in each column, and its scores on the training rows."""

    weights: jax.Array
    scores: jax.Array


class Spectrum(NamedTuple):
    """The directions in which the rows vary most, with ascending mean squares."""

    values: jax.Array
    vectors: jax.Array
    scores: jax.Array | None = None


class Space(Protocol):
    """What the solver needs to know about the form of the weights."""

    @property
    def size(self) -> int:
        """The number of weights in one function."""

    def spectrum(self) -> Spectrum: ...

    def mean_square(self) -> jax.Array:
        """Return the mean squared length of a row."""

    def dot(self, a: Point, b: Point) -> jax.Array:
        """Return each column's inner product, in the norm that is penalised."""

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        """Return the gradient of |w|^2 / 2 - sum(pull * scores), and its preconditioned step.

        The step is scaled by `gains` along the spectrum, and by the first gain elsewhere.
        """

    def exported(self, weights: jax.Array) -> jax.Array:
        """Return weights on the matrix's columns, with the bias as the last row."""


def decision(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Scores (n, classes) from `weights` (columns + 1, classes), whose last row is the bias."""
    return narrow_product(x, weights[:-1], axis=1) + weights[-1]


class PrimalSpace(NamedTuple):
    x: jax.Array
    """The features, which may be packed."""

    @property
    def size(self) -> int:
        return self.x.shape[1] + 1

    def spectrum(self) -> Spectrum:
        return Spectrum(*leading_spectrum(self.x, rank_for(self.x.shape[1])))

    def mean_square(self) -> jax.Array:
        return 1 + jnp.sum(unpack(self.x[:256]) ** 2, axis=1).mean()

    def dot(self, a: Point, b: Point) -> jax.Array:
        return jnp.sum(a.weights * b.weights, axis=0)

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        gradient = weights - jnp.vstack([narrow_product(self.x, pull, axis=0), pull.sum(axis=0)])
        along = narrow_product(spectrum.vectors, gradient, axis=0) * (gains - gains[0])
        step = gains[0] * gradient + exact_dot(spectrum.vectors, along)
        return gradient, Point(step, decision(step, self.x))

    def exported(self, weights: jax.Array) -> jax.Array:
        return weights


class KernelSpace(NamedTuple):
    """A function is a weighted sum of the kernel plus 1, which gives it a bias."""

    x: jax.Array
    """The kernel between all training rows."""

    @property
    def size(self) -> int:
        return len(self.x)

    def spectrum(self) -> Spectrum:
        sampled = self.x[:, :_KERNEL_SAMPLE] + 1
        values, vectors = jnp.linalg.eigh(sampled[:_KERNEL_SAMPLE])
        values, vectors = values[-_KERNEL_RANK:], vectors[:, -_KERNEL_RANK:]
        floor = 1e-4 * values[-1]
        vectors *= (values > floor) * jax.lax.rsqrt(jnp.maximum(values, floor))
        scores = exact_dot(sampled, vectors)
        values, rotation = jnp.linalg.eigh(exact_dot(scores.T, scores) / len(scores))
        return Spectrum(
            jnp.maximum(values, 0), exact_dot(vectors, rotation), exact_dot(scores, rotation)
        )

    def mean_square(self) -> jax.Array:
        return 1 + jnp.diagonal(self.x).mean()

    def dot(self, a: Point, b: Point) -> jax.Array:
        return jnp.sum(a.weights * b.scores, axis=0)

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        assert spectrum.scores is not None
        excess = weights - pull
        gradient = decision(self.exported(excess), self.x)
        along = exact_dot(spectrum.scores.T, excess) * (gains - gains[0])
        step = (gains[0] * excess).at[:_KERNEL_SAMPLE].add(exact_dot(spectrum.vectors, along))
        return gradient, Point(step, gains[0] * gradient + exact_dot(spectrum.scores, along))

    def exported(self, weights: jax.Array) -> jax.Array:
        return jnp.vstack([weights, weights.sum(axis=0)])
