"""What `correlate` and `map` share: paired rows on the device, and warps of image halves."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import ImageSchema, Schema, Split
from sae_jax.engine.tasks import Cost, Task, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.ops.scaling import Scaling
from sae_jax.ops.warps import warp
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.holdout import PaddedRows, TrainingData


class ScaledViews(NamedTuple):
    """One split's views, scaled and perhaps padded."""

    views: list[jax.Array]
    real_rows: jax.Array | None
    present: jax.Array | None
    """(rows, views): which views each row has, if some rows lack one."""


class Pairs(NamedTuple):
    """The only paired rows that a network trains on."""

    train: ScaledViews
    validation: ScaledViews
    target_scales: jax.Array
    """The scale of each column of the second view, as a share of the largest."""


class PairsConfig(Config):
    count: int | None
    padded: bool


@host_stage
def pairs(c: PairsConfig, _: ProgressCallback, part: TrainingData, *scalings: Scaling) -> Pairs:
    """Scale the first `count` training rows, and the validation rows."""
    if not c.padded:
        part = part._replace(has_refit=False, padded_rows=None, padded_labels=None)

    def scaled(split: Split, rows: slice, pad: Callable[[np.ndarray], PaddedRows]) -> ScaledViews:
        views = [pad(s.rows(x[rows])) for s, x in zip(scalings, split.arrays, strict=True)]
        present = None if split.samples.present is None else pad(split.present[rows]).values
        return ScaledViews([view.values for view in views], views[0].real_rows, present)

    return Pairs(
        scaled(part.train, slice(c.count), part.pad_train),
        scaled(part.validation, slice(None), part.pad_validation),
        jax.device_put(scalings[1].scale / scalings[1].scale.max()),
    )


def pairs_task(
    part: TrainingData, count: int | None, scalings: Sequence[Task[Scaling]], *, padded: bool
) -> Task[Pairs]:
    """Plan `pairs`. `padded` asks for padding, which only small data gets."""
    size = ((count or len(part.train)) + len(part.validation)) * sum(view_widths(part.schemas))
    config = PairsConfig(count=count, padded=padded and part.has_refit)
    return pairs(config, part.task, *scalings, cost=Cost(400 * size, 8 * size))


def view_widths(schemas: Iterable[Schema]) -> list[int]:
    return [math.prod(schema.shape) for schema in schemas]


def check_correlation_batch(name: str, batch: int, rows: int, width: int) -> None:
    """Refuse too few rows: two codes that are half as wide as a batch correlate in any data."""
    if rows <= 2 * width:
        raise UsageError(
            f"{rows:,} pairs cannot estimate the correlation of codes {width} wide: that takes "
            f"more than {2 * width}. Use more pairs, or a narrower code."
        )
    if batch <= 2 * width:
        raise UsageError(
            f"{flag(name)}={batch} cannot estimate the correlation of codes {width} wide. Raise "
            f"it above {2 * width}, or narrow the code."
        )


def are_halves(schemas: Sequence[Schema]) -> bool:
    """Whether the views are the left and right halves of the same images."""
    return isinstance(schemas[0], ImageSchema) and schemas[0].half is not None


class WarpConfig(Config):
    """An augmentation that joins two halves, distorts the whole image, and cuts it again."""

    height: int
    channels: int
    strength: Scalar = traced()

    def __call__(self, key: jax.Array, batch: Sequence[jax.Array]) -> list[jax.Array]:
        left, right = (half.reshape(len(half), self.height, -1, self.channels) for half in batch)
        whole = warp(key, jnp.concatenate([left, right], axis=2), self.strength)
        return [half.reshape(len(half), -1) for half in jnp.split(whole, [left.shape[2]], axis=2)]


def warp_config(strength: float | None, schemas: Sequence[Schema]) -> WarpConfig | None:
    if not strength:
        return None
    if not are_halves(schemas):
        raise UsageError(
            f"{flag('warp')} needs views that are the two halves of images. Set it to 0."
        )
    return WarpConfig(height=schemas[0].shape[0], channels=schemas[0].shape[2], strength=strength)
