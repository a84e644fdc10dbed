"""The kernels behind `sparse_codes`, in the form that each kind of device runs quickly.

Each takes the entries of a sparse matrix as arrays of (rows, slots). On a CPU they are loops over
slots, whose traced length makes their cost follow the sparsity. An accelerator would ask the host
at every turn of such a loop, so it takes all slots at once.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from sae_jax.ops.compiler import as_one_kernel, is_divided, on_cpu, on_gpu
from sae_jax.ops.dense import rounded, rounded_product, row_dots

_TILE = 8
"""Slots in one turn of a loop."""
_FROM_ZERO = {"allow_negative_indices": False}
_FUSED_WIDTH = 32
"""XLA's CPU backend stores the whole input of a longer reduction."""
_top_k = functools.partial(jax.lax.top_k, is_stable=False)
"""Where ties may come in any order, a GPU selects without sorting."""


def in_loops() -> bool:
    return on_cpu() and not is_divided()


def take(table: jax.Array, *places: jax.Array) -> jax.Array:
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def reordered(table: jax.Array, order: jax.Array) -> jax.Array:
    """`table[order]`. Devices share out its columns meanwhile, or each would gather all rows."""
    if not is_divided() or table.ndim < 2:
        return table[order]
    columns = PartitionSpec(None, jax.sharding.get_abstract_mesh().auto_axes)
    table = jax.lax.with_sharding_constraint(table, columns)
    return jax.lax.with_sharding_constraint(table[order], columns)


def dense(values: jax.Array, units: jax.Array, live: jax.Array, hidden: int) -> jax.Array:
    rows, slots = jnp.indices(units.shape)
    blank = jnp.zeros((len(rows), hidden), values.dtype)
    places = rows, jnp.where(live, units, hidden + slots)
    return blank.at[places].set(values, unique_indices=True, mode="drop")


def _grouped(scores: jax.Array, size: int, groups: int = 1) -> jax.Array:
    """The last axis in groups of `size`, padded to a multiple of `groups` of them."""
    padding = [(0, 0)] * (scores.ndim - 1) + [(0, -scores.shape[-1] % (size * groups))]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*scores.shape[:-1], -1, size)


def nan_first(scores: jax.Array) -> jax.Array:
    """Selection would pass over a NaN whose sign is set, and so hide that a trial has diverged."""
    return jnp.where(jnp.isnan(scores), jnp.inf, scores)


