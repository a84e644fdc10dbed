"""Minimise |w|^2 / 2 + C sum max(0, 1 - sign * score)^2 for many columns of signs at once.

The method is preconditioned conjugate gradients (Polak and Ribiere's). Scores are carried along,
so the line search is exact and reads no features, and each column takes steps of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.models.svm_spaces import Point, Space, Spectrum

_LINE_STEPS = 8
_PATIENCE = 10
"""Steps with no lower objective, after which rounding is all that is left."""


class Problem(NamedTuple):
    space: Space
    spectrum: Spectrum
    signs: jax.Array
    """(rows, columns) of 1 or -1, and 0 where a column does not train on a row."""
    c: jax.Array

    def slack(self, scores: jax.Array) -> jax.Array:
        return jax.nn.relu(jnp.abs(self.signs) - self.signs * scores)


class State(NamedTuple):
    point: Point
    direction: Point
    gradient: jax.Array
    decrement: jax.Array
    """Each column's gradient times its step: about twice what its objective can still fall."""
    least: jax.Array
    idle: jax.Array
    iteration: jax.Array
    stopped: jax.Array


def start(point: Point) -> State:
    zero, none = jax.tree.map(jnp.zeros_like, point), jnp.full_like(point.scores[0], jnp.inf)
    count = jnp.int32(0)
    return State(point, zero, zero.weights, none, none[0], count, count, jnp.array(False))


def _line_search(p: Problem, point: Point, direction: Point) -> jax.Array:
    """The least point along each direction, by Newton's method inside a shrinking bracket."""
    slope, curve = p.space.dot(direction, point), p.space.dot(direction, direction)
    gain = p.signs * direction.scores

    def refine(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        t, low, high = state
        slack = p.slack(point.scores + t * direction.scores)
        first = slope + t * curve - 2 * p.c * jnp.sum(slack * gain, axis=0)
        second = curve + 2 * p.c * jnp.sum((slack > 0) * gain**2, axis=0)
        low, high = jnp.where(first < 0, t, low), jnp.where(first > 0, t, high)
        guess = t - first / jnp.where(second > 0, second, 1)
        strays = ((guess < low) | (guess > high)) & jnp.isfinite(high - low)
        middle = jnp.where(strays, low, 0) / 2 + jnp.where(strays, high, 0) / 2
        return jnp.where(strays, middle, guess), low, high

    far = jnp.full_like(slope, jnp.inf)
    return jax.lax.fori_loop(0, _LINE_STEPS, refine, (jnp.zeros_like(slope), -far, far))[0]


def iterate(p: Problem, state: State, tolerance: float) -> State:
    """One step. It is the last if the objective seems within a share `tolerance` of its least."""
    point, slack = state.point, p.slack(state.point.scores)
    value = jnp.sum(p.space.dot(point, point)) / 2 + p.c * jnp.sum(slack**2)
    # Only the rows inside the margin give the objective its curvature.
    gains = 1 / (1 + 2 * p.c * p.spectrum.values[:, None] * jnp.sum(slack > 0, axis=0))
    gradient, step = p.space.descent(point.weights, 2 * p.c * p.signs * slack, p.spectrum, gains)
    decrement = jnp.sum(step.weights * gradient, axis=0)
    change = jax.nn.relu(decrement - jnp.sum(step.weights * state.gradient, axis=0))
    momentum = change / jnp.where(state.decrement > 0, state.decrement, jnp.inf)
    direction = jax.tree.map(lambda old, new: momentum * old - new, state.direction, step)
    length = _line_search(p, point, direction)
    point = jax.tree.map(lambda old, change: old + length * change, point, direction)
    idle = jnp.where(value < state.least, 0, state.idle + 1)
    stopped = ~(decrement.sum() > tolerance * value) | (idle >= _PATIENCE)
    least = jnp.minimum(value, state.least)
    return State(point, direction, gradient, decrement, least, idle, state.iteration + 1, stopped)
