"""Nystrom features: rows whose inner products approximate a polynomial or RBF kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike

from sae_jax.kernels.blocks import map_blocks, symmetric_blocks, unpack
from sae_jax.kernels.compiler import exact_dot

_POLY_DEGREE = 3
_BLOCK_ROWS = 2048
_GRAM_BLOCK_ROWS = 1000


class KernelBasis(NamedTuple):
    """The landmarks with which a kernel compares rows. They are stored less their `centre`."""

    centre: jax.Array
    landmarks: jax.Array
    gamma: jax.Array


class NystromFeatures(NamedTuple):
    features: jax.Array
    basis: KernelBasis
    factor: jax.Array
    """The Cholesky factor of the landmarks' Gram matrix, for `to_landmark_weights`."""


def similarities(x: jax.Array, kind: str, basis: KernelBasis) -> jax.Array:
    """The kernel between each row of `x` and each landmark of `basis`."""
    x, landmarks = unpack(x) - basis.centre, basis.landmarks
    products = exact_dot(x, landmarks.T)
    if kind == "poly":
        # Dividing by 2 keeps the diagonal near 1, as RBF's is, so that one C suits both.
        return ((basis.gamma * products + 1) / 2) ** _POLY_DEGREE
    squares = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(landmarks**2, axis=1)
    return jnp.exp(-basis.gamma * jnp.maximum(squares - 2 * products, 0))


def basis_of(rows: jax.Array, gamma: ArrayLike) -> KernelBasis:
    """Make these rows the landmarks. `gamma` is in units of one over their total variance."""
    rows = unpack(rows)
    centre, spread = rows.mean(axis=0), rows.var(axis=0).sum()
    return KernelBasis(centre, rows - centre, 1 / (spread + (spread == 0)) * gamma)


def gram_matrix(kind: str, basis: KernelBasis) -> jax.Array:
    """Return the kernel between all pairs of landmarks."""
    return symmetric_blocks(
        lambda a, b: similarities(a, kind, KernelBasis(jnp.zeros(()), b, basis.gamma)),
        basis.landmarks,
        _GRAM_BLOCK_ROWS,
    )


def jitter[Array: (jax.Array, np.ndarray)](gram: Array, rounding: DTypeLike) -> Array:
    """Return what to add to the diagonal so that a Gram matrix with repeated rows factorises."""
    return 4 * jnp.finfo(rounding).eps * (abs(gram).sum(axis=1).max() + 8 * gram.max())


def nystrom_features(x: jax.Array, kind: str, gamma: ArrayLike, landmarks: int) -> NystromFeatures:
    """The features of `x`, and their basis.

    The landmarks are the first rows, so with as many landmarks as rows the kernel is exact.
    """
    basis = basis_of(x[:landmarks], gamma)
    gram = similarities(x[:landmarks], kind, basis)
    jittered = gram + jitter(gram, gram.dtype) * jnp.eye(len(gram))
    factor = jnp.linalg.cholesky(jittered, symmetrize_input=False)

    def embed(block: jax.Array) -> jax.Array:
        return solve_triangular(factor, similarities(block, kind, basis).T, lower=True).T

    return NystromFeatures(map_blocks(embed, x, _BLOCK_ROWS), basis, factor)


def to_landmark_weights(factor: jax.Array, weights: jax.Array) -> jax.Array:
    """Turn weights on Nystrom features into weights on `similarities`, which need no factor."""
    return solve_triangular(factor, weights, trans="T", lower=True)