def _row_max(keys: jax.Array) -> jax.Array:
    if not (width := keys.shape[-1]) % _FUSED_WIDTH:
        keys = functools.reduce(jnp.maximum, jnp.split(keys, width // _FUSED_WIDTH, axis=-1))
    return jax.lax.optimization_barrier(keys.max(axis=-1))


def tournament(products: jax.Array, bias: jax.Array, slots: int, count: jax.Array) -> jax.Array:
    """The columns of the `count` largest of `products + bias`, of those that are positive.

    Each turn takes the best of the groups' leaders, and promotes the runner-up of its group.
    Positive floats are ordered as their bits are, and integer maxima are several times quicker.
    A key's last bits hold its place in its group, so scores that differ only there count as tied.
    """
    rows, hidden = products.shape
    size = max(_FUSED_WIDTH, 2 ** (int(math.log2(hidden)) // 2))
    multiple = _FUSED_WIDTH if hidden > size * _FUSED_WIDTH else 1
    products, bias = _grouped(products, size, multiple), _grouped(bias, size, multiple)
    integer = jnp.dtype(f"i{products.dtype.itemsize}")
    groups, least = jnp.arange(len(bias), dtype=jnp.int32), jnp.iinfo(integer).min

    def keys(scores: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(nan_first(scores), integer)
        return bits & -size | jnp.arange(size, dtype=integer)

    def turn(slot: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaders, units = carry
        best = _row_max(leaders)[:, None]
        group = _row_max(jnp.where(leaders == best, groups, 0))
        members = keys(take(products, jnp.arange(rows), group) + take(bias, group))
        runner_up = _row_max(jnp.where(members < best, members, least))
        unit = group * size + (best[:, 0] & (size - 1)).astype(jnp.int32)
        leaders = jnp.where(groups == group[:, None], runner_up[:, None], leaders)
        return leaders, units.at[slot].set(jnp.where(best[:, 0] >= size, unit, -1))

    start = _row_max(keys(products + bias)), jnp.full((slots, rows), -1, jnp.int32)
    return jax.lax.fori_loop(0, count, turn, start)[1].T


def top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k` of rows, which sorts them whole once k is large.

    The k largest all lie in the k groups with the largest maxima, so two short sorts do.
    """
    # With a power of two, no group lies across two devices of a divided trial.
    size = 1 << (math.isqrt(scores.shape[1] // k).bit_length() - 1)
    groups = _grouped(scores, size)
    chosen = _top_k(groups.max(axis=2), k)[1]
    members = jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(len(scores), -1)
    values, places = _top_k(members, k)
    return values, jnp.take_along_axis(chosen, places // size, axis=1) * size + places % size


def _whole_tiles(entries: jax.Array) -> jax.Array:
    return jnp.pad(entries, [(0, 0), (0, -entries.shape[1] % _TILE)])


def _slots_in_use(live: jax.Array) -> jax.Array:
    """For each row, the slots up to its last live one."""
    return _row_max(jnp.where(live, jnp.arange(1, live.shape[1] + 1, dtype=jnp.int32), 0))


def _over_slots(
    visit: Callable[..., jax.Array], total: jax.Array, live: jax.Array, *entries: jax.Array
) -> jax.Array:
    """`total = visit(total, first slot, *tile)`. A turn takes all rows, so every core has some."""
    padded = [*map(_whole_tiles, entries)]

    def turn(number: jax.Array, total: jax.Array) -> jax.Array:
        tile = (jax.lax.dynamic_slice_in_dim(part, number * _TILE, _TILE, 1) for part in padded)
        return visit(total, number * _TILE, *tile)

    return jax.lax.fori_loop(0, -(-_slots_in_use(live).max() // _TILE), turn, total)


def product(values: jax.Array, units: jax.Array, live: jax.Array, table: jax.Array) -> jax.Array:
    """The sparse matrix times `table`."""
    if not in_loops():  # An accelerator's matrix units outrun a gather of the rows.
        return rounded_product(dense(rounded(values), units, live, len(table)), table)
    # Idle slots all name one row, which stays in the cache.
    values, units = jnp.where(live, values, 0), jnp.where(live, units, 0)

    def visit(total: jax.Array, _: jax.Array, values: jax.Array, units: jax.Array) -> jax.Array:
        for slot in range(_TILE):  # Added one by one, the rows are never copied out of the table.
            total += values[:, slot, None] * take(table, units[:, slot])
        return total

    blank = jnp.zeros((len(units), table.shape[1]), table.dtype)
    return _over_slots(visit, blank, live, values, units)


def sampled_product(units: jax.Array, live: jax.Array, x: jax.Array, table: jax.Array) -> jax.Array:
    """`x @ table.T`, at the live entries alone."""
    if is_divided():
        return jnp.where(live, jnp.take_along_axis(x @ table.T, units, axis=1), 0)
    if not on_cpu():
        return jnp.where(live, jnp.sum(x[:, None] * take(rounded(table), units), axis=2), 0)

    def visit(found: jax.Array, slot: jax.Array, units: jax.Array) -> jax.Array:
        overlaps = row_dots(take(table, units), x[:, None])
        return jax.lax.dynamic_update_slice_in_dim(found, overlaps, slot, 1)

    blank = _whole_tiles(jnp.zeros(units.shape, x.dtype))
    found = _over_slots(visit, blank, live, jnp.where(live, units, 0))
    return jnp.where(live, found[:, : units.shape[1]], 0)


def _added_rows(
    hidden: int, values: jax.Array, units: jax.Array, counts: jax.Array, x: jax.Array
) -> jax.Array:
    """`total[unit] += value * x[row]`, entry by entry. A scatter would first store every term."""
    pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, **_FROM_ZERO)

    def add_row(row: jax.Array, total: jax.Array) -> jax.Array:
        def add_entry(slot: jax.Array, total: jax.Array) -> jax.Array:
            value, unit = (pick(pick(part, row), slot) for part in (values, units))
            more = pick(total, unit) + value * pick(x, row)
            return jax.lax.dynamic_update_index_in_dim(total, more, unit, 0, **_FROM_ZERO)

        return jax.lax.fori_loop(0, pick(counts, row), add_entry, total)

    return jax.lax.fori_loop(0, len(x), add_row, jnp.zeros((hidden, x.shape[1]), x.dtype))


def transposed_product(
    values: jax.Array, units: jax.Array, live: jax.Array, x: jax.Array, hidden: int
) -> jax.Array:
    """The sparse matrix's transpose times `x`."""
    if not in_loops():  # A repeatable scatter that adds is serial on an accelerator.
        return rounded_product(dense(rounded(values), units, live, hidden).T, x)
    entries = (jnp.where(live, part, 0) for part in (values, units))
    return as_one_kernel(functools.partial(_added_rows, hidden))(*entries, _slots_in_use(live), x)


def _whole_sums(values: jax.Array, units: jax.Array, live: jax.Array, hidden: int) -> jax.Array:
    """Integers have the same sum in any order, so a GPU may add them all at once."""
    step = (jnp.abs(jnp.where(live, values, 0)).max() + 1e-30) * len(values) / 2**30
    whole, places = jnp.rint(values / step).astype(jnp.int32), jnp.where(live, units, hidden)
    return step * jnp.zeros(hidden, jnp.int32).at[places].add(whole, mode="drop")


def column_sums(values: jax.Array, units: jax.Array, live: jax.Array, hidden: int) -> jax.Array:
    if on_gpu() and not is_divided() and rounded(values).dtype != values.dtype:
        return _whole_sums(values, units, live, hidden)
    if not in_loops():
        return dense(values, units, live, hidden).sum(axis=0)

    def visit(total: jax.Array, _: jax.Array, values: jax.Array, units: jax.Array) -> jax.Array:
        return total.at[units].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    blank = jnp.zeros(hidden, values.dtype)
    return _over_slots(visit, blank, live, jnp.where(live, values, 0), units)
