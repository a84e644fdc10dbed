"""The stages of `learn`: sample and scale, feed, train, and survey the validation rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset, Split
from sae_jax.data.lazy import LazyArray, widened
from sae_jax.data.shuffle import ReadAhead, Shuffle
from sae_jax.engine.tasks import (
    ABSENT,
    BatchSource,
    Cost,
    NoConfig,
    Task,
    device_stage,
    given,
    host_stage,
    kept,
)
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.learner import Learner
from sae_jax.models.learning import FeatureStats, LearnerConfig, feature_stats
from sae_jax.models.linear import RidgePath
from sae_jax.ops.batches import Report
from sae_jax.ops.compiler import in_this_context
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling, fit_scaling, shared_scaling
from sae_jax.optimize.process import Fit, History, Process, Status, Terms, once
from sae_jax.settings import ComponentConfig, Config, not_none
from sae_jax.studies.learn import sharing, starting
from sae_jax.studies.learn.coder import Coder, Weights, learner_of
from sae_jax.studies.learn.exchange import unit_gains
from sae_jax.studies.learn.settings import BASELINES, RIDGE, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import learning_with

_STARTING_ROWS = 8192
_HELD_VALUES = 2**25
_RIDGES = np.logspace(2, -6, 9)


def most_held(width: int) -> int:
    """How many rows to keep in memory for one purpose, such as validation."""
    return max(_STARTING_ROWS, _HELD_VALUES // width)


class Cutting(Config):
    tiling: Tiling
    rows: int | None = None


class Sampling(Config):
    rows: int
    scale: str
    tiling: Tiling


class Sample(NamedTuple):
    """Scaled training rows in random order, with a transcoder's targets."""

    rows: np.ndarray
    scaling: Scaling
    targets: np.ndarray | None = None
    target: Scaling | None = None


class HeldOut(NamedTuple):
    """Scaled validation rows, with a transcoder's targets."""

    rows: np.ndarray
    targets: np.ndarray | None
    scale: np.ndarray
    """Takes each predicted column to the units in which errors are pooled."""


class Feeding(Config):
    rows_a_round: int


class Round(NamedTuple):
    """Training rows beside any targets, and the scaling that is still to be done."""

    rows: np.ndarray
    offset: np.ndarray
    scale: np.ndarray


class Surveying(Config):
    learner: ComponentConfig[Learner]


class Gathering(Config):
    learner: ComponentConfig[Learner]
    tiling: Tiling


class Trained(NamedTuple):
    weights: Weights
    status: Status
    history: History
    feature_stats: FeatureStats | None
    """None where there are no validation rows."""


@host_stage
def training_rows(c: Cutting, _: Report, train: Split) -> LazyArray:
    return c.tiling.training_rows(train)


def _scaling_of(rows: np.ndarray, c: Sampling) -> Scaling:
    fit = fit_scaling if c.scale == "columns" else shared_scaling
    if not c.tiling.views:
        return fit(rows)
    # No view may count for more because its units are smaller, or its columns more.
    scaling = Scaling.beside([*map(fit, c.tiling.apart(rows))])
    return scaling.times(c.tiling.balance(scaling.rows(rows)))


@host_stage
def sample_rows(c: Sampling, _: Report, training: LazyArray) -> Sample:
    chosen = host_generator(0, "sample").choice(len(training), c.rows, replace=False)
    rows, targets = np.split(widened(training[chosen]), [c.tiling.width], axis=1)
    scaling = _scaling_of(rows, c)
    if not c.tiling.target:
        return Sample(scaling.rows(rows), scaling)
    is_mixed = c.scale == "columns"
    target = fit_scaling(targets, bend=False).unbounded() if is_mixed else shared_scaling(targets)
    return Sample(scaling.rows(rows), scaling, target.rows(targets), target)


@host_stage
def feed_rows(c: Feeding, _: Report, training: LazyArray, sample: Sample) -> BatchSource:
    shuffle = Shuffle(training)
    scaling = Scaling.beside([sample.scaling, sample.target]) if sample.target else sample.scaling

    def read(number: int) -> Round:
        rows = shuffle.read(number * c.rows_a_round, c.rows_a_round)
        # The host is slow to widen and scale rows, so it does only what a device cannot.
        if rows.itemsize <= 4 and not np.isfinite(scaling.high).any():
            return Round(rows, scaling.offset, scaling.scale)
        return Round(scaling.rows(rows), np.array(0.0), np.array(1.0))

    return BatchSource(ReadAhead(in_this_context(read)))


