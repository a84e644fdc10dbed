"""Learning each layer's filters from patches of the images, or of the feature maps below."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import Cost, Task, device_stage, host_stage, kept
from sae_jax.kernels.batches import ProgressCallback, batches
from sae_jax.kernels.compiler import compile_program
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params
from sae_jax.models.convolution import (
    ConvolutionConfig,
    Filters,
    PatchEncoderConfig,
    Shape,
    Whitening,
    map_padding,
)
from sae_jax.models.dictionary import unit_columns
from sae_jax.models.extraction import ExtractorConfig, FeatureExtractor, to_pixels
from sae_jax.models.learner import Learner
from sae_jax.models.learners import learner_named
from sae_jax.models.learning import CodeMetrics, LearnerConfig
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.patches import positions
from sae_jax.ops.pooling import PoolingConfig
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling
from sae_jax.ops.whitening import principal_axes, whitening_matrix
from sae_jax.optimize.process import Fit, History, Process
from sae_jax.settings import ComponentConfig, Config, not_none
from sae_jax.studies.features.settings import FeaturesSettings, LayerSettings
from sae_jax.studies.holdout import TrainingData, ViewConfig, scale
from sae_jax.studies.learner_settings import learner_config

_SHOWN_PATCHES = 100
_SHOWN_VALUES = 2**23
"""The total size of the crops that are searched for those that excite a later layer's units."""
_CHANNEL_PCA_ROWS, _IMAGES_AT_ONCE = 30_000, 16
_PATCHES_PER_IMAGE = 32
"""Neighbouring patches of a map overlap, so more of them from one image would add little."""
_LATER_LENGTH_FACTOR = 2
"""A later patch spreads its length over more directions, so each filter gets less of it."""
_MIN_VARIANCE_SHARE = 1e-4
"""A direction with less of the mean variance is rounding error, and is magnified no further."""
_SHOWN_UNITS, _CROPS_PER_UNIT = 16, 12
_DEVIATION_ROWS = 2048


class PatchPreprocessingConfig(Config):
    grayscale: bool
    normalise: str
    whiten: str
    whiten_epsilon: float | None


class PatchSampleConfig(Config):
    seed: int
    patch_images: int | None
    patches: int
    patch_size: int
    preprocessing: PatchPreprocessingConfig


class MapSampleConfig(Config):
    seed: int
    patch_images: int | None
    patches: int
    below: ExtractorConfig
    map_patch_size: int
    map_channels: int
    map_directions: int
    map_whiten: float


class PatchSample(NamedTuple):
    patches: jax.Array
    """These are normalised and whitened."""
    deviation: jax.Array
    whitening: Whitening
    shown: jax.Array
    """The pixels under the first patches."""
    channels: Whitening | None = None
    """The PCA of the channels below, for a later layer."""


class LearntLayer(NamedTuple):
    filters: Filters
    measures: CodeMetrics
    shown: jax.Array
    """Some patches or, for a later layer, the crops that excite each of its first units most."""
    length: jax.Array
    """The root mean square of the patches' lengths."""
    history: History
    status: jax.Array


@compile_program
def _preprocess(c: PatchPreprocessingConfig, scaling: Scaling, raw: jax.Array) -> PatchSample:
    pixels = to_pixels(raw, scaling, c.grayscale)
    patches = pixels.reshape(len(raw), -1)
    deviation = jnp.sqrt(jnp.mean(patch_ops.centre(patches) ** 2))
    patches = patch_ops.normalise(patches, c.normalise, deviation)
    whitening = Whitening(jnp.zeros_like(patches[0]), jnp.eye(patches.shape[1]))
    if c.whiten_epsilon is not None:
        matrix = whitening_matrix(patches, c.whiten, c.whiten_epsilon)
        whitening = Whitening(patches.mean(axis=0), matrix)
        patches = whitening(patches)
    return PatchSample(patches, deviation, whitening, pixels[:_SHOWN_PATCHES])


