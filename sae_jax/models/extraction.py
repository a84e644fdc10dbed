"""Convolve and pool: apply learnt filters at every position of every image."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.models import learners
from sae_jax.models.dictionary import unit_columns
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.compiler import compile_program, cores, exact_dot, in_x64, on_cpu
from sae_jax.ops.pooling import pool, pool_smoothly, regions

_CPU_TILE_VALUES = 2**18
"""Activations computed at once on a CPU: 1 MB, which one core's cache holds."""
_ACCELERATOR_TILE_VALUES = 2**28
_TILES_PER_CALL = 128


class Extractor(NamedTuple):
    """The settings that shape extraction. Its `weights` are a dict of arrays:

    `offset` and `scale` of the pixels; the `deviation`, `mean` and `whitening` of the patches;
    and the filters' `kernel` and `bias`.
    """

    learner: str
    grayscale: bool
    patch_size: int
    stride: int
    normalise: str
    encoder: str
    threshold: float
    active: int
    pool: int
    pool_overlap: float
    pool_by: str
    pool_power: float
    flip: bool
    precision: str

    @classmethod
    def of(cls, settings: Any, **replaced: Any) -> "Extractor":
        return cls(*(replaced.get(name, getattr(settings, name)) for name in cls._fields))

    @property
    def signs(self) -> int:
        return 2 if self.encoder == "soft_threshold" else 1

    @property
    def competitive(self) -> bool:
        own = self.encoder == "own" and learners.get(self.learner).competitive
        return own or self.encoder == "triangle"

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The patch positions in an image of this (height, width, ...)."""
        rows, columns = (patch_ops.positions(n, self.patch_size, self.stride) for n in shape[:2])
        return rows, columns


def to_pixels(images: Any, scaling: dict[str, Any], grayscale: bool) -> jax.Array:
    pixels = (jnp.asarray(images, float) - scaling["offset"]) / scaling["scale"]
    return patch_ops.to_gray(pixels) if grayscale else pixels


def _fold_whitening(e: Extractor, weights: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """The kernel and bias that take normalised patches straight to what the encoder needs."""
    kernel, bias = weights["kernel"], weights["bias"]
    if e.encoder == "soft_threshold":
        kernel, bias = unit_columns(kernel), jnp.zeros_like(bias)
    elif e.encoder == "triangle":
        kernel, bias = -2 * kernel, jnp.sum(kernel**2, axis=0)
    kernel = exact_dot(weights["whitening"], kernel)
    return kernel, bias - exact_dot(weights["mean"], kernel)


def _encoders(
    e: Extractor, weights: dict[str, Any], patches: jax.Array, products: jax.Array, bias: jax.Array
) -> list[jax.Array]:
    """The activation maps: one, or one for each sign."""
    drive = products + bias
    if e.encoder == "soft_threshold":
        return [jax.nn.relu(drive - e.threshold), jax.nn.relu(-drive - e.threshold)]
    if e.encoder == "own":
        return [learners.get(e.learner).activate(SimpleNamespace(active=e.active), drive)]
    lengths = jnp.sum(exact_dot(patches - weights["mean"], weights["whitening"]) ** 2, axis=-1)
    distances = jnp.sqrt(jnp.maximum(drive + lengths[..., None], 0))
    return [jax.nn.relu(distances.mean(axis=-1, keepdims=True) - distances)]


def _tiling(e: Extractor, shape: tuple[int, ...], filters: int) -> tuple[int, int]:
    """How many images, and how many filters, to compute at once."""
    most = _CPU_TILE_VALUES if on_cpu() else _ACCELERATOR_TILE_VALUES
    places, inputs = int(np.prod(e.grid(shape))), e.patch_size**2 * shape[2]
    groups = 1 if e.competitive else -(-filters // max(64, most // places))
    width = filters if groups == 1 else 16 * -(-filters // (16 * groups))
    return min(1024, max(1, most // (places * max(width, inputs)))), width


def _convolve_and_pool(e: Extractor, weights: dict[str, Any], images: jax.Array) -> jax.Array:
    """(n, height, width, channels) to (n, regions * signs * filters); n is a multiple of a tile."""
    kernel, bias = _fold_whitening(e, weights)
    filters = len(bias)
    tile, width = _tiling(e, images.shape[1:], filters)
    rows, columns = (regions(n, e.pool, e.pool_overlap) for n in e.grid(images.shape[1:]))
    dtype = jnp.bfloat16 if e.precision == "bfloat16" else kernel.dtype
    padding = (0, -filters % width)
    kernels = jnp.pad(kernel, ((0, 0), padding)).reshape(len(kernel), -1, width).swapaxes(0, 1)
    groups = kernels.astype(dtype), jnp.pad(bias, padding).reshape(-1, width)

    def pool_map(activations: jax.Array) -> jax.Array:
        if e.pool_by == "gaussian":
            return pool_smoothly(activations, e.pool, e.pool_overlap)
        return pool(activations, rows, columns, e.pool_by)

    def pool_tile(pixels: jax.Array) -> jax.Array:
        patches = patch_ops.all_patches(pixels, e.patch_size, e.stride)
        patches = patch_ops.normalise(patches, e.normalise, weights["deviation"])
        rounded = patches.astype(dtype)

        def pool_group(group: tuple[jax.Array, jax.Array]) -> jax.Array:
            precision = None if e.precision == "bfloat16" else "highest"
            products = jnp.dot(
                rounded, group[0], precision=precision, preferred_element_type=kernel.dtype
            )
            maps = _encoders(e, weights, patches, products, group[1])
            return jnp.stack([pool_map(m) for m in maps], axis=-2)

        pooled = jnp.moveaxis(jax.lax.map(pool_group, groups), 0, -2)
        return pooled.reshape(*pooled.shape[:-2], -1)[..., :filters].reshape(tile, -1)

    # Outside the loop, or XLA would convert each pixel again for every patch that holds it.
    pixels = to_pixels(images, weights, e.grayscale)
    pooled = jax.lax.map(pool_tile, pixels.reshape(-1, tile, *pixels.shape[1:]))
    if e.pool_power != 1:
        pooled = jnp.sign(pooled) * jnp.abs(pooled) ** e.pool_power
    return pooled.reshape(len(images), -1)


@functools.partial(compile_program, static_argnums=0)
def extract_block(e: Extractor, weights: dict[str, Any], images: jax.Array) -> jax.Array:
    """The features of a block; with `flip`, the mean of an image's and its mirror image's."""
    if e.flip:
        images = jnp.concatenate([images, images[:, :, ::-1]])
    if e.learner == "pixels":
        features = to_pixels(images, weights, e.grayscale).reshape(len(images), -1)
    else:
        features = _convolve_and_pool(e, weights, images)
    return features.reshape(2, -1, features.shape[1]).mean(axis=0) if e.flip else features


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array on a 64-byte boundary, which XLA's CPU backend can use without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def feature_count(e: Extractor, shape: tuple[int, ...], filters: int) -> int:
    if e.learner == "pixels":
        return shape[0] * shape[1] * (1 if e.grayscale else shape[2])
    return e.pool**2 * e.signs * filters


def extract(
    e: Extractor,
    weights: dict[str, Any],
    images: np.ndarray,
    report: Callable[[float], None] = lambda _: None,
) -> np.ndarray:
    """The features of any number of images, which stay on the host in their own type.

    Blocks go to every device in turn or, on a CPU, to a thread for each core: a tile is too small
    for XLA to share among cores. Blocks have one size, so a result never depends on its company.
    """
    shape, filters = images.shape[1:], len(weights.get("bias", ()))
    out = aligned_empty((len(images), feature_count(e, shape, filters)), jnp.result_type(float))
    if e.learner == "pixels":
        size = max(1, 2**21 // int(np.prod(shape)))
    else:
        tile, width = _tiling(e, shape, filters)
        tiles = max(1, _TILES_PER_CALL * width // filters) if on_cpu() else 1
        size = tile * tiles
    copies = [jax.device_put(weights, device) for device in jax.local_devices()]

    @jax.enable_x64(in_x64())
    def work(start: int, weights: dict[str, Any]) -> None:
        part = images[start : start + size]
        padded = np.concatenate([part, np.zeros((size - len(part), *shape), part.dtype)])
        out[start : start + size] = np.asarray(extract_block(e, weights, padded))[: len(part)]

    starts = range(0, len(images), size)
    threads = ThreadPoolExecutor(cores() if on_cpu() else 2 * len(copies))
    try:
        for start, _ in zip(
            starts, threads.map(work, starts, itertools.cycle(copies)), strict=True
        ):
            report(start / len(images))
    finally:
        threads.shutdown(cancel_futures=True)
    return out
