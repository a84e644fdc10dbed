"""The stages of `learn`: scale a sample of the rows, train, and measure on validation rows."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset, Split
from sae_jax.data.lazy import LazyArray, widened
from sae_jax.data.shuffle import ReadAhead, Shuffle
from sae_jax.engine import tasks
from sae_jax.engine.tasks import ABSENT, BatchSource, Cost, NoConfig, Task, device_stage, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.kernels.compiler import in_this_context
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.learner import Learner
from sae_jax.models.learning import FeatureStats, LearnerConfig, feature_stats
from sae_jax.models.linear import RidgePath
from sae_jax.ops.random import host_generator
from sae_jax.ops.scaling import Scaling, fit_scaling, shared_scaling
from sae_jax.optimize.process import Fit, History, Process, Status, Terms, once
from sae_jax.settings import ComponentConfig, Config, not_none
from sae_jax.studies.learn import sharing, warm_start
from sae_jax.studies.learn.coder import Coder, CoderWeights, learner_of
from sae_jax.studies.learn.exchange import unit_gains
from sae_jax.studies.learn.settings import BASELINES, RIDGE, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import learner_config

_SAMPLED_ROWS, _VALUES_IN_MEMORY = 8192, 2**25
_RIDGES = np.logspace(2, -6, 9)


class TilingConfig(Config):
    tiling: Tiling
    rows: int | None = None
    """The most rows to take."""


class RowSampleConfig(Config):
    tiling: Tiling
    rows: int
    scale: str


class RowStreamConfig(Config):
    rows_per_round: int


class CoderConfig(Config):
    learner: ComponentConfig[Learner]
    tiling: Tiling


class TrainingSample(NamedTuple):
    """Scaled training rows in random order, with a transcoder's targets and their scaling."""

    rows: np.ndarray
    scaling: Scaling
    targets: np.ndarray | None = None
    target: Scaling | None = None


class ValidationRows(NamedTuple):
    """Scaled validation rows, with a transcoder's targets."""

    rows: np.ndarray
    targets: np.ndarray | None
    scale: np.ndarray
    """Multiplies the error of each column before the errors are pooled."""


class StreamedRows(NamedTuple):
    """One round's training rows, beside any targets. The device applies the offset and scale."""

    rows: np.ndarray
    offset: np.ndarray
    scale: np.ndarray


class LearnResult(NamedTuple):
    weights: CoderWeights
    status: Status
    history: History
    feature_stats: FeatureStats | None
    """None where there are no validation rows."""