@host_stage
def sample_patches(
    c: PatchSampleConfig, _: ProgressCallback, part: TrainingData, scaling: Scaling
) -> PatchSample:
    raw = patch_ops.sample_patches(part.train.x[: c.patch_images], c.patch_size, c.patches, c.seed)
    return _preprocess(c.preprocessing, scaling, jnp.asarray(raw))


class _PCAConfig(Config):
    count: int
    power: float


@compile_program
def _fit_pca(c: _PCAConfig, rows: jax.Array) -> Whitening:
    variances, axes = principal_axes(rows, c.count)
    floor = _MIN_VARIANCE_SHARE * variances.mean() + 1e-30
    return Whitening(rows.mean(axis=0), axes * jnp.maximum(variances, floor) ** -c.power)


@compile_program
def _whiten_to_length(
    whitening: Whitening, rows: jax.Array, length: jax.Array
) -> tuple[jax.Array, ...]:
    white = whitening(rows)
    gain = length * jax.lax.rsqrt(jnp.sum(white**2) / len(white) + 1e-30)
    return gain * white, gain * whitening.matrix


def _receptive_field(
    layers: tuple[ConvolutionConfig, ...], size: int, shape: tuple[int, ...]
) -> int:
    """Return the side, in pixels, that lies under `size` cells of the maps that `layers` give."""
    first, spacings = layers[0], [shape[0] / not_none(c.maps)[0] for c in layers]
    sizes = [*(c.patch_size for c in layers[1:]), size]
    reach = sum((n - 1) * spacing for n, spacing in zip(sizes, spacings, strict=True))
    return min(*shape[:2], round(first.patch_size + reach + spacings[-1] / 2))


