"""The KL sparsity penalty."""

import math

import chex
import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jax.typing import ArrayLike


def _margins(mean: jax.Array) -> tuple[float, float]:
    """How near to 0, and to 1, a mean activation is still held well enough for a logarithm."""
    return 1e-12, max(1e-12, 8 * float(jnp.finfo(mean.dtype).eps))


def _log_with_slope(x: jax.Array, margin: float) -> jax.Array:
    """log(x), continued along its tangent near zero, where clipping would erase the gradient."""
    small = x < margin
    return jnp.log(jnp.where(small, margin, x)) + jnp.where(small, x / margin - 1, 0)


def _nearness(x: jax.Array, margin: float) -> jax.Array:
    """From 0 at the margin to 1 at half of it. The gradient of `clip` takes four more kernels."""
    return jnp.where(x < margin / 2, 1, jnp.where(x < margin, 2 - 2 / margin * x, 0))


@jax.jit
def kl_sparsity(activations: jax.Array, rho: ArrayLike) -> jax.Array:
    """The sum over units of KL(rho || mean activation), for activations of shape (n, units).

    The value and the gradient stay finite for dead and saturated units.

    >>> round(float(kl_sparsity(jnp.full((4, 2), 0.5), 0.1)), 4)
    0.7361
    """
    chex.assert_rank(activations, 2)
    mean = activations.mean(axis=0)
    low, high = _margins(mean)
    on = xlogy(rho, rho) - rho * _log_with_slope(mean, low)
    off = xlogy(1 - rho, 1 - rho) - (1 - rho) * _log_with_slope(1 - mean, high)
    return jnp.sum(on + off)


def sigmoid_kl_sparsity(activations: jax.Array, drive: jax.Array, rho: ArrayLike) -> jax.Array:
    """`kl_sparsity` of sigmoid units whose mean pre-activation is `drive`.

    Far enough out, a sigmoid's own slope rounds to zero and hides the penalty's gradient. The
    exact penalty is linear in the pre-activation there, so `drive` carries it on.
    """
    mean = activations.mean(axis=0)
    low, high = _margins(mean)
    dead = _nearness(mean, low) * jax.nn.relu(math.log(low) - drive)
    saturated = _nearness(1 - mean, high) * jax.nn.relu(math.log(high) + drive)
    return kl_sparsity(activations, rho) + jnp.sum(rho * dead + (1 - rho) * saturated)
