"""Pool a map of activations over a grid of regions."""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.kernels.images import batched_product, cell_sums
from sae_jax.settings import Config

Regions = tuple[tuple[int, int], ...]
_WIDEST_CELL = 4
_MAP_OVERLAP = 0.375
"""With this overlap, a Gaussian's deviation is 0.4 times the distance between centres."""


def regions(length: int, count: int, overlap: float) -> Regions:
    """Return `count` (start, stop) ranges that cover `length`. Neighbours share `overlap`."""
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
        inside = (
            value
            for (cell_row, cell_column), value in cells.items()
            if row[0] <= cell_row[0] < row[1] and column[0] <= cell_column[0] < column[1]
        )
        return functools.reduce(operator.add if by == "sum" else jnp.maximum, inside)

    return jnp.stack([region(*spans) for spans in itertools.product(rows, columns)], axis=-2)


def gaussian_windows(length: int, count: int, overlap: float) -> tuple[int, np.ndarray]:
    """Approximate `count` Gaussian windows along an axis by steps that are one cell wide.

    Return the side of a cell, and the weights (count, cells). The centres are evenly spaced, and
    the deviation is their distance over 4 (1 - `overlap`). No cell is wider than a deviation.
    """
    deviation = length / count / (4 * (1 - overlap))
    side = max(1, int(min(deviation, length / count / 2, _WIDEST_CELL)))
    starts = np.arange(0, length, side)
    middles = (starts + np.minimum(starts + side, length)) / 2
    centres = (np.arange(count) + 0.5) * length / count
    return side, np.exp(-0.5 * ((middles - centres[:, None]) / deviation) ** 2)


def gaussian_pool(activations: jax.Array, count: int, overlap: float) -> jax.Array:
    """Pool by Gaussian-weighted sums, in the layout of `pool`. Summing cells first saves work."""
    images, height, width, units = activations.shape
    (down, rows), (across, columns) = (gaussian_windows(n, count, overlap) for n in (height, width))
    weights = np.kron(rows, columns).astype(activations.dtype)
    return batched_product(weights, cell_sums(activations, down, across).reshape(images, -1, units))


def gaussian_downsample(activations: jax.Array, height: int, width: int) -> jax.Array:
    """Return Gaussian-weighted means on a coarser grid, as (n, height, width, units)."""
    sizes = zip(activations.shape[1:3], (height, width), strict=True)
    (down, rows), (across, columns) = (
        gaussian_windows(n, count, _MAP_OVERLAP) for n, count in sizes
    )
    sums = cell_sums(activations, down, across)
    rows, columns = (
        (weights / (side * weights.sum(axis=1, keepdims=True))).astype(sums.dtype)
        for side, weights in ((down, rows), (across, columns))
    )
    tall = batched_product(rows, sums.reshape(*sums.shape[:2], -1))
    return batched_product(columns, tall.reshape(len(sums), height, *sums.shape[2:]))


def signed_power(x: jax.Array, power: float) -> jax.Array:
    if power == 1:
        return x
    # A root's gradient is infinite at 0, so zeros are kept out of it.
    size = jnp.where(x == 0, 1, jnp.abs(x))
    return jnp.sign(x) * (jnp.sqrt(size) if power == 0.5 else size**power)


class PoolingConfig(Config):
    pool: int
    pool_overlap: float
    pool_by: str
    pool_power: float

    def regions(self, activations: jax.Array) -> jax.Array:
        """Pool (n, rows, columns, units) to (n, regions, units). `pool_power` is not applied."""
        if self.pool_by == "gaussian":
            return gaussian_pool(activations, self.pool, self.pool_overlap)
        rows, columns = (regions(n, self.pool, self.pool_overlap) for n in activations.shape[1:3])
        return pool(activations, rows, columns, self.pool_by)
