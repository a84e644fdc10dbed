"""Train any learner on rows, and measure the code that it has learnt."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.errors import UsageError
from sae_jax.kernels.blocks import block_rows
from sae_jax.kernels.compiler import exact_dot, on_cpu
from sae_jax.kernels.sparse_products import take
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import PROGRESS, Learner, LearnerState, Solver, skip_path, takes_targets
from sae_jax.ops.random import keys
from sae_jax.ops.whitening import half_whitening
from sae_jax.optimize import lbfgs, minibatch, optimizers
from sae_jax.optimize.process import (
    ROUND_FLOPS,
    UNRECORDED,
    Fit,
    History,
    Process,
    Terms,
    all_finite,
    once,
    status_if,
    total,
)
from sae_jax.settings import ComponentConfig, Config, Scalar, not_none, traced

MEASURED_ROWS = 50_000
_ROUND_VALUES = 2**24
PEAKS_PER_UNIT = 6
"""How many of its strongest rows are kept for each unit."""
_SKIP_SCALE = 3.0
"""The skip term is multiplied by this over the square root of the inputs, so that one learning rate
suits it at any width. It starts at zero, since starting at the ridge solution is no faster."""


class MinibatchConfig(Config):
    """Training on minibatches. A setting is None if the optimiser lacks it or keeps its default."""

    batch_size: int
    optimizer: str
    learning_rate: Scalar | None = traced()
    beta1: Scalar | None = traced()
    beta2: Scalar | None = traced()
    precondition: bool = False
    """Whether the encoder trains on partly whitened rows. The whitening is folded into its kernel.
    """
    skip: bool = False
    """Whether a linear map of the rows, trained with the code, predicts a part of the targets."""


class LearnerConfig(Config):
    learner: ComponentConfig[Learner]
    seed: int = traced()
    iterations: int | None
    """None for a learner that keeps its initial parameters."""
    minibatch: MinibatchConfig | None
    """How to train on minibatches, by any optimiser. None selects the full-batch solver."""


class TrainingState(NamedTuple):
    """The learner's own state, and the matrix that preconditions its inputs."""

    state: LearnerState
    whitening: jax.Array | None


class _LloydState(NamedTuple):
    params: Params
    losses: jax.Array
    passes: jax.Array


def _lloyd(learner: Learner, key: jax.Array, x: jax.Array, passes: int) -> Process[Fit[Params]]:
    def start() -> _LloydState:
        return _LloydState(learner.init(key, x), jnp.full(passes, UNRECORDED, float), jnp.int32(0))

    def advance(state: _LloydState, number: jax.Array) -> _LloydState:
        params, terms = learner.refit(state.params, x)
        return _LloydState(params, state.losses.at[number].set(total(terms)), number + 1)

    def history(state: _LloydState) -> History:
        return {"step": jnp.arange(passes), "loss": state.losses}

    return Process(
        start,
        advance,
        lambda state: jnp.where(state.passes < passes, state.passes / passes, 1),
        lambda s: Fit(s.params, s.losses[-1], history(s), status_if(all_finite(s))),
        history,
    )


def _split_skip(params: Params, scale: float = 1.0) -> tuple[Params, Params]:
    """Separate the learner's own layers from the skip layer, which is multiplied by `scale`."""
    own = {name: layer for name, layer in params.items() if name != "skip"}
    return own, {"skip": {"kernel": scale * params["skip"]["kernel"]}} if "skip" in params else {}


def solvers_of(kind: type[Learner]) -> list[Solver]:
    # L-BFGS needs a cost that stays the same from step to step, and a state would change it.
    has_cost = kind.step is Learner.step or kind.loss is not Learner.loss
    return [solver for solver in kind.solvers if solver != "lbfgs" or has_cost]


def streaming_schedule(steps: int, batch_size: int, inputs: int, hidden: int) -> minibatch.Schedule:
    """Plan rounds of streamed rows that are short enough to fit in memory and to stop promptly."""
    flops = 4 * batch_size * inputs * hidden * on_cpu()
    # An accelerator waits for the host between rounds, so its own are longer.
    share = batch_size * inputs / (_ROUND_VALUES * (1 if on_cpu() else 4))
    stream = minibatch.OnePassStream(steps * batch_size, batch_size)
    return minibatch.Schedule((stream,), steps, max(flops, share * ROUND_FLOPS))


