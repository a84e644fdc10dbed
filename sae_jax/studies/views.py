"""What the two studies of paired views share: their data, and the size of a correlation batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import ImageSchema, Schema
from sae_jax.engine.tasks import Cost, Task, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.ops.batches import Report
from sae_jax.ops.scaling import Scaling
from sae_jax.ops.warps import warp
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.holdout import (
    PaddedRows,
    TrainingData,
    ViewConfig,
    compact_rows,
    validation_rows,
)


class Pairs(NamedTuple):
    """The only pairings that reach training, scaled."""

    train: list[jax.Array]
    validation: list[jax.Array]
    units: jax.Array
    """Each target column's scale, as a share of the largest."""
    real: jax.Array | None
    """How many training pairs are not padding."""
    real_validation: jax.Array | None
    present: list[jax.Array] | None = None
    """Which views each training row has, and each validation row, if some lack one."""


class FirstPairs(Config):
    count: int | None
    padded: bool


@host_stage
def pairs(c: FirstPairs, _: Report, part: TrainingData, *scalings: Scaling) -> Pairs:
    room = part.room.rows if part.room and c.padded else None
    train, held_out = [], []

    def add(seen: np.ndarray, unseen: np.ndarray) -> None:
        train.append(PaddedRows.padded(seen, room))
        held_out.append(
            validation_rows(part, unseen) if c.padded else PaddedRows.padded(unseen, None)
        )

    for view, scaling in enumerate(scalings):
        add(
            scaling.rows(part.train.arrays[view][: c.count]),
            scaling.rows(part.validation.arrays[view]),
        )
    present = None
    if part.train.samples.present is not None:
        add(part.train.present[: c.count], part.validation.present)
        present = [train.pop().values, held_out.pop().values]
    units = jax.device_put(scalings[1].scale / scalings[1].scale.max())
    views = ([rows.values for rows in split] for split in (train, held_out))
    return Pairs(next(views), next(views), units, train[0].real, held_out[0].real, present)


@host_stage
def unpaired(c: ViewConfig, _: Report, part: TrainingData, scaling: Scaling) -> PaddedRows:
    """One view's examples, sorted by their bytes, so that nothing of their pairing is left."""
    flat = np.ascontiguousarray(part.train.arrays[c.view]).reshape(len(part.train), -1)
    rows = compact_rows(flat[np.argsort(flat.view(f"V{flat[0].nbytes}").ravel())], scaling)
    return PaddedRows.padded(rows, part.room.rows if part.room else None)


def widths_of(schemas: Sequence[Schema]) -> list[int]:
    return [math.prod(schema.shape) for schema in schemas]


def pairs_task(
    part: TrainingData,
    count: int | None,
    scalings: Sequence[Task[Scaling]],
    *,
    padded: bool = False,
) -> Task[Pairs]:
    size = ((count or len(part.train)) + len(part.validation)) * sum(widths_of(part.schemas))
    return pairs(
        FirstPairs(count=count, padded=padded),
        part.task,
        *scalings,
        cost=Cost(400 * size, 8 * size),
    )


def check_correlation_batch(name: str, batch: int, rows: int, width: int) -> None:
    """Two codes that fill a batch between them correlate perfectly, whatever the data."""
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
    return isinstance(schemas[0], ImageSchema) and schemas[0].half is not None


class WarpConfig(Config):
    """Distorts each whole image, and cuts both views from it."""

    height: int
    channels: int
    strength: Scalar = traced()

    def __call__(self, key: jax.Array, batch: Sequence[jax.Array]) -> list[jax.Array]:
        left, right = (half.reshape(len(half), self.height, -1, self.channels) for half in batch)
        whole = warp(key, jnp.concatenate([left, right], axis=2), self.strength)
        return [half.reshape(len(half), -1) for half in jnp.split(whole, [left.shape[2]], axis=2)]


def warping(strength: float | None, schemas: Sequence[Schema]) -> WarpConfig | None:
    if not strength:
        return None
    if not are_halves(schemas):
        raise UsageError(
            f"{flag('warp')} needs views that are the two halves of images. Set it to 0."
        )
    return WarpConfig(height=schemas[0].shape[0], channels=schemas[0].shape[2], strength=strength)
