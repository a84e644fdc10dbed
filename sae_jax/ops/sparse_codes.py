"""Codes with few units a row, and products that never form them, or their gradient, densely."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.ops import sparse_products as kernels
from sae_jax.ops.dense import rounded

_BISECTIONS = 20


class SparseCodes(NamedTuple):
    """Row i has `values[i, s]` at the unit `units[i, s]`, in the slots s that are `live`."""

    values: jax.Array
    units: jax.Array
    live: jax.Array

    def where(self, kept: jax.Array) -> SparseCodes:
        live = self.live & kept
        return SparseCodes(jnp.where(live, self.values, 0), self.units, live)

    @property
    def weakest(self) -> jax.Array:
        """The size of each row's least live value, or 0, with no gradient."""
        values = jnp.abs(jax.lax.stop_gradient(self.values))
        return jnp.where(self.live & (values > 0), values, values.max(1, keepdims=True)).min(1)

    def dense(self, hidden: int) -> jax.Array:
        """(rows, hidden)."""
        return kernels.dense(*self, hidden)


def largest(
    x: jax.Array,
    filters: jax.Array,
    bias: jax.Array,
    slots: int,
    count: ArrayLike,
    *,
    signed: bool = False,
) -> SparseCodes:
    """The `count` largest of each row of `x @ filters.T + bias`, where they are positive.

    They come in falling order, with their gradient. `count` may be traced, up to `slots`.
    With `signed`, they are the largest in size, of either sign.

    >>> x, filters = jnp.ones((1, 1)), jnp.array([[3.0], [-1.0], [5.0], [4.0]])
    >>> largest(x, filters, jnp.zeros(4), 3, 2).dense(4).tolist()
    [[0.0, 0.0, 5.0, 4.0]]
    """
    products, offsets = jax.lax.stop_gradient((rounded(x) @ rounded(filters).T, bias))
    slots = min(slots, len(bias))
    if kernels.in_loops():
        ranked = (jnp.abs(products + offsets), 0 * offsets) if signed else (products, offsets)
        units = kernels.tournament(*ranked, slots, jnp.minimum(count, slots))
        live, units = units >= 0, jnp.maximum(units, 0)
        rows = jnp.arange(len(x))[:, None]
        values = kernels.take(products, rows, units) + kernels.take(offsets, units)
    else:
        scores = kernels.nan_first(products + offsets)
        sizes, units = kernels.top_k(jnp.abs(scores) if signed else scores, slots)
        values = jnp.take_along_axis(scores, units, axis=1) if signed else sizes
        live = (sizes > 0) & (jnp.arange(slots) < count)
    chosen = SparseCodes(values, units, live).where(live)
    return chosen._replace(values=_with_gradient(chosen, x, filters, bias))


@jax.custom_vjp
def _with_gradient(
    chosen: SparseCodes, x: jax.Array, filters: jax.Array, bias: jax.Array
) -> jax.Array:
    return chosen.values


def _largest_backward(
    saved: tuple[SparseCodes, jax.Array, jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    chosen, x, filters, _ = saved
    slopes, hidden = chosen._replace(values=cotangent), len(filters)
    by_filter = kernels.transposed_product(*slopes, x, hidden)
    return None, kernels.product(*slopes, filters), by_filter, unit_sums(slopes, hidden)


_with_gradient.defvjp(lambda *given: (given[0].values, given), _largest_backward)


@jax.custom_vjp
def combine(codes: SparseCodes, directions: jax.Array) -> jax.Array:
    """`codes.dense(hidden) @ directions`."""
    return kernels.product(*codes, directions)


def _combine_backward(
    saved: tuple[SparseCodes, jax.Array], cotangent: jax.Array
) -> tuple[SparseCodes, jax.Array]:
    codes, directions = saved
    slopes = kernels.sampled_product(codes.units, codes.live, cotangent, directions)
    by_direction = kernels.transposed_product(*codes, cotangent, len(directions))
    return SparseCodes(slopes, None, None), by_direction  # type: ignore[arg-type]


combine.defvjp(lambda *given: (combine(*given), given), _combine_backward)


def unit_sums(codes: SparseCodes, hidden: int) -> jax.Array:
    """Each unit's sum over the rows."""
    return kernels.column_sums(*codes, hidden)


@jax.custom_vjp
def at_units(codes: SparseCodes, vector: jax.Array) -> jax.Array:
    """`vector[codes.units]` in the live slots, and 0 in the others."""
    return jnp.where(codes.live, kernels.take(vector, codes.units), 0)


def _units_backward(
    saved: tuple[SparseCodes, jax.Array], cotangent: jax.Array
) -> tuple[None, jax.Array]:
    codes, vector = saved
    return None, unit_sums(codes._replace(values=cotangent), len(vector))


at_units.defvjp(lambda *given: (at_units(*given), given), _units_backward)


def kth_largest(scores: jax.Array, slots: int, k: ArrayLike) -> jax.Array:
    """Along the last axis, which is kept. `k` may be traced, up to `slots`."""
    rows = jax.lax.stop_gradient(scores).reshape(-1, scores.shape[-1])
    leaders = jnp.where(jnp.arange(slots) < k, kernels.top_k(rows, slots)[0], jnp.inf)
    return leaders.min(axis=1).reshape(*scores.shape[:-1], 1)


def cut_for(values: jax.Array, count: ArrayLike) -> jax.Array:
    """The least level from 0 up that at most `count` values exceed; `count` may be traced."""
    values = jax.lax.stop_gradient(values)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        too_many = jnp.sum(values > middle) > count
        return jnp.where(too_many, middle, low), jnp.where(too_many, high, middle)

    top = jnp.maximum(values.max(), 0)
    return jax.lax.fori_loop(0, _BISECTIONS, halve, (jnp.zeros_like(top), top))[1]
