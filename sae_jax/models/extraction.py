"""From images to features: each layer reads the maps of the one before, and all are pooled."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.kernels.batches import batches, in_batches
from sae_jax.kernels.compiler import on_cpu
from sae_jax.models.convolution import ConvolutionConfig, Filters, Shape, respond
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.pooling import PoolingConfig
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Config, not_none, traced

_CPU_CALL = 2**25, 2**22
"""The most activations and features in one call: a fraction of a second's work, in 16 MB."""
_ACCELERATOR_CALL = 2**30, 2**27


class ExtractorConfig(Config):
    grayscale: bool
    flip: bool
    layers: tuple[ConvolutionConfig, ...] = traced()
    """Without any, the features are the pixels."""
    poolings: tuple[PoolingConfig, ...]

    def width(self, shape: Shape) -> int:
        """The number of features of an image of this shape."""
        pooled = (p.pool**2 * c.channels for c, p in zip(self.layers, self.poolings, strict=False))
        return sum(pooled) or shape[0] * shape[1] * (1 if self.grayscale else shape[2])

    def grids(self, shape: Shape) -> Iterator[tuple[int, int]]:
        """Each layer's positions."""
        for layer in self.layers:
            yield layer.grid(shape)
            shape = layer.maps or ()

    def activations(self, shape: Shape) -> list[int]:
        """Return how many activations each layer computes for one image."""
        grids = zip(self.layers, self.grids(shape), strict=True)
        return [(1 + self.flip) * c.hidden * math.prod(grid) for c, grid in grids]


class FeatureExtractor(NamedTuple):
    """A trained feature extractor: its layout, the scaling of pixels and each layer's filters."""

    extractor: ExtractorConfig
    scaling: Scaling
    filters: list[Filters]

    def encode(self, images: jax.Array) -> jax.Array:
        """The features; with `flip`, the mean of an image's and its mirror image's."""
        e, count = self.extractor, len(images)
        images = jnp.concatenate([images, images[:, :, ::-1]]) if e.flip else images
        features, last = self._run_layers(images)
        joined = jnp.concatenate(features, axis=1) if features else last
        return joined.reshape(1 + e.flip, count, e.width(images.shape[1:])).mean(axis=0)

    def maps(self, images: jax.Array) -> jax.Array:
        """Return the last layer's maps with all their channels, for training a further layer."""
        return self._run_layers(images)[1]

    def _run_layers(self, images: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        e, features = self.extractor, []
        # Inside the loops over tiles, XLA would convert a pixel again for each patch that holds it.
        inputs = to_pixels(images, self.scaling, e.grayscale)
        next_channels = [*(filters.channels for filters in self.filters[1:]), None]
        poolings = itertools.chain(e.poolings, itertools.repeat(None))
        layers = zip(e.layers, self.filters, poolings, next_channels, strict=False)
        for layer, filters, pooling, channels in layers:
            pooled, maps = respond(layer, filters, inputs, pooling, channels)
            features += [] if pooled is None else [pooled]
            inputs = inputs if maps is None else maps
        return features, inputs

    def batch_size(self, shape: Shape) -> int:
        """How many images of this shape to give one call."""
        e, (activations, values) = self.extractor, _CPU_CALL if on_cpu() else _ACCELERATOR_CALL
        size = values // max(e.width(shape), math.prod(shape))
        size = max(1, min(size, 1024, activations // (sum(e.activations(shape)) or 1)))
        if len(e.layers) < 2:
            return size
        # Round to whole tiles of the last layer, since part of a tile costs as much as a whole one.
        maps = *not_none(e.layers[-2].maps), not_none(self.filters[-1].channels).width
        tile = e.layers[-1].tiling(maps)[0]
        return tile * max(4 if on_cpu() else 1, size // tile)

    def blocks(self, images: np.ndarray) -> Iterator[jax.Array | np.ndarray]:
        """The features of one batch after another, on the device that computed them."""
        if len(images):
            size = self.batch_size(images.shape[1:])
            yield from batches(FeatureExtractor.encode, self, images, size=size)

    def extract(self, images: np.ndarray) -> np.ndarray:
        """`encode` for any number of images, which stay on the host in their own type."""
        return in_batches(
            FeatureExtractor.encode, self, images, size=self.batch_size(images.shape[1:])
        )


def to_pixels(images: jax.Array, scaling: Scaling, grayscale: bool) -> jax.Array:
    pixels = scaling.traced(images)
    return patch_ops.to_gray(pixels) if grayscale else pixels
