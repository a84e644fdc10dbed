"""Fit the settings of `features` to the data, or say why they cannot work."""

import math

import numpy as np

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, Schema
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.compiler import bfloat16_is_faster, in_x64
from sae_jax.models.convolution import signs_of
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.pooling import regions
from sae_jax.settings import not_none
from sae_jax.studies import holdout
from sae_jax.studies.features.filters import first_grid, map_grid
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.learner_settings import resolve_solver

_LARGEST_PATCH = _LARGEST_MAP = 12
_CHANNELS = 32, 256
_SAFE_EPSILON = 0.01
"""Whitening with a smaller epsilon would magnify the rounding of bfloat16."""


def resolve(s: FeaturesSettings, data: Dataset) -> FeaturesSettings:
    s = resolve_filters(s, data.schemas[0])
    labels = holdout.smallest_training_split(s, data).y
    check_classifier(s, labels[labels != UNLABELLED])
    return s


def check_classifier(s: FeaturesSettings, labels: np.ndarray) -> None:
    if len(np.unique(labels)) < 2:
        raise UsageError(
            f"The training examples hold fewer than two classes. Raise {flag('train_size')}."
        )
    if not s.folds and (s.svm_c is None or (s.classifier != "linear" and s.gamma is None)):
        raise UsageError(
            f"{s.named('folds')} leaves nothing to choose by. Give {flag('svm_c')} (and "
            f"{flag('gamma')} for a kernel), or raise {flag('folds')}."
        )
    holdout.check_limit("folds", s.folds, len(labels), "labelled examples")


def resolve_learner(s: FeaturesSettings) -> FeaturesSettings:
    kind = LEARNERS[s.learner]
    s = resolve_solver(s, kind, rows=s.scalars.patches)
    uses_gradients = {"adam", "lbfgs"}.intersection(kind.solvers)
    return s.fill(iterations=2000, learning_rate=kind.rate) if uses_gradients else s


def resolve_filters(s: FeaturesSettings, schema: Schema) -> FeaturesSettings:
    """Resolve every setting except those of the classifier."""
    if not isinstance(schema, ImageSchema):
        raise UsageError(
            f"features needs images, but the data is a table of {schema.shape[0]} columns. "
            "Use classify, or save the array with the shape (n, height, width)."
        )
    if s.learner == "pixels":
        return s
    s = _with_patch_size(s, schema)
    is_bounded = s.whiten == "none" and s.normalise.startswith("clip")
    if s.options.get("decoder") == "sigmoid" and not is_bounded:
        raise UsageError(
            f"{s.named('decoder')} needs bounded patches: "
            f"{flag('normalise')}=clip {flag('whiten')}=none."
        )
    s = s.fill(whiten_epsilon=0.1 if s.normalise in ("standardise", "keep_mean") else 1e-5)
    is_well_conditioned = s.whiten == "none" or not_none(s.whiten_epsilon) >= _SAFE_EPSILON
    reduced = is_well_conditioned and bfloat16_is_faster() and not in_x64()
    return _with_layers(s.fill(precision="bfloat16" if reduced else "full"), schema)


def _with_patch_size(s: FeaturesSettings, schema: ImageSchema) -> FeaturesSettings:
    height, width, channels = schema.shape
    side = min(height, width)
    if side == 1 and s.patch_size is None and s.normalise != "none":
        raise UsageError(
            f"The images are {height}x{width}, so a square patch would be one pixel and show no "
            "pattern. Use classify, which takes each value as a column."
        )
    zoom = max(1, round(side / 32))
    if s.patch_size is None:
        size = min(side, max(2, side // 2), 6 * zoom, _LARGEST_PATCH)
        s = s.fill(patch_size=size, stride=min(zoom, size))
    s = s.fill(stride=zoom)
    if not_none(s.patch_size) > side:
        raise UsageError(
            f"{s.named('patch_size')} is larger than the {height}x{width} images. Lower it."
        )
    is_one_value = s.patch_size == 1 and (s.grayscale or channels == 1)
    if is_one_value and s.normalise not in ("none", "keep_mean"):
        raise UsageError(
            f"{s.named('patch_size')} gives patches of one value, and {s.named('normalise')} "
            f"removes it. Raise {flag('patch_size')}, or pass {flag('normalise')}=none."
        )
    return s


def _with_layers(s: FeaturesSettings, schema: ImageSchema) -> FeaturesSettings:
    grids, layers = [first_grid(s, schema.shape)], s.layers[:1]
    for layer in s.layers[1:]:
        layers.append(_resolve_later_layer(layer, layers[-1].scalars.hidden, grids[-1]))
        grids.append(map_grid(layers[-1].scalars, grids[-1]))
    # A layer that feeds another pools the maps that it hands on.
    pooled = [*grids[1:], grids[-1]]
    return s.with_layers([*map(resolve_learner, map(_with_pool, layers, pooled, strict=True))])


def _resolve_later_layer(
    s: FeaturesSettings, below: int, grid: tuple[int, int]
) -> FeaturesSettings:
    """Resolve a layer that reads the maps of `below` filters, at the positions of `grid`."""
    side, channels = math.sqrt(math.prod(grid)), below * signs_of(s.encoder)
    size = min(_LARGEST_MAP, math.ceil(side / 2 if side > 2 * s.map_patch_size else side))
    s = s.fill(map_size=size, map_channels=int(np.clip(below // 4, *_CHANNELS)))
    # Counts are capped at what is available, so that one preset suits any number of filters.
    s = s.replace(map_channels=min(s.scalars.map_channels, channels))
    s = s.fill(map_directions=4 * s.scalars.map_channels)
    values = s.map_patch_size**2 * s.scalars.map_channels
    return s.replace(map_directions=min(s.scalars.map_directions, values))


def _with_pool(s: FeaturesSettings, grid: tuple[int, int]) -> FeaturesSettings:
    s = s.fill(pool=min(2, *grid))
    if any(a == b for n in grid for a, b in regions(n, s.scalars.pool, s.pool_overlap)):
        raise UsageError(
            f"{s.named('pool')} is finer than the {grid[0]}x{grid[1]} positions that it would "
            f"pool. Lower {flag('pool')}, {flag('stride')} or {flag('patch_size')}."
        )
    return s
