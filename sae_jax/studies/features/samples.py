"""The stages that draw the patches which a layer learns from: of images, or of the maps below."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import host_stage
from sae_jax.models.autoencoder import Params
from sae_jax.models.convolution import ConvolutionConfig, Filters, map_padding
from sae_jax.models.extraction import Extraction, Extractor, to_pixels
from sae_jax.models.learning import CodeMetrics
from sae_jax.models.patch_codes import Whitening
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.batches import Report, batches
from sae_jax.ops.compiler import compile_program
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling
from sae_jax.ops.whitening import principal_axes, whitening_matrix
from sae_jax.optimize.process import History
from sae_jax.settings import Config, not_none
from sae_jax.studies.holdout import TrainingData

_SHOWN_PATCHES = 100
_SHOWN_VALUES = 2**23
"""Of the crops among which a later layer's units show what they respond to."""
CHANNEL_PLACES, _IMAGES_AT_ONCE = 30_000, 16
PATCHES_PER_IMAGE = 32
"""Neighbouring patches of a map overlap, so more of them from one image would add little."""
_LENGTHENING = 2
"""A later patch spreads its length over more directions, so each filter gets less of it."""
_LEAST_SHARE = 1e-4
"""Of the mean variance. A direction with less is rounding, and is not magnified further."""


class Preparing(Config):
    grayscale: bool
    normalise: str
    whiten: str
    whiten_epsilon: float | None


class Sampling(Config):
    seed: int
    patch_images: int | None
    patches: int
    patch_size: int
    preparing: Preparing


class MapSampling(Config):
    seed: int
    patch_images: int | None
    patches: int
    below: Extractor
    map_patch_size: int
    map_channels: int
    map_directions: int
    map_whiten: float


class Sample(NamedTuple):
    patches: jax.Array
    """Normalised and whitened."""
    deviation: jax.Array
    whitening: Whitening
    shown: jax.Array
    """The pixels under the first patches."""
    channels: Whitening | None = None

    def filters(self, params: Params) -> Filters:
        return Filters(self.deviation, self.whitening, params, self.channels)


class Learnt(NamedTuple):
    filters: Filters
    measures: CodeMetrics
    shown: jax.Array
    """Some patches or, for a later layer, the crops that excite each of its first units most."""
    length: jax.Array
    """The root mean square of the patches' lengths."""
    history: History
    status: jax.Array


@compile_program
def _prepare(c: Preparing, scaling: Scaling, raw: jax.Array) -> Sample:
    pixels = to_pixels(raw, scaling, c.grayscale)
    patches = pixels.reshape(len(raw), -1)
    deviation = jnp.sqrt(jnp.mean(patch_ops.centre(patches) ** 2))
    patches = patch_ops.normalise(patches, c.normalise, deviation)
    whitening = Whitening(jnp.zeros_like(patches[0]), jnp.eye(patches.shape[1]))
    if c.whiten_epsilon is not None:
        matrix = whitening_matrix(patches, c.whiten, c.whiten_epsilon)
        whitening = Whitening(patches.mean(axis=0), matrix)
        patches = whitening(patches)
    return Sample(patches, deviation, whitening, pixels[:_SHOWN_PATCHES])


@host_stage
def sample_patches(c: Sampling, _: Report, part: TrainingData, scaling: Scaling) -> Sample:
    raw = patch_ops.sample_patches(part.train.x[: c.patch_images], c.patch_size, c.patches, c.seed)
    return _prepare(c.preparing, scaling, jnp.asarray(raw))


class _Reducing(Config):
    count: int
    power: float


@compile_program
def _principal(c: _Reducing, rows: jax.Array) -> Whitening:
    variances, axes = principal_axes(rows, c.count)
    floor = _LEAST_SHARE * variances.mean() + 1e-30
    return Whitening(rows.mean(axis=0), axes * jnp.maximum(variances, floor) ** -c.power)


@compile_program
def _at_length(whitening: Whitening, rows: jax.Array, length: jax.Array) -> tuple[jax.Array, ...]:
    white = whitening(rows)
    gain = length * jax.lax.rsqrt(jnp.sum(white**2) / len(white) + 1e-30)
    return gain * white, gain * whitening.matrix


def _field(layers: tuple[ConvolutionConfig, ...], size: int, shape: tuple[int, ...]) -> int:
    """The side, in pixels, of what a patch of `size` cells sees of the maps above `layers`."""
    first, spacings = layers[0], [shape[0] / not_none(c.maps)[0] for c in layers]
    sizes = [*(c.patch_size for c in layers[1:]), size]
    reach = sum((n - 1) * spacing for n, spacing in zip(sizes, spacings, strict=True))
    return min(*shape[:2], round(first.patch_size + reach + spacings[-1] / 2))


@host_stage
def sample_maps(
    c: MapSampling, report: Report, part: TrainingData, scaling: Scaling, *below: Learnt
) -> Sample:
    """Patches of the maps on their principal channels, partly whitened.

    Their length follows that of the first layer's, so that a learner's settings suit every layer.
    """
    extraction = Extraction(c.below, scaling, [learnt.filters for learnt in below])
    grid, side = not_none(c.below.layers[-1].maps), c.map_patch_size
    images = part.train.x[: c.patch_images][: -(-c.patches // PATCHES_PER_IMAGE)]
    blocks = batches(Extraction.maps, extraction, images, size=_IMAGES_AT_ONCE)
    count = -(-min(c.patches, CHANNEL_PLACES) // (_IMAGES_AT_ONCE * math.prod(grid)))
    first = np.concatenate([*itertools.islice(blocks, count)])
    reducing = _Reducing(count=c.map_channels, power=0)
    channels = _principal(reducing, jnp.asarray(first.reshape(-1, first.shape[3])))
    mean, axes, reduced = np.asarray(channels.mean), np.asarray(channels.matrix), []
    for block in itertools.chain([first], blocks):
        reduced.append(np.tensordot(np.asarray(block) - mean, axes, 1))
        report(len(reduced) * _IMAGES_AT_ONCE / (len(images) + _IMAGES_AT_ONCE))
    maps = np.concatenate(reduced)

    order = np.resize(host_generator(c.seed).permutation(maps[..., 0].size), c.patches)
    places = np.column_stack(np.unravel_index(order, maps.shape[:3]))
    rows = patch_ops.patches_at(np.pad(maps, map_padding(side)), side, places)
    rows = jax.device_put(rows.reshape(len(rows), -1))
    whitening = _principal(_Reducing(count=c.map_directions, power=c.map_whiten), rows)
    patches, matrix = _at_length(whitening, rows, _LENGTHENING * below[0].length)

    shape, field = images.shape[1:], _field(c.below.layers, side, images.shape[1:])
    places = places[: min(maps[..., 0].size, _SHOWN_VALUES // (field**2 * shape[2]))]
    centres = (places[:, 1:] + 0.5) / grid * shape[:2]
    corners = np.clip(np.round(centres - field / 2).astype(int), 0, np.subtract(shape[:2], field))
    crops = patch_ops.patches_at(images, field, np.column_stack([places[:, 0], corners]))
    shown = to_pixels(jnp.asarray(crops), scaling, c.below.grayscale)
    return Sample(patches, jnp.ones(()), whitening._replace(matrix=matrix), shown, channels)
