"""A computation in rounds, so that it can be watched, saved and continued."""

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

Terms = dict[str, jax.Array]
"""The named parts of a loss, which add up to it."""
History = dict[str, jax.Array]
"""Curves of one length: `step`, `loss`, each term, and perhaps `epoch` and `score`."""
UNRECORDED = np.inf
"""A point of a curve that has no value. A NaN would trip `jax.debug_nans` in a healthy run."""


class Status(enum.IntEnum):
    OK = 0
    DIVERGED = 1
    UNCONVERGED = 2

    @classmethod
    def first_fault(cls, *codes: int | jax.Array) -> Status:
        return next((cls(int(code)) for code in codes if code != cls.OK), cls.OK)


class Fit[P](NamedTuple):
    """What an optimiser found."""

    params: P
    loss: jax.Array
    history: History
    status: jax.Array
    score: jax.Array | None = None
    """On held-out rows, where a score chose the epoch."""
    epoch: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Process[R]:
    """Pure functions over a state of its own. Advancing a finished state must not change it."""

    init: Callable[[], Any]
    advance: Callable[[Any, jax.Array], Any]
    """(state, number of the round) to the next state."""
    progress: Callable[[Any], jax.Array]
    """From 0 to 1; at 1 it is finished."""
    finish: Callable[[Any], R]
    history: Callable[[Any], History] = lambda _: {}
    """The curves so far."""

    def then[T](self, function: Callable[[R], T]) -> Process[T]:
        """The same process, with `function` applied to its result."""

        def finish(state: object) -> T:
            return function(self.finish(state))

        return Process(self.init, self.advance, self.progress, finish, self.history)

    def run(self) -> R:
        """The result, in one go; this works under `jit` and `vmap`."""
        state, _ = jax.lax.while_loop(
            lambda carry: self.progress(carry[0]) < 1,
            lambda carry: (self.advance(*carry), carry[1] + 1),
            (self.init(), jnp.int32(0)),
        )
        return self.finish(state)


def once[R](function: Callable[[], R]) -> Process[R]:
    """A computation with no rounds."""
    return Process(lambda: (), lambda state, _: state, lambda _: jnp.ones(()), lambda _: function())


def total(terms: Terms) -> jax.Array:
    return functools.reduce(operator.add, terms.values())


def recorded(history: History) -> dict[str, np.ndarray]:
    """Curves for the user, with NaN where there is no value."""
    curves = {name: np.asarray(values) for name, values in history.items()}
    return {
        n: c if np.isfinite(c).all() else np.where(np.isinf(c), np.nan, c)
        for n, c in curves.items()
    }


def select[P](condition: jax.Array, chosen: P, otherwise: P) -> P:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: object) -> jax.Array:
    """A sum shows any value that is not, and needs no kernel of its own to be compiled."""
    return jnp.isfinite(sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(tree)))


def status_if(healthy: jax.Array, status: int | jax.Array = Status.OK) -> jax.Array:
    return jnp.where(healthy, jnp.int32(status), jnp.int32(Status.DIVERGED))
