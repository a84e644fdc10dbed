"""The rows that training may see: their splits, their scaling, and the refit on small data."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, JoinedSchema, Schema, Split
from sae_jax.data.splitter import inner_fold_ranks
from sae_jax.engine.tasks import Task, given, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.models.linear import narrowed
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling, fit_scaling, pixel_scaling
from sae_jax.optimize.minibatch import IndexStream
from sae_jax.settings import Config, Settings

FEW_VALIDATION_ROWS = 200
_MIN_EARLY_STOPPING_ROWS = 30
"""With fewer validation rows, the last epoch is a better bet than the one that they favour."""
_MAX_PADDED_ROWS = 5000
_RESAMPLES, _MIN_RESAMPLES, _RESAMPLED_SHARE, _RESAMPLING_FLOPS = 40, 10, 0.6, 5e10
_INNER_FOLDS = 5
_ENOUGH_HELD_OUT_ROWS = 4096
"""Once the first inner folds hold out this many rows, the others are not fitted."""


class PaddedRows(NamedTuple):
    """An array whose first `real_rows` are followed by repeats of them."""

    values: jax.Array
    real_rows: jax.Array | None = None

    @classmethod
    def of(cls, values: np.ndarray, size: int | None) -> PaddedRows:
        """Put `values` on the device, padded to `size` rows if that is given."""
        if size is None:
            return cls(jax.device_put(values))
        repeated = np.resize(values, (max(size, len(values)), *values.shape[1:]))
        return cls(*jax.device_put((repeated, np.int32(len(values)))))

    def stream(self, batch_size: int) -> IndexStream:
        return IndexStream(len(self.values), batch_size, self.real_rows)

    def mean(self, per_row: jax.Array) -> jax.Array:
        """Average one value per row, leaving out the padding. The mean of no rows is 0."""
        if self.real_rows is None:
            return per_row.mean(dtype=float)
        is_real = jnp.arange(len(per_row)) < self.real_rows
        return jnp.sum(per_row, where=is_real) / jnp.maximum(self.real_rows, 1)


class TrainingData(NamedTuple):
    """Training and validation rows. It never holds a test row."""

    train: Split
    validation: Split
    schemas: tuple[Schema, ...]
    name: str
    has_refit: bool = False
    """Whether the data is so small that the chosen model is refitted on all rows."""
    padded_rows: int | None = None
    """Small data is padded to one size, so that all folds share a compiled program."""
    padded_labels: int | None = None

    @property
    def task(self) -> Task[TrainingData]:
        return given(self.name, self)

    def pad_train(self, values: np.ndarray) -> PaddedRows:
        return PaddedRows.of(values, self.padded_rows)

    def pad_validation(self, values: np.ndarray) -> PaddedRows:
        """Return the rows for early stopping, or none of them if they are too few to trust."""
        if self.has_refit and len(values) < _MIN_EARLY_STOPPING_ROWS:
            values = values[:0]
        return PaddedRows.of(values, self.padded_labels and self.padded_labels // 3)


def training_data(s: Settings, data: Dataset) -> TrainingData:
    """Take the first `train_size` training rows, and all validation rows."""
    check_limit("train_size", s.train_size, len(data.train), "training examples")
    name = f"{data.description['fingerprint']}, {s.train_size} and {len(data.validation)} rows"
    return TrainingData(data.train[: s.train_size], data.validation, data.schemas, name)


def smallest_fold(data: Dataset) -> Dataset:
    """Return the fold with the fewest training rows, which every setting must suit."""
    return min(data.folds, key=lambda fold: len(fold.train), default=data)


def smallest_training_split(s: Settings, data: Dataset) -> Split:
    return training_data(s, smallest_fold(data)).train


def tuning_and_refit_data(
    s: Settings, data: Dataset, *, limited: bool
) -> tuple[TrainingData, TrainingData | None]:
    """Return the rows to tune a model on and, for small data, all rows to refit it on.

    A trial that is `limited` to some labels, or to `train_size` rows, is never refitted.
    """
    split = data
    if data.folds:  # Every row is in `train`, so the first fold's test rows validate.
        held = np.isin(data.train.groups, data.folds[0].test.groups)
        scored = held & (data.train.y != UNLABELLED) if data.classes else held
        split = dataclasses.replace(data, train=data.train[~held], validation=data.train[scored])
    tuning = training_data(s, split)
    if limited or s.train_size is not None or not is_small(data):
        return tuning, None
    both = data.train if data.folds else data.train.joined(data.validation)
    whole, tuning = data.whole or both, tuning._replace(has_refit=True)
    if len(whole) <= _MAX_PADDED_ROWS:
        labels = int(np.sum(whole.y != UNLABELLED)) if data.classes else len(whole)
        tuning = tuning._replace(padded_rows=len(whole), padded_labels=labels)
    refit = tuning._replace(train=both, validation=both[:0], name=f"{tuning.name}, to refit")
    return tuning._replace(name=f"{tuning.name}, to tune"), refit


def is_small(data: Dataset) -> bool:
    """Whether the data is too small for the final model to do without its validation rows."""
    has_few = 0 < len(data.validation) < FEW_VALIDATION_ROWS and not data.validation_given
    return has_few or bool(data.folds) or data.whole is not None


def check_limit(name: str, limit: int | None, available: int, what: str) -> None:
    """Refuse a setting that asks for more rows than there are."""
    if limit is not None and limit > available:
        raise UsageError(f"{flag(name)}={limit} is more than the {available:,} {what}.")


def held_out_splits(
    train: Split, validation: Split, *, narrow: int = 1
) -> list[tuple[Split, Split]]:
    """Return pairs of rows to fit a linear model on and to score it on.

    Without validation rows, these are inner folds. The first `narrow` views, which must be scaled,
    are then reduced by `narrowed` once for all folds.
    """
    if len(validation) > 1:
        return [(train, validation)]
    folds = inner_fold_ranks(train.groups, train.labels) % _INNER_FOLDS
    train = train.with_views(*map(narrowed, train.arrays[:narrow]))
    names, sizes = np.unique(folds, return_counts=True)
    enough = 1 + np.searchsorted(sizes.cumsum(), _ENOUGH_HELD_OUT_ROWS)
    return [(train[folds != k], train[folds == k]) for k in names[:enough]]


def resamples(groups: np.ndarray, flops: float) -> list[np.ndarray]:
    """Return masks of rows for stability selection, each with 60% of the groups.

    There are fewer if one fit takes many `flops`, and none if only a few would be affordable.
    """
    count = int(min(_RESAMPLES, _RESAMPLING_FLOPS // flops))
    distinct, generator = np.unique(groups), host_generator(0, "resamples")
    size = round(_RESAMPLED_SHARE * len(distinct))
    if count < _MIN_RESAMPLES or size < 2:
        return []
    return [np.isin(groups, generator.choice(distinct, size, replace=False)) for _ in range(count)]


def scaling_of(x: np.ndarray, schema: Schema, *, bend: bool = True) -> Scaling:
    """Fit a scaling. Images go to [0, 1] as a whole, and a table is scaled column by column."""
    if isinstance(schema, ImageSchema):
        return pixel_scaling(schema.low, schema.high)
    if isinstance(schema, JoinedSchema):  # A view that a sample lacks is NaN.
        views = schema.apart(x).values()
        return Scaling.beside([fit_scaling(v[~np.isnan(v[:, 0])], bend=bend) for v in views])
    return fit_scaling(x, bend=bend)


class ViewConfig(Config):
    view: int = 0
    bend: bool = True
    """Whether the scaling may compress heavy tails."""


@host_stage
def scale(config: ViewConfig, _: ProgressCallback, part: TrainingData) -> Scaling:
    """Fit one view's scaling on the training rows that have that view."""
    x, schema = part.train.arrays[config.view], part.schemas[config.view]
    is_present = part.train.present[:, config.view]
    is_whole = is_present.all() or isinstance(schema, JoinedSchema)
    return scaling_of(x if is_whole else x[is_present], schema, bend=config.bend)


def compact_rows(x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Scale rows, except bytes. To save memory, `to_float` converts those a batch at a time."""
    return x.reshape(len(x), -1) if x.dtype == np.uint8 else scaling.rows(x)
