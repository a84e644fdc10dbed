"""Inside a program, work through many rows in blocks, so that temporaries stay small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sae_jax.ops.compiler import exact_dot, on_cpu

_CPU_TILE_VALUES, _CPU_TILE_COLUMNS = 2**20, 2048
PACKED = jnp.uint16
"""The bits of bfloat16, typed as integers. NumPy can save those, and XLA's CPU backend never widens
a whole matrix of them ahead of a loop."""


def block_rows(width: int) -> int:
    """How many rows of `width` values make a block; XLA's CPU speed falls past about 30 MB."""
    return max(64, (2**21 if on_cpu() else 2**26) // width)


def _split(rows: int, most: int) -> tuple[int, int]:
    count = -(-rows // most)
    return count, -(-rows // count)


def _take[T](arrays: T, start: jax.Array, size: int) -> T:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), arrays)


def sum_blocks[T, R](
    function: Callable[[T, jax.Array], R], arrays: T, most: int, rows: int | None = None
) -> R:
    """Add up `function(block, fresh)` over the first `rows` rows, at most `most` at a time.

    The last block overlaps the one before it; `fresh` is False on the rows seen already.
    """
    rows = rows or len(jax.tree.leaves(arrays)[0])
    count, size = _split(rows, most)
    if count == 1:
        return function(jax.tree.map(lambda array: array[:rows], arrays), jnp.ones(rows, bool))

    def term(block: jax.Array) -> R:
        start = jnp.minimum(block * size, rows - size)
        return function(_take(arrays, start, size), start + jnp.arange(size) >= block * size)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return jax.lax.fori_loop(0, count, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zeros)


def map_blocks(function: Callable[[jax.Array], jax.Array], x: jax.Array, most: int) -> jax.Array:
    """`function(x)` for a function that treats each row alone, computed `most` rows at a time."""
    count, size = _split(len(x), most)
    if count == 1:
        return function(x)

    def write(block: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(block * size, len(x) - size)
        return jax.lax.dynamic_update_slice_in_dim(
            result, function(_take(x, start, size)), start, 0
        )

    return jax.lax.fori_loop(0, count, write, jnp.zeros_like(jax.eval_shape(function, x)))


def narrow_product(x: jax.Array, narrow: jax.Array, axis: int) -> jax.Array:
    """`x @ narrow` for `axis` 1, and `x.T @ narrow` for 0. A packed `x` is widened tile by tile.

    On a CPU, tiles are about square: with whole rows of a wide matrix, each product would move as
    much of its other factor or its result as of `x`.
    """
    across = _split(x.shape[1], _CPU_TILE_COLUMNS if on_cpu() else x.shape[1])
    down = _split(len(x), _CPU_TILE_VALUES // across[1] if on_cpu() else block_rows(across[1]))
    sizes, count = (down[1], across[1]), narrow.shape[1]
    # The CPU's kernel takes a third less time for 16 columns than for 10.
    narrow = jnp.pad(narrow, [(0, 0), (0, -count % 8 * on_cpu() * axis)])
    if axis and unpack(x[:0]).dtype == x.dtype:
        return exact_dot(x, narrow)[:, :count]

    def add(number: jax.Array, sums: jax.Array) -> jax.Array:
        firsts = number // across[0] * sizes[0], number % across[0] * sizes[1]
        starts = [jnp.minimum(firsts[i], x.shape[i] - sizes[i]) for i in (0, 1)]
        fresh = [(starts[i] + jnp.arange(sizes[i]) >= firsts[i])[:, None] for i in (0, 1)]
        tile = unpack(jax.lax.dynamic_slice(x, starts, sizes))
        part = _take(narrow, starts[axis], sizes[axis]) * fresh[axis]
        # XLA's fast product needs the narrow factor transposed beforehand.
        term = (
            exact_dot(tile, part) if axis else exact_dot(jax.lax.optimization_barrier(part.T), tile)
        )
        term = (term if axis else jax.lax.optimization_barrier(term).T) * fresh[1 - axis]
        term += _take(sums, starts[1 - axis], sizes[1 - axis])
        return jax.lax.dynamic_update_slice_in_dim(sums, term, starts[1 - axis], 0)

    zeros = jnp.zeros((x.shape[1 - axis], narrow.shape[1]), narrow.dtype)
    return jax.lax.fori_loop(0, down[0] * across[0], add, zeros)[:, :count]


def pack(x: jax.Array) -> jax.Array:
    """As bfloat16, in half the memory. float64 was asked for, so it stays."""
    if x.dtype == jnp.float64:
        return x
    return jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), PACKED)


def unpack(x: jax.Array) -> jax.Array:
    if x.dtype != PACKED:
        return x
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16).astype(jnp.float32)
