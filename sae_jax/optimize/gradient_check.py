"""Compare a gradient with finite differences."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sae_jax.ops.random import host_generator


def check_gradient[P](
    loss: Callable[[P], jax.Array], params: P, *, coordinates: int = 200, step: float = 1e-5
) -> float:
    """Compare the gradient that JAX computes with central finite differences.

    The check runs in float64, whatever JAX's own setting is.

    Args:
        loss: A function from `params` to a scalar.
        params: The pytree of arrays at which to check.
        coordinates: The most parameters to check. They are chosen at random.
        step: The distance of each difference from `params`.

    Returns:
        The relative error `|numeric - analytic| / |numeric + analytic|`. A correct gradient
        gives about 1e-9, and more than 1e-6 points to a fault.

    Examples:
        >>> check_gradient(lambda w: jnp.sum(jnp.sin(w)), jnp.ones(3)) < 1e-8
        True
    """
    with jax.enable_x64(True):
        point, unravel = ravel_pytree(jax.tree.map(lambda p: jnp.asarray(p, jnp.float64), params))
        chosen = host_generator(0).permutation(point.size)[:coordinates]

        def slope(index: jax.Array) -> jax.Array:
            above, below = (loss(unravel(point.at[index].add(s))) for s in (step, -step))
            return (above - below) / (2 * step)

        numeric = np.asarray(jax.lax.map(slope, jnp.asarray(chosen)))
        analytic = np.asarray(jax.grad(lambda flat: loss(unravel(flat)))(point))[chosen]
    scale = np.linalg.norm(numeric + analytic) or 1.0
    return float(np.linalg.norm(numeric - analytic) / scale)
