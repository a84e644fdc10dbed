"""Inside a program, work through many rows in blocks, so that temporaries stay small."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from sae_jax.ops.compiler import on_cpu

T = TypeVar("T")
R = TypeVar("R")


def block_rows(width: int) -> int:
    """How many rows of `width` values make a block; XLA's CPU speed falls past about 30 MB."""
    return max(64, (2**21 if on_cpu() else 2**26) // width)


def _split(rows: int, most: int) -> tuple[int, int]:
    count = -(-rows // most)
    return count, -(-rows // count)


def _take(arrays: T, start: jax.Array, size: int) -> T:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), arrays)


def sum_blocks(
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