def rows_in_memory(width: int) -> int:
    """How many rows to keep in memory for one purpose, such as validation."""
    return max(_SAMPLED_ROWS, _VALUES_IN_MEMORY // width)


def validation_examples(data: Dataset, tiling: Tiling) -> Split:
    return data.validation[: max(1, rows_in_memory(tiling.width) // tiling.tiles)]


@host_stage
def training_rows(c: TilingConfig, _: ProgressCallback, train: Split) -> LazyArray:
    return c.tiling.training_rows(train)


@host_stage
def sample_rows(c: RowSampleConfig, _: ProgressCallback, training: LazyArray) -> TrainingSample:
    chosen = host_generator(0, "sample").choice(len(training), c.rows, replace=False)
    rows, targets = np.split(widened(training[chosen]), [c.tiling.width], axis=1)
    fit = fit_scaling if (by_column := c.scale == "columns") else shared_scaling
    if c.tiling.views:
        # No view may count for more because of its units or its width.
        scaling = Scaling.beside([*map(fit, c.tiling.split_views(rows))])
        scaling = scaling.times(c.tiling.view_weights(scaling.rows(rows)))
    else:
        scaling = fit(rows)
    if not c.tiling.target:
        return TrainingSample(scaling.rows(rows), scaling)
    target = fit_scaling(targets, bend=False).unbounded() if by_column else shared_scaling(targets)
    return TrainingSample(scaling.rows(rows), scaling, target.rows(targets), target)


@host_stage
def stream_rows(
    c: RowStreamConfig, _: ProgressCallback, training: LazyArray, sample: TrainingSample
) -> BatchSource:
    shuffle = Shuffle(training)
    scaling = Scaling.beside([sample.scaling, sample.target]) if sample.target else sample.scaling

    def read(round_number: int) -> StreamedRows:
        rows = shuffle.read(round_number * c.rows_per_round, c.rows_per_round)
        # Scaling is slow on the host, so it is left to the device unless it clips or needs float64.
        if rows.itemsize <= 4 and not np.isfinite(scaling.high).any():
            return StreamedRows(rows, scaling.offset, scaling.scale)
        return StreamedRows(scaling.rows(rows), np.array(0.0), np.array(1.0))

    return BatchSource(ReadAhead(in_this_context(read)))


@host_stage
def scale_held_out(
    c: TilingConfig, _: ProgressCallback, split: Split, sample: TrainingSample
) -> ValidationRows:
    rows = c.tiling.input_rows(split)[: c.rows]
    if sample.target is None:
        scale = sample.scaling.scale * c.tiling.view_weights(rows)
        return ValidationRows(sample.scaling.rows(rows), None, scale)
    targets = sample.target.rows(not_none(c.tiling.target_rows(split))[: c.rows])
    return ValidationRows(sample.scaling.rows(rows), targets, sample.target.scale)


def _validate(learner: Learner, params: Params, validation: ValidationRows) -> FeatureStats:
    rows, targets, scale = jax.tree.map(jnp.asarray, validation)
    with jax.default_matmul_precision("highest"):
        return feature_stats(learner, params, rows, rows if targets is None else targets, scale)


def _as_fit(params: Params) -> Fit[Params]:
    """The result of a stage that finds parameters without training."""
    params = jax.tree.map(lambda array: np.asarray(array, jnp.result_type(float)), params)
    return Fit(params, jnp.zeros(()), {}, jnp.int32(Status.OK))


@host_stage
def start_from(
    _: NoConfig, __: ProgressCallback, weights: CoderWeights, sample: TrainingSample
) -> Fit[Params]:
    if sample.scaling.is_compressed:
        raise UsageError(
            f"{flag('init')} cannot follow compressed tails. Give {flag('scale')}=shared."
        )
    return _as_fit(weights.rescaled(sample.scaling, sample.target or sample.scaling))


@tasks.kept
@device_stage
def train_on_stream(
    c: LearnerConfig,
    sample: TrainingSample,
    streamed: StreamedRows,
    validation: ValidationRows | None,
    start: Fit[Params] | None,
) -> Process[Fit[Params]]:
    rows, targets = jax.tree.map(jnp.asarray, (sample.rows, sample.targets))

    def batch(numbers: jax.Array) -> list[jax.Array]:
        x = (jnp.asarray(streamed.rows)[numbers].astype(float) - streamed.offset) / streamed.scale
        return [x] if targets is None else jnp.split(x, [rows.shape[1]], axis=1)

    def watch(params: Params) -> Terms:
        stats = _validate(c.learner.build(), params, not_none(validation))
        dead = jnp.sum(stats.density == 0)
        return {"val_fvu": stats.fvu, "l0": stats.density.sum(), "dead_units": dead}

    saved = start and start.params
    return learning.learn(
        c, rows, targets, read_batch=batch, watch=validation and watch, saved=saved
    )


@tasks.kept
@device_stage
def train_on_sample(c: LearnerConfig, sample: TrainingSample) -> Process[Fit[Params]]:
    learner, rows = c.learner.build(), jnp.asarray(sample.rows)

    def scale_decoder(fit: Fit[Params]) -> Fit[Params]:
        """Fit one gain by least squares, for a learner whose training makes no decoder."""
        x = rows[:_SAMPLED_ROWS]
        rebuilt = learner.decode(fit.params, learner.encode(fit.params, x))
        gain = jnp.sum(rebuilt * x) / (jnp.sum(rebuilt**2) + 1e-30)
        decoder = {name: gain * part for name, part in decoder_of(fit.params).items()}
        return fit._replace(params=fit.params | {"decoder": decoder})

    process = learning.learn(c, rows)
    return process if learner.decodes else process.then(scale_decoder)


@host_stage
def fit_ridge(
    _: NoConfig, __: ProgressCallback, sample: TrainingSample, validation: ValidationRows
) -> Fit[Params]:
    path, (rows, truth, scale) = RidgePath(sample.rows, not_none(sample.targets)), validation
    predict = path.predictions(rows)
    best = min(_RIDGES, key=lambda ridge: np.sum(((predict(ridge) - not_none(truth)) * scale) ** 2))
    kernel, bias, basis = path.at(best)
    params = {
        "encoder": {"kernel": np.zeros((rows.shape[1], 1)), "bias": np.zeros(1)},
        "decoder": {"kernel": np.zeros((1, len(bias))), "bias": bias},
        "skip": {"kernel": kernel if basis is None else basis @ kernel},
    }
    return _as_fit(cast(Params, params))


@device_stage
def measure_units(c: CoderConfig, fit: Fit[Params], rows: ValidationRows) -> Process[FeatureStats]:
    return once(lambda: _validate(c.learner.build(), fit.params, rows))


@host_stage
def finish_model(
    c: CoderConfig,
    report: ProgressCallback,
    training: LazyArray,
    sample: TrainingSample,
    fit: Fit[Params],
    stats: FeatureStats | None,
) -> LearnResult:
    weights = CoderWeights(fit.params, sample.scaling, target=sample.target)
    # Where all columns share one scale, a gain makes the codes equal to those of the export.
    has_one_scale = weights.output_scaling.scale.ndim == 0
    gains = unit_gains(c.learner.build(), weights) if has_one_scale else None
    if gains is not None and np.isfinite(gains).all():
        weights = weights._replace(gain=gains.astype(sample.rows.dtype))
        stats = stats and stats._replace(peaks=stats.peaks * gains[:, None])
    status = Status(int(fit.status))
    if c.tiling.views and c.learner.name not in BASELINES and status != Status.DIVERGED:
        coder = Coder(c.learner, weights, c.tiling)
        weights = weights._replace(sharing=sharing.compare_views(coder, training, report))
    history = {name: curve for name, curve in fit.history.items() if name != "epoch"}
    return LearnResult(weights, status, history, stats)


def _validation_task(
    data: Dataset, tiling: Tiling, sample: Task[TrainingSample], rows: int | None = None
) -> Task[ValidationRows]:
    examples = validation_examples(data, tiling)[:rows]
    name = f"{data.description['fingerprint']}, {len(examples)} of validation"
    config = TilingConfig(tiling=tiling, rows=rows)
    return scale_held_out(config, tasks.given(name, examples), sample)


def learning_of(s: LearnSettings, target_width: int | None = None) -> LearnerConfig:
    seed = 0 if s.learner in BASELINES else s.seed
    return learner_config(s, learner_of(s, target_width), seed=seed)


def training_tasks(
    s: LearnSettings, data: Dataset
) -> tuple[Task[TrainingSample], Task[Fit[Params]]]:
    """The task that samples and scales the rows, and the task that fits the parameters."""
    tiling = Tiling.for_data(data, s.patch_size)
    config, train = learning_of(s, tiling.target), data.train[: s.train_size]
    examples = tasks.given(f"{data.description['fingerprint']}, {s.train_size} examples", train)
    training = training_rows(TilingConfig(tiling=tiling), examples)

    width, hidden, steps = tiling.width, not_none(s.hidden), config.iterations or 1
    count = max(_SAMPLED_ROWS, hidden) if config.minibatch else 2 * rows_in_memory(width)
    count, columns = min(count, len(train) * tiling.patches), width + (tiling.target or 0)
    sampling = RowSampleConfig(tiling=tiling, rows=count, scale=not_none(s.scale))
    sample = sample_rows(sampling, training, cost=Cost(100 * count * columns, 12 * count * columns))
    if s.learner == RIDGE:
        cost = Cost(4 * count * width * columns, (12 * count + 32 * min(count, width)) * columns)
        validating = _validation_task(data, tiling, sample)
        return sample, fit_ridge(NoConfig(), sample, validating, cost=cost)

    start: Task[Fit[Params]] | Task[None] = ABSENT
    if s.init:
        saved = cast(Coder, warm_start.load_model(s.init).predictor).weights
        start = start_from(NoConfig(), tasks.given(s.init, saved), sample)
        if s.iterations == 0:
            return sample, start
    if config.minibatch is None:
        coded_rows = count if s.solver == "lbfgs" else min(count, _SAMPLED_ROWS)
        total = 4 * count * width + 12 * coded_rows * hidden + 16 * width * (width + hidden)
        cost = Cost(6 * steps * count * width * hidden, total / s.devices, s.devices)
        return sample, train_on_sample(config, sample, cost=cost)

    batch = config.minibatch.batch_size
    round_rows = batch * learning.streaming_schedule(steps, batch, width, hidden).round_steps
    stream = stream_rows(RowStreamConfig(rows_per_round=round_rows), training, sample)
    skip = width * not_none(tiling.target) if s.skip else 0
    parameters = hidden * (width + (tiling.target or width)) + skip
    codes = (2 + config.learner.build().decodings) * batch * hidden
    # Devices divide the parameters (with their moments, gradients and saved copies) and the dense
    # codes among them. Each holds all the rows.
    memory = (40 * parameters + 8 * codes) / s.devices + 8 * columns * (count + round_rows)
    cost = Cost(
        4 * steps * batch * (width * hidden + skip), memory, s.devices, uses_sparse_products=True
    )
    validation = _validation_task(data, tiling, sample, count) if len(data.validation) else ABSENT
    return sample, train_on_stream(config, sample, stream, validation, start, cost=cost)


def plan(s: LearnSettings, data: Dataset) -> Task[LearnResult]:
    (sample, fit), tiling = training_tasks(s, data), Tiling.for_data(data, s.patch_size)
    config = CoderConfig(learner=learner_of(s, tiling.target), tiling=tiling)
    stats: Task[FeatureStats] | Task[None] = ABSENT
    if len(data.validation):
        rows = len(validation_examples(data, tiling)) * tiling.tiles
        size = tiling.width * not_none(s.hidden)
        cost = Cost(4 * rows * size, 4 * rows * tiling.width + 16 * size)
        stats = measure_units(config, fit, _validation_task(data, tiling, sample), cost=cost)
    return finish_model(config, *sample.inputs, sample, fit, stats)
