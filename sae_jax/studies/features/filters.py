"""The tasks that learn each layer's filters, and the extractor that applies them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import Cost, Task, device_stage, kept
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params
from sae_jax.models.convolution import ConvolutionConfig, Shape
from sae_jax.models.dictionary import unit_columns
from sae_jax.models.extraction import Extractor
from sae_jax.models.learner import Learner
from sae_jax.models.learners import learner_named
from sae_jax.models.learning import LearnerConfig
from sae_jax.models.patch_codes import PatchCode
from sae_jax.ops.patches import positions
from sae_jax.ops.pooling import Pooling
from sae_jax.optimize.process import Fit, Process
from sae_jax.settings import ComponentConfig, not_none
from sae_jax.studies.features import samples
from sae_jax.studies.features.samples import Learnt, Sample
from sae_jax.studies.features.settings import FeaturesSettings, OneLayer
from sae_jax.studies.holdout import TrainingData, ViewConfig, scale
from sae_jax.studies.learner_settings import learning_with

_SHOWN_UNITS, _CROPS_PER_UNIT = 16, 12
_DEVIATION_ROWS = 2048


@kept
@device_stage
def learn_filters(c: LearnerConfig, sample: Sample) -> Process[Learnt]:
    def describe(fit: Fit[Params]) -> Learnt:
        x, shown, filters = sample.patches, sample.shown, sample.filters(fit.params)
        if sample.channels is not None:
            kernel = unit_columns(fit.params["encoder"]["kernel"])
            deviation = jnp.sqrt(jnp.mean((x[:_DEVIATION_ROWS] @ kernel) ** 2) + 1e-30)
            filters = filters._replace(deviation=deviation)
            responses = (x[: len(shown)] @ kernel[:, :_SHOWN_UNITS]).T
            shown = shown[jax.lax.top_k(responses, min(_CROPS_PER_UNIT, len(shown)))[1]]
        length, measures = jnp.sqrt(jnp.sum(x**2) / len(x)), learning.measure(c, fit.params, x)
        return Learnt(filters, measures, shown, length, fit.history, fit.status)

    return learning.learn(c, sample.patches).then(describe)


def learner_of(s: FeaturesSettings) -> ComponentConfig[Learner]:
    """Of one layer's settings, as is `learning_of`."""
    return learner_named(s.learner, s.only.hidden, s.values)


def learning_of(s: FeaturesSettings) -> LearnerConfig:
    return learning_with(s, learner_of(s), seed=s.seed)


def first_grid(s: FeaturesSettings, shape: Shape) -> tuple[int, int]:
    """The positions of the first layer's patches."""
    rows, columns = (positions(n, not_none(s.patch_size), not_none(s.stride)) for n in shape[:2])
    return rows, columns


