"""Full-batch L-BFGS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from sae_jax.optimize.process import (
    UNRECORDED,
    Fit,
    History,
    Process,
    Terms,
    iterations_per_round,
    select,
    status_if,
    total,
)

_SOLVER = optax.lbfgs()
_FEWEST_ROUNDS = 20


class LBFGSState(NamedTuple):
    point: jax.Array
    """The best parameters so far, as one vector."""
    value: jax.Array
    solver: optax.OptState
    iteration: jax.Array
    stopped: jax.Array
    """Whether the gradient vanished, or no step lowered the loss."""
    curves: History


def _iterate(loss: Callable[[jax.Array], jax.Array], state: LBFGSState) -> LBFGSState:
    """Take one step with a line search, and keep it only if it lowers the loss."""
    with jax.default_matmul_precision("highest"):
        before, gradient = optax.value_and_grad_from_state(loss)(state.point, state=state.solver)
        step, solver = _SOLVER.update(
            gradient, state.solver, state.point, value=before, grad=gradient, value_fn=loss
        )
    after, gradient = optax.tree.get(solver, "value"), optax.tree.get(solver, "grad")
    improved = (after < before) & jnp.isfinite(after)
    point, value = select(improved, (state.point + step, after), (state.point, before))
    stopped = (jnp.sum(gradient**2) == 0) | ~improved
    state = LBFGSState(point, value, solver, state.iteration + 1, stopped, state.curves)
    return _record(state, {"loss": value})


def _record(state: LBFGSState, values: Terms) -> LBFGSState:
    last = state.iteration - 1
    changed = {name: state.curves[name].at[last].set(values[name]) for name in values}
    return state._replace(curves=state.curves | changed)


def minimise[P](
    loss: Callable[[P], Terms], init: Callable[[], P], iterations: int, flops: float = 1e9
) -> Process[Fit[P]]:
    """Minimise the sum of `loss` from `init()`; `flops` is the cost of one gradient.

    The history has the loss at every iteration, and its terms at the end of each round.
    """
    shapes = jax.eval_shape(init)
    _, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))
    names = list(jax.eval_shape(loss, shapes))
    terms = names if len(names) > 1 else []
    per_round = min(iterations_per_round(flops), -(-iterations // _FEWEST_ROUNDS))

    def start() -> LBFGSState:
        point, _ = ravel_pytree(init())
        curves = dict.fromkeys(["loss", *terms], jnp.full(iterations, UNRECORDED, point.dtype))
        # optax starts with weak types, which would change in the loop's first iteration.
        solver = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), _SOLVER.init(point))
        infinity = jnp.array(jnp.inf, point.dtype)
        return LBFGSState(point, infinity, solver, jnp.int32(0), jnp.array(False), curves)

    def advance(state: LBFGSState, number: jax.Array) -> LBFGSState:
        until = jnp.minimum((number + 1) * per_round, iterations)
        state = jax.lax.while_loop(
            lambda state: ~state.stopped & (state.iteration < until),
            lambda state: _iterate(lambda point: total(loss(unravel(point))), state),
            state,
        )
        return _record(state, loss(unravel(state.point))) if terms else state

    def progress(state: LBFGSState) -> jax.Array:
        done = state.stopped | (state.iteration >= iterations)
        return jnp.where(done, 1, state.iteration / iterations)

    def history(state: LBFGSState) -> History:
        return {"step": jnp.arange(1, iterations + 1), **state.curves}

    def finish(state: LBFGSState) -> Fit[P]:
        status = status_if(jnp.isfinite(state.value))
        return Fit(unravel(state.point), state.value, history(state), status)

    return Process(start, advance, progress, finish, history)
