"""The selections and products behind `sparse_codes`, in the form that each device runs quickly.

A sparse matrix is given as `values`, `units` and `live`, the fields of `SparseCodes`. On a CPU a
product loops over only the slots in use, so its cost follows the sparsity. An accelerator would
wait for the host at each iteration of such a loop, so it handles all slots at once.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from sae_jax.kernels.compiler import as_one_kernel, is_divided, on_cpu, on_gpu
from sae_jax.kernels.dense import rounded, rounded_product, row_dots

_TILE_SLOTS = 8
"""The slots that one iteration of a loop handles."""
_ARGMAX_COLUMNS = 32
_NO_WRAPPING = {"allow_negative_indices": False}
_FUSED_WIDTH = 32
"""XLA's CPU backend stores the whole input of a longer reduction."""
_top_k = functools.partial(jax.lax.top_k, is_stable=False)
"""Where ties may come in any order, a GPU selects without sorting."""


def uses_slot_loops() -> bool:
    """Sharded units rule the loops out: their gathered rows would be sent to every device."""
    return on_cpu() and not is_divided()


def take(table: jax.Array, *places: jax.Array) -> jax.Array:
    """Index `table` with no bounds checks."""
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def reordered(table: jax.Array, order: jax.Array) -> jax.Array:
    """Return `table[order]`. A sharded table is split by columns, so no device gathers it all."""
    if not is_divided() or table.ndim < 2:
        return table[order]
    columns = PartitionSpec(None, jax.sharding.get_abstract_mesh().auto_axes)
    table = jax.lax.with_sharding_constraint(table, columns)
    return jax.lax.with_sharding_constraint(table[order], columns)


def dense(values: jax.Array, units: jax.Array, live: jax.Array, hidden: int) -> jax.Array:
    rows, slots = jnp.indices(units.shape)
    zeros = jnp.zeros((len(rows), hidden), values.dtype)
    places = rows, jnp.where(live, units, hidden + slots)
    return zeros.at[places].set(values, unique_indices=True, mode="drop")


def _grouped(scores: jax.Array, size: int, groups: int = 1) -> jax.Array:
    """Split the last axis into groups of `size`, padded to a multiple of `groups` of them."""
    padding = [(0, 0)] * (scores.ndim - 1) + [(0, -scores.shape[-1] % (size * groups))]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*scores.shape[:-1], -1, size)


def nan_to_inf(scores: jax.Array) -> jax.Array:
    """Rank NaN first. Selection would otherwise skip a negative NaN, and hide a divergence."""
    return jnp.where(jnp.isnan(scores), jnp.inf, scores)


