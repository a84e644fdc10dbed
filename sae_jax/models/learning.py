"""Train any learner on rows, and measure the code that it has learnt."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.errors import UsageError
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import PROGRESS, Learner, Solver, State, skip_path, takes_targets
from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.compiler import exact_dot, on_cpu
from sae_jax.ops.random import keys
from sae_jax.ops.sparse_products import take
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
EXAMPLES = 6
_SKIP_PACE = 3.0
"""The skip path is its parameters times this over the root of the inputs, so that one learning rate
suits it at any width. It starts at zero: a start at the ridge solution trains no faster."""


class MinibatchConfig(Config):
    """Training on minibatches. What the optimiser lacks, or chooses itself, is None."""

    batch_size: int
    optimizer: str
    learning_rate: Scalar | None = traced()
    beta1: Scalar | None = traced()
    beta2: Scalar | None = traced()
    precondition: bool = False
    """Whether the encoder learns on partly whitened rows. The whitening ends up in its kernel."""
    skip: bool = False
    """Whether a linear map of the rows, trained with the code, predicts a part of the targets."""


class LearnerConfig(Config):
    learner: ComponentConfig[Learner]
    seed: int = traced()
    iterations: int | None
    """None for a learner that keeps its initial parameters."""
    adam: MinibatchConfig | None
    """Without it, the learner's full-batch solver."""


class CodeMetrics(NamedTuple):
    cost: jax.Array
    mean_activation: jax.Array
    active_units: jax.Array
    dead_units: jax.Array
    explained_variance: jax.Array


class Tracked(NamedTuple):
    """What training carries beside the parameters."""

    state: State
    whitening: jax.Array | None


def _lloyd(learner: Learner, key: jax.Array, x: jax.Array, passes: int) -> Process[Fit[Params]]:
    Carry = tuple[Params, jax.Array, jax.Array]

    def advance(state: Carry, number: jax.Array) -> Carry:
        params, terms = learner.refit(state[0], x)
        return params, state[1].at[number].set(total(terms)), number + 1

    def history(state: Carry) -> History:
        return {"step": jnp.arange(passes), "loss": state[1]}

    return Process(
        lambda: (learner.init(key, x), jnp.full(passes, UNRECORDED, float), jnp.int32(0)),
        advance,
        lambda state: jnp.where(state[2] < passes, state[2] / passes, 1),
        lambda state: Fit(state[0], state[1][-1], history(state), status_if(all_finite(state))),
        history,
    )


def _skip_of(params: Params) -> Params:
    return {name: layer for name, layer in params.items() if name == "skip"}


def _without_skip(params: Params) -> Params:
    return {name: layer for name, layer in params.items() if name != "skip"}


def _paced(skip: Params, factor: float) -> Params:
    return jax.tree.map(lambda kernel: factor * kernel, skip)


def solvers_of(kind: type[Learner]) -> list[Solver]:
    # L-BFGS needs a cost that stays the same from step to step, and a state would change it.
    has_cost = kind.step is Learner.step or kind.loss is not Learner.loss
    return [solver for solver in kind.solvers if solver != "lbfgs" or has_cost]


def fed_schedule(steps: int, batch_size: int, inputs: int, hidden: int) -> minibatch.Schedule:
    """Rounds short enough to stop promptly, and to hold their rows."""
    flops = 4 * batch_size * inputs * hidden * on_cpu()
    # An accelerator waits for the host between rounds, so its own are longer.
    share = batch_size * inputs / (_ROUND_VALUES * (1 if on_cpu() else 4))
    stream = minibatch.Fed(steps * batch_size, batch_size)
    return minibatch.Schedule((stream,), steps, max(flops, share * ROUND_FLOPS))


