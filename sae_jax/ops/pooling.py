"""Pool a map of activations over a grid of regions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.ops.compiler import exact_dot, on_cpu
from sae_jax.settings import Config

Regions = tuple[tuple[int, int], ...]
_WIDEST_CELL = 4
_MAP_OVERLAP = 0.375
"""Gives the Gaussians of a map a deviation of 0.4 times their distance."""


def regions(length: int, count: int, overlap: float) -> Regions:
    """`count` (start, stop) ranges that cover `length`, each sharing `overlap` with the next."""
    size = length / (1 + (count - 1) * (1 - overlap))
    starts = [index * size * (1 - overlap) for index in range(count)]
    # Halves round up, so the first quadrant of an odd length takes the middle position.
    return tuple((int(start + 0.5001), int(start + size + 0.5001)) for start in starts)


def _cells(spans: Regions) -> list[tuple[int, int]]:
    return list(itertools.pairwise(sorted({edge for span in spans for edge in span})))


def pool(activations: jax.Array, rows: Regions, columns: Regions, by: str) -> jax.Array:
    """The `sum` or `max` of each region, as (..., regions, units), in reading order.

    `activations` is (..., rows, columns, units). Regions are cut into cells that do not overlap,
    so each activation is read once.
    """
    reduce = jnp.sum if by == "sum" else jnp.max
    cells = {
        (row, column): reduce(activations[..., slice(*row), slice(*column), :], axis=(-3, -2))
        for row, column in itertools.product(_cells(rows), _cells(columns))
    }

    def region(row: tuple[int, int], column: tuple[int, int]) -> jax.Array:
        first, *others = (
            value
            for (cell_row, cell_column), value in cells.items()
            if row[0] <= cell_row[0] < row[1] and column[0] <= cell_column[0] < column[1]
        )
        for other in others:
            first = first + other if by == "sum" else jnp.maximum(first, other)
        return first

    return jnp.stack([region(*spans) for spans in itertools.product(rows, columns)], axis=-2)


def bells(length: int, count: int, overlap: float) -> tuple[int, np.ndarray]:
    """The side of a cell, and the weight (count, cells) that each Gaussian gives each cell.

    The centres are evenly spread, and the deviation is a quarter of their distance over
    1 - `overlap`. Cells are no wider than that, so the steps lose little of the bell's shape.
    """
    deviation = length / count / (4 * (1 - overlap))
    side = max(1, int(min(deviation, length / count / 2, _WIDEST_CELL)))
    starts = np.arange(0, length, side)
    middles = (starts + np.minimum(starts + side, length)) / 2
    centres = (np.arange(count) + 0.5) * length / count
    return side, np.exp(-0.5 * ((middles - centres[:, None]) / deviation) ** 2)


def _cell_sums(activations: jax.Array, down: int, across: int) -> jax.Array:
    images, height, width, units = activations.shape
    padded = jnp.pad(activations, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
    cells = padded.reshape(images, -1, down, -(-width // across), across, units)
    # Added slices fuse with the encoder, where a reduction would store every activation.
    return jnp.asarray(sum(cells[:, :, i, :, j] for i in range(down) for j in range(across)))


def _mixed(weights: np.ndarray, x: jax.Array) -> jax.Array:
    """`weights @ x` for a batch of matrices. With shared weights, XLA would transpose all of x."""
    each = jnp.broadcast_to(weights, (*x.shape[:-2], *weights.shape))
    return exact_dot(jax.lax.optimization_barrier(each) if on_cpu() else weights, x)


def pool_smoothly(activations: jax.Array, count: int, overlap: float) -> jax.Array:
    """Gaussian-weighted sums, in the layout of `pool`. Summing cells first saves most products."""
    images, height, width, units = activations.shape
    (down, rows), (across, columns) = (bells(n, count, overlap) for n in (height, width))
    weights = np.kron(rows, columns).astype(activations.dtype)
    return _mixed(weights, _cell_sums(activations, down, across).reshape(images, -1, units))


def smooth_onto(activations: jax.Array, height: int, width: int) -> jax.Array:
    """Gaussian-weighted means on a coarser grid, (n, height, width, units), an axis at a time."""
    sizes = zip(activations.shape[1:3], (height, width), strict=True)
    (down, rows), (across, columns) = (bells(n, count, _MAP_OVERLAP) for n, count in sizes)
    sums = _cell_sums(activations, down, across)
    rows, columns = (
        (weights / (side * weights.sum(axis=1, keepdims=True))).astype(sums.dtype)
        for side, weights in ((down, rows), (across, columns))
    )
    tall = _mixed(rows, sums.reshape(*sums.shape[:2], -1))
    return _mixed(columns, tall.reshape(len(sums), height, *sums.shape[2:]))


def signed_power(x: jax.Array, power: float) -> jax.Array:
    if power == 1:
        return x
    # A root has no slope at 0, so a silent region stays out of it.
    size = jnp.where(x == 0, 1, jnp.abs(x))
    return jnp.sign(x) * (jnp.sqrt(size) if power == 0.5 else size**power)


class Pooling(Config):
    pool: int
    pool_overlap: float
    pool_by: str
    pool_power: float

    def regions(self, activations: jax.Array) -> jax.Array:
        """(n, rows, columns, units) to (n, regions, units), before the power."""
        if self.pool_by == "gaussian":
            return pool_smoothly(activations, self.pool, self.pool_overlap)
        rows, columns = (regions(n, self.pool, self.pool_overlap) for n in activations.shape[1:3])
        return pool(activations, rows, columns, self.pool_by)
