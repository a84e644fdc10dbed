"""Covariances, and the transforms that flatten them."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.compiler import exact_dot

_WIDE = 512


def covariance(a: jax.Array, b: jax.Array) -> jax.Array:
    """The (p, q) sample covariance of the columns of `a` (n, p) with those of `b` (n, q)."""
    means = a.mean(axis=0), b.mean(axis=0)

    def products(block: tuple[jax.Array, jax.Array], fresh: jax.Array) -> jax.Array:
        left = ((block[0] - means[0]) * fresh[:, None]).T
        # XLA's fastest kernel, which pays on many columns, does not take a transposed left side.
        left = jax.lax.optimization_barrier(left) if len(left) >= _WIDE else left
        return exact_dot(left, block[1] - means[1])

    most = max(block_rows(a.shape[1]), 4096)
    return sum_blocks(products, (a, b), most) / max(len(a) - 1, 1)


def whitening_matrix(x: jax.Array, kind: str, epsilon: ArrayLike) -> jax.Array:
    """The matrix that whitens centred rows of `x`: `pca` in the eigenbasis, `zca` rotated back."""
    variances, axes = jnp.linalg.eigh(covariance(x, x))
    # Rounding leaves the variances of a rank-deficient covariance on either side of zero.
    floor = jnp.finfo(x.dtype).eps * variances[-1]
    scaled = axes * jax.lax.rsqrt(jnp.maximum(variances, floor) + epsilon)
    return scaled[:, ::-1] if kind == "pca" else exact_dot(scaled, axes.T)


def principal_axes(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` largest variances of the rows of `x`, and their axes as columns."""
    variances, axes = jnp.linalg.eigh(covariance(x, x))
    return variances[::-1][:count], axes[:, ::-1][:, :count]