def learn(
    config: LearnerConfig,
    x: jax.Array,
    y: jax.Array | None = None,
    *,
    fed: Callable[[jax.Array], Sequence[jax.Array]] | None = None,
    watch: Callable[[Params], Terms] | None = None,
    saved: Params | None = None,
) -> Process[Fit[Params]]:
    """Rebuild the rows `x` by any solver, or by minibatches predict the targets `y` from them.

    `fed` gives the rows, and any targets, of a round of `fed_schedule` by number. `x` then only
    starts training. `watch` measures the parameters whenever the curves are shown. `saved` are
    the parameters of an earlier model to go on from.
    """
    learner, (init_key, key) = config.learner.build(), keys(config.seed)
    views, pace = (x,) if y is None else (x, y), _SKIP_PACE / x.shape[1] ** 0.5
    if y is not None and not (config.adam and takes_targets(learner)):
        raise UsageError(
            f"{config.learner.name} cannot predict targets. That needs an untied learner, trained "
            "by minibatches, whose `step` or `loss` takes `y`."
        )

    def init(key: jax.Array) -> tuple[Params, Tracked]:
        whitening = half_whitening(x) if config.adam and config.adam.precondition else None
        if saved is not None:
            params, skip = learner.unconstrain(_without_skip(saved)), _skip_of(saved)
        else:
            params, skip = learner.init(key, x if whitening is None else x @ whitening), Params()
            if y is not None and not_none(config.adam).skip:
                skip["skip"] = {"kernel": jnp.zeros((x.shape[1], y.shape[1]))}
        state = learner.start(params)
        # A saved model is past the very first step, in which a threshold is first set.
        begun = jnp.full((), 0.0 if saved is None else 1e-9)
        state = state | {PROGRESS: begun} if PROGRESS in state else state
        return params | _paced(skip, 1 / pace), Tracked(state, whitening)

    def step(
        params: Params, tracked: Tracked, key: jax.Array, rows: Sequence[jax.Array]
    ) -> tuple[Terms, Tracked]:
        (state, whitening), (numbers,) = tracked, rows
        batch = fed(numbers) if fed else [take(view, numbers) for view in views]
        batch = batch if whitening is None else [batch[0] @ whitening, batch[-1]]
        if "skip" in params:
            batch = [batch[0], batch[1] - pace * skip_path(params, batch[0])]
        terms, after = learner.step(learner.constrain(_without_skip(params)), state, key, *batch)
        if PROGRESS in state:
            after = after | {PROGRESS: state[PROGRESS] + 1 / steps}
        return terms, Tracked(after, whitening)

    def export(params: Params, tracked: Tracked) -> Params:
        own = learner.finish(learner.constrain(_without_skip(params)), tracked.state)
        params = own | _paced(_skip_of(params), pace)
        if tracked.whitening is None:
            return params
        return params | {
            name: params[name] | {"kernel": exact_dot(tracked.whitening, params[name]["kernel"])}
            for name in params.keys() & {"encoder", "skip"}
        }

    if not (learner.solvers and config.iterations):
        return once(lambda: Fit(export(*init(init_key)), jnp.zeros(()), {}, jnp.int32(0)))
    steps, flops = not_none(config.iterations), 10 * x.shape[1] * learner.hidden
    if (adam := config.adam) is not None:
        if fed:
            schedule = fed_schedule(steps, adam.batch_size, x.shape[1], learner.hidden)
        else:
            stream = minibatch.IndexStream(len(x), adam.batch_size)
            schedule = minibatch.Schedule((stream,), steps, flops * stream.batch)
        peak = 1.0 if adam.learning_rate is None else adam.learning_rate
        rates = minibatch.rate_schedule(peak, "decay", steps)
        optimizer = optimizers.named(adam.optimizer, rates, adam.beta1, adam.beta2)
        problem = minibatch.TrainingProblem(init, step, export)
        return minibatch.minimise(problem, optimizer, schedule, (init_key, key), watch=watch)
    if "lloyd" in learner.solvers:
        return _lloyd(learner, init_key, x, steps)
    return lbfgs.minimise(
        lambda params: learner.loss(learner.constrain(params), key, x),
        lambda: learner.init(init_key, x),
        steps,
        flops * len(x),
    ).then(lambda fit: fit._replace(params=export(fit.params, Tracked({}, None))))


