"""Pool a map of activations over a grid of regions."""

import itertools

import jax
import jax.numpy as jnp

Regions = tuple[tuple[int, int], ...]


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
