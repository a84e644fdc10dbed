"""Minibatch training with any optax optimiser."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr, subjaxprs
from jax.typing import ArrayLike

from sae_jax.ops.compiler import on_cpu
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
_FEWEST_POINTS = 40
"""Of a loss curve, however few the epochs."""
_MOST_ROWS = 2**20
"""Row numbers drawn for one round."""
_BLOW_UP = 100
"""A loss this many times the first one has diverged, even if a sigmoid keeps it finite."""
_GRACE = 0.2
"""The share of its schedule that a model gets, however far behind it is."""


class IndexStream(NamedTuple):
    """Batches of row numbers, shuffled anew each epoch.

    Every batch is full: the rows left over sit an epoch out, so no statistic sees a small batch.
    """

    examples: int
    batch_size: int
    available: jax.Array | None = None
    """Draw from only this many rows, in as many steps. Sets of many sizes then share a program."""

    @property
    def batch(self) -> int:
        return min(self.batch_size, self.examples)

    @property
    def steps_per_epoch(self) -> int:
        return self.examples // self.batch

    def rows(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        if self.available is not None:
            places = steps[:, None] * self.batch + jnp.arange(self.batch)
            return shuffled(key, *jnp.divmod(places, self.available), self.available)
        epoch, step = jnp.divmod(steps[:, None], self.steps_per_epoch)
        return shuffled(key, epoch, step * self.batch + jnp.arange(self.batch), self.examples)


class Fed(IndexStream):
    """One pass over rows that arrive a round at a time. Its numbers count within the round."""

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
        return min(self.period, -(-_FEWEST_POINTS // self.checks))

    def point_of(self, step: jax.Array) -> jax.Array:
        """The point of the loss curve that a step counts toward."""
        check, offset = jnp.divmod(step, self.period)
        return check * self.points_per_check + offset // -(-self.period // self.points_per_check)

    @property
    def point_ends(self) -> np.ndarray:
        """The steps done at the end of each point; one that repeats its neighbour is empty."""
        width = -(-self.period // self.points_per_check)
        within = np.minimum(width * np.arange(1, self.points_per_check + 1), self.period)
        return np.minimum(
            (self.period * np.arange(self.checks)[:, None] + within).ravel(), self.steps
        )

    @property
    def round_steps(self) -> int:
        rows = sum(stream.batch for stream in self.streams)
        most = int(max(1, min(self.period, ROUND_FLOPS // self.flops_per_step, _MOST_ROWS // rows)))
        whole = math.gcd(self.period, self.steps)
        fewest = max(most // 16, min(most // 2, 2))  # A prime length must not get rounds of one.
        return next((n for n in range(most, fewest, -1) if whole % n == 0), most)

    @property
    def even(self) -> bool:
        """Whether all rounds are full: a GPU asks the host at each step of an open-ended loop."""
        return math.gcd(self.period, self.steps) % self.round_steps == 0


class TrainingProblem[P, S, R](NamedTuple):
    """Parameters, which the optimiser moves, and a state beside them, which each step updates."""

    init: Callable[[jax.Array], tuple[P, S]]
    step: Callable[[P, S, jax.Array, Sequence[jax.Array]], tuple[Terms, S]]
    """(params, state, key, one array of row numbers per stream) to the loss and the next state."""
    export: Callable[[P, S], R]
    """The result, if training were to end here."""

    def then[T](self, function: Callable[[R], T]) -> TrainingProblem[P, S, T]:
        """The same problem, with `function` applied to its result."""
        return TrainingProblem(
            self.init, self.step, lambda *trained: function(self.export(*trained))
        )


def stateless[P](
    init: Callable[[jax.Array], P], loss: Callable[[P, jax.Array, Sequence[jax.Array]], Terms]
) -> TrainingProblem[P, None, P]:
    return TrainingProblem(
        lambda key: (init(key), None),
        lambda params, _, key, rows: (loss(params, key, rows), None),
        lambda params, _: params,
    )


class Moving[P, S](NamedTuple):
    """What every step changes."""

    params: P
    state: S
    optimizer: optax.OptState
    first_loss: jax.Array
    sums: jax.Array
    """(points, terms)."""


class Best[R](NamedTuple):
    result: R
    score: jax.Array
    check: jax.Array
    loss: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Anatomy:
    """What only tracing a step reveals. The state carries it, so that it is traced once."""

    terms: tuple[str, ...]
    is_looped: bool
    """Inside a loop, XLA's CPU backend takes ten times as long over a convolution's gradient."""


class State[P, S, R](NamedTuple):
    anatomy: Anatomy
    moving: Moving[P, S]
    step: jax.Array
    best: Best[R]
    scores: jax.Array
    diverged: jax.Array
    last_check: jax.Array


class Budget(NamedTuple):
    """How much of its schedule a model may use."""

    share: ArrayLike = 1.0
    bar: ArrayLike = -np.inf
    """Under this score, training ends once its later half has brought no gain."""


def rate_schedule(rate: ArrayLike, shape: str, steps: int) -> optax.Schedule:
    """`constant`, or `decay`: up over 3% of the steps, level to half-way, then down to zero."""

    def rate_at(step: ArrayLike) -> ArrayLike:
        if shape == "constant":
            return rate
        return rate * jnp.clip(jnp.minimum((step + 1) / (0.03 * steps), 2 - 2 * step / steps), 0, 1)

    return rate_at


def _convolves(program: Jaxpr) -> bool:
    own = any(step.primitive.name == "conv_general_dilated" for step in program.eqns)
    return own or any(map(_convolves, subjaxprs(program)))


def minimise[P, S, R](
    problem: TrainingProblem[P, S, R],
    optimizer: optax.GradientTransformation,
    schedule: Schedule,
    keys: tuple[jax.Array, jax.Array],
    *,
    score: Callable[[R], jax.Array] | None = None,
    budget: Budget = Budget(),  # noqa: B008
    watch: Callable[[R], Terms] | None = None,
) -> Process[Fit[R]]:
    """Minimise the sum of the problem's terms, with one key to start and one to train.

    At each check, the export is a candidate. The one with the highest `score` is kept, the later
    on a tie; without `score`, the last.
    `watch` adds measures of the present export to the curves, and runs only when those are shown.
    """
    step_key, *stream_keys = jax.random.split(keys[1], 1 + len(schedule.streams))
    period, per_check = schedule.period, schedule.points_per_check
    check_ends = np.minimum(np.arange(1, schedule.checks + 1) * period, schedule.steps)
    check_steps = jnp.asarray(check_ends, jnp.int32)

    def dissect(params: P, state: S) -> Anatomy:
        no_rows = [jnp.zeros(stream.batch, jnp.int32) for stream in schedule.streams]
        trace = jax.make_jaxpr(problem.step, return_shape=True)
        program, (terms, _) = trace(params, state, step_key, no_rows)
        return Anatomy(tuple(terms), not (on_cpu() and _convolves(program.jaxpr)))

    def round_steps(anatomy: Anatomy) -> int:
        return schedule.round_steps if anatomy.is_looped else 1

    def begin() -> State[P, S, R]:
        (params, state), zero = problem.init(keys[0]), jnp.zeros(())
        anatomy = dissect(params, state)
        sums = jnp.zeros((schedule.checks * per_check, len(anatomy.terms)))
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.export, params, state))
        return State(
            anatomy,
            Moving(params, state, optimizer.init(params), zero, sums),
            jnp.int32(0),
            Best(blank, zero - jnp.inf, jnp.int32(0), zero + UNRECORDED),
            jnp.full(schedule.checks, UNRECORDED, float),
            jnp.array(False),
            jnp.maximum(jnp.round(budget.share * schedule.checks), 1).astype(jnp.int32) - 1,
        )

    def train(
        anatomy: Anatomy, moving: Moving[P, S], first: jax.Array, stop: jax.Array
    ) -> Moving[P, S]:
        per_round = round_steps(anatomy)
        steps = first + jnp.arange(per_round)
        rows = [s.rows(k, steps) for s, k in zip(schedule.streams, stream_keys, strict=True)]
        points = schedule.point_of(steps)

        def step(index: jax.Array, now: Moving[P, S]) -> Moving[P, S]:
            def loss(params: P) -> tuple[jax.Array, tuple[Terms, S]]:
                noise = jax.random.fold_in(step_key, first + index)
                terms, state = problem.step(params, now.state, noise, [r[index] for r in rows])
                return total(terms), (terms, state)

            (value, (terms, state)), gradient = jax.value_and_grad(loss, has_aux=True)(now.params)
            updates, moments = optimizer.update(gradient, now.optimizer, now.params)  # type: ignore[arg-type]
            sums = now.sums[points[index]] + jnp.stack([terms[name] for name in anatomy.terms])
            return Moving(
                jax.tree.map(lambda p, u: (p + u).astype(p.dtype), now.params, updates),
                state,
                moments,
                jnp.where(first + index == 0, value, now.first_loss),
                jax.lax.dynamic_update_index_in_dim(now.sums, sums, points[index], 0),
            )

        if not anatomy.is_looped:
            return step(jnp.int32(0), moving)
        return jax.lax.fori_loop(0, per_round if schedule.even else stop - first, step, moving)

    def check(state: State[P, S, R], number: jax.Array) -> State[P, S, R]:
        candidate = problem.export(state.moving.params, state.moving.state)
        value = jnp.zeros(()) if score is None else score(candidate).astype(float)
        sums = state.moving.sums.reshape(schedule.checks, -1)[number]
        mean_loss = sums.sum() / (state.step - number * period)
        tame = mean_loss <= _BLOW_UP * (jnp.abs(state.moving.first_loss) + 1)
        wanted = number <= state.last_check
        diverged = state.diverged | (wanted & ~(tame & all_finite((candidate, mean_loss, value))))
        better = wanted & ~diverged & (value >= state.best.score)
        found = Best(candidate, value, number, mean_loss)
        # Unlike `select`, this compiles no kernel for each array.
        best = jax.lax.cond(better, lambda: found, lambda: state.best)
        has_stalled = number + 1 >= jnp.maximum(_GRACE * schedule.checks, 2 * (best.check + 1))
        gives_up = wanted & has_stalled & (best.score < budget.bar)
        return state._replace(
            best=best,
            last_check=jnp.where(gives_up, number, state.last_check),
            scores=state.scores.at[number].set(jnp.where(diverged, UNRECORDED, value)),
            diverged=diverged,
        )

    def advance(state: State[P, S, R], number: jax.Array) -> State[P, S, R]:
        # The steps follow from the round's number, which vmap does not batch, so that the loop
        # and the branch below stay plain ones in a scan.
        per_round = round_steps(state.anatomy)
        check_number, part = jnp.divmod(number, -(-period // per_round))
        first, end = check_number * period + part * per_round, check_steps[check_number]
        stop = jnp.minimum(first + per_round, end).astype(jnp.int32)
        moving = train(state.anatomy, state.moving, first, stop)
        lost = (check_number <= state.last_check) & ~all_finite(moving.sums)
        state = state._replace(moving=moving, step=stop, diverged=state.diverged | lost)
        return jax.lax.cond(stop == end, check, lambda state, _: state, state, check_number)

    def history(state: State[P, S, R]) -> History:
        counts, names = np.diff(schedule.point_ends, prepend=0), state.anatomy.terms
        filled = np.flatnonzero(counts)
        ends, means = schedule.point_ends[filled], state.moving.sums[filled] / counts[filled, None]
        curves = {"loss": means.sum(axis=1)}
        curves |= dict(zip(names, means.T, strict=True)) if len(names) > 1 else {}
        if score is not None:
            is_check = (ends % period == 0) | (ends == schedule.steps)
            curves["score"] = jnp.where(is_check, state.scores[filled // per_check], UNRECORDED)
        done = ends <= jnp.minimum(state.step, check_steps[state.last_check])
        return {
            "step": jnp.asarray(ends),
            "epoch": jnp.asarray(ends / schedule.streams[0].steps_per_epoch),
            **{name: jnp.where(done, curve, UNRECORDED) for name, curve in curves.items()},
        }

    def watched(state: State[P, S, R]) -> History:
        curves = history(state)
        if watch is None:
            return curves
        now = watch(problem.export(state.moving.params, state.moving.state)) | {"step": state.step}
        blank = jnp.full(len(curves["step"]), UNRECORDED)
        return {
            name: jnp.append(curves.get(name, blank), now.get(name, UNRECORDED))
            for name in curves | now
        }

    def finish(state: State[P, S, R]) -> Fit[R]:
        best, status = state.best, status_if(~state.diverged)
        epoch = jnp.asarray(check_ends / schedule.streams[0].steps_per_epoch)[best.check]
        held_out = None if score is None else best.score
        return Fit(best.result, best.loss, history(state), status, held_out, epoch)

    def progress(state: State[P, S, R]) -> jax.Array:
        end = check_steps[state.last_check]
        done = state.diverged | (state.step >= end)
        return jnp.where(done, 1, jnp.minimum(state.step / end, 0.999))

    return Process(begin, advance, progress, finish, watched)
