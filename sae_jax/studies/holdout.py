"""The rows that training may see, and how small data makes the most of them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, JoinedSchema, Schema, Split
from sae_jax.data.splitter import inner_turns
from sae_jax.engine.tasks import Task, given, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.models.linear import narrowed
from sae_jax.ops.batches import Report
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling, between, fit_scaling
from sae_jax.optimize.minibatch import IndexStream
from sae_jax.settings import Config, Settings

FEW_VALIDATION_ROWS = 200
_FEWEST_TO_CHOOSE = 30
"""Validation rows. With fewer, the last epoch is a better bet than any that they would choose."""
_PADDED_ROWS = 5000
_RESAMPLES, _FEWEST_RESAMPLES, _RESAMPLED_SHARE, _RESAMPLING_FLOPS = 40, 10, 0.6, 5e10
_INNER_FOLDS = 5
_ENOUGH_TO_CHOOSE = 4096
"""Held-out rows. Once the first inner folds have this many, the others are not fitted."""


class PaddedSizes(NamedTuple):
    """The sizes that a small set's arrays are padded to, so that all its fits share a program."""

    rows: int
    labels: int


class PaddedRows(NamedTuple):
    """An array whose first `real` rows are followed by repeats of them."""

    values: jax.Array
    real: jax.Array | None = None

    @classmethod
    def padded(cls, values: np.ndarray, room: int | None) -> PaddedRows:
        if room is None:
            return cls(jax.device_put(values))
        repeated = np.resize(values, (max(room, len(values)), *values.shape[1:]))
        return cls(*jax.device_put((repeated, np.int32(len(values)))))

    def stream(self, batch_size: int) -> IndexStream:
        return IndexStream(len(self.values), batch_size, self.real)

    def mean(self, each: jax.Array) -> jax.Array:
        """Of one value a row, over the real rows; 0 if there are none."""
        if self.real is None:
            return each.mean(dtype=float)
        return jnp.sum(each, where=jnp.arange(len(each)) < self.real) / jnp.maximum(self.real, 1)


class TrainingData(NamedTuple):
    """Training and validation rows. No test row is ever in one."""

    train: Split
    validation: Split
    schemas: tuple[Schema, ...]
    name: str
    is_refitted: bool = False
    """Whether it is one of the two parts of small data."""
    room: PaddedSizes | None = None

    @property
    def task(self) -> Task[TrainingData]:
        return given(self.name, self)


def whole_part(s: Settings, data: Dataset) -> TrainingData:
    check_limit("train_size", s.train_size, len(data.train), "training examples")
    name = f"{data.description['fingerprint']}, {s.train_size} and {len(data.validation)} rows"
    return TrainingData(data.train[: s.train_size], data.validation, data.schemas, name)


def parts(
    s: Settings, data: Dataset, *, limited: bool = False
) -> tuple[TrainingData, TrainingData | None]:
    """The rows to choose by and, on small data, all of them together for the final model.

    Trials that are `limited` to some labels, or to `train_size` rows, never train on the others.
    """
    if data.folds:  # Every row is in `train`, so the first fold's test rows validate.
        held = np.isin(data.train.groups, data.folds[0].test.groups)
        known = held & (data.train.y != UNLABELLED) if data.classes else held
        choosing = dataclasses.replace(data, train=data.train[~held], validation=data.train[known])
    else:
        choosing = data
    first = whole_part(s, choosing)
    if limited or s.train_size is not None or not is_small(data):
        return first, None
    both = data.train if data.folds else data.train.joined(data.validation)
    whole = data.whole or both
    labels = int(np.sum(whole.y != UNLABELLED)) if data.classes else len(whole)
    room = PaddedSizes(len(whole), labels) if len(whole) <= _PADDED_ROWS else None
    return first._replace(
        name=f"{first.name}, to choose by", is_refitted=True, room=room
    ), TrainingData(both, both[:0], data.schemas, f"{first.name}, together", True, room)


def validation_rows(part: TrainingData, values: np.ndarray) -> PaddedRows:
    """Of the validation split, for choosing an epoch by."""
    if part.is_refitted and len(values) < _FEWEST_TO_CHOOSE:
        values = values[:0]
    return PaddedRows.padded(values, part.room.labels // 3 if part.room else None)


def is_small(data: Dataset) -> bool:
    """Whether the validation rows are too few to spare, and were not set aside by the user."""
    is_spare = 0 < len(data.validation) < FEW_VALIDATION_ROWS and not data.validation_given
    return is_spare or bool(data.folds) or data.whole is not None


def smallest(data: Dataset) -> Dataset:
    """The fold whose size every setting must suit."""
    return min(data.folds, key=lambda fold: len(fold.train), default=data)


def check_limit(name: str, limit: int | None, available: int, what: str) -> None:
    if limit is not None and limit > available:
        raise UsageError(f"{flag(name)}={limit} is more than the {available:,} {what}.")


def held_out_splits(
    train: Split, validation: Split, *, narrow: int = 1
) -> list[tuple[Split, Split]]:
    """What a linear model fits and is scored on: the validation rows, or else inner folds.

    The views are scaled already, and folds have the first `narrow` of them narrowed.
    """
    if len(validation) > 1:
        return [(train, validation)]
    folds = inner_turns(train.groups, train.labels) % _INNER_FOLDS
    train = train.with_views(*map(narrowed, train.arrays[:narrow]))
    names, sizes = np.unique(folds, return_counts=True)
    enough = 1 + np.searchsorted(sizes.cumsum(), _ENOUGH_TO_CHOOSE)
    return [(train[folds != k], train[folds == k]) for k in names[:enough]]


def scaling_of(x: np.ndarray, schema: Schema, *, bend: bool = True) -> Scaling:
    """Images go to [0, 1] as a whole, and a table column by column."""
    if isinstance(schema, ImageSchema):
        return between(schema.low, schema.high)
    if isinstance(schema, JoinedSchema):  # A view that a sample lacks is NaN.
        views = schema.apart(x).values()
        return Scaling.beside([fit_scaling(own[~np.isnan(own[:, 0])], bend=bend) for own in views])
    return fit_scaling(x, bend=bend)


class ViewConfig(Config):
    view: int = 0
    bend: bool = True


@host_stage
def scale(config: ViewConfig, _: Report, part: TrainingData) -> Scaling:
    x, is_present = part.train.arrays[config.view], part.train.present[:, config.view]
    is_whole = is_present.all() or isinstance(part.schemas[config.view], JoinedSchema)
    return scaling_of(x if is_whole else x[is_present], part.schemas[config.view], bend=config.bend)


def compact_rows(x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Scaled rows, except that bytes stay bytes until `floats` meets them, a batch at a time."""
    return x.reshape(len(x), -1) if x.dtype == np.uint8 else scaling.rows(x)


def resamples(groups: np.ndarray, flops: float) -> list[np.ndarray]:
    """Masks of rows on which to fit again, each with 60% of the groups, to see what stays.

    There are fewer where one fit takes many `flops`, and none where there could be only a few.
    """
    count = int(min(_RESAMPLES, _RESAMPLING_FLOPS // flops))
    distinct, generator = np.unique(groups), host_generator(0, "resamples")
    size = round(_RESAMPLED_SHARE * len(distinct))
    count *= count >= _FEWEST_RESAMPLES and size > 1
    return [np.isin(groups, generator.choice(distinct, size, replace=False)) for _ in range(count)]
