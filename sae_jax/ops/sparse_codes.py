"""Codes with few units a row, and products that never form them, or their gradient, densely.

On a CPU each product is a loop over tiles that fit the cache, whose traced length makes its cost
follow the sparsity. An accelerator would ask the host at every turn, so it takes all slots at once.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.ops.compiler import on_cpu

_TILE = 8
"""Rows, and slots."""
_BISECTIONS = 20
_FEWEST_HALVED = 512
T = TypeVar("T")
R = TypeVar("R")


class Sparse(NamedTuple):
    """Row i has `values[i, s]` at the unit `units[i, s]`, in the slots s that are `live`."""

    values: jax.Array
    units: jax.Array
    live: jax.Array

    def where(self, kept: jax.Array) -> "Sparse":
        live = self.live & kept
        return Sparse(jnp.where(live, self.values, 0), self.units, live)

    @property
    def weakest(self) -> jax.Array:
        """Each row's least live value, or 0, with no gradient."""
        values = jax.lax.stop_gradient(self.values)
        return jnp.where(self.live & (values > 0), values, values.max(1, keepdims=True)).min(1)

    def dense(self, hidden: int) -> jax.Array:
        """(rows, hidden)."""
        rows, slots = jnp.indices(self.units.shape)
        units = jnp.where(self.live, self.units, hidden + slots)
        blank = jnp.zeros((len(rows), hidden), self.values.dtype)
        return blank.at[rows, units].set(self.values, unique_indices=True, mode="drop")


def _is_divided() -> bool:
    """Whether one trial's units are spread over devices. A gather of their rows would then be
    sent to every device before it is summed, so dense products are cheaper."""
    return bool(jax.sharding.get_abstract_mesh().auto_axes)


def _in_loops() -> bool:
    return on_cpu() and not _is_divided()


def in_halves(function: Callable[[T], R], rows: T) -> R:
    """`function(rows)`. XLA runs one loop on one core, but two loops side by side."""
    count = len(jax.tree.leaves(rows)[0])
    if count < _FEWEST_HALVED or not _in_loops():
        return function(rows)
    halves = slice(count // 2), slice(count // 2, None)
    results = [function(jax.tree.map(operator.itemgetter(half), rows)) for half in halves]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


def _grouped(scores: jax.Array, size: int) -> jax.Array:
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % size)), constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, size)


def _first(found: jax.Array) -> jax.Array:
    # Several times faster than `argmax` on a CPU.
    width = found.shape[1]
    return jnp.where(found, jnp.arange(width, dtype=jnp.int32), width - 1).min(axis=1)