def _surveyed(learner: ComponentConfig[Learner], params: Params, held_out: HeldOut) -> FeatureStats:
    rows, scale = jnp.asarray(held_out.rows), jnp.asarray(held_out.scale)
    truth = rows if held_out.targets is None else jnp.asarray(held_out.targets)
    with jax.default_matmul_precision("highest"):
        return feature_stats(learner.build(), params, rows, truth, scale)


@kept
@device_stage
def train_on_feed(
    c: LearnerConfig, sample: Sample, fed: Round, watched: HeldOut | None, start: Fit[Params] | None
) -> Process[Fit[Params]]:
    def batch(numbers: jax.Array) -> list[jax.Array]:
        both = (jnp.asarray(fed.rows)[numbers].astype(float) - fed.offset) / fed.scale
        return [both] if targets is None else jnp.split(both, [rows.shape[1]], axis=1)

    def watch(params: Params) -> Terms:
        found = _surveyed(c.learner, params, not_none(watched))
        dead = jnp.sum(found.density == 0)
        return {"val_fvu": found.fvu, "l0": found.density.sum(), "dead_units": dead}

    rows, saved = jnp.asarray(sample.rows), start and start.params
    targets = None if sample.targets is None else jnp.asarray(sample.targets)
    return learning.learn(c, rows, targets, fed=batch, watch=watched and watch, saved=saved)


@host_stage
def start_from(_: NoConfig, __: Report, weights: Weights, sample: Sample) -> Fit[Params]:
    params = starting.rescaled(weights, sample.scaling, sample.target)
    return Fit(params, jnp.zeros(()), {}, jnp.int32(Status.OK))


@kept
@device_stage
def train_on_sample(c: LearnerConfig, sample: Sample) -> Process[Fit[Params]]:
    learner, rows = c.learner.build(), jnp.asarray(sample.rows)

    def with_best_gain(fit: Fit[Params]) -> Fit[Params]:
        some = rows[:_STARTING_ROWS]
        rebuilt = learner.decode(fit.params, learner.encode(fit.params, some))
        gain = jnp.sum(rebuilt * some) / (jnp.sum(rebuilt**2) + 1e-30)
        decoder = {name: gain * part for name, part in decoder_of(fit.params).items()}
        return fit._replace(params=fit.params | {"decoder": decoder})

    process = learning.learn(c, rows)
    return process if learner.decodes else process.then(with_best_gain)


@host_stage
def fit_ridge(_: NoConfig, __: Report, sample: Sample, held_out: HeldOut) -> Fit[Params]:
    path, truth = RidgePath(sample.rows, not_none(sample.targets)), not_none(held_out.targets)
    predict = path.predictions(held_out.rows)
    best = min(_RIDGES, key=lambda ridge: np.sum(((predict(ridge) - truth) * held_out.scale) ** 2))
    kernel, bias, basis = path.at(best)
    silent = {"kernel": np.zeros((sample.rows.shape[1], 1)), "bias": np.zeros(1)}
    params = {
        "encoder": silent,
        "decoder": {"kernel": np.zeros((1, len(bias))), "bias": bias},
        "skip": {"kernel": kernel if basis is None else basis @ kernel},
    }
    params = jax.tree.map(lambda array: array.astype(sample.rows.dtype), params)
    return Fit(params, jnp.zeros(()), {}, jnp.int32(Status.OK))


@host_stage
def scale_held_out(c: Cutting, _: Report, split: Split, sample: Sample) -> HeldOut:
    rows = c.tiling.input_rows(split)[: c.rows]
    if sample.target is None:
        scale = sample.scaling.scale * c.tiling.balance(rows)
        return HeldOut(sample.scaling.rows(rows), None, scale)
    targets = sample.target.rows(not_none(c.tiling.target_rows(split))[: c.rows])
    return HeldOut(sample.scaling.rows(rows), targets, sample.target.scale)


@device_stage
def survey_units(c: Surveying, fit: Fit[Params], held_out: HeldOut) -> Process[FeatureStats]:
    return once(lambda: _surveyed(c.learner, fit.params, held_out))


@host_stage
def gather(
    c: Gathering,
    report: Report,
    training: LazyArray,
    sample: Sample,
    fit: Fit[Params],
    surveyed: FeatureStats | None,
) -> Trained:
    history = {name: curve for name, curve in fit.history.items() if name != "epoch"}
    weights, status = (
        Weights(fit.params, sample.scaling, target=sample.target),
        Status(int(fit.status)),
    )
    # With one scale, codes are in the data's units, and equal those of the export.
    gains = unit_gains(c.learner.build(), weights) if weights.outputs.scale.ndim == 0 else None
    if gains is not None and np.isfinite(gains).all():
        weights = weights._replace(gain=gains.astype(sample.rows.dtype))
        surveyed = surveyed and surveyed._replace(peaks=surveyed.peaks * gains[:, None])
    if c.tiling.views and c.learner.name not in BASELINES and status != Status.DIVERGED:
        coder = Coder(c.learner, weights, c.tiling, (c.tiling.width,))
        weights = weights._replace(sharing=sharing.compare_views(coder, training, report))
    return Trained(weights, status, history, surveyed)


