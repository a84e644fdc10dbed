"""The stages that train a classifier."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.typing import VariableDict

from sae_jax.data import UNLABELLED, Split
from sae_jax.engine.tasks import NoConfig, checkpointed, device_stage, host_stage, kept
from sae_jax.models import canonical, ladder
from sae_jax.models.autoencoder import Params
from sae_jax.models.discriminant import discriminant, sparse_maps
from sae_jax.models.encoders import Network, NetworkWeights
from sae_jax.models.factors import Factors, fit_factors
from sae_jax.models.linear import Affine, logistic_path
from sae_jax.ops.batches import Report
from sae_jax.ops.blocks import map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.minibatch import Budget, IndexStream, TrainingProblem, stateless
from sae_jax.optimize.process import Fit, Process, Terms
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies import pretraining, training
from sae_jax.studies.holdout import (
    PaddedRows,
    TrainingData,
    compact_rows,
    held_out_splits,
    validation_rows,
)
from sae_jax.studies.selection import choose_penalty, choose_sharpness, cross_entropy
from sae_jax.studies.training import DropoutConfig, OptimizerConfig, floats

_NORMALISING_ROWS = 4096
_MANY_ROWS = 10_000
_RIDGES = tuple(np.logspace(1, -6, 15))


class Labels(NamedTuple):
    """The only labels that reach training: the first `labelled`, and the validation split's."""

    rows: PaddedRows
    y: jax.Array
    validation_x: jax.Array
    validation_y: PaddedRows
    budget: Budget


class FirstLabels(Config):
    labelled: int | None
    classes: int

    def rows(self, train: Split) -> np.ndarray:
        return np.flatnonzero(train.y != UNLABELLED)[: self.labelled].astype(np.int32)


@host_stage
def examples(_: NoConfig, __: Report, part: TrainingData, scaling: Scaling) -> PaddedRows:
    return PaddedRows.padded(
        compact_rows(part.train.x, scaling), part.room.rows if part.room else None
    )


@host_stage
def labels(
    c: FirstLabels, _: Report, part: TrainingData, scaling: Scaling, budget: Budget
) -> Labels:
    rows = PaddedRows.padded(c.rows(part.train), part.room.labels if part.room else None)
    x, y = (
        validation_rows(part, view) for view in (scaling.rows(part.validation.x), part.validation.y)
    )
    return Labels(rows, jax.device_put(part.train.y[rows.values]), x.values, y, budget)


class Logistic(NamedTuple):
    affine: Affine
    ridge: float | None
    keep: int | None = None


@kept
@host_stage
def fit_logistic(c: FirstLabels, report: Report, part: TrainingData, scaling: Scaling) -> Logistic:
    """Logistic regression, with the ridge that gives the least held-out cross-entropy."""

    def scaled(split: Split, rows: np.ndarray | slice) -> Split:
        return split[rows].with_views(scaling.rows(split.x[rows]))

    train = scaled(part.train, c.rows(part.train))
    splits = held_out_splits(train, scaled(part.validation, slice(None)))
    paths = [functools.cache(logistic_path(fit.x, fit.y, c.classes)) for fit, _ in splits]
    # On many rows, rough solutions rank the ridges as well, in a third of the steps.
    is_large = len(train) > _MANY_ROWS
    searched = [functools.partial(path, tolerance=1e-4) if is_large else path for path in paths]

    def loss(models: list[Affine]) -> float:
        pairs = zip(models, splits, strict=True)
        return sum(cross_entropy(model(held.x), held.y).sum() for model, (_, held) in pairs)

    ridge, _ = choose_penalty(_RIDGES, searched, loss, report, patience=2)
    whole = paths[0] if splits[0][0] is train else logistic_path(train.x, train.y, c.classes)
    return Logistic(whole(ridge), float(ridge))


class Selecting(Config):
    labels: FirstLabels
    widths: tuple[int, ...]
    keep: int | None


def _choose_keep(
    c: Selecting, train: Split, validation: Split, report: Report
) -> tuple[int, float]:
    """The fewest columns that do as well as any, to within noise, and the logits' sharpness."""
    keeps, logits = [c.keep] if c.keep else canonical.keeps_for(c.widths), list[list[np.ndarray]]()
    for fit, held in (splits := held_out_splits(train, validation, narrow=0)):
        report(len(logits) / len(splits))
        each = sparse_maps(fit.x, fit.y, c.widths, keeps, canonical.ROUGH)
        logits.append([discriminant(fit.x, m, fit.y, c.labels.classes)(held.x) for m in each])
    truth = np.concatenate([held.y for _, held in splits])
    sharpnesses, losses = zip(
        *(choose_sharpness(own, truth) for own in np.hstack(logits)), strict=True
    )
    excess = np.array(losses) - losses[int(np.argmin(np.mean(losses, axis=1)))]
    first = int(np.argmax(excess.mean(axis=1) <= excess.std(axis=1) / len(truth) ** 0.5))
    return keeps[first], sharpnesses[first]


@kept
@host_stage
def fit_sparse(c: Selecting, report: Report, part: TrainingData, scaling: Scaling) -> Logistic:
    """A view that a sample lacks counts as its mean, so that no other column stands in for it."""
    train, validation = (
        split.with_views(np.nan_to_num(scaling.rows(split.x)))
        for split in (part.train[c.labels.rows(part.train)], part.validation)
    )
    keep, sharpness = _choose_keep(c, train, validation, report)
    (maps,) = sparse_maps(train.x, train.y, c.widths, [keep], canonical.EXACT)
    kernel, bias, _ = discriminant(train.x, maps, train.y, c.labels.classes)
    return Logistic(Affine(sharpness * kernel, sharpness * bias), None, keep)