def _largest_in_turn(scores: jax.Array, slots: int, count: jax.Array) -> list[jax.Array]:
    """A tournament: each turn takes the best of the groups' leaders, and promotes its runner-up."""
    size = 2 ** math.ceil(math.log2(scores.shape[1]) / 2)
    groups, rows = _grouped(scores, size), jnp.arange(len(scores))

    def turn(slot: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        leaders, values, units = carry
        best = leaders.max(axis=1, keepdims=True)
        group = _first(leaders == best)
        members = groups.at[rows, group].get(mode="promise_in_bounds")
        unit = jnp.minimum(group * size + _first(members == best), scores.shape[1] - 1)
        runner_up = jnp.where(members < best, members, -jnp.inf).max(axis=1, keepdims=True)
        leaders = jnp.where(jnp.arange(leaders.shape[1]) == group[:, None], runner_up, leaders)
        return leaders, values.at[slot].set(best[:, 0]), units.at[slot].set(unit)

    blank = jnp.zeros((slots, len(scores)), scores.dtype)
    _, *found = jax.lax.fori_loop(0, count, turn, (groups.max(axis=2), blank, blank.astype("i4")))
    return [part.T for part in found]


def _largest_at_once(scores: jax.Array, slots: int) -> list[jax.Array]:
    """The k largest all lie in the k groups with the largest maxima, so two short sorts do."""
    # With a power of two, no group lies across two devices of a divided trial.
    size = 1 << (math.isqrt(scores.shape[1] // slots).bit_length() - 1)
    groups = _grouped(scores, size)
    chosen = jax.lax.top_k(groups.max(axis=2), slots)[1]
    members = jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(len(scores), -1)
    values, places = jax.lax.top_k(members, slots)
    return [values, jnp.take_along_axis(chosen, places // size, axis=1) * size + places % size]


def largest(scores: jax.Array, slots: int, count: ArrayLike) -> Sparse:
    """The `count` largest scores of each row, in falling order, where they are positive.

    `count` may be traced, up to `slots`. Of scores that tie exactly, some may be passed over.

    >>> largest(jnp.array([[3.0, -1.0, 5.0, 4.0]]), 3, 2).dense(4).tolist()
    [[0.0, 0.0, 5.0, 4.0]]
    """
    scores, slots = jax.lax.stop_gradient(scores), min(slots, scores.shape[1])
    count = jnp.minimum(count, slots)
    values, units = (
        _largest_in_turn(scores, slots, count) if _in_loops() else _largest_at_once(scores, slots)
    )
    # Unlike `values > 0`, this keeps a NaN, so that a diverged trial shows.
    return Sparse(values, units, ~(values <= 0)).where(jnp.arange(slots) < count)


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


def _whole_tiles(array: jax.Array, axes: int = 2) -> jax.Array:
    return jnp.pad(array, [(0, -n % _TILE * (axis < axes)) for axis, n in enumerate(array.shape)])


def _over_tiles(
    codes: Sparse,
    visit: Callable[[jax.Array, Sparse, jax.Array, jax.Array], jax.Array],
    total: jax.Array,
) -> jax.Array:
    """`total = visit(total, tile, its first row, its first slot)` for each tile that is in use."""
    codes = Sparse(*map(_whole_tiles, codes))
    ends = jnp.where(codes.live, jnp.arange(codes.live.shape[1], dtype=jnp.int32) // _TILE + 1, 0)
    counts = ends.reshape(len(ends) // _TILE, -1).max(axis=1)

    def visit_rows(band: jax.Array, total: jax.Array) -> jax.Array:
        def visit_tile(number: jax.Array, total: jax.Array) -> jax.Array:
            corner = jnp.int32(band * _TILE), number * _TILE
            tile = Sparse(*(jax.lax.dynamic_slice(part, corner, (_TILE, _TILE)) for part in codes))
            return visit(total, tile, *corner)

        return jax.lax.fori_loop(0, counts[band], visit_tile, total)

    return jax.lax.fori_loop(0, len(counts), visit_rows, total)


def _band(x: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, row, _TILE)


def _rows_of(table: jax.Array, codes: Sparse) -> jax.Array:
    return table.at[codes.units].get(mode="promise_in_bounds")


def _weighted_sum(codes: Sparse, table: jax.Array) -> jax.Array:
    if _is_divided():
        return codes.dense(len(table)) @ table
    if not _in_loops():
        return jnp.sum(codes.values[..., None] * _rows_of(table, codes), axis=1)

    def visit(total: jax.Array, tile: Sparse, row: jax.Array, _: jax.Array) -> jax.Array:
        band = _band(total, row)
        for slot in range(_TILE):  # Added one by one, the rows are never copied out of the table.
            entries = Sparse(*(part[:, slot] for part in tile))
            band += entries.values[:, None] * _rows_of(table, entries)
        return jax.lax.dynamic_update_slice_in_dim(total, band, row, 0)

    blank = jnp.zeros((len(codes.units), table.shape[1]), table.dtype)
    return _over_tiles(codes, visit, _whole_tiles(blank, 1))[: len(blank)]


def _overlaps(codes: Sparse, table: jax.Array, x: jax.Array) -> jax.Array:
    """Each entry's row of `table`, times its own row of `x`."""
    if _is_divided():
        return jnp.take_along_axis(x @ table.T, codes.units, axis=1)
    if not _in_loops():
        return jnp.sum(x[:, None] * _rows_of(table, codes), axis=2)
    (rows, slots), x = codes.units.shape, _whole_tiles(x, 1)

    def visit(found: jax.Array, tile: Sparse, row: jax.Array, slot: jax.Array) -> jax.Array:
        overlaps = jnp.einsum("rd,rsd->rs", _band(x, row), _rows_of(table, tile))
        return jax.lax.dynamic_update_slice(found, overlaps, (row, slot))

    return _over_tiles(codes, visit, _whole_tiles(jnp.zeros_like(codes.values)))[:rows, :slots]


def _transposed_product(codes: Sparse, x: jax.Array, hidden: int) -> jax.Array:
    if not _in_loops():  # A repeatable scatter that adds is serial on an accelerator.
        return codes.dense(hidden).T @ x
    x = _whole_tiles(x, 1)

    def visit(total: jax.Array, tile: Sparse, row: jax.Array, _: jax.Array) -> jax.Array:
        terms = tile.values[..., None] * _band(x, row)[:, None]
        return total.at[tile.units].add(terms, mode="promise_in_bounds")

    return _over_tiles(codes, visit, jnp.zeros((hidden, x.shape[1]), x.dtype))


def unit_sums(codes: Sparse, hidden: int) -> jax.Array:
    """Each unit's sum over the rows."""
    if not _in_loops():
        return codes.dense(hidden).sum(axis=0)
    return jnp.zeros(hidden, codes.values.dtype).at[codes.units].add(codes.values)


@jax.custom_vjp
def at_units(codes: Sparse, vector: jax.Array) -> jax.Array:
    """`vector[codes.units]` in the live slots, and 0 in the others."""
    return jnp.where(codes.live, _rows_of(vector, codes), 0)


def _units_backward(
    saved: tuple[Sparse, jax.Array], cotangent: jax.Array
) -> tuple[None, jax.Array]:
    codes, vector = saved
    return None, unit_sums(codes._replace(values=cotangent).where(codes.live), len(vector))


at_units.defvjp(lambda *given: (at_units(*given), given), _units_backward)


@jax.custom_vjp
def combine(codes: Sparse, directions: jax.Array) -> jax.Array:
    """`codes.dense(hidden) @ directions`."""
    return in_halves(lambda half: _weighted_sum(half, directions), codes)


def _combine_backward(
    saved: tuple[Sparse, jax.Array], cotangent: jax.Array
) -> tuple[Sparse, jax.Array]:
    codes, directions = saved
    overlaps = in_halves(lambda half: _overlaps(half[0], directions, half[1]), (codes, cotangent))
    slopes = jnp.where(codes.live, overlaps, 0)
    by_direction = _transposed_product(codes, cotangent, len(directions))
    return Sparse(slopes, None, None), by_direction  # type: ignore[arg-type]


combine.defvjp(lambda *given: (combine(*given), given), _combine_backward)


@jax.custom_vjp
def as_drive(chosen: Sparse, x: jax.Array, filters: jax.Array, bias: jax.Array) -> jax.Array:
    """The values of `chosen`, which are entries of `x @ filters.T + bias`, with their gradient."""
    return chosen.values


def _drive_backward(
    saved: tuple[Sparse, jax.Array, jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[None, jax.Array, jax.Array, jax.Array]:
    chosen, x, filters, _ = saved
    slopes, hidden = chosen._replace(values=cotangent).where(chosen.live), len(filters)
    by_filter = _transposed_product(slopes, x, hidden)
    return None, _weighted_sum(slopes, filters), by_filter, unit_sums(slopes, hidden)


as_drive.defvjp(lambda *given: (given[0].values, given), _drive_backward)
