"""Codes with few active units in a row. Neither they nor their gradients are stored densely."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.kernels import sparse_products
from sae_jax.kernels.dense import rounded

_BISECTIONS = 20


class SparseCodes(NamedTuple):
    """A sparse (rows, hidden) matrix, as three arrays of shape (rows, slots).

    Where `live[i, s]` is true, row i has `values[i, s]` in the column `units[i, s]`.
    """

    values: jax.Array
    units: jax.Array
    live: jax.Array

    def where(self, kept: jax.Array) -> SparseCodes:
        """Keep only the slots in which `kept` is true."""
        live = self.live & kept
        return SparseCodes(jnp.where(live, self.values, 0), self.units, live)

    @property
    def smallest(self) -> jax.Array:
        """The size of each row's smallest live value, or 0 if it has none. It has no gradient."""
        values = jnp.abs(jax.lax.stop_gradient(self.values))
        return jnp.where(self.live & (values > 0), values, values.max(1, keepdims=True)).min(1)

    def dense(self, hidden: int) -> jax.Array:
        """Return the (rows, hidden) matrix."""
        return sparse_products.dense(*self, hidden)


def largest(
    x: jax.Array,
    filters: jax.Array,
    bias: jax.Array,
    slots: int,
    count: ArrayLike,
    *,
    signed: bool = False,
) -> SparseCodes:
    """Keep the `count` largest values in each row of `relu(x @ filters.T + bias)`.

    They come in descending order, and are differentiable. `count` may be traced, up to `slots`.
    With `signed` there is no ReLU, and the values that are furthest from 0 are kept.

    >>> x, filters = jnp.ones((1, 1)), jnp.array([[3.0], [-1.0], [5.0], [4.0]])
    >>> largest(x, filters, jnp.zeros(4), 3, 2).dense(4).tolist()
    [[0.0, 0.0, 5.0, 4.0]]
    """
    products, offsets = jax.lax.stop_gradient((rounded(x) @ rounded(filters).T, bias))
    slots = min(slots, len(bias))
    if sparse_products.uses_slot_loops():
        ranked = (jnp.abs(products + offsets), 0 * offsets) if signed else (products, offsets)
        units = sparse_products.tournament(*ranked, slots, jnp.minimum(count, slots))
        live, units = units >= 0, jnp.maximum(units, 0)
        rows = jnp.arange(len(x))[:, None]
        values = sparse_products.take(products, rows, units) + sparse_products.take(offsets, units)
    else:
        scores = sparse_products.nan_to_inf(products + offsets)
        sizes, units = sparse_products.top_k(jnp.abs(scores) if signed else scores, slots)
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
    gradient, hidden = chosen._replace(values=cotangent), len(filters)
    by_filter = sparse_products.transposed_product(*gradient, x, hidden)
    return None, sparse_products.product(*gradient, filters), by_filter, unit_sums(gradient, hidden)


_with_gradient.defvjp(lambda *given: (given[0].values, given), _largest_backward)


@jax.custom_vjp
def decode_sparse(codes: SparseCodes, directions: jax.Array) -> jax.Array:
    """Compute `codes.dense(hidden) @ directions`."""
    return sparse_products.product(*codes, directions)


def _decode_backward(
    saved: tuple[SparseCodes, jax.Array], cotangent: jax.Array
) -> tuple[SparseCodes, jax.Array]:
    codes, directions = saved
    gradient = sparse_products.sampled_product(codes.units, codes.live, cotangent, directions)
    by_direction = sparse_products.transposed_product(*codes, cotangent, len(directions))
    return SparseCodes(gradient, None, None), by_direction  # type: ignore[arg-type]


decode_sparse.defvjp(lambda *given: (decode_sparse(*given), given), _decode_backward)


def unit_sums(codes: SparseCodes, hidden: int) -> jax.Array:
    """Sum each unit's codes over the rows."""
    return sparse_products.column_sums(*codes, hidden)


@jax.custom_vjp
def gather_units(codes: SparseCodes, vector: jax.Array) -> jax.Array:
    """Return `vector[codes.units]` in the live slots, and 0 in the others."""
    return jnp.where(codes.live, sparse_products.take(vector, codes.units), 0)


def _gather_backward(
    saved: tuple[SparseCodes, jax.Array], cotangent: jax.Array
) -> tuple[None, jax.Array]:
    codes, vector = saved
    return None, unit_sums(codes._replace(values=cotangent), len(vector))


gather_units.defvjp(lambda *given: (gather_units(*given), given), _gather_backward)


def kth_largest(scores: jax.Array, slots: int, k: ArrayLike) -> jax.Array:
    """Return the k-th largest on the last axis, which is kept. `k` is traced, up to `slots`."""
    rows = jax.lax.stop_gradient(scores).reshape(-1, scores.shape[-1])
    leaders = jnp.where(jnp.arange(slots) < k, sparse_products.top_k(rows, slots)[0], jnp.inf)
    return leaders.min(axis=1).reshape(*scores.shape[:-1], 1)


def threshold_for(values: jax.Array, count: ArrayLike) -> jax.Array:
    """Find by bisection the least threshold, from 0 up, that at most `count` values exceed."""
    values = jax.lax.stop_gradient(values)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        too_many = jnp.sum(values > middle) > count
        return jnp.where(too_many, middle, low), jnp.where(too_many, high, middle)

    top = jnp.maximum(values.max(), 0)
    return jax.lax.fori_loop(0, _BISECTIONS, halve, (jnp.zeros_like(top), top))[1]