def learn(
    config: LearnerConfig,
    x: jax.Array,
    y: jax.Array | None = None,
    *,
    read_batch: Callable[[jax.Array], Sequence[jax.Array]] | None = None,
    watch: Callable[[Params], Terms] | None = None,
    saved: Params | None = None,
) -> Process[Fit[Params]]:
    """Train a learner to reconstruct the rows `x` or, on minibatches, to predict the targets `y`.

    For streamed data, `read_batch` maps row numbers within a round of `streaming_schedule` to those
    rows and any targets. `x` and `y` are then only a sample to initialise from. `watch` computes
    metrics whenever the curves are drawn. `saved` holds an earlier model's parameters to continue
    from.
    """
    learner, (init_key, key) = config.learner.build(), keys(config.seed)
    views, skip_scale = (x,) if y is None else (x, y), _SKIP_SCALE / x.shape[1] ** 0.5
    if y is not None and not (config.minibatch and takes_targets(learner)):
        raise UsageError(
            f"{config.learner.name} cannot predict targets. That needs an untied learner, trained "
            "by minibatches, whose `step` or `loss` takes `y`."
        )

    def init(key: jax.Array) -> tuple[Params, TrainingState]:
        whitening = (
            half_whitening(x) if config.minibatch and config.minibatch.precondition else None
        )
        if saved is not None:
            params, skip = _split_skip(saved, 1 / skip_scale)
            params = learner.unconstrain(params)
        else:
            params, skip = learner.init(key, x if whitening is None else x @ whitening), Params()
            if y is not None and not_none(config.minibatch).skip:
                skip["skip"] = {"kernel": jnp.zeros((x.shape[1], y.shape[1]))}
        state = learner.start(params)
        # At progress 0 JumpReLU sets the scale of its thresholds, which a saved model has already.
        progress = jnp.full((), 0.0 if saved is None else 1e-9)
        state = state | {PROGRESS: progress} if PROGRESS in state else state
        return params | skip, TrainingState(state, whitening)

    def step(
        params: Params, training: TrainingState, key: jax.Array, rows: Sequence[jax.Array]
    ) -> tuple[Terms, TrainingState]:
        (state, whitening), (numbers,) = training, rows
        batch = read_batch(numbers) if read_batch else [take(view, numbers) for view in views]
        if whitening is not None:  # Only the input is whitened, so it needs a separate target.
            batch = [batch[0] @ whitening, batch[-1]]
        if "skip" in params:
            batch = [batch[0], batch[1] - skip_scale * skip_path(params, batch[0])]
        terms, after = learner.step(learner.constrain(_split_skip(params)[0]), state, key, *batch)
        if PROGRESS in state:
            after = after | {PROGRESS: state[PROGRESS] + 1 / steps}
        return terms, TrainingState(after, whitening)

    def export(params: Params, training: TrainingState) -> Params:
        params, skip = _split_skip(params, skip_scale)
        params = learner.finish(learner.constrain(params), training.state) | skip
        if training.whitening is None:
            return params
        return params | {
            name: params[name] | {"kernel": exact_dot(training.whitening, params[name]["kernel"])}
            for name in params.keys() & {"encoder", "skip"}
        }

    if not (learner.solvers and config.iterations):
        return once(lambda: Fit(export(*init(init_key)), jnp.zeros(()), {}, jnp.int32(0)))
    steps, flops = not_none(config.iterations), 10 * x.shape[1] * learner.hidden
    if (training := config.minibatch) is not None:
        if read_batch:
            schedule = streaming_schedule(steps, training.batch_size, x.shape[1], learner.hidden)
        else:
            stream = minibatch.IndexStream(len(x), training.batch_size)
            schedule = minibatch.Schedule((stream,), steps, flops * stream.batch)
        peak = 1.0 if training.learning_rate is None else training.learning_rate
        rates = minibatch.rate_schedule(peak, "decay", steps)
        optimizer = optimizers.named(training.optimizer, rates, training.beta1, training.beta2)
        problem = minibatch.TrainingProblem(init, step, export)
        return minibatch.minimise(problem, optimizer, schedule, (init_key, key), watch=watch)
    if "lloyd" in learner.solvers:
        return _lloyd(learner, init_key, x, steps)
    return lbfgs.minimise(
        lambda params: learner.loss(learner.constrain(params), key, x),
        lambda: learner.init(init_key, x),
        steps,
        flops * len(x),
    ).then(lambda fit: fit._replace(params=export(fit.params, TrainingState({}, None))))


class _CodeSums(NamedTuple):
    """Sums over rows, of the codes h and of the predictions p of the targets y."""

    error: jax.Array  # (p - y)^2
    overlap: jax.Array  # p y
    power: jax.Array  # p^2
    size: jax.Array  # |h|
    active: jax.Array  # |h| > active_above
    firings: jax.Array  # |h| > firing_above, for each unit


type _Scanned = tuple[_CodeSums, jax.Array, jax.Array]