def measure(config: LearnerConfig, params: Params, x: jax.Array) -> CodeMetrics:
    """The final cost, and how the learner's own code behaves on the first rows.

    A unit is active on a row above a tenth of the code's typical peak, and dead if its largest
    value stays under a hundredth of that peak.
    """
    learner, x = config.learner.build(), x[:MEASURED_ROWS]
    peak = jnp.abs(learner.encode(params, x[:1000])).max(axis=1).mean()

    def part(block: jax.Array, fresh: jax.Array) -> dict[str, jax.Array]:
        codes = learner.encode(params, block)
        rebuilt = learner.decode(params, codes) * fresh[:, None]
        size = jnp.abs(codes) * fresh[:, None]
        return {
            "activation": size.sum(),
            "active": jnp.sum(size > peak / 10, dtype=float),
            "alive": jnp.sum(size > peak / 100, axis=0, dtype=float),
            "error": jnp.sum((rebuilt - block * fresh[:, None]) ** 2),
            "overlap": jnp.sum(rebuilt * block),
            "power": jnp.sum(rebuilt**2),
        }

    sums, count = sum_blocks(part, x, block_rows(learner.hidden)), len(x)
    error = sums["error"]
    if not learner.decodes:
        error = jnp.sum(x**2) - sums["overlap"] ** 2 / (sums["power"] + 1e-30)
    cost = 0.5 * error / count
    if {"adam", "lbfgs"}.intersection(learner.solvers):
        cost = total(learner.step(params, learner.start(params), keys(config.seed)[1], x)[0])
    return CodeMetrics(
        cost,
        mean_activation=sums["activation"] / (count * learner.hidden),
        active_units=sums["active"] / count,
        dead_units=jnp.sum(sums["alive"] == 0),
        explained_variance=1 - error / (count * x.var(axis=0).sum() + 1e-30),
    )


class FeatureStats(NamedTuple):
    fvu: jax.Array
    """The squared error over the variance about each column's mean, both pooled over all rows."""
    density: jax.Array
    """For each unit, the share of rows whose code is not zero."""
    peaks: jax.Array
    """(hidden, EXAMPLES): the sizes of each unit's largest codes, in falling order."""
    peak_rows: jax.Array


def feature_stats(
    learner: Learner, params: Params, x: jax.Array, y: jax.Array, scale: jax.Array
) -> FeatureStats:
    """`y` is what `x` should predict, and `scale` gives its columns their weights."""
    size = min(len(x), max(256, block_rows(learner.hidden)))
    weight = (scale / scale.max()) ** 2

    def add(found: FeatureStats, start: jax.Array) -> tuple[FeatureStats, None]:
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        rows, truth = (view[numbers.clip(max=len(x) - 1)] for view in (x, y))
        codes, real = learner.encode(params, rows), (numbers < len(x))[:, None]
        predicted = learner.decode(params, codes) + skip_path(params, rows)
        error = jnp.sum(real * weight * (predicted - truth) ** 2)
        codes = jnp.where(real, codes, 0)
        peaks, places = jax.lax.top_k(jnp.hstack([found.peaks, jnp.abs(codes).T]), EXAMPLES)
        earlier = jnp.take_along_axis(found.peak_rows, places.clip(max=EXAMPLES - 1), axis=1)
        peak_rows = jnp.where(places < EXAMPLES, earlier, start + places - EXAMPLES)
        counts = found.density + jnp.sum(codes != 0, axis=0)
        return FeatureStats(found.fvu + error, counts, peaks, peak_rows), None

    blank = jnp.zeros((learner.hidden, EXAMPLES))
    nothing = FeatureStats(jnp.zeros(()), blank[:, 0], blank, blank.astype(jnp.int32))
    sums, _ = jax.lax.scan(add, nothing, jnp.arange(0, len(x), size, dtype=jnp.int32))
    variance = len(x) * jnp.sum(weight * y.var(axis=0))
    return sums._replace(fvu=sums.fvu / variance, density=sums.density / len(x))