def _row_max(keys: jax.Array) -> jax.Array:
    if not (width := keys.shape[-1]) % _FUSED_WIDTH:
        keys = functools.reduce(jnp.maximum, jnp.split(keys, width // _FUSED_WIDTH, axis=-1))
    return jax.lax.optimization_barrier(keys.max(axis=-1))


def tournament(products: jax.Array, bias: jax.Array, slots: int, count: jax.Array) -> jax.Array:
    """Return the columns of each row's `count` largest positive `products + bias`, or -1.

    The columns form groups. Each iteration takes the best of the groups' leaders, and promotes the
    runner-up of that group. Scores are compared as integer keys, because positive floats are
    ordered as their bits are, and integer maxima are several times faster. A key's last bits hold
    its position in its group, so scores that differ only in those bits count as tied.
    """
    rows, hidden = products.shape
    size = max(_FUSED_WIDTH, 2 ** (int(math.log2(hidden)) // 2))
    multiple = _FUSED_WIDTH if hidden > size * _FUSED_WIDTH else 1
    products, bias = _grouped(products, size, multiple), _grouped(bias, size, multiple)
    integer = jnp.dtype(f"i{products.dtype.itemsize}")
    groups, least = jnp.arange(len(bias), dtype=jnp.int32), jnp.iinfo(integer).min

    def keys(scores: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(nan_to_inf(scores), integer)
        return bits & -size | jnp.arange(size, dtype=integer)

    def iterate(slot: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaders, units = carry
        best = _row_max(leaders)[:, None]
        group = _row_max(jnp.where(leaders == best, groups, 0))
        members = keys(take(products, jnp.arange(rows), group) + take(bias, group))
        runner_up = _row_max(jnp.where(members < best, members, least))
        unit = group * size + (best[:, 0] & (size - 1)).astype(jnp.int32)
        leaders = jnp.where(groups == group[:, None], runner_up[:, None], leaders)
        return leaders, units.at[slot].set(jnp.where(best[:, 0] >= size, unit, -1))

    start = _row_max(keys(products + bias)), jnp.full((slots, rows), -1, jnp.int32)
    return jax.lax.fori_loop(0, count, iterate, start)[1].T


def top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k` along rows, but without the full sort that it uses for a large k.

    The k largest values all lie in the k groups with the largest maxima, so two short sorts
    suffice.
    """
    # With a power of two, no group spans two devices when the units are sharded.
    size = 1 << (math.isqrt(scores.shape[1] // k).bit_length() - 1)
    groups = _grouped(scores, size)
    chosen = _top_k(groups.max(axis=2), k)[1]
    members = jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(len(scores), -1)
    values, places = _top_k(members, k)
    return values, jnp.take_along_axis(chosen, places // size, axis=1) * size + places % size


def best_units(
    score: Callable[[jax.Array], jax.Array], x: jax.Array, kernel: jax.Array, bias: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For z = x @ kernel + bias, return each row's `argmax(score(z))` and its value of z.

    `argmax` is several times slower than `max` on a CPU. So the units are laid out as a table,
    `max` reduces each column, and `argmax` sees only those maxima and then one column.
    """
    hidden, rows = len(bias), jnp.arange(len(x))
    table = (np.arange(hidden + -hidden % _ARGMAX_COLUMNS) % hidden).reshape(-1, _ARGMAX_COLUMNS)
    products, bias = (x @ kernel[:, table.ravel()]).reshape(len(x), *table.shape), bias[table]
    column = score(products + bias).max(axis=1).argmax(axis=1)
    z = jnp.take_along_axis(products, column[:, None, None], axis=2)[..., 0] + bias.T[column]
    line = score(z).argmax(axis=1)
    return (line * _ARGMAX_COLUMNS + column) % hidden, z[rows, line]


def segment_sum(rows: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """As `jax.ops.segment_sum`, whose deterministic scatter would be serial on an accelerator."""
    if on_cpu():
        return jax.ops.segment_sum(rows, segments, count)
    return jax.nn.one_hot(segments, count, dtype=rows.dtype).T @ rows


def _pad_to_tiles(entries: jax.Array) -> jax.Array:
    return jnp.pad(entries, [(0, 0), (0, -entries.shape[1] % _TILE_SLOTS)])


def _slots_in_use(live: jax.Array) -> jax.Array:
    """Count each row's slots up to its last live one."""
    return _row_max(jnp.where(live, jnp.arange(1, live.shape[1] + 1, dtype=jnp.int32), 0))


def _loop_over_slots(
    visit: Callable[..., jax.Array], total: jax.Array, live: jax.Array, *entries: jax.Array
) -> jax.Array:
    """Repeat `total = visit(total, first slot, *tile)`. Cores share the rows of each tile."""
    padded = [*map(_pad_to_tiles, entries)]

    def iterate(number: jax.Array, total: jax.Array) -> jax.Array:
        tile = (
            jax.lax.dynamic_slice_in_dim(part, number * _TILE_SLOTS, _TILE_SLOTS, 1)
            for part in padded
        )
        return visit(total, number * _TILE_SLOTS, *tile)

    return jax.lax.fori_loop(0, -(-_slots_in_use(live).max() // _TILE_SLOTS), iterate, total)


def product(values: jax.Array, units: jax.Array, live: jax.Array, table: jax.Array) -> jax.Array:
    """Multiply the sparse matrix by `table`."""
    if not uses_slot_loops():  # On an accelerator, a dense product is faster than a gather.
        return rounded_product(dense(rounded(values), units, live, len(table)), table)
    # Unused slots all point at row 0, which then stays in the processor's cache.
    values, units = jnp.where(live, values, 0), jnp.where(live, units, 0)

    def visit(total: jax.Array, _: jax.Array, values: jax.Array, units: jax.Array) -> jax.Array:
        for slot in range(_TILE_SLOTS):  # One slot at a time, XLA reads the rows in place.
            total += values[:, slot, None] * take(table, units[:, slot])
        return total

    zeros = jnp.zeros((len(units), table.shape[1]), table.dtype)
    return _loop_over_slots(visit, zeros, live, values, units)


def sampled_product(units: jax.Array, live: jax.Array, x: jax.Array, table: jax.Array) -> jax.Array:
    """Compute `x @ table.T` at the live entries only."""
    if is_divided():
        return jnp.where(live, jnp.take_along_axis(x @ table.T, units, axis=1), 0)
    if not on_cpu():
        return jnp.where(live, jnp.sum(x[:, None] * take(rounded(table), units), axis=2), 0)

    def visit(found: jax.Array, slot: jax.Array, units: jax.Array) -> jax.Array:
        overlaps = row_dots(take(table, units), x[:, None])
        return jax.lax.dynamic_update_slice_in_dim(found, overlaps, slot, 1)

    zeros = _pad_to_tiles(jnp.zeros(units.shape, x.dtype))
    found = _loop_over_slots(visit, zeros, live, jnp.where(live, units, 0))
    return jnp.where(live, found[:, : units.shape[1]], 0)


def _add_rows(
    hidden: int, values: jax.Array, units: jax.Array, counts: jax.Array, x: jax.Array
) -> jax.Array:
    """Do `total[unit] += value * x[row]` for each entry. A scatter would store every term."""
    pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, **_NO_WRAPPING)

    def add_row(row: jax.Array, total: jax.Array) -> jax.Array:
        def add_entry(slot: jax.Array, total: jax.Array) -> jax.Array:
            value, unit = (pick(pick(part, row), slot) for part in (values, units))
            more = pick(total, unit) + value * pick(x, row)
            return jax.lax.dynamic_update_index_in_dim(total, more, unit, 0, **_NO_WRAPPING)

        return jax.lax.fori_loop(0, pick(counts, row), add_entry, total)

    return jax.lax.fori_loop(0, len(x), add_row, jnp.zeros((hidden, x.shape[1]), x.dtype))


def transposed_product(
    values: jax.Array, units: jax.Array, live: jax.Array, x: jax.Array, hidden: int
) -> jax.Array:
    """Multiply the sparse matrix's transpose by `x`."""
    if not uses_slot_loops():  # A deterministic scatter-add is serial on an accelerator.
        return rounded_product(dense(rounded(values), units, live, hidden).T, x)
    entries = (jnp.where(live, part, 0) for part in (values, units))
    return as_one_kernel(functools.partial(_add_rows, hidden))(*entries, _slots_in_use(live), x)


def _integer_column_sums(
    values: jax.Array, units: jax.Array, live: jax.Array, hidden: int
) -> jax.Array:
    """Sum in fixed point. Any order gives the same result, so a GPU can add in parallel."""
    step = (jnp.abs(jnp.where(live, values, 0)).max() + 1e-30) * len(values) / 2**30
    integers, places = jnp.rint(values / step).astype(jnp.int32), jnp.where(live, units, hidden)
    return step * jnp.zeros(hidden, jnp.int32).at[places].add(integers, mode="drop")


def column_sums(values: jax.Array, units: jax.Array, live: jax.Array, hidden: int) -> jax.Array:
    if on_gpu() and not is_divided() and rounded(values).dtype != values.dtype:
        return _integer_column_sums(values, units, live, hidden)
    if not uses_slot_loops():
        return dense(values, units, live, hidden).sum(axis=0)

    def visit(total: jax.Array, _: jax.Array, values: jax.Array, units: jax.Array) -> jax.Array:
        return total.at[units].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    zeros = jnp.zeros(hidden, values.dtype)
    return _loop_over_slots(visit, zeros, live, jnp.where(live, values, 0), units)
