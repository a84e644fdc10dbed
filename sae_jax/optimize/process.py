"""A computation in rounds, so that it can be watched, saved and continued."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

ROUND_FLOPS = 2e11
"""The work in one round: about a second on two cores, so that an interruption is prompt."""

OK, DIVERGED, UNCONVERGED = range(3)
STATUS_NAMES = ("ok", "diverged", "unconverged")


class Process(NamedTuple):
    """Pure functions over a state. Advancing a finished state must not change its result."""

    init: Callable[[], Any]
    advance: Callable[[Any, jax.Array], Any]
    """(state, number of the round) to the next state."""
    progress: Callable[[Any], jax.Array]
    """From 0 to 1; at 1 it is finished."""
    finish: Callable[[Any], Any]

    def then(self, function: Callable[[Any], Any]) -> "Process":
        """The same process, with `function` applied to its result."""
        return self._replace(finish=lambda state: function(self.finish(state)))

    def run(self) -> Any:
        """The result, in one go; this works under `jit` and `vmap`."""
        state, _ = jax.lax.while_loop(
            lambda carry: self.progress(carry[0]) < 1,
            lambda carry: (self.advance(*carry), carry[1] + 1),
            (self.init(), jnp.int32(0)),
        )
        return self.finish(state)


def once(function: Callable[[], Any]) -> Process:
    """A computation with no rounds."""
    return Process(lambda: (), lambda state, _: state, lambda _: jnp.ones(()), lambda _: function())


def select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
