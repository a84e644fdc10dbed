"""Full-batch L-BFGS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from sae_jax.optimize.process import DIVERGED, OK, ROUND_FLOPS, Process, select

Loss = Callable[[jax.Array], jax.Array]
_SOLVER = optax.lbfgs()


class State(NamedTuple):
    point: jax.Array
    """The best point so far."""
    value: jax.Array
    solver: Any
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


def minimise(
    loss: Callable[[Any], jax.Array], init: Callable[[], Any], iterations: int, flops: float = 1e9
) -> Process:
    """Minimise `loss` from `init()`; `flops` is the cost of one gradient.

    The result holds the best `params`, their `loss`, a `history` of losses (NaN after an early
    stop) and a `status`.
    """
    _, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, jax.eval_shape(init)))

    def begin() -> tuple[State, jax.Array]:
        point, _ = ravel_pytree(init())
        return start(point), jnp.full(iterations, jnp.nan, point.dtype)

    def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state = iterate(lambda point: loss(unravel(point)), carry[0])
        return state, carry[1].at[carry[0].iteration].set(state.value)

    def advance(carry: tuple[State, jax.Array], number: jax.Array) -> tuple[State, jax.Array]:
        until = jnp.minimum((number + 1) * iterations_per_round(flops), iterations)
        return jax.lax.while_loop(lambda c: ~c[0].stopped & (c[0].iteration < until), step, carry)

    def finish(carry: tuple[State, jax.Array]) -> dict[str, Any]:
        state, losses = carry
        return {
            "params": unravel(state.point),
            "loss": state.value,
            "history": {"step": jnp.arange(1, iterations + 1), "loss": losses},
            "status": jnp.where(jnp.isfinite(state.value), OK, DIVERGED),
        }

    def progress(carry: tuple[State, jax.Array]) -> jax.Array:
        done = carry[0].stopped | (carry[0].iteration >= iterations)
        return jnp.where(done, 1, carry[0].iteration / iterations)

    return Process(begin, advance, progress, finish)
