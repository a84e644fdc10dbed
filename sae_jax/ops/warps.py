"""Small random distortions of images."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.kernels.images import bilinear_samples

_KNOTS = 4
_AFFINE, _ELASTIC = 0.1, 0.06
"""At strength 1, the deviations of the affine map's entries and of the bend, in half image sides.
"""


def warp(key: jax.Array, images: jax.Array, strength: ArrayLike) -> jax.Array:
    """Rotate, shear, scale and smoothly bend images (n, height, width, channels)."""
    count, height, width, _ = images.shape
    affine_key, bend_key = jax.random.split(key)
    half = jnp.array([height - 1, width - 1])[:, None, None] / 2
    grid = jnp.indices((height, width)) - half
    affine = _AFFINE * jax.random.normal(affine_key, (count, 2, 2, 1, 1))
    knots = _ELASTIC * jax.random.normal(bend_key, (count, 2, _KNOTS, _KNOTS))
    bend = half * jax.image.resize(knots, (count, 2, height, width), "cubic")
    sources = (
        grid + half + strength * (affine[:, :, 0] * grid[0] + affine[:, :, 1] * grid[1] + bend)
    )

    return bilinear_samples(images, jnp.clip(sources, 0, 2 * half))
