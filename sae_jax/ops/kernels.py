"""Nystrom features: rows whose inner products approximate a polynomial or RBF kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike

from sae_jax.ops.blocks import map_blocks, unpack
from sae_jax.ops.compiler import exact_dot

POLY_DEGREE = 3
_BLOCK_ROWS = 2048
_SQUARE_ROWS = 1000


class Basis(NamedTuple):
    centre: jax.Array
    landmarks: jax.Array
    gamma: jax.Array


class Space(NamedTuple):
    features: jax.Array
    basis: Basis
    factor: jax.Array
    """What `to_landmark_weights` needs."""


def similarities(x: jax.Array, kind: str, basis: Basis) -> jax.Array:
    """The kernel between each row of `x` and each landmark of `basis`."""
    x, landmarks = unpack(x) - basis.centre, basis.landmarks
    products = exact_dot(x, landmarks.T)
    if kind == "poly":
        # Dividing by 2 keeps the diagonal near 1, as RBF's is, so that one C suits both.
        return ((basis.gamma * products + 1) / 2) ** POLY_DEGREE
    squares = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(landmarks**2, axis=1)
    return jnp.exp(-basis.gamma * jnp.maximum(squares - 2 * products, 0))


def basis_of(rows: jax.Array, gamma: ArrayLike) -> Basis:
    """`gamma` is relative: 1 stands for the reciprocal of the total variance of the rows."""
    rows = unpack(rows)
    centre, spread = rows.mean(axis=0), rows.var(axis=0).sum()
    return Basis(centre, rows - centre, 1 / (spread + (spread == 0)) * gamma)


def gram_matrix(kind: str, basis: Basis) -> jax.Array:
    """The kernel between all the landmarks. Each square block above the diagonal is mirrored."""
    count = -(-len(rows := basis.landmarks) // _SQUARE_ROWS)
    size = -(-len(rows) // count)
    starts = np.minimum(np.arange(count) * size, len(rows) - size)

    def write(gram: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        top, left = (jax.lax.dynamic_slice_in_dim(rows, start, size) for start in corner)
        block = similarities(top, kind, Basis(jnp.zeros(()), left, basis.gamma))
        # Or XLA would compute the block once for each of its places.
        block, mirrored = jax.lax.optimization_barrier((block, block.T))
        gram = jax.lax.dynamic_update_slice(gram, block, (corner[0], corner[1]))
        return jax.lax.dynamic_update_slice(gram, mirrored, (corner[1], corner[0])), None

    corners = jnp.asarray(starts[np.column_stack(np.triu_indices(count))])
    return jax.lax.scan(write, jnp.zeros((len(rows), len(rows)), rows.dtype), corners)[0]


def jitter[Array: (jax.Array, np.ndarray)](gram: Array, rounding: DTypeLike) -> Array:
    """Enough to factor the matrix when landmarks repeat: rounding grows with its norm."""
    return 4 * jnp.finfo(rounding).eps * (abs(gram).sum(axis=1).max() + 8 * gram.max())


def nystrom(x: jax.Array, kind: str, gamma: ArrayLike, landmarks: int) -> Space:
    """The features of `x`, and their basis.

    The landmarks are the first rows, so with as many landmarks as rows the kernel is exact.
    """
    basis = basis_of(x[:landmarks], gamma)
    gram = similarities(x[:landmarks], kind, basis)
    raised = gram + jitter(gram, gram.dtype) * jnp.eye(len(gram))
    factor = jnp.linalg.cholesky(raised, symmetrize_input=False)

    def embed(block: jax.Array) -> jax.Array:
        return solve_triangular(factor, similarities(block, kind, basis).T, lower=True).T

    return Space(map_blocks(embed, x, _BLOCK_ROWS), basis, factor)


def to_landmark_weights(factor: jax.Array, weights: jax.Array) -> jax.Array:
    """Turn weights on Nystrom features into weights on `similarities`, to store no factor."""
    return solve_triangular(factor, weights, trans="T", lower=True)
