"""Cut images into patches, and normalise each patch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sae_jax.ops.random import host_generator

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_VARIANCE_FLOOR = 10 / 255**2  # Coates, Ng and Lee add 10 on the 0-255 scale
_KEEP_MEAN_FLOOR = 100 / 255**2
_MEAN_GAIN = 4  # brings the brightness of photographs to about unit deviation
_FLAT = 1e-4  # a deviation far below one gray level is rounding, not contrast


def to_gray(pixels: jax.Array) -> jax.Array:
    """(..., channels) to (..., 1): luma for RGB, the mean for any other number of channels."""
    channels = pixels.shape[-1]
    weights = _LUMA if channels == 3 else np.full(channels, 1 / channels, np.float32)
    return sum(
        (pixels[..., [c]] * weights[c] for c in range(1, channels)), pixels[..., :1] * weights[0]
    )


def positions(length: int, size: int, stride: int) -> int:
    """How many patches fit along one side."""
    return (length - size) // stride + 1


def patches_at(images: np.ndarray, size: int, corners: np.ndarray) -> np.ndarray:
    """Cut a patch at each (image, top row, left column), as (count, size, size, channels)."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), axis=(1, 2))
    return np.moveaxis(windows, 3, -1)[tuple(corners.T)]


def sample_patches(images: np.ndarray, size: int, count: int, seed: int) -> np.ndarray:
    """Draw `count` patches, from every position with equal chance."""
    sizes = len(images), *(positions(n, size, 1) for n in images.shape[1:3])
    return patches_at(images, size, host_generator(seed).integers(sizes, size=(count, 3)))


def all_patches(image: jax.Array, size: int, stride: int) -> jax.Array:
    """(..., height, width, channels) to (..., rows, columns, size * size * channels)."""
    for axis in (image.ndim - 2, image.ndim - 3):
        span = (positions(image.shape[axis], size, stride) - 1) * stride + 1
        shifts = [jax.lax.slice_in_dim(image, i, i + span, stride, axis) for i in range(size)]
        image = jnp.concatenate(shifts, axis=-1)
    return image


def centre(patches: jax.Array) -> jax.Array:
    return patches - patches.mean(axis=-1, keepdims=True)


def normalise(patches: jax.Array, kind: str, deviation: ArrayLike) -> jax.Array:
    """Remove each patch's mean, then set its contrast.

    `clip` cuts at three times `deviation` and maps that range onto [-0.4, 0.4], which is the
    classic [0.1, 0.9] less a constant that the biases absorb. `clip_each` does so with the patch's
    own deviation, `standardise` divides by it, and `centre` stops at the mean. `keep_mean`
    standardises faint patches less, and then adds the brightness back.
    """
    if kind == "none":
        return patches
    mean, patches = patches.mean(axis=-1, keepdims=True), centre(patches)
    if kind == "centre":
        return patches
    squares = jnp.sum(patches**2, axis=-1, keepdims=True)
    variance = squares / max(patches.shape[-1] - 1, 1)
    if kind == "standardise":
        return patches * jax.lax.rsqrt(variance + _VARIANCE_FLOOR)
    if kind == "keep_mean":
        return patches * jax.lax.rsqrt(variance + _KEEP_MEAN_FLOOR) + _MEAN_GAIN * (mean - 0.5)
    limit = 3 * jnp.maximum(jnp.sqrt(variance) if kind == "clip_each" else deviation, _FLAT)
    return jnp.clip(patches * (0.4 / limit), -0.4, 0.4)
