"""Full-batch L-BFGS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from sae_jax.optimize.process import (
    ROUND_FLOPS,
    UNRECORDED,
    Fit,
    History,
    Process,
    Terms,
    select,
    status_if,
    total,
)

Loss = Callable[[jax.Array], jax.Array]
_SOLVER = optax.lbfgs()
_FEWEST_ROUNDS = 20


class State(NamedTuple):
    point: jax.Array
    """The best point so far."""
    value: jax.Array
    solver: optax.OptState
    iteration: jax.Array
    stopped: jax.Array
    """The gradient met the tolerance, or no step lowered the loss."""


def start(point: jax.Array) -> State:
    infinity = jnp.array(jnp.inf, point.dtype)
    # The first update gives optax's state firm types; a loop needs them from the start.
    solver = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), _SOLVER.init(point))
    return State(point, infinity, solver, jnp.int32(0), jnp.array(False))


def iterate(loss: Loss, state: State, tolerance: float = 0.0) -> State:
    """One iteration, which stops once |gradient|^2 <= tolerance * |loss|."""
    with jax.default_matmul_precision("highest"):
        before, gradient = optax.value_and_grad_from_state(loss)(state.point, state=state.solver)
        step, solver = _SOLVER.update(
            gradient, state.solver, state.point, value=before, grad=gradient, value_fn=loss
        )
    after, gradient = optax.tree.get(solver, "value"), optax.tree.get(solver, "grad")
    improved = (after < before) & jnp.isfinite(after)
    point, value = select(improved, (state.point + step, after), (state.point, before))
    flat = jnp.sum(gradient**2) <= tolerance * jnp.abs(after)
    return State(point, value, solver, state.iteration + 1, flat | ~improved)


def iterations_per_round(flops: float) -> int:
    return int(max(1, min(100, ROUND_FLOPS // flops)))


def minimise[P](
    loss: Callable[[P], Terms], init: Callable[[], P], iterations: int, flops: float = 1e9
) -> Process[Fit[P]]:
    """Minimise the sum of `loss` from `init()`; `flops` is the cost of one gradient.

    The history has the loss at every iteration, and its terms at the end of each round.
    """
    shapes = jax.eval_shape(init)
    _, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))
    names = list(jax.eval_shape(loss, shapes))
    parts = names if len(names) > 1 else []
    per_round = min(iterations_per_round(flops), -(-iterations // _FEWEST_ROUNDS))

    def begin() -> tuple[State, History]:
        point, _ = ravel_pytree(init())
        empty = jnp.full(iterations, UNRECORDED, point.dtype)
        return start(point), dict.fromkeys(["loss", *parts], empty)

    def note(curves: History, state: State, values: Terms) -> History:
        last = state.iteration - 1
        return curves | {name: curves[name].at[last].set(values[name]) for name in values}

    def step(carry: tuple[State, History]) -> tuple[State, History]:
        state = iterate(lambda point: total(loss(unravel(point))), carry[0])
        return state, note(carry[1], state, {"loss": state.value})

    def advance(carry: tuple[State, History], number: jax.Array) -> tuple[State, History]:
        until = jnp.minimum((number + 1) * per_round, iterations)
        state, curves = jax.lax.while_loop(
            lambda c: ~c[0].stopped & (c[0].iteration < until), step, carry
        )
        return state, note(curves, state, loss(unravel(state.point))) if parts else curves

    def history(carry: tuple[State, History]) -> History:
        return {"step": jnp.arange(1, iterations + 1), **carry[1]}

    def finish(carry: tuple[State, History]) -> Fit[P]:
        state = carry[0]
        status = status_if(jnp.isfinite(state.value))
        return Fit(unravel(state.point), state.value, history(carry), status)

    def progress(carry: tuple[State, History]) -> jax.Array:
        done = carry[0].stopped | (carry[0].iteration >= iterations)
        return jnp.where(done, 1, carry[0].iteration / iterations)

    return Process(begin, advance, progress, finish, history)
