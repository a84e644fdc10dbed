"""Ridge regression inside a compiled program. `linear` has the exact one, for the host."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve

from sae_jax.models.networks import Layer
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.whitening import covariance


def ridge_solver(x: jax.Array, y: jax.Array) -> Callable[[jax.Array], Layer]:
    """The layer that minimises mean |x W + b - y|^2 + ridge |W|^2, as a function of the ridge.

    The ridge is raised to the rounding of the covariance.
    """
    matrix, cross, info = covariance(x, x), covariance(x, y), jnp.finfo(x.dtype)

    def solve(ridge: jax.Array) -> Layer:
        ridge = jnp.maximum(ridge, 4 * info.eps * jnp.trace(matrix) + info.eps**2)
        kernel = cho_solve(cho_factor(matrix + ridge * jnp.eye(len(matrix))), cross)
        return {"kernel": kernel, "bias": y.mean(axis=0) - exact_dot(x.mean(axis=0), kernel)}

    return solve
