"""One layer of filters, applied at every position of its input and pooled, a tile at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.kernels.compiler import exact_dot, on_cpu
from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import unit_columns
from sae_jax.models.learner import Learner, is_affine, is_unitwise
from sae_jax.models.networks import Layer
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.pooling import PoolingConfig, gaussian_downsample, signed_power
from sae_jax.settings import ComponentConfig, Config, Scalar


def soft_threshold(responses: jax.Array, threshold: Scalar) -> list[jax.Array]:
    """max(0, z - threshold) and max(0, -z - threshold), of the responses of unit-length filters.

    See Coates and Ng, "The importance of encoding versus training with sparse coding and vector
    quantization" (2011).
    """
    return [jax.nn.relu(responses - threshold), jax.nn.relu(-responses - threshold)]


def triangle(distances: jax.Array) -> jax.Array:
    """max(0, mean_k d_k - d_j), of a patch's distances to the filters.

    See Coates, Ng and Lee, "An analysis of single-layer networks in unsupervised feature learning"
    (2011).
    """
    return jax.nn.relu(distances.mean(axis=-1, keepdims=True) - distances)


def signs_of(encoder: str) -> int:
    """How many activations each filter gives."""
    return 2 if encoder == "soft_threshold" else 1


class Whitening(NamedTuple):
    mean: jax.Array
    matrix: jax.Array

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def __call__(
        self, patches: jax.Array, product: Callable[[jax.Array, jax.Array], jax.Array] = exact_dot
    ) -> jax.Array:
        return product(patches - self.mean, self.matrix)

    def folded_into(self, layer: Layer) -> Layer:
        """Return one layer that whitens and then applies `layer`."""
        kernel = exact_dot(self.matrix, layer["kernel"])
        return {"kernel": kernel, "bias": layer["bias"] - exact_dot(self.mean, kernel)}


class PatchEncoderConfig(Config):
    """How a patch is encoded: by the learner's `own` code, `soft_threshold` or `triangle`."""

    encoder: str
    learner: ComponentConfig[Learner] | None
    threshold: float | None

    @property
    def unitwise(self) -> bool:
        return is_unitwise(self.learner.build()) if self.learner else self.encoder != "triangle"

    def layer(self, params: Params, scale: Scalar) -> Layer:
        """Return the layer whose output `maps` needs. A soft threshold is in units of `scale`."""
        kernel, bias = params["encoder"]["kernel"], params["encoder"]["bias"]
        if self.encoder == "soft_threshold":
            kernel, bias = unit_columns(kernel) / scale, jnp.zeros_like(bias)
        elif self.encoder == "triangle":
            kernel, bias = -2 * kernel, jnp.sum(kernel**2, axis=0)
        return {"kernel": kernel, "bias": bias}

    def maps(
        self, params: Params, whitened: jax.Array, units: Layer, preactivation: jax.Array
    ) -> list[jax.Array]:
        """Return the activations, one array for each sign. `units` is these filters' `encoder`."""
        if self.threshold is not None:
            return soft_threshold(preactivation, self.threshold)
        if self.learner is None:
            squares = preactivation + jnp.sum(whitened**2, axis=-1, keepdims=True)
            return [triangle(jnp.sqrt(jnp.maximum(squares, 0)))]
        learner = self.learner.build()
        if is_affine(learner):
            codes = learner.activate(units, preactivation.reshape(-1, preactivation.shape[-1]))
        else:
            codes = learner.encode(params, whitened.reshape(-1, whitened.shape[-1]))
        return [codes.reshape(preactivation.shape)]


_CPU_TILE_VALUES = 2**18
"""Activations computed at once on a CPU: 1 MB, which one core's cache holds."""
_CPU_TILE_ROWS = 512
"""With fewer patches in a product, rearranging the filters for it would cost more than the sums."""
_ACCELERATOR_TILE_VALUES = 2**28

Shape = tuple[int, ...]


class Filters(NamedTuple):
    """What was learnt from one layer's patches."""

    deviation: jax.Array
    """The deviation of the patches or, after the first layer, of unit-length filters' responses."""
    whitening: Whitening
    params: Params
    channels: Whitening | None = None
    """After the first layer, the PCA that reduces the channels of the incoming maps."""


