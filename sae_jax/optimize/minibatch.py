"""Minibatch training with any optax optimiser.

A step trains on one batch. A round is the steps of one `Process.advance`. A check comes about once
an epoch, at the end of a round: it scores the model, keeps the best so far and looks for
divergence.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sae_jax.kernels.compiler import suits_a_loop
from sae_jax.ops.random import shuffled
from sae_jax.optimize.process import (
    ROUND_FLOPS,
    UNRECORDED,
    Fit,
    History,
    Process,
    Terms,
    all_finite,
    status_if,
    total,
)

_MOST_CHECKS = 100
_FEWEST_CURVE_POINTS = 40
_MOST_ROUND_ROWS = 2**20
_DIVERGENCE_RATIO = 100
"""A loss this many times the first one has diverged, even if a sigmoid keeps it finite."""
_GRACE_SHARE = 0.2
"""Early stopping never ends training before this share of the schedule."""


class IndexStream(NamedTuple):
    """Batches of row numbers, shuffled anew each epoch.

    Every batch is full. The rows left over skip that epoch, so no statistic sees a small batch.
    """

    examples: int
    batch_size: int
    available: jax.Array | None = None
    """If the data is padded, how many rows are real. Sets of many sizes can then share a program.
    """

    @property
    def batch(self) -> int:
        return min(self.batch_size, self.examples)

    @property
    def steps_per_epoch(self) -> int:
        return self.examples // self.batch

    def rows(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        """Return the row numbers of these steps, as (steps, batch)."""
        if self.available is not None:
            places = steps[:, None] * self.batch + jnp.arange(self.batch)
            return shuffled(key, *jnp.divmod(places, self.available), self.available)
        epoch, step = jnp.divmod(steps[:, None], self.steps_per_epoch)
        return shuffled(key, epoch, step * self.batch + jnp.arange(self.batch), self.examples)


class OnePassStream(IndexStream):
    """Rows that the host supplies a round at a time. Row numbers restart with each round."""

    def rows(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        return jnp.arange(len(steps) * self.batch).reshape(len(steps), self.batch)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long to train and how often to check. The first stream's passes are the epochs."""

    streams: tuple[IndexStream, ...]
    steps: int
    flops_per_step: float

    @property
    def period(self) -> int:
        """Steps between checks: one epoch, or several where there are very many."""
        epoch = self.streams[0].steps_per_epoch
        return min(self.steps, epoch * -(-self.steps // (epoch * _MOST_CHECKS)))

    @property
    def checks(self) -> int:
        return -(-self.steps // self.period)

    @property
    def points_per_check(self) -> int:
        return min(self.period, -(-_FEWEST_CURVE_POINTS // self.checks))

    def point_of(self, step: jax.Array) -> jax.Array:
        """Return the point of the loss curve into which a step's loss is averaged."""
        check, offset = jnp.divmod(step, self.period)
        return check * self.points_per_check + offset // -(-self.period // self.points_per_check)

    @property
    def point_ends(self) -> np.ndarray:
        """The steps done at the end of each point of the curve. A repeat marks an empty point."""
        width = -(-self.period // self.points_per_check)
        within = np.minimum(width * np.arange(1, self.points_per_check + 1), self.period)
        return np.minimum(
            (self.period * np.arange(self.checks)[:, None] + within).ravel(), self.steps
        )

    @property
    def round_steps(self) -> int:
        """The steps in one round."""
        rows = sum(stream.batch for stream in self.streams)
        most = int(
            max(1, min(self.period, ROUND_FLOPS // self.flops_per_step, _MOST_ROUND_ROWS // rows))
        )
        whole = math.gcd(self.period, self.steps)
        # A divisor makes every round full, but a prime length must not get rounds of one step.
        fewest = max(most // 16, min(most // 2, 2))
        return next((n for n in range(most, fewest, -1) if whole % n == 0), most)

    @property
    def has_full_rounds(self) -> bool:
        """Whether all rounds are full: a GPU asks the host at each step of an open-ended loop."""
        return math.gcd(self.period, self.steps) % self.round_steps == 0


class TrainingProblem[P, S, R](NamedTuple):
    """What to train: parameters P, a state S that no gradient moves, and a result R."""

    init: Callable[[jax.Array], tuple[P, S]]
    """`init(key)` returns the first parameters and state."""
    step: Callable[[P, S, jax.Array, Sequence[jax.Array]], tuple[Terms, S]]
    """`step(params, state, key, rows)` returns a batch's loss terms and the next state. `rows` has
    one array of row numbers for each stream of the schedule."""
    export: Callable[[P, S], R]
    """`export(params, state)` returns the result, as if training ended here."""

    def then[T](self, function: Callable[[R], T]) -> TrainingProblem[P, S, T]:
        """Return the same problem, with `function` applied to its result."""
        return TrainingProblem(
            self.init, self.step, lambda *trained: function(self.export(*trained))
        )


def stateless[P](
    init: Callable[[jax.Array], P], loss: Callable[[P, jax.Array, Sequence[jax.Array]], Terms]
) -> TrainingProblem[P, None, P]:
    """Make a problem that has no state, and whose result is its parameters."""
    return TrainingProblem(
        lambda key: (init(key), None),
        lambda params, _, key, rows: (loss(params, key, rows), None),
        lambda params, _: params,
    )


class StepState[P, S](NamedTuple):
    """The part of the loop's state that every step changes."""

    params: P
    state: S
    optimizer: optax.OptState
    first_loss: jax.Array
    sums: jax.Array
    """Each loss term, summed over the steps of each point of the curve: (points, terms)."""


class BestCheck[R](NamedTuple):
    """The result with the highest score so far, and the number of its check."""

    result: R
    score: jax.Array
    check: jax.Array
    loss: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What tracing a step reveals. The state carries it, so that it is traced only once."""

    terms: tuple[str, ...]
    runs_in_loop: bool
    """If not, each round is a single step."""


class LoopState[P, S, R](NamedTuple):
    info: StepInfo
    step_state: StepState[P, S]
    step: jax.Array
    best: BestCheck[R]
    scores: jax.Array
    """The held-out score at each check."""
    diverged: jax.Array
    last_check: jax.Array
    """The check after which training ends. A budget or early stopping lowers it."""


class TrainingBudget(NamedTuple):
    """How much of its schedule a model may use."""

    share: ArrayLike = 1.0
    bar: ArrayLike = -np.inf
    """A model whose best score is below this stops once its last half of checks brings no gain."""


def rate_schedule(rate: ArrayLike, shape: str, steps: int) -> optax.Schedule:
    """Return a `constant` learning rate, or one with warm-up and `decay`.

    The latter rises over 3% of the steps, stays level until half-way, and then falls to zero.
    """

    def rate_at(step: ArrayLike) -> ArrayLike:
        if shape == "constant":
            return rate
        return rate * jnp.clip(jnp.minimum((step + 1) / (0.03 * steps), 2 - 2 * step / steps), 0, 1)

    return rate_at


def minimise[P, S, R](
    problem: TrainingProblem[P, S, R],
    optimizer: optax.GradientTransformation,
    schedule: Schedule,
    keys: tuple[jax.Array, jax.Array],
    *,
    score: Callable[[R], jax.Array] | None = None,
    budget: TrainingBudget = TrainingBudget(),  # noqa: B008
    watch: Callable[[R], Terms] | None = None,
) -> Process[Fit[R]]:
    """Minimise the sum of the problem's loss terms.

    `keys` has one key for `init` and one for training. The result is the exported model with the
    highest `score` at any check. A tie goes to the later one, so without `score` it is the last.
    `watch` adds metrics of the current model to the curves, and runs only when those are drawn.
    """
    step_key, *stream_keys = jax.random.split(keys[1], 1 + len(schedule.streams))
    period, per_check = schedule.period, schedule.points_per_check
    check_ends = np.minimum(np.arange(1, schedule.checks + 1) * period, schedule.steps)
    end_of_check = jnp.asarray(check_ends, jnp.int32)

    def trace_step(params: P, state: S) -> StepInfo:
        no_rows = [jnp.zeros(stream.batch, jnp.int32) for stream in schedule.streams]
        trace = jax.make_jaxpr(problem.step, return_shape=True)
        program, (terms, _) = trace(params, state, step_key, no_rows)
        return StepInfo(tuple(terms), suits_a_loop(program.jaxpr))

    def round_steps(info: StepInfo) -> int:
        return schedule.round_steps if info.runs_in_loop else 1

    def start() -> LoopState[P, S, R]:
        (params, state), zero = problem.init(keys[0]), jnp.zeros(())
        info = trace_step(params, state)
        sums = jnp.zeros((schedule.checks * per_check, len(info.terms)))
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.export, params, state))
        return LoopState(
            info,
            StepState(params, state, optimizer.init(params), zero, sums),
            jnp.int32(0),
            BestCheck(blank, zero - jnp.inf, jnp.int32(0), zero + UNRECORDED),
            jnp.full(schedule.checks, UNRECORDED, float),
            jnp.array(False),
            jnp.maximum(jnp.round(budget.share * schedule.checks), 1).astype(jnp.int32) - 1,
        )

    def train(loop: LoopState[P, S, R], first: jax.Array, stop: jax.Array) -> StepState[P, S]:
        """Take the steps from `first` up to `stop`."""
        info, per_round = loop.info, round_steps(loop.info)
        steps = first + jnp.arange(per_round)
        rows = [s.rows(k, steps) for s, k in zip(schedule.streams, stream_keys, strict=True)]
        points = schedule.point_of(steps)

        def step(index: jax.Array, now: StepState[P, S]) -> StepState[P, S]:
            def loss(params: P) -> tuple[jax.Array, tuple[Terms, S]]:
                noise = jax.random.fold_in(step_key, first + index)
                terms, state = problem.step(params, now.state, noise, [r[index] for r in rows])
                return total(terms), (terms, state)

            (value, (terms, state)), gradient = jax.value_and_grad(loss, has_aux=True)(now.params)
            updates, moments = optimizer.update(gradient, now.optimizer, now.params)  # type: ignore[arg-type]
            sums = now.sums[points[index]] + jnp.stack([terms[name] for name in info.terms])
            return StepState(
                jax.tree.map(lambda p, u: (p + u).astype(p.dtype), now.params, updates),
                state,
                moments,
                jnp.where(first + index == 0, value, now.first_loss),
                jax.lax.dynamic_update_index_in_dim(now.sums, sums, points[index], 0),
            )

        if not info.runs_in_loop:
            return step(jnp.int32(0), loop.step_state)
        count = per_round if schedule.has_full_rounds else stop - first
        return jax.lax.fori_loop(0, count, step, loop.step_state)

    def check(state: LoopState[P, S, R], number: jax.Array) -> LoopState[P, S, R]:
        """Score the model, and update the best result, divergence and early stopping."""
        candidate = problem.export(state.step_state.params, state.step_state.state)
        value = jnp.zeros(()) if score is None else score(candidate).astype(float)
        sums = state.step_state.sums.reshape(schedule.checks, -1)[number]
        mean_loss = sums.sum() / (state.step - number * period)
        is_bounded = mean_loss <= _DIVERGENCE_RATIO * (jnp.abs(state.step_state.first_loss) + 1)
        in_budget = number <= state.last_check
        diverged = state.diverged | (
            in_budget & ~(is_bounded & all_finite((candidate, mean_loss, value)))
        )
        better = in_budget & ~diverged & (value >= state.best.score)
        found = BestCheck(candidate, value, number, mean_loss)
        # `select` would compile a kernel for each array.
        best = jax.lax.cond(better, lambda: found, lambda: state.best)
        has_stalled = number + 1 >= jnp.maximum(
            _GRACE_SHARE * schedule.checks, 2 * (best.check + 1)
        )
        gives_up = in_budget & has_stalled & (best.score < budget.bar)
        return state._replace(
            best=best,
            last_check=jnp.where(gives_up, number, state.last_check),
            scores=state.scores.at[number].set(jnp.where(diverged, UNRECORDED, value)),
            diverged=diverged,
        )

    def advance(state: LoopState[P, S, R], number: jax.Array) -> LoopState[P, S, R]:
        # The steps are computed from the round's number, which all vmapped trials share. If they
        # came from the state, vmap would turn the loop and the branch below into selects.
        per_round = round_steps(state.info)
        check_number, part = jnp.divmod(number, -(-period // per_round))
        first, end = check_number * period + part * per_round, end_of_check[check_number]
        stop = jnp.minimum(first + per_round, end).astype(jnp.int32)
        step_state = train(state, first, stop)
        went_infinite = (check_number <= state.last_check) & ~all_finite(step_state.sums)
        state = state._replace(
            step_state=step_state, step=stop, diverged=state.diverged | went_infinite
        )
        return jax.lax.cond(stop == end, check, lambda state, _: state, state, check_number)

    def history(state: LoopState[P, S, R]) -> History:
        counts, names = np.diff(schedule.point_ends, prepend=0), state.info.terms
        filled = np.flatnonzero(counts)
        ends, means = (
            schedule.point_ends[filled],
            state.step_state.sums[filled] / counts[filled, None],
        )
        curves = {"loss": means.sum(axis=1)}
        curves |= dict(zip(names, means.T, strict=True)) if len(names) > 1 else {}
        if score is not None:
            is_check = (ends % period == 0) | (ends == schedule.steps)
            curves["score"] = jnp.where(is_check, state.scores[filled // per_check], UNRECORDED)
        done = ends <= jnp.minimum(state.step, end_of_check[state.last_check])
        return {
            "step": jnp.asarray(ends),
            "epoch": jnp.asarray(ends / schedule.streams[0].steps_per_epoch),
            **{name: jnp.where(done, curve, UNRECORDED) for name, curve in curves.items()},
        }

    def watched_history(state: LoopState[P, S, R]) -> History:
        curves = history(state)
        if watch is None:
            return curves
        now = watch(problem.export(state.step_state.params, state.step_state.state)) | {
            "step": state.step
        }
        blank = jnp.full(len(curves["step"]), UNRECORDED)
        return {
            name: jnp.append(curves.get(name, blank), now.get(name, UNRECORDED))
            for name in curves | now
        }

    def finish(state: LoopState[P, S, R]) -> Fit[R]:
        best, status = state.best, status_if(~state.diverged)
        epoch = jnp.asarray(check_ends / schedule.streams[0].steps_per_epoch)[best.check]
        held_out = None if score is None else best.score
        return Fit(best.result, best.loss, history(state), status, held_out, epoch)

    def progress(state: LoopState[P, S, R]) -> jax.Array:
        end = end_of_check[state.last_check]
        done = state.diverged | (state.step >= end)
        return jnp.where(done, 1, jnp.minimum(state.step / end, 0.999))

    return Process(start, advance, progress, finish, watched_history)
