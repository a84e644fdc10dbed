"""Convolve and pool: apply learnt filters at every position of every image, a tile at a time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.models.autoencoder import Params
from sae_jax.models.networks import Layer
from sae_jax.models.patch_codes import PatchCode, Whitening
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.compiler import on_cpu
from sae_jax.ops.pooling import pool, pool_smoothly, regions
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Config

_CPU_TILE_VALUES = 2**18
"""Activations computed at once on a CPU: 1 MB, which one core's cache holds."""
_ACCELERATOR_TILE_VALUES = 2**28
_TILES_PER_CALL = 128


class Filters(NamedTuple):
    """What was learnt from the patches."""

    deviation: jax.Array
    whitening: Whitening
    params: Params


class Convolution(Config):
    hidden: int
    patch_size: int
    stride: int
    normalise: str
    code: PatchCode
    pool: int
    pool_overlap: float
    pool_by: str
    pool_power: float
    precision: str

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The patch positions in an image of this (height, width, ...)."""
        rows, columns = (patch_ops.positions(n, self.patch_size, self.stride) for n in shape[:2])
        return rows, columns

    def pooled(self, activations: jax.Array) -> jax.Array:
        if self.pool_by == "gaussian":
            return pool_smoothly(activations, self.pool, self.pool_overlap)
        rows, columns = (regions(n, self.pool, self.pool_overlap) for n in activations.shape[1:3])
        return pool(activations, rows, columns, self.pool_by)


class Extractor(Config):
    grayscale: bool
    flip: bool
    convolution: Convolution | None
    """Without one, the features are the pixels."""

    def width(self, shape: tuple[int, ...]) -> int:
        """The number of features of an image of this shape."""
        if (c := self.convolution) is None:
            return shape[0] * shape[1] * (1 if self.grayscale else shape[2])
        return c.pool**2 * c.code.signs * c.hidden


class Extraction(NamedTuple):
    """All that takes images to features."""

    extractor: Extractor
    scaling: Scaling
    filters: Filters | None

    def encode(self, images: jax.Array) -> jax.Array:
        """The features; with `flip`, the mean of an image's and its mirror image's."""
        e, count = self.extractor, len(images)
        images = jnp.concatenate([images, images[:, :, ::-1]]) if e.flip else images
        # Outside the loop, or XLA would convert each pixel again for every patch that holds it.
        features = to_pixels(images, self.scaling, e.grayscale)
        if e.convolution is not None and self.filters is not None:
            features = _convolve_and_pool(e.convolution, self.filters, features)
        return features.reshape(1 + e.flip, count, e.width(images.shape[1:])).mean(axis=0)

    def extract(self, images: np.ndarray, report: Report = lambda _: None) -> np.ndarray:
        """The same for any number of images, which stay on the host in their own type."""
        shape, c = images.shape[1:], self.extractor.convolution
        if c is None:
            size = max(1, 2**21 // math.prod(shape))
        else:
            tile, width = _tiling(c, (*shape[:2], 1 if self.extractor.grayscale else shape[2]))
            size = tile * (max(1, _TILES_PER_CALL * width // c.hidden) if on_cpu() else 1)
        return in_batches(Extraction.encode, self, images, size=size, report=report)


def to_pixels(images: jax.Array, scaling: Scaling, grayscale: bool) -> jax.Array:
    pixels = scaling.traced(images)
    return patch_ops.to_gray(pixels) if grayscale else pixels


def _tiling(c: Convolution, shape: tuple[int, ...]) -> tuple[int, int]:
    """How many images, and how many filters, to compute at once."""
    most = _CPU_TILE_VALUES if on_cpu() else _ACCELERATOR_TILE_VALUES
    places, inputs = math.prod(c.grid(shape)), c.patch_size**2 * shape[2]
    groups = -(-c.hidden // max(64, most // places)) if c.code.unitwise else 1
    width = c.hidden if groups == 1 else 16 * -(-c.hidden // (16 * groups))
    return min(1024, max(1, most // (places * max(width, inputs)))), width


def _in_groups(layer: Layer, width: int) -> Layer:
    """Each array with a leading axis of groups of `width` units; a shared value is repeated."""
    hidden = len(layer["bias"])
    count = -(-hidden // width)

    def split(array: jax.Array) -> jax.Array:
        if array.shape[-1:] != (hidden,):
            return jnp.broadcast_to(array, (count, *array.shape))
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -hidden % width)], "edge")
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, width), -2, 0)

    return jax.tree.map(split, layer)


def _convolve_and_pool(c: Convolution, filters: Filters, pixels: jax.Array) -> jax.Array:
    """(n, height, width, channels) to (n, regions * signs * filters)."""
    tile, width = _tiling(c, pixels.shape[1:])
    tile, reduced = max(1, min(tile, len(pixels))), c.precision == "bfloat16"
    dtype = jnp.bfloat16 if reduced else pixels.dtype
    folded = _in_groups(c.code.folded(filters.params, filters.whitening), width)
    groups = (
        folded["kernel"].astype(dtype),
        folded["bias"],
        _in_groups(filters.params["encoder"], width),
    )

    def pool_tile(pixels: jax.Array) -> jax.Array:
        patches = patch_ops.all_patches(pixels, c.patch_size, c.stride)
        patches = patch_ops.normalise(patches, c.normalise, filters.deviation)
        rounded = patches.astype(dtype)

        def pool_group(group: tuple[jax.Array, jax.Array, Layer]) -> jax.Array:
            kernel, bias, units = group
            precision = None if reduced else "highest"
            products = jnp.dot(
                rounded, kernel, precision=precision, preferred_element_type=pixels.dtype
            )
            maps = c.code.maps(filters.params, filters.whitening, patches, units, products + bias)
            return jnp.stack([c.pooled(m) for m in maps], axis=-2)

        pooled = jnp.moveaxis(jax.lax.map(pool_group, groups), 0, -2)
        return pooled.reshape(*pooled.shape[:-2], -1)[..., : c.hidden].reshape(tile, -1)

    padded = jnp.pad(pixels, [(0, -len(pixels) % tile)] + [(0, 0)] * 3)
    pooled = jax.lax.map(pool_tile, padded.reshape(-1, tile, *pixels.shape[1:]))
    pooled = pooled.reshape(len(padded), pooled.shape[-1])[: len(pixels)]
    if c.pool_power == 1:
        return pooled
    # A root has no slope at 0, so a silent region stays out of it.
    return jnp.sign(pooled) * jnp.where(pooled == 0, 1, jnp.abs(pooled)) ** c.pool_power
