"""A computation that runs in rounds, so that it can be watched, saved and resumed."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROUND_FLOPS = 2e11
"""The work in one round: about a second on two cores, so that an interruption is prompt."""

type PyTree = Any
"""Any nest of arrays. Only the process that made a state knows its structure."""
Terms = dict[str, jax.Array]
"""The named parts of a loss, which add up to it."""
History = dict[str, jax.Array]
"""Curves of one length: `step`, `loss`, each term, and perhaps `epoch` and `score`."""
UNRECORDED = np.inf
"""Marks a point of a curve that has no value. A NaN would trip `jax.debug_nans`."""


class Status(enum.IntEnum):
    OK = 0
    DIVERGED = 1
    UNCONVERGED = 2

    @classmethod
    def first_fault(cls, *codes: int | jax.Array) -> Status:
        """Return the first status that is not OK, or OK if there is none."""
        return next((cls(int(code)) for code in codes if code != cls.OK), cls.OK)


class Fit[P](NamedTuple):
    """The result of an optimiser."""

    params: P
    loss: jax.Array
    history: History
    status: jax.Array
    score: jax.Array | None = None
    """The held-out score at the best epoch, if a score chose the epoch."""
    epoch: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Process[R]:
    """An iterative computation, as pure functions of an explicit state.

    The engine compiles each function, may `vmap` it over trials, and drives them like this:

        state, number = process.init(), 0
        while process.progress(state) < 1:
            state, number = process.advance(state, number), number + 1
        result = process.finish(state)

    Between rounds it can draw curves, save the state or stop.
    """

    init: Callable[[], PyTree]
    """`init()` returns the state before the first round."""
    advance: Callable[[PyTree, jax.Array], PyTree]
    """`advance(state, number)` does round `number`, about a second of work, and returns a state of
    the same shapes. It must not change the result of a finished state, because trials that are
    vmapped together all advance until the last one ends."""
    progress: Callable[[PyTree], jax.Array]
    """`progress(state)` returns the fraction done. The process ends when it reaches 1."""
    finish: Callable[[PyTree], R]
    """`finish(state)` returns the result, from a finished state."""
    history: Callable[[PyTree], History] = lambda _: {}
    """`history(state)` returns the training curves so far, from any state."""

    def then[T](self, function: Callable[[R], T]) -> Process[T]:
        """Return the same process, with `function` applied to its result."""
        return Process(
            self.init, self.advance, self.progress, lambda s: function(self.finish(s)), self.history
        )

    def run(self) -> R:
        """Run every round and return the result. This works under `jit` and `vmap`."""
        state, _ = jax.lax.while_loop(
            lambda carry: self.progress(carry[0]) < 1,
            lambda carry: (self.advance(*carry), carry[1] + 1),
            (self.init(), jnp.int32(0)),
        )
        return self.finish(state)


def once[R](function: Callable[[], R]) -> Process[R]:
    """Wrap a computation that needs no rounds as a process."""
    return Process(lambda: (), lambda state, _: state, lambda _: jnp.ones(()), lambda _: function())


def iterations_per_round(flops: float) -> int:
    """How many iterations of this cost a solver takes in one round."""
    return int(max(1, min(100, ROUND_FLOPS // flops)))


def total(terms: Terms) -> jax.Array:
    return functools.reduce(operator.add, terms.values())


def recorded(history: History) -> dict[str, np.ndarray]:
    """Return the curves as NumPy arrays, with NaN at the points that were not recorded."""
    curves = {name: np.asarray(values) for name, values in history.items()}
    return {
        name: curve if np.isfinite(curve).all() else np.where(np.isinf(curve), np.nan, curve)
        for name, curve in curves.items()
    }


def select[P](condition: jax.Array, chosen: P, otherwise: P) -> P:
    """Choose between two pytrees, as `jnp.where` does between arrays."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: object) -> jax.Array:
    """Whether every value is finite. Testing their sum compiles fewer kernels."""
    return jnp.isfinite(sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(tree)))


def status_if(healthy: jax.Array, status: int | jax.Array = Status.OK) -> jax.Array:
    """Return `status` if `healthy`, and otherwise DIVERGED."""
    return jnp.where(healthy, jnp.int32(status), jnp.int32(Status.DIVERGED))
