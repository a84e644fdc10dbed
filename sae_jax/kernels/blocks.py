"""Inside a program, work through many rows in blocks, so that temporaries stay small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.kernels.compiler import exact_dot, on_cpu
from sae_jax.kernels.dense import transposed

_CPU_TILE_VALUES, _CPU_TILE_COLUMNS = 2**20, 2048
PACKED = jnp.uint16
"""Holds the bits of bfloat16 values. NumPy can save integers, and XLA's CPU backend does not widen
a whole matrix of them ahead of a loop, as it does with bfloat16."""


def block_rows(width: int) -> int:
    """How many rows of `width` values make a block; XLA's CPU speed falls past about 30 MB."""
    return max(64, (2**21 if on_cpu() else 2**26) // width)


def _even_blocks(rows: int, most: int) -> tuple[int, int]:
    """Return the number and the size of equal blocks that cover `rows`."""
    count = -(-rows // most)
    return count, -(-rows // count)


def _slice_rows[T](arrays: T, start: jax.Array, size: int) -> T:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), arrays)


def sum_blocks[T, R](
    function: Callable[[T, jax.Array], R], arrays: T, most: int, rows: int | None = None
) -> R:
    """Add up `function(block, is_new)` over the first `rows` rows, at most `most` at a time.

    The last block overlaps the one before it, and `is_new` is False for the rows that it repeats.
    """
    rows = rows or len(jax.tree.leaves(arrays)[0])
    count, size = _even_blocks(rows, most)
    if count == 1:
        return function(jax.tree.map(lambda array: array[:rows], arrays), jnp.ones(rows, bool))

    def term(block: jax.Array) -> R:
        start = jnp.minimum(block * size, rows - size)
        return function(_slice_rows(arrays, start, size), start + jnp.arange(size) >= block * size)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return jax.lax.fori_loop(0, count, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zeros)


def map_blocks(function: Callable[[jax.Array], jax.Array], x: jax.Array, most: int) -> jax.Array:
    """Compute `function(x)` at most `most` rows at a time. It must treat each row on its own."""
    count, size = _even_blocks(len(x), most)
    if count == 1:
        return function(x)

    def write(block: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(block * size, len(x) - size)
        return jax.lax.dynamic_update_slice_in_dim(
            result, function(_slice_rows(x, start, size)), start, 0
        )

    return jax.lax.fori_loop(0, count, write, jnp.zeros_like(jax.eval_shape(function, x)))


def symmetric_blocks(
    function: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, most: int
) -> jax.Array:
    """Compute a symmetric matrix `function(x, x)` from its blocks on and above the diagonal."""
    count, size = _even_blocks(len(x), most)
    starts = np.minimum(np.arange(count) * size, len(x) - size)

    def write(matrix: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        block = function(*(_slice_rows(x, start, size) for start in corner))
        # Without the barrier, XLA computes the block again for its mirror image.
        block, mirrored = jax.lax.optimization_barrier((block, block.T))
        matrix = jax.lax.dynamic_update_slice(matrix, block, (corner[0], corner[1]))
        return jax.lax.dynamic_update_slice(matrix, mirrored, (corner[1], corner[0])), None

    corners = jnp.asarray(starts[np.column_stack(np.triu_indices(count))])
    return jax.lax.scan(write, jnp.zeros((len(x), len(x)), x.dtype), corners)[0]


def narrow_product(x: jax.Array, narrow: jax.Array, axis: int) -> jax.Array:
    """Compute `x @ narrow` for `axis` 1, or `x.T @ narrow` for 0. `narrow` has few columns.

    A packed `x` is unpacked a tile at a time. On a CPU the tiles are about square, because whole
    rows of a wide matrix would move as much of the other factor, or of the result, as of `x`.
    """
    across = _even_blocks(x.shape[1], _CPU_TILE_COLUMNS if on_cpu() else x.shape[1])
    down = _even_blocks(
        len(x), _CPU_TILE_VALUES // across[1] if on_cpu() else block_rows(across[1])
    )
    sizes, count = (down[1], across[1]), narrow.shape[1]
    # The CPU's kernel takes a third less time for 16 columns than for 10.
    narrow = jnp.pad(narrow, [(0, 0), (0, -count % 8 * on_cpu() * axis)])
    if axis and unpack(x[:0]).dtype == x.dtype:
        return exact_dot(x, narrow)[:, :count]

    def add(number: jax.Array, sums: jax.Array) -> jax.Array:
        firsts = number // across[0] * sizes[0], number % across[0] * sizes[1]
        starts = [jnp.minimum(firsts[i], x.shape[i] - sizes[i]) for i in (0, 1)]
        is_new = [(starts[i] + jnp.arange(sizes[i]) >= firsts[i])[:, None] for i in (0, 1)]
        tile = unpack(jax.lax.dynamic_slice(x, starts, sizes))
        part = _slice_rows(narrow, starts[axis], sizes[axis]) * is_new[axis]
        if axis:
            term = exact_dot(tile, part)
        else:
            term = jax.lax.optimization_barrier(exact_dot(transposed(part), tile)).T
        term *= is_new[1 - axis]
        term += _slice_rows(sums, starts[1 - axis], sizes[1 - axis])
        return jax.lax.dynamic_update_slice_in_dim(sums, term, starts[1 - axis], 0)

    zeros = jnp.zeros((x.shape[1 - axis], narrow.shape[1]), narrow.dtype)
    return jax.lax.fori_loop(0, down[0] * across[0], add, zeros)[:, :count]


def pack(x: jax.Array) -> jax.Array:
    """Round to bfloat16, stored as `PACKED`. Only a user asks for float64, so that is kept."""
    if x.dtype == jnp.float64:
        return x
    return jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), PACKED)


def unpack(x: jax.Array) -> jax.Array:
    """Turn a packed array into float32, and leave any other as it is."""
    if x.dtype != PACKED:
        return x
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16).astype(jnp.float32)
