"""The stages of `learn`: sample and scale, feed, train, and survey the validation rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset, Split
from sae_jax.data.lazy import Lazy, widened
from sae_jax.data.shuffle import ReadAhead, Shuffle
from sae_jax.engine.tasks import (
    ABSENT,
    Cost,
    Feed,
    Nothing,
    Task,
    device_stage,
    given,
    host_stage,
    kept,
)
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.learner import Learner
from sae_jax.models.learning import Learning, Survey, survey
from sae_jax.ops.batches import Report
from sae_jax.ops.compiler import in_this_context
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling, fit_scaling, shared_scaling
from sae_jax.optimize.process import Fit, History, Process, Status, Terms, once
from sae_jax.settings import Chosen, Config, known
from sae_jax.studies.learn import starting
from sae_jax.studies.learn.coder import Tiling, Weights, learner_of
from sae_jax.studies.learn.exchange import unit_gains
from sae_jax.studies.learn.settings import PCA, LearnSettings
from sae_jax.studies.learner_settings import learning_with

_STARTING_ROWS = 8192
_HELD_VALUES = 2**25


def most_held(width: int) -> int:
    """How many rows to keep in memory for one purpose, such as validation."""
    return max(_STARTING_ROWS, _HELD_VALUES // width)


class Cutting(Config):
    tiling: Tiling


class Sampling(Config):
    rows: int
    scale: str


class Sample(NamedTuple):
    """Scaled training rows in random order."""

    rows: np.ndarray
    scaling: Scaling


class Feeding(Config):
    rows_a_round: int


class Round(NamedTuple):
    """Training rows, and the scaling that is still to be done."""

    rows: np.ndarray
    offset: np.ndarray
    scale: np.ndarray


class Surveying(Config):
    learner: Chosen[Learner]


class Gathering(Config):
    learner: Chosen[Learner]
    is_shared: bool


class Trained(NamedTuple):
    weights: Weights
    status: Status
    history: History
    survey: Survey | None
    """None where there are no validation rows."""


@host_stage
def training_rows(c: Cutting, _: Report, train: Split) -> Lazy:
    return c.tiling.training_rows(train)


@host_stage
def sample_rows(c: Sampling, _: Report, training: Lazy) -> Sample:
    rows = widened(
        training[host_generator(0, "sample").choice(len(training), c.rows, replace=False)]
    )
    scaling = fit_scaling(rows) if c.scale == "columns" else shared_scaling(rows)
    return Sample(scaling.rows(rows), scaling)


@host_stage
def feed_rows(c: Feeding, _: Report, training: Lazy, sample: Sample) -> Feed:
    shuffle = Shuffle(training)

    def read(number: int) -> Round:
        rows, scaling = shuffle.read(number * c.rows_a_round, c.rows_a_round), sample.scaling
        # The host is slow to widen and scale rows, so it does only what a device cannot.
        if rows.itemsize <= 4 and not np.isfinite(scaling.high).any():
            return Round(rows, scaling.offset, scaling.scale)
        return Round(scaling.rows(rows), np.array(0.0), np.array(1.0))

    return Feed(ReadAhead(in_this_context(read)))


def _surveyed(learner: Chosen[Learner], params: Params, held_out: Sample) -> Survey:
    rows, scale = jnp.asarray(held_out.rows), jnp.asarray(held_out.scaling.scale)
    with jax.default_matmul_precision("highest"):
        return survey(learner.build(), params, rows, scale)


@kept
@device_stage
def train_on_feed(
    c: Learning, sample: Sample, fed: Round, watched: Sample | None, start: Fit[Params] | None
) -> Process[Fit[Params]]:
    def batch(numbers: jax.Array) -> list[jax.Array]:
        return [(jnp.asarray(fed.rows)[numbers].astype(float) - fed.offset) / fed.scale]

    def watch(params: Params) -> Terms:
        found = _surveyed(c.learner, params, known(watched))
        dead = jnp.sum(found.density == 0)
        return {"val_fvu": found.fvu, "l0": found.density.sum(), "dead_units": dead}

    rows, saved = jnp.asarray(sample.rows), start and start.params
    return learning.learn(c, rows, fed=batch, watch=watched and watch, saved=saved)


@host_stage
def start_from(_: Nothing, __: Report, weights: Weights, sample: Sample) -> Fit[Params]:
    params = starting.rescaled(weights, sample.scaling).params
    return Fit(params, jnp.zeros(()), {}, jnp.int32(Status.OK))


@kept
@device_stage
def train_on_sample(c: Learning, sample: Sample) -> Process[Fit[Params]]:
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
def scale_held_out(_: Nothing, __: Report, rows: np.ndarray, sample: Sample) -> Sample:
    return Sample(sample.scaling.rows(rows), sample.scaling)


@device_stage
def survey_units(c: Surveying, fit: Fit[Params], held_out: Sample) -> Process[Survey]:
    return once(lambda: _surveyed(c.learner, fit.params, held_out))


@host_stage
def gather(
    c: Gathering, _: Report, sample: Sample, fit: Fit[Params], surveyed: Survey | None = None
) -> Trained:
    history = {name: curve for name, curve in fit.history.items() if name != "epoch"}
    weights = Weights(fit.params, sample.scaling)
    # With one scale, codes are in the data's units, and equal those of the export.
    gains = unit_gains(c.learner.build(), fit.params, sample.scaling) if c.is_shared else None
    if gains is not None and np.isfinite(gains).all():
        weights = weights._replace(gain=gains.astype(sample.rows.dtype))
        surveyed = surveyed and surveyed._replace(peaks=surveyed.peaks * gains[:, None])
    return Trained(weights, Status(int(fit.status)), history, surveyed)


def validation_rows(data: Dataset, tiling: Tiling) -> np.ndarray:
    return tiling.rows(data.validation.x[: max(1, most_held(tiling.width) // tiling.tiles)])


def _held_out(
    data: Dataset, tiling: Tiling, sample: Task[Sample], most: int | None = None
) -> Task[Sample]:
    rows = validation_rows(data, tiling)[:most]
    name = f"{data.description['fingerprint']}, {len(rows)} of validation, {tiling.tile}"
    return scale_held_out(Nothing(), given(name, rows), sample)


def learning_of(s: LearnSettings) -> Learning:
    return learning_with(s, learner_of(s), seed=s.seed * bool(s.learner != PCA))


def training_tasks(s: LearnSettings, data: Dataset) -> tuple[Task[Sample], Task[Fit[Params]]]:
    config, tiling = learning_of(s), Tiling.of(data.schemas[0], s.patch_size)
    train, width, hidden = data.train[: s.train_size], tiling.width, known(s.hidden)
    examples = given(f"{data.description['fingerprint']}, {s.train_size} examples", train)
    source, steps = training_rows(Cutting(tiling=tiling), examples), config.iterations or 1
    count = max(_STARTING_ROWS, hidden) if config.adam else 2 * most_held(width)
    count = min(count, len(train) * tiling.patches)
    sampling = Sampling(rows=count, scale=known(s.scale))
    sample = sample_rows(sampling, source, cost=Cost(100 * count * width, 12 * count * width))
    start: Task[Fit[Params]] | Task[None] = ABSENT
    if s.init:
        start = start_from(Nothing(), given(s.init, starting.coder_of(s).weights), sample)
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
    divided = (80 * width * hidden + 8 * codes * batch * hidden) / s.devices
    held = divided + 8 * width * (count + schedule.round_steps * batch)
    cost = Cost(4 * steps * batch * width * hidden, held, s.devices, gathers=True)
    watched = _held_out(data, tiling, sample, count) if len(data.validation) else ABSENT
    return sample, train_on_feed(config, sample, feed, watched, start, cost=cost)


def plan(s: LearnSettings, data: Dataset) -> Task[Trained]:
    sample, fit = training_tasks(s, data)
    gathering = Gathering(learner=learner_of(s), is_shared=s.scale == "shared")
    if not len(data.validation):
        return gather(gathering, sample, fit)
    tiling = Tiling.of(data.schemas[0], s.patch_size)
    rows, size = len(validation_rows(data, tiling)), tiling.width * known(s.hidden)
    cost = Cost(4 * rows * size, 4 * rows * tiling.width + 16 * size)
    held_out = _held_out(data, tiling, sample)
    surveyed = survey_units(Surveying(learner=learner_of(s)), fit, held_out, cost=cost)
    return gather(gathering, sample, fit, surveyed)
