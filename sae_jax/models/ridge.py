"""Ridge regression."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve

from sae_jax.models.networks import Layer
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.whitening import covariance


def ridge_path(x: jax.Array, y: jax.Array) -> tuple[Callable[[jax.Array], Layer], jax.Array]:
    """The layer that minimises mean |x W + b - y|^2 + ridge |W|^2, as a function of the ridge.

    One eigendecomposition serves every ridge. Its largest eigenvalue comes back too, as a scale.
    """
    values, vectors = jnp.linalg.eigh(covariance(x, x))
    values = jnp.maximum(values, jnp.finfo(x.dtype).eps * values[-1])
    along, x_mean, y_mean = exact_dot(vectors.T, covariance(x, y)), x.mean(axis=0), y.mean(axis=0)

    def solve(ridge: jax.Array) -> Layer:
        damped = values + ridge
        kernel = exact_dot(vectors, along / jnp.where(damped > 0, damped, 1)[:, None])
        return {"kernel": kernel, "bias": y_mean - exact_dot(x_mean, kernel)}

    return solve, values[-1]


def ridge_layer(x: jax.Array, y: jax.Array, ridge: jax.Array) -> Layer:
    """The same for one ridge, far sooner on wide `x`. It is raised to the covariance's rounding."""
    matrix = covariance(x, x)
    info = jnp.finfo(x.dtype)
    ridge = jnp.maximum(ridge, 4 * info.eps * jnp.trace(matrix) + info.eps**2)
    kernel = cho_solve(cho_factor(matrix + ridge * jnp.eye(len(matrix))), covariance(x, y))
    return {"kernel": kernel, "bias": y.mean(axis=0) - exact_dot(x.mean(axis=0), kernel)}
