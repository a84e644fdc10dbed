"""Small random distortions of images."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.ops.compiler import on_cpu

_KNOTS = 4
_AFFINE, _ELASTIC = 0.1, 0.06
"""At strength 1, the deviation of the affine map's entries and of the bending, in half-sides."""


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

    return _sample(images, jnp.clip(sources, 0, 2 * half))


def _sample(images: jax.Array, sources: jax.Array) -> jax.Array:
    """Bilinear samples of each image at its (2, height, width) coordinates."""
    count, _, width, channels = images.shape
    corner = jnp.floor(sources)
    index = (corner[:, 0] * (width + 1) + corner[:, 1]).astype(jnp.uint32)
    flat = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0))).reshape(count, -1, channels)

    def corners(pair: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        steps = 0, 1, width + 1, width + 2
        return [pair[0].at[pair[1] + step].get(mode="promise_in_bounds") for step in steps]

    # The loop keeps the CPU's scalar gather from fusing with, and repeating, all the work above.
    a, b, c, d = jax.lax.map(corners, (flat, index), batch_size=None if on_cpu() else count)
    down, right = jnp.moveaxis(sources - corner, 1, 0)[..., None]
    top, bottom = a + right * (b - a), c + right * (d - c)
    return top + down * (bottom - top)
