"""The leading eigenpairs of a Gram matrix, at a cost that is linear in its width."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.packing import unpack
from sae_jax.ops.random import keys

_SAMPLED_ROWS = 4096


def with_ones(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)


def leading_spectrum(x: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """Ascending eigenvalues, and eigenvectors, of the mean outer product of the rows of [x, 1].

    They come from a sample of the rows and, past `rank` columns, from a randomised Nystrom sketch
    (Frangella, Tropp and Udell, 2023). That is exact enough for a preconditioner.
    """
    width, rows = x.shape[1] + 1, min(len(x), _SAMPLED_ROWS)
    probe = None if width <= rank else jax.random.normal(keys(0)[0], (width, rank), float)

    def product(block: jax.Array, fresh: jax.Array) -> jax.Array:
        block = with_ones(unpack(block)) * fresh[:, None]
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