class ConvolutionConfig(Config):
    hidden: int
    patch_size: int
    stride: int
    normalise: str
    code: PatchEncoderConfig
    precision: str
    on_maps: bool
    """Whether its input is another layer's maps. Those are padded so that they keep their size."""
    maps: tuple[int, int] | None
    """The rows and columns of the maps that it gives the next layer."""

    @property
    def channels(self) -> int:
        return signs_of(self.code.encoder) * self.hidden

    def grid(self, shape: Shape) -> tuple[int, int]:
        """The patch positions in an input of this (height, width, ...)."""
        size = 1 if self.on_maps else self.patch_size
        rows, columns = (patch_ops.positions(n, size, self.stride) for n in shape[:2])
        return rows, columns

    def tiling(self, shape: Shape) -> tuple[int, int]:
        """How many inputs of this shape, and how many filters, to compute at once."""
        most = _CPU_TILE_VALUES if on_cpu() else _ACCELERATOR_TILE_VALUES
        places, inputs = math.prod(self.grid(shape)), self.patch_size**2 * shape[2]
        fewest = -(-_CPU_TILE_ROWS // places) if self.on_maps else 1
        groups = -(-self.hidden // max(64, most // (fewest * places))) if self.code.unitwise else 1
        width = self.hidden if groups == 1 else 16 * -(-self.hidden // (16 * groups))
        return min(1024, max(fewest, most // (places * max(width, inputs)))), width


def map_padding(patch_size: int) -> list[tuple[int, int]]:
    """Return the padding with which a batch of maps has one patch for each position."""
    return [(0, 0), *[((patch_size - 1) // 2, patch_size // 2)] * 2, (0, 0)]


class LayerOutput(NamedTuple):
    features: jax.Array | None
    """(n, regions * signs * filters)"""
    maps: jax.Array | None
    """(n, rows, columns, channels)"""


def _in_groups(layer: Layer, width: int) -> Layer:
    """Split the units into groups of `width`, on a new first axis. Shared values are repeated."""
    hidden = len(layer["bias"])
    count = -(-hidden // width)

    def split(array: jax.Array) -> jax.Array:
        if array.shape[-1:] != (hidden,):
            return jnp.broadcast_to(array, (count, *array.shape))
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -hidden % width)], "edge")
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, width), -2, 0)

    return jax.tree.map(split, layer)


def respond(
    c: ConvolutionConfig,
    filters: Filters,
    inputs: jax.Array,
    pooling: PoolingConfig | None,
    channels: Whitening | None = None,
) -> LayerOutput:
    """Compute a layer's features, if it has `pooling`, and its maps, if another layer follows.

    The maps are square roots of local Gaussian means of the activations, projected on the next
    layer's `channels` once those are known. A layer with maps pools these means, which are far
    fewer than its activations.
    """
    tile, width = c.tiling(inputs.shape[1:])
    tile, reduced = max(1, min(tile, len(inputs))), c.precision == "bfloat16"
    dtype, precision = (jnp.bfloat16, None) if reduced else (inputs.dtype, "highest")

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(dtype), b.astype(dtype)
        return jnp.dot(a, b, precision=precision, preferred_element_type=inputs.dtype)

    # The first layer folds its whitening into the filters. A later layer's whitening also reduces
    # the dimension, so there it is cheaper to apply it first.
    layer = c.code.layer(filters.params, filters.deviation if c.on_maps else 1.0)
    layer = layer if c.on_maps else filters.whitening.folded_into(layer)
    folded, units = _in_groups(layer, width), _in_groups(filters.params["encoder"], width)
    groups = folded["kernel"].astype(dtype), folded["bias"], units

    def joined(grouped: jax.Array) -> jax.Array:
        """(groups, ..., signs, width) to (..., channels)."""
        whole = jnp.moveaxis(grouped, 0, -2)
        whole = whole.reshape(*whole.shape[:-2], -1)[..., : c.hidden]
        return whole.reshape(*whole.shape[:-2], c.channels)

    def respond_to_tile(inputs: jax.Array) -> LayerOutput:
        inputs = jnp.pad(inputs, map_padding(c.patch_size)) if c.on_maps else inputs
        patches = patch_ops.all_patches(inputs, c.patch_size, c.stride)
        patches = patch_ops.normalise(patches, c.normalise, filters.deviation)
        rows = filters.whitening(patches, product) if c.on_maps else patches
        rounded = rows.astype(dtype)

        def respond_to_group(group: tuple[jax.Array, jax.Array, Layer]) -> jax.Array:
            kernel, bias, units = group
            white = rows if c.on_maps else filters.whitening(patches)
            signs = c.code.maps(filters.params, white, units, product(rounded, kernel) + bias)
            if c.maps is not None:
                return jnp.stack([gaussian_downsample(sign, *c.maps) for sign in signs], axis=-2)
            assert pooling is not None, "the last layer must be pooled"
            return jnp.stack([pooling.regions(sign) for sign in signs], axis=-2)

        pooled, maps = joined(jax.lax.map(respond_to_group, groups)), None
        if c.maps is not None:
            maps = signed_power(pooled, 0.5)
            maps = maps if channels is None else channels(maps, product)
            if pooling is None:
                return LayerOutput(None, maps)
            pooled = pooling.regions(pooled)
        assert pooling is not None
        return LayerOutput(signed_power(pooled, pooling.pool_power).reshape(tile, -1), maps)

    padded = jnp.pad(inputs, [(0, -len(inputs) % tile)] + [(0, 0)] * 3)
    tiles = jax.lax.map(respond_to_tile, padded.reshape(-1, tile, *inputs.shape[1:]))
    return jax.tree.map(lambda x: x.reshape(len(padded), *x.shape[2:])[: len(inputs)], tiles)