def _scan_codes(
    learner: Learner,
    params: Params,
    x: jax.Array,
    y: jax.Array,
    weight: ArrayLike = 1.0,
    active_above: ArrayLike = 0.0,
    firing_above: ArrayLike = 0.0,
) -> _Scanned:
    """Encode and decode `x` in blocks. Return the sums, and each unit's peaks and their rows.

    `weight` multiplies each column's error. Under `jit`, unused results are never computed.
    """
    size = min(len(x), max(256, block_rows(learner.hidden)))

    def add(carry: _Scanned, start: jax.Array) -> tuple[_Scanned, None]:
        sums, peaks, peak_rows = carry
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        rows, truth = (view[numbers.clip(max=len(x) - 1)] for view in (x, y))
        codes, is_real = learner.encode(params, rows), (numbers < len(x))[:, None]
        predicted = learner.decode(params, codes) + skip_path(params, rows)
        sizes = jnp.abs(jnp.where(is_real, codes, 0))
        block = _CodeSums(
            error=jnp.sum(is_real * weight * (predicted - truth) ** 2),
            overlap=jnp.sum(is_real * predicted * truth),
            power=jnp.sum(is_real * predicted**2),
            size=sizes.sum(),
            active=jnp.sum(sizes > active_above, dtype=float),
            firings=jnp.sum(sizes > firing_above, axis=0),
        )
        peaks, places = jax.lax.top_k(jnp.hstack([peaks, sizes.T]), PEAKS_PER_UNIT)
        earlier = jnp.take_along_axis(peak_rows, places.clip(max=PEAKS_PER_UNIT - 1), axis=1)
        peak_rows = jnp.where(places < PEAKS_PER_UNIT, earlier, start + places - PEAKS_PER_UNIT)
        return (jax.tree.map(jnp.add, sums, block), peaks, peak_rows), None

    zero, peaks = jnp.zeros(()), jnp.zeros((learner.hidden, PEAKS_PER_UNIT))
    first = _CodeSums(zero, zero, zero, zero, zero, peaks[:, 0]), peaks, peaks.astype(jnp.int32)
    return jax.lax.scan(add, first, jnp.arange(0, len(x), size, dtype=jnp.int32))[0]


class CodeMetrics(NamedTuple):
    cost: jax.Array
    mean_activation: jax.Array
    active_units: jax.Array
    dead_units: jax.Array
    explained_variance: jax.Array


def code_metrics(config: LearnerConfig, params: Params, x: jax.Array) -> CodeMetrics:
    """Return the final cost and a summary of the whole code, on the first rows of `x`.

    A dense code has no exact zeros, so sizes are compared with a row's typical largest code. A
    unit is active on a row above a tenth of that, and dead if it never exceeds a hundredth.
    """
    learner, x = config.learner.build(), jnp.asarray(x[:MEASURED_ROWS])
    peak = jnp.abs(learner.encode(params, x[:1000])).max(axis=1).mean()
    sums, *_ = _scan_codes(learner, params, x, x, active_above=peak / 10, firing_above=peak / 100)
    error = sums.error
    if not learner.decodes:  # Use the error at the best gain of the reconstruction.
        error = jnp.sum(x**2) - sums.overlap**2 / (sums.power + 1e-30)
    cost = 0.5 * error / len(x)
    if {"adam", "lbfgs"}.intersection(learner.solvers):
        cost = total(learner.step(params, learner.start(params), keys(config.seed)[1], x)[0])
    return CodeMetrics(
        cost,
        mean_activation=sums.size / (len(x) * learner.hidden),
        active_units=sums.active / len(x),
        dead_units=jnp.sum(sums.firings == 0),
        explained_variance=1 - error / (len(x) * x.var(axis=0).sum() + 1e-30),
    )


class FeatureStats(NamedTuple):
    fvu: jax.Array
    """The fraction of variance unexplained, pooled over all rows and columns."""
    density: jax.Array
    """For each unit, the share of rows whose code is not zero."""
    peaks: jax.Array
    """The sizes of each unit's largest codes, in descending order: (hidden, EXAMPLES)."""
    peak_rows: jax.Array


def feature_stats(
    learner: Learner, params: Params, x: jax.Array, y: jax.Array, scale: jax.Array
) -> FeatureStats:
    """Measure each unit, and how well `x` predicts `y` once its columns are times `scale`."""
    weight = (scale / scale.max()) ** 2
    sums, peaks, peak_rows = _scan_codes(learner, params, x, y, weight)
    variance = len(x) * jnp.sum(weight * y.var(axis=0))
    return FeatureStats(sums.error / variance, sums.firings / len(x), peaks, peak_rows)