@host_stage
def factors(
    _: NoConfig, __: Report, part: TrainingData, scaling: Scaling, sparse: Logistic | None
) -> Factors:
    """A sparse model's are of its own columns alone."""
    return fit_factors(scaling.rows(part.train.x), sparse and sparse.affine.kernel.any(axis=1))  # type: ignore[arg-type]


def completed(x: np.ndarray, model: Factors | None, scaling: Scaling) -> np.ndarray:
    """With the views that a sample lacks filled in."""
    if model is None or not (gaps := np.isnan(x)).any():
        return x
    return np.where(gaps, scaling.restore(model.completed(scaling.rows(x))), x)


@host_stage
def complete(
    _: NoConfig, __: Report, part: TrainingData, scaling: Scaling, model: Factors
) -> TrainingData:
    train, validation = (own.with_views(completed(own.x, model, scaling)) for own in part[:2])
    return part._replace(train=train, validation=validation)


class Classifying(Config):
    network: Network
    optimising: OptimizerConfig
    loss: str
    smoothing: Scalar = traced()
    by_loss: bool
    """Whether the validation loss chooses the epoch, since too few rows validate for accuracy."""

    def class_losses(self, logits: jax.Array, y: jax.Array) -> jax.Array:
        targets = jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype)
        if not is_off(self.smoothing):
            targets = optax.smooth_labels(targets, self.smoothing)
        if self.loss == "squared":
            return jnp.sum((jax.nn.softmax(logits) - targets) ** 2, axis=1)
        return optax.softmax_cross_entropy(logits, targets)

    def train[P, S](
        self,
        problem: TrainingProblem[P, S, NetworkWeights],
        streams: list[IndexStream],
        known: Labels,
    ) -> Process[Fit[NetworkWeights]]:
        def score(weights: NetworkWeights) -> jax.Array:
            forward, y = functools.partial(self.network.outputs, weights), known.validation_y
            logits = map_blocks(forward, known.validation_x, self.network.block_rows)
            if self.by_loss:
                return y.mean(-self.replace(smoothing=0.0).class_losses(logits, y.values))
            return y.mean(logits.argmax(axis=1) == y.values)

        chooser = score if len(known.validation_x) else None
        return training.train(self.optimising, problem, streams, score=chooser, budget=known.budget)


class FineTuning(Config):
    classifying: Classifying
    dropout: DropoutConfig
    centre: bool
    bins: int
    members: int


@checkpointed
@device_stage
def fine_tune(
    c: FineTuning, examples: PaddedRows, known: Labels, *stack: Fit[Params]
) -> Process[Fit[NetworkWeights]]:
    network = c.classifying.network
    inputs = training.inputs_of(examples.values, centre=c.centre, bins=c.bins)
    network = (
        network.replace(shape=(examples.values.shape[1] * (c.bins + 1),)) if c.bins else network
    )

    def init(key: jax.Array) -> tuple[NetworkWeights, VariableDict | None]:
        weights, statistics = network.init(key)
        *hidden, output = weights.layers
        hidden = pretraining.encoders([fit.params for fit in stack]) or hidden
        return weights._replace(layers=[*hidden, jax.tree.map(jnp.zeros_like, output)]), statistics

    def step(
        weights: NetworkWeights,
        statistics: VariableDict | None,
        key: jax.Array,
        rows: Sequence[jax.Array],
    ) -> tuple[Terms, VariableDict | None]:
        batch, y = floats(examples.values[known.rows.values[rows[0]]]), known.y[rows[0]]
        noise = c.dropout.noise(key)
        logits, statistics = network.train(weights, statistics, inputs(batch), noise)
        return {"classification": c.classifying.class_losses(logits, y).mean()}, statistics

    stream = known.rows.stream(c.classifying.optimising.batch_size)
    problem = training.ensemble(
        TrainingProblem(init, step, NetworkWeights.with_statistics), c.members
    )
    problem = problem.then(inputs.absorbed)
    return c.classifying.train(problem, [stream], known)


class Denoising(Config):
    classifying: Classifying
    noise: Scalar = traced()
    denoising: Scalar = traced()


@checkpointed
@device_stage
def train_ladder(c: Denoising, examples: PaddedRows, known: Labels) -> Process[Fit[NetworkWeights]]:
    x, batch = examples.values, c.classifying.optimising.batch_size
    network = ladder.Ladder((x.shape[1], *c.classifying.network.widths))
    streams = [examples.stream(batch)]
    if len(known.y) < len(x):
        streams.append(known.rows.stream(max(2, batch // 2)))

    def loss(params: ladder.Params, key: jax.Array, rows: Sequence[jax.Array]) -> Terms:
        def noisy_pass(batch: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return network.bind({"params": params})(batch, key, c.noise)

        clean, (first, second) = floats(x[rows[0]]), jax.random.split(key)
        logits, denoised = noisy_pass(clean, first)
        if len(rows) > 1:
            logits, _ = noisy_pass(floats(x[known.rows.values[rows[1]]]), second)
        return {
            "classification": c.classifying.class_losses(logits, known.y[rows[-1]]).mean(),
            "denoising": c.denoising * jnp.mean((denoised - clean) ** 2),
        }

    def export(params: ladder.Params, _: None) -> NetworkWeights:
        return NetworkWeights(ladder.to_layers(params, floats(x[:_NORMALISING_ROWS])))

    problem = stateless(lambda key: network.init(key, floats(x[:2]), key, 0.0)["params"], loss)
    return c.classifying.train(TrainingProblem(problem.init, problem.step, export), streams, known)