def validation_examples(data: Dataset, tiling: Tiling) -> Split:
    return data.validation[: max(1, most_held(tiling.width) // tiling.tiles)]


def _held_out(
    data: Dataset, tiling: Tiling, sample: Task[Sample], most: int | None = None
) -> Task[HeldOut]:
    examples = validation_examples(data, tiling)[:most]
    name = f"{data.description['fingerprint']}, {len(examples)} of validation"
    return scale_held_out(Cutting(tiling=tiling, rows=most), given(name, examples), sample)


def learning_of(s: LearnSettings, target_width: int | None = None) -> LearnerConfig:
    seed = s.seed * (s.learner not in BASELINES)
    return learning_with(s, learner_of(s, target_width), seed=seed)


def training_tasks(s: LearnSettings, data: Dataset) -> tuple[Task[Sample], Task[Fit[Params]]]:
    tiling = Tiling.for_data(data, s.patch_size)
    config = learning_of(s, tiling.target)
    train, width, hidden = data.train[: s.train_size], tiling.width, not_none(s.hidden)
    examples = given(f"{data.description['fingerprint']}, {s.train_size} examples", train)
    source, steps = training_rows(Cutting(tiling=tiling), examples), config.iterations or 1
    count = max(_STARTING_ROWS, hidden) if config.adam else 2 * most_held(width)
    count, both = min(count, len(train) * tiling.patches), width + (tiling.target or 0)
    sampling = Sampling(rows=count, scale=not_none(s.scale), tiling=tiling)
    sample = sample_rows(sampling, source, cost=Cost(100 * count * both, 12 * count * both))
    if s.learner == RIDGE:
        cost = Cost(4 * count * width * both, 12 * count * both + 32 * min(count, width) * both)
        return sample, fit_ridge(NoConfig(), sample, _held_out(data, tiling, sample), cost=cost)
    start: Task[Fit[Params]] | Task[None] = ABSENT
    if s.init:
        start = start_from(NoConfig(), given(s.init, starting.coder_of(s).weights), sample)
        if s.iterations == 0:
            return sample, start
    if config.adam is None:
        live = count if s.solver == "lbfgs" else min(count, _STARTING_ROWS)
        memory = 4 * count * width + 12 * live * hidden + 16 * width * (width + hidden)
        cost = Cost(6 * steps * count * width * hidden, memory / s.devices, s.devices)
        return sample, train_on_sample(config, sample, cost=cost)
    batch = config.adam.batch_size
    schedule = learning.fed_schedule(steps, batch, width, hidden)
    feed = feed_rows(Feeding(rows_a_round=schedule.round_steps * batch), source, sample)
    # Two matrices with their moments, gradients and kept copies; then scores and dense codes.
    codes = 2 + config.learner.build().decodings
    skip = width * not_none(tiling.target) if s.skip else 0
    weights = hidden * (width + (tiling.target or width)) + skip
    divided = (40 * weights + 8 * codes * batch * hidden) / s.devices
    held = divided + 8 * both * (count + schedule.round_steps * batch)
    cost = Cost(4 * steps * batch * (width * hidden + skip), held, s.devices, gathers=True)
    watched = _held_out(data, tiling, sample, count) if len(data.validation) else ABSENT
    return sample, train_on_feed(config, sample, feed, watched, start, cost=cost)


def plan(s: LearnSettings, data: Dataset) -> Task[Trained]:
    (sample, fit), tiling = training_tasks(s, data), Tiling.for_data(data, s.patch_size)
    learner = learner_of(s, tiling.target)
    surveyed: Task[FeatureStats] | Task[None] = ABSENT
    if len(data.validation):
        rows = len(validation_examples(data, tiling)) * tiling.tiles
        size = tiling.width * not_none(s.hidden)
        cost = Cost(4 * rows * size, 4 * rows * tiling.width + 16 * size)
        held_out = _held_out(data, tiling, sample)
        surveyed = survey_units(Surveying(learner=learner), fit, held_out, cost=cost)
    gathering = Gathering(learner=learner, tiling=tiling)
    return gather(gathering, *sample.inputs, sample, fit, surveyed)