def maps_for(s: OneLayer, grid: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of the maps that a layer reads, in the proportions of those below."""
    share = s.map_size / math.sqrt(math.prod(grid))
    rows, columns = (min(n, max(1, round(n * share))) for n in grid)
    return rows, columns


def extractor_of(s: FeaturesSettings, shape: Shape) -> Extractor:
    if s.learner == "pixels":
        return Extractor.of(s, layers=(), poolings=())
    size, stride, layers = not_none(s.patch_size), not_none(s.stride), list[ConvolutionConfig]()
    grid = first_grid(s, shape)
    normalise = s.normalise if s.extract_normalise == "same" else s.extract_normalise
    for layer, above in zip(s.layers, [*s.layers[1:], None], strict=True):
        code = PatchCode(
            encoder=s.encoder,
            learner=learner_of(layer) if s.encoder == "own" else None,
            threshold=layer.only.threshold if s.encoder == "soft_threshold" else None,
        )
        grid = maps_for(above.only, grid) if above else grid
        own = {"code": code, "on_maps": bool(layers), "maps": grid if above else None}
        layers.append(
            ConvolutionConfig.of(layer, patch_size=size, stride=stride, normalise=normalise, **own)
        )
        size, stride, normalise = s.map_patch_size, 1, "none"
    return Extractor.of(s, layers=tuple(layers), poolings=tuple(map(Pooling.of, s.layers)))


def patch_widths(s: FeaturesSettings, shape: Shape) -> list[int]:
    """How many values each layer's filters have."""
    first = not_none(s.patch_size) ** 2 * (1 if s.grayscale else shape[2])
    return [first, *(layer.only.map_directions for layer in s.layers[1:])]


def extraction_flops(s: FeaturesSettings, extractor: Extractor, shape: Shape) -> float:
    """For one image."""
    each = zip(extractor.activations(shape), patch_widths(s, shape), strict=False)
    return sum(count * (2 * width + 50) for count, width in each)


def sample_task(s: FeaturesSettings, part: TrainingData, *below: Task[Learnt]) -> Task[Sample]:
    """The patches for the layer above those that are learnt `below`."""
    layer, shape, scaling = (
        s.layers[len(below)],
        part.train.x.shape[1:],
        scale(ViewConfig(), part.task),
    )
    rows, width = layer.only.patches, patch_widths(s, shape)[len(below)]
    if not below:
        epsilon = None if s.whiten == "none" else s.whiten_epsilon
        config = samples.Sampling.of(
            layer, preparing=samples.Preparing.of(s, whiten_epsilon=epsilon)
        )
        cost = Cost(flops=400 * rows * width, memory=16 * width * (rows + width))
        return samples.sample_patches(config, part.task, scaling, cost=cost)
    layers = extractor_of(s, shape).layers[: len(below)]
    extractor = Extractor.of(s, flip=False, layers=layers, poolings=())
    raw, channels = s.map_patch_size**2 * layer.only.map_channels, layers[-1].channels
    images, places = rows / samples.PATCHES_PER_IMAGE, min(rows, samples.CHANNEL_PLACES)
    cost = Cost(
        flops=2 * rows * raw * (raw + width) + images * extraction_flops(s, extractor, shape),
        memory=4 * rows * (2 * raw + width) + 8 * channels * (places + 2 * channels),
    )
    config_above = samples.MapSampling.of(layer, below=extractor)
    return samples.sample_maps(config_above, part.task, scaling, *below, cost=cost)


def filters_tasks(s: FeaturesSettings, part: TrainingData) -> list[Task[Learnt]]:
    """One for each layer. A layer's task knows nothing of those above, so trials share it."""
    tasks: list[Task[Learnt]] = []
    if s.learner == "pixels":
        return tasks
    for layer, width in zip(s.layers, patch_widths(s, part.train.x.shape[1:]), strict=True):
        config, hidden, patches = learning_of(layer), layer.only.hidden, layer.only.patches
        is_lloyd = "lloyd" in config.learner.kind.solvers
        rows = s.batch_size if config.adam else patches
        live_rows = min(patches, 50_000) if config.adam or is_lloyd else patches
        cost = Cost(
            flops=(6 if is_lloyd else 16) * (config.iterations or 0) * rows * width * hidden,
            memory=4 * patches * width + 12 * live_rows * hidden + 240 * width * hidden,
            step_flops=10 * rows * width * hidden if config.adam else np.inf,
        )
        tasks.append(learn_filters(config, sample_task(s, part, *tasks), cost=cost))
    return tasks


def filter_images(s: FeaturesSettings, learnt: Learnt, most: int | None = None) -> np.ndarray:
    """The first layer's filters as images. PCA's coordinates are not pixels, so it is undone."""
    kernel = np.asarray(learnt.filters.params["encoder"]["kernel"])[:, :most]
    if s.whiten == "pca":
        axes = np.asarray(learnt.filters.whitening.matrix)
        kernel = axes / np.linalg.norm(axes, axis=0) @ kernel
    return kernel.T.reshape(-1, *learnt.shown.shape[1:])
