"""Optimisers by name: `row_adam`, `momentum`, optax's, and any that a user passes from Python."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sae_jax.errors import UsageError, flag
from sae_jax.kernels.dense import row_dots
from sae_jax.settings.provenance import code_digest

OptimizerFactory = Callable[..., optax.GradientTransformation]
"""Makes a transformation from a schedule of learning rates, as `optax.adam` does."""
_USER_OPTIMIZERS: dict[str, OptimizerFactory | optax.GradientTransformation] = {}


class RowAdamState(NamedTuple):
    steps: jax.Array
    mean: optax.Updates
    square: optax.Updates


def row_adam(
    learning_rate: optax.ScalarOrSchedule, b1: ArrayLike = 0.9, b2: ArrayLike = 0.999
) -> optax.GradientTransformation:
    """Adam with one second moment for each row of a matrix, which is a unit of a sparse coder.

    It needs half of Adam's memory, and its steps do not depend on how the inputs are rotated.
    """

    def squared(gradient: jax.Array) -> jax.Array:
        if gradient.ndim < 2:
            return gradient**2
        return row_dots(gradient, gradient)[..., None] / gradient.shape[-1]

    def init(params: optax.Params) -> RowAdamState:
        squares = jax.eval_shape(lambda: jax.tree.map(squared, params))
        return RowAdamState(jnp.int32(0), *optax.tree.zeros_like((params, squares)))

    def update(
        updates: optax.Updates, state: RowAdamState, params: object = None
    ) -> tuple[optax.Updates, RowAdamState]:
        steps = state.steps + 1
        mean = optax.tree.update_moment(updates, state.mean, b1, 1)
        square = optax.tree.update_moment(jax.tree.map(squared, updates), state.square, b2, 1)

        def scaled(mean: jax.Array, square: jax.Array) -> jax.Array:
            factor = 1 / ((1 - b1**steps) * (jnp.sqrt(square / (1 - b2**steps)) + 1e-8))
            return mean * factor.astype(mean.dtype)

        return jax.tree.map(scaled, mean, square), RowAdamState(steps, mean, square)

    moments = optax.GradientTransformation(init, update)  # type: ignore[arg-type]
    return optax.chain(moments, optax.scale_by_learning_rate(learning_rate))


def momentum(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.sgd(learning_rate, momentum=0.9)


def name_of(given: object) -> object:
    """Register a transformation or a factory under a name that holds a digest of its code.

    The name is returned. Any other value is returned as it is.
    """
    if not (callable(given) or isinstance(given, optax.GradientTransformation)):
        return given
    name = f"{getattr(given, '__name__', 'given').strip('<>')}_{code_digest(given)[:8]}"
    _USER_OPTIMIZERS[name] = given
    return name


def _look_up(name: str) -> OptimizerFactory | optax.GradientTransformation:
    if name in (known := _USER_OPTIMIZERS | {"row_adam": row_adam, "momentum": momentum}):
        return known[name]
    found = getattr(optax, name, None) or getattr(optax.contrib, name, None)
    parameters = inspect.signature(found).parameters if inspect.isfunction(found) else {}
    if found and [*parameters][:1] == ["learning_rate"]:
        return found
    raise UsageError(
        f"{flag('optimizer')}={name} is not possible: give row_adam, the name of an optimiser of "
        "optax, such as adam, lion or muon, or from Python any transformation."
    )


def settings_read_by(name: str) -> set[str]:
    """Return which of `learning_rate`, `beta1` and `beta2` this optimiser takes."""
    if isinstance(found := _look_up(name), optax.GradientTransformation):
        return set()
    taken = inspect.signature(found).parameters
    return {"learning_rate", *(f"beta{n}" for n in (1, 2) if f"b{n}" in taken)}


def named(
    name: str, rate: optax.Schedule, b1: ArrayLike | None = None, b2: ArrayLike | None = None
) -> optax.GradientTransformation:
    """Build the optimiser with this name. A beta of None keeps the optimiser's default."""
    if isinstance(found := _look_up(name), optax.GradientTransformation):
        return found
    return found(rate, **{key: b for key, b in {"b1": b1, "b2": b2}.items() if b is not None})


def check(name: str) -> None:
    """Refuse an optimiser that needs more than gradients, such as the loss for a line search."""

    def first_step(params: dict[str, jax.Array]) -> object:
        optimizer = named(name, optax.constant_schedule(1.0))
        return optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(first_step, {"kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)})
    except TypeError as error:
        raise UsageError(
            f"{flag('optimizer')}={name} cannot take a step from a gradient alone: {error}"
        ) from None
