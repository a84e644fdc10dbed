"""Minibatch training with any optax optimiser."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sae_jax.ops.random import shuffled
from sae_jax.optimize.process import DIVERGED, OK, ROUND_FLOPS, Process, all_finite, select

_MOST_CHECKS = 100
_MOST_ROWS = 2**20
"""Row numbers drawn for one round."""
_BLOW_UP = 100
"""A loss this many times the first one has diverged, even if a sigmoid keeps it finite."""


class Stream(NamedTuple):
    """Batches of row numbers, shuffled anew each epoch.

    Every batch is full: the rows left over sit an epoch out, so no statistic sees a small batch.
    """

    examples: int
    batch_size: int

    @property
    def batch(self) -> int:
        return min(self.batch_size, self.examples)

    @property
    def steps_per_epoch(self) -> int:
        return self.examples // self.batch

    def rows(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        epoch, step = jnp.divmod(steps[:, None], self.steps_per_epoch)
        return shuffled(key, epoch, step * self.batch + jnp.arange(self.batch), self.examples)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long to train and how often to check. The first stream's passes are the epochs."""

    streams: tuple[Stream, ...]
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
    def round_steps(self) -> int:
        rows = sum(stream.batch for stream in self.streams)
        most = int(max(1, min(self.period, ROUND_FLOPS // self.flops_per_step, _MOST_ROWS // rows)))
        whole = math.gcd(self.period, self.steps)
        return next((n for n in range(most, most // 16, -1) if whole % n == 0), most)

    @property
    def even(self) -> bool:
        """Whether all rounds are full: a GPU asks the host at each step of an open-ended loop."""
        return math.gcd(self.period, self.steps) % self.round_steps == 0


class State(NamedTuple):
    params: Any
    optimizer: Any
    step: jax.Array
    first_loss: jax.Array
    loss_sum: jax.Array
    best: Any
    best_score: jax.Array
    best_check: jax.Array
    losses: jax.Array
    scores: jax.Array
    diverged: jax.Array


def optimizer(
    name: str, rate: ArrayLike, schedule: str, steps: int
) -> optax.GradientTransformation:
    """`sgd`, `momentum` or `adam`, at a rate that is `constant` or follows `decay`.

    `decay` warms up over 3% of the steps, holds to half-way and then falls linearly to zero.
    """

    def rate_at(step: Any) -> Any:
        if schedule == "constant":
            return rate
        return rate * jnp.clip(jnp.minimum((step + 1) / (0.03 * steps), 2 - 2 * step / steps), 0, 1)

    if name == "adam":
        return optax.adam(rate_at)
    return optax.sgd(rate_at, momentum=0.9 if name == "momentum" else None)


def minimise(
    loss: Callable[..., jax.Array],
    init: Callable[[], Any],
    optimizer: optax.GradientTransformation,
    schedule: Schedule,
    key: jax.Array,
    *,
    score: Callable[[Any], jax.Array] | None = None,
    export: Callable[[Any], Any] = lambda params: params,
) -> Process:
    """Minimise `loss(params, key, *rows)`, which gets one array of row numbers per stream.

    At each check, `export(params)` is the candidate result. The one with the highest `score` is
    kept, the later on a tie; without `score`, the last. The result holds these `params`, their
    `score` and `epoch`, the mean `loss` of their period, a `history` and a `status`.
    """
    step_key, *stream_keys = jax.random.split(key, 1 + len(schedule.streams))
    period, per_round = schedule.period, schedule.round_steps
    rounds_per_check = -(-period // per_round)
    check_steps = jnp.minimum(jnp.arange(1, schedule.checks + 1) * period, schedule.steps)

    def begin() -> State:
        params, zero, none = init(), jnp.zeros(()), jnp.full(schedule.checks, jnp.nan, float)
        best = jax.tree.map(jnp.zeros_like, jax.eval_shape(export, params))
        start = jnp.int32(0)
        return State(
            params, optimizer.init(params), start, zero, zero, best, zero - jnp.inf, start,
            none, none, jnp.array(False),
        )  # fmt: skip

    def train(state: State, first: jax.Array, stop: jax.Array) -> State:
        steps = first + jnp.arange(per_round)
        rows = [s.rows(k, steps) for s, k in zip(schedule.streams, stream_keys, strict=True)]

        def step(index: jax.Array, carry: tuple) -> tuple:
            params, moments, first_loss, loss_sum = carry
            noise = jax.random.fold_in(step_key, first + index)
            value, gradient = jax.value_and_grad(loss)(params, noise, *(r[index] for r in rows))
            updates, moments = optimizer.update(gradient, moments, params)
            first_loss = jnp.where(first + index == 0, value, first_loss)
            return optax.apply_updates(params, updates), moments, first_loss, loss_sum + value

        carry = state.params, state.optimizer, state.first_loss, state.loss_sum
        length = per_round if schedule.even else stop - first
        params, moments, first_loss, loss_sum = jax.lax.fori_loop(0, length, step, carry)
        return state._replace(
            params=params, optimizer=moments, step=stop, first_loss=first_loss, loss_sum=loss_sum
        )

    def check(state: State, number: jax.Array) -> State:
        candidate = export(state.params)
        value = jnp.zeros(()) if score is None else score(candidate).astype(float)
        mean_loss = state.loss_sum / (state.step - number * period)
        tame = mean_loss <= _BLOW_UP * (jnp.abs(state.first_loss) + 1)
        diverged = state.diverged | ~(tame & all_finite((candidate, mean_loss, value)))
        best, best_score, best_check = select(
            ~diverged & (value >= state.best_score),
            (candidate, value, number),
            (state.best, state.best_score, state.best_check),
        )
        return state._replace(
            loss_sum=jnp.zeros(()),
            best=best,
            best_score=best_score,
            best_check=best_check,
            losses=state.losses.at[number].set(jnp.where(diverged, jnp.nan, mean_loss)),
            scores=state.scores.at[number].set(jnp.where(diverged, jnp.nan, value)),
            diverged=diverged,
        )

    def advance(state: State, number: jax.Array) -> State:
        # The steps follow from the round's number, which vmap does not batch, so that the loop
        # and the branch below stay plain ones in a scan.
        check_number, part = jnp.divmod(number, rounds_per_check)
        first, end = check_number * period + part * per_round, check_steps[check_number]
        stop = jnp.minimum(first + per_round, end).astype(jnp.int32)
        state = train(state, first, stop)
        return jax.lax.cond(stop == end, check, lambda state, _: state, state, check_number)

    def finish(state: State) -> dict[str, Any]:
        epochs = check_steps / schedule.streams[0].steps_per_epoch
        history = {"step": check_steps, "epoch": epochs, "loss": state.losses}
        return {
            "params": state.best,
            "score": state.best_score,
            "epoch": epochs[state.best_check],
            "loss": state.losses[state.best_check],
            "history": history if score is None else history | {"score": state.scores},
            "status": jnp.where(state.diverged, DIVERGED, OK),
        }

    def progress(state: State) -> jax.Array:
        done = state.diverged | (state.step >= schedule.steps)
        return jnp.where(done, 1, jnp.minimum(state.step / schedule.steps, 0.999))

    return Process(begin, advance, progress, finish)
