"""Covariances, their leading eigenpairs, and the transforms that flatten them."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from sae_jax.kernels.blocks import block_rows, sum_blocks, unpack
from sae_jax.kernels.compiler import exact_dot
from sae_jax.kernels.dense import transposed
from sae_jax.ops.random import keys

_WIDE = 512
"""From this many columns, a product is faster if its transposed side is copied first."""
_SAMPLED_ROWS = 4096
_VARIANCE_FLOOR = 0.01


def covariance(a: jax.Array, b: jax.Array) -> jax.Array:
    """The (p, q) sample covariance of the columns of `a` (n, p) with those of `b` (n, q)."""
    means = a.mean(axis=0), b.mean(axis=0)

    def products(block: tuple[jax.Array, jax.Array], is_new: jax.Array) -> jax.Array:
        left = (block[0] - means[0]) * is_new[:, None]
        left = transposed(left) if left.shape[1] >= _WIDE else left.T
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


def half_whitening(x: jax.Array) -> jax.Array:
    """The covariance to the power -1/4, scaled to keep the size of the rows.

    A few strong directions would limit the learning rate, and full whitening would amplify noise.
    """
    variances, axes = jnp.linalg.eigh(covariance(x, x))
    variances = jnp.maximum(variances, 0) + _VARIANCE_FLOOR * variances.mean() + 1e-30
    gains = variances**-0.25 * jnp.sqrt(variances.sum() / jnp.sqrt(variances).sum())
    return exact_dot(axes * gains, axes.T)


def principal_axes(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` largest variances of the rows of `x`, and their axes as columns."""
    variances, axes = jnp.linalg.eigh(covariance(x, x))
    return variances[::-1][:count], axes[:, ::-1][:, :count]


def leading_spectrum(x: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """Ascending eigenvalues, and eigenvectors, of the mean outer product of the rows of [x, 1].

    They come from a sample of the rows and, past `rank` columns, from a randomised Nystrom sketch
    (Frangella, Tropp and Udell, 2023). That is exact enough for a preconditioner.
    """
    width, rows = x.shape[1] + 1, min(len(x), _SAMPLED_ROWS)
    probe = None if width <= rank else jax.random.normal(keys(0)[0], (width, rank), float)

    def product(block: jax.Array, is_new: jax.Array) -> jax.Array:
        block = jnp.pad(unpack(block), ((0, 0), (0, 1)), constant_values=1) * is_new[:, None]
        return exact_dot(block.T, block if probe is None else exact_dot(block, probe))

    sketch = sum_blocks(product, x, min(2048, 4 * block_rows(width)), rows=rows) / rows
    if probe is None:
        values, vectors = jnp.linalg.eigh(sketch)
        return jnp.maximum(values, 0), vectors
    core = exact_dot(probe.T, sketch)
    rounding = 8 * jnp.finfo(sketch.dtype).eps
    factor = jnp.linalg.cholesky(core + rounding * jnp.trace(core) * jnp.eye(rank))
    root = solve_triangular(factor, sketch.T, lower=True)
    values, vectors = jnp.linalg.eigh(exact_dot(root, root.T))
    values = jnp.maximum(values, 0)
    return values, exact_dot(root.T, vectors) * jax.lax.rsqrt(values + rounding * values[-1])
