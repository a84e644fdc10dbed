"""The linear models of `classify`: logistic regression, a sparse discriminant, and imputation."""

import functools
from typing import NamedTuple

import numpy as np

from sae_jax.data import UNLABELLED, JoinedSchema, Schema, Split
from sae_jax.engine.tasks import NoConfig, host_stage, kept
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.models import canonical
from sae_jax.models.discriminant import discriminant, sparse_maps
from sae_jax.models.factors import FactorModel, fit_factors
from sae_jax.models.linear import Affine, logistic_path
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Config
from sae_jax.studies.holdout import TrainingData, held_out_splits
from sae_jax.studies.selection import choose_penalty, choose_sharpness, cross_entropy
from sae_jax.studies.views import view_widths

_MANY_ROWS = 10_000
_RIDGES = tuple(np.logspace(1, -6, 15))


class LabelsConfig(Config):
    labelled: int | None
    classes: int

    def rows(self, train: Split) -> np.ndarray:
        """Return the positions of the rows whose labels training may see."""
        return np.flatnonzero(train.y != UNLABELLED)[: self.labelled].astype(np.int32)


class LinearClassifier(NamedTuple):
    affine: Affine
    ridge: float | None
    keep: int | None = None


@kept
@host_stage
def fit_logistic(
    c: LabelsConfig, report: ProgressCallback, part: TrainingData, scaling: Scaling
) -> LinearClassifier:
    """Fit logistic regression, with the ridge that gives the least held-out cross-entropy."""
    train, validation = (
        split.with_views(scaling.rows(split.x))
        for split in (part.train[c.rows(part.train)], part.validation)
    )
    splits = held_out_splits(train, validation)
    paths = [functools.cache(logistic_path(fit.x, fit.y, c.classes)) for fit, _ in splits]
    # On many rows, rough solutions rank the ridges as well, in a third of the steps.
    is_large = len(train) > _MANY_ROWS
    searched = [functools.partial(path, tolerance=1e-4) if is_large else path for path in paths]

    def loss(models: list[Affine]) -> float:
        pairs = zip(models, splits, strict=True)
        return sum(cross_entropy(model(held.x), held.y).sum() for model, (_, held) in pairs)

    ridge, _ = choose_penalty(_RIDGES, searched, loss, report, patience=2)
    whole = paths[0] if splits[0][0] is train else logistic_path(train.x, train.y, c.classes)
    return LinearClassifier(whole(ridge), float(ridge))


def joined_widths(schema: Schema) -> list[int]:
    """Return the width of each view that stands side by side in the examples."""
    return view_widths(schema.views.values() if isinstance(schema, JoinedSchema) else [schema])


class DiscriminantConfig(Config):
    labels: LabelsConfig
    keep: int | None


@kept
@host_stage
def fit_sparse(
    c: DiscriminantConfig, report: ProgressCallback, part: TrainingData, scaling: Scaling
) -> LinearClassifier:
    """Fit a discriminant on the fewest columns that do as well as any, to a standard error."""
    # A missing view counts as its mean. Imputing it would let other columns stand in for it.
    train, validation = (
        split.with_views(np.nan_to_num(scaling.rows(split.x)))
        for split in (part.train[c.labels.rows(part.train)], part.validation)
    )
    widths, splits = joined_widths(part.schemas[0]), held_out_splits(train, validation, narrow=0)
    keeps, logits = [c.keep] if c.keep else canonical.keeps_for(widths), list[list[np.ndarray]]()
    for fit, held in splits:
        report(len(logits) / len(splits))
        each = sparse_maps(fit.x, fit.y, widths, keeps, canonical.ROUGH_ITERATIONS)
        logits.append([discriminant(fit.x, m, fit.y, c.labels.classes)(held.x) for m in each])
    truth = np.concatenate([held.y for _, held in splits])
    calibrated = [choose_sharpness(candidate, truth) for candidate in np.hstack(logits)]
    losses = np.array([loss for _, loss in calibrated])
    excess = losses - losses[losses.mean(axis=1).argmin()]
    first = int(np.argmax(excess.mean(axis=1) <= excess.std(axis=1) / len(truth) ** 0.5))

    keep, (sharpness, _) = keeps[first], calibrated[first]
    (maps,) = sparse_maps(train.x, train.y, widths, [keep], canonical.FULL_ITERATIONS)
    kernel, bias, _ = discriminant(train.x, maps, train.y, c.labels.classes)
    return LinearClassifier(Affine(sharpness * kernel, sharpness * bias), None, keep)


@host_stage
def factors(
    _: NoConfig,
    __: ProgressCallback,
    part: TrainingData,
    scaling: Scaling,
    sparse: LinearClassifier | None,
) -> FactorModel:
    """Fit the factors that impute missing views. A sparse model's use only the columns it keeps."""
    columns = sparse.affine.kernel.any(axis=1) if sparse else None
    return fit_factors(scaling.rows(part.train.x), columns)


def impute(x: np.ndarray, model: FactorModel | None, scaling: Scaling) -> np.ndarray:
    """Fill in the views that a sample lacks."""
    if model is None or not (gaps := np.isnan(x)).any():
        return x
    return np.where(gaps, scaling.restore(model.completed(scaling.rows(x))), x)


@host_stage
def complete(
    _: NoConfig, __: ProgressCallback, part: TrainingData, scaling: Scaling, model: FactorModel
) -> TrainingData:
    train, validation = (split.with_views(impute(split.x, model, scaling)) for split in part[:2])
    return part._replace(train=train, validation=validation)