@host_stage
def sample_maps(
    c: MapSampleConfig,
    report: ProgressCallback,
    part: TrainingData,
    scaling: Scaling,
    *below: LearntLayer,
) -> PatchSample:
    """PatchSample patches of the maps on their principal channels, and partly whiten them.

    Their length follows that of the first layer's, so that a learner's settings suit every layer.
    """
    extraction = FeatureExtractor(c.below, scaling, [learnt.filters for learnt in below])
    grid, side = not_none(c.below.layers[-1].maps), c.map_patch_size
    images = part.train.x[: c.patch_images][: -(-c.patches // _PATCHES_PER_IMAGE)]
    blocks = batches(FeatureExtractor.maps, extraction, images, size=_IMAGES_AT_ONCE)
    count = -(-min(c.patches, _CHANNEL_PCA_ROWS) // (_IMAGES_AT_ONCE * math.prod(grid)))
    first = np.concatenate([*itertools.islice(blocks, count)])
    reducing = _PCAConfig(count=c.map_channels, power=0)
    channels = _fit_pca(reducing, jnp.asarray(first.reshape(-1, first.shape[3])))
    mean, axes, reduced = np.asarray(channels.mean), np.asarray(channels.matrix), []
    for block in itertools.chain([first], blocks):
        reduced.append(np.tensordot(np.asarray(block) - mean, axes, 1))
        report(len(reduced) * _IMAGES_AT_ONCE / (len(images) + _IMAGES_AT_ONCE))
    maps = np.concatenate(reduced)

    order = np.resize(host_generator(c.seed).permutation(maps[..., 0].size), c.patches)
    places = np.column_stack(np.unravel_index(order, maps.shape[:3]))
    rows = patch_ops.patches_at(np.pad(maps, map_padding(side)), side, places)
    rows = jax.device_put(rows.reshape(len(rows), -1))
    whitening = _fit_pca(_PCAConfig(count=c.map_directions, power=c.map_whiten), rows)
    patches, matrix = _whiten_to_length(whitening, rows, _LATER_LENGTH_FACTOR * below[0].length)

    shape, field = images.shape[1:], _receptive_field(c.below.layers, side, images.shape[1:])
    places = places[: min(maps[..., 0].size, _SHOWN_VALUES // (field**2 * shape[2]))]
    centres = (places[:, 1:] + 0.5) / grid * shape[:2]
    corners = np.clip(np.round(centres - field / 2).astype(int), 0, np.subtract(shape[:2], field))
    crops = patch_ops.patches_at(images, field, np.column_stack([places[:, 0], corners]))
    shown = to_pixels(jnp.asarray(crops), scaling, c.below.grayscale)
    return PatchSample(patches, jnp.ones(()), whitening._replace(matrix=matrix), shown, channels)


@kept
@device_stage
def learn_filters(c: LearnerConfig, sample: PatchSample) -> Process[LearntLayer]:
    def describe(fit: Fit[Params]) -> LearntLayer:
        x, shown, deviation = sample.patches, sample.shown, sample.deviation
        if sample.channels is not None:
            kernel = unit_columns(fit.params["encoder"]["kernel"])
            deviation = jnp.sqrt(jnp.mean((x[:_DEVIATION_ROWS] @ kernel) ** 2) + 1e-30)
            responses = (x[: len(shown)] @ kernel[:, :_SHOWN_UNITS]).T
            shown = shown[jax.lax.top_k(responses, min(_CROPS_PER_UNIT, len(shown)))[1]]
        filters = Filters(deviation, sample.whitening, fit.params, sample.channels)
        length, measures = jnp.sqrt(jnp.sum(x**2) / len(x)), learning.code_metrics(c, fit.params, x)
        return LearntLayer(filters, measures, shown, length, fit.history, fit.status)

    return learning.learn(c, sample.patches).then(describe)


def learner_of(s: FeaturesSettings) -> ComponentConfig[Learner]:
    """Configure the learner of one of `s.layers`."""
    return learner_named(s.learner, s.scalars.hidden, s.values)


def layer_learner_config(s: FeaturesSettings) -> LearnerConfig:
    """Configure the training of one of `s.layers`."""
    return learner_config(s, learner_of(s), seed=s.seed)


def first_grid(s: FeaturesSettings, shape: Shape) -> tuple[int, int]:
    """Count the rows and columns of the first layer's patch positions."""
    rows, columns = (positions(n, not_none(s.patch_size), not_none(s.stride)) for n in shape[:2])
    return rows, columns


def map_grid(s: LayerSettings, grid: tuple[int, int]) -> tuple[int, int]:
    """Return the size of the maps that a later layer reads, in the proportions of `grid` below."""
    share = s.map_size / math.sqrt(math.prod(grid))
    rows, columns = (min(n, max(1, round(n * share))) for n in grid)
    return rows, columns


def extractor_of(s: FeaturesSettings, shape: Shape) -> ExtractorConfig:
    if s.learner == "pixels":
        return ExtractorConfig.of(s, layers=(), poolings=())
    size, stride, layers = not_none(s.patch_size), not_none(s.stride), list[ConvolutionConfig]()
    grid = first_grid(s, shape)
    normalise = s.normalise if s.extract_normalise == "same" else s.extract_normalise
    for layer, above in zip(s.layers, [*s.layers[1:], None], strict=True):
        code = PatchEncoderConfig(
            encoder=s.encoder,
            learner=learner_of(layer) if s.encoder == "own" else None,
            threshold=layer.scalars.threshold if s.encoder == "soft_threshold" else None,
        )
        grid = map_grid(above.scalars, grid) if above else grid
        own = {"code": code, "on_maps": bool(layers), "maps": grid if above else None}
        layers.append(
            ConvolutionConfig.of(layer, patch_size=size, stride=stride, normalise=normalise, **own)
        )
        size, stride, normalise = s.map_patch_size, 1, "none"
    return ExtractorConfig.of(
        s, layers=tuple(layers), poolings=tuple(map(PoolingConfig.of, s.layers))
    )


def patch_widths(s: FeaturesSettings, shape: Shape) -> list[int]:
    """Count the values in one filter of each layer."""
    first = not_none(s.patch_size) ** 2 * (1 if s.grayscale else shape[2])
    return [first, *(layer.scalars.map_directions for layer in s.layers[1:])]


def extraction_flops(s: FeaturesSettings, extractor: ExtractorConfig, shape: Shape) -> float:
    """Estimate the work of extracting the features of one image."""
    each = zip(extractor.activations(shape), patch_widths(s, shape), strict=False)
    return sum(count * (2 * width + 50) for count, width in each)


def sample_task(
    s: FeaturesSettings, part: TrainingData, *below: Task[LearntLayer]
) -> Task[PatchSample]:
    """Plan the sample of patches for the layer above those `below`."""
    layer, shape = s.layers[len(below)], part.train.x.shape[1:]
    scaling = scale(ViewConfig(), part.task)
    rows, width = layer.scalars.patches, patch_widths(s, shape)[len(below)]
    if not below:
        epsilon = None if s.whiten == "none" else s.whiten_epsilon
        preprocessing = PatchPreprocessingConfig.of(s, whiten_epsilon=epsilon)
        config = PatchSampleConfig.of(layer, preprocessing=preprocessing)
        cost = Cost(flops=400 * rows * width, memory=16 * width * (rows + width))
        return sample_patches(config, part.task, scaling, cost=cost)
    layers = extractor_of(s, shape).layers[: len(below)]
    extractor = ExtractorConfig.of(s, flip=False, layers=layers, poolings=())
    raw, channels = s.map_patch_size**2 * layer.scalars.map_channels, layers[-1].channels
    images, places = rows / _PATCHES_PER_IMAGE, min(rows, _CHANNEL_PCA_ROWS)
    cost = Cost(
        flops=2 * rows * raw * (raw + width) + images * extraction_flops(s, extractor, shape),
        memory=4 * rows * (2 * raw + width) + 8 * channels * (places + 2 * channels),
    )
    maps_config = MapSampleConfig.of(layer, below=extractor)
    return sample_maps(maps_config, part.task, scaling, *below, cost=cost)


def layer_tasks(s: FeaturesSettings, part: TrainingData) -> list[Task[LearntLayer]]:
    """Plan each layer. A layer's task knows nothing of those above, so trials share it."""
    tasks: list[Task[LearntLayer]] = []
    if s.learner == "pixels":
        return tasks
    for layer, width in zip(s.layers, patch_widths(s, part.train.x.shape[1:]), strict=True):
        config, hidden, patches = (
            layer_learner_config(layer),
            layer.scalars.hidden,
            layer.scalars.patches,
        )
        is_lloyd = "lloyd" in config.learner.kind.solvers
        rows = s.batch_size if config.minibatch else patches
        live_rows = min(patches, 50_000) if config.minibatch or is_lloyd else patches
        cost = Cost(
            flops=(6 if is_lloyd else 16) * (config.iterations or 0) * rows * width * hidden,
            memory=4 * patches * width + 12 * live_rows * hidden + 240 * width * hidden,
            step_flops=10 * rows * width * hidden if config.minibatch else np.inf,
        )
        tasks.append(learn_filters(config, sample_task(s, part, *tasks), cost=cost))
    return tasks


def filter_images(s: FeaturesSettings, learnt: LearntLayer, most: int | None = None) -> np.ndarray:
    """Return the first layer's filters as images, rotated back to pixels after PCA whitening."""
    kernel = np.asarray(learnt.filters.params["encoder"]["kernel"])[:, :most]
    if s.whiten == "pca":
        axes = np.asarray(learnt.filters.whitening.matrix)
        kernel = axes / np.linalg.norm(axes, axis=0) @ kernel
    return kernel.T.reshape(-1, *learnt.shown.shape[1:])
