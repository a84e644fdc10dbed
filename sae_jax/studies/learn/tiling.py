"""How the examples of a data set become the rows that a dictionary reads and predicts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import Dataset, ImageSchema, Schema, Split, lazy
from sae_jax.data.lazy import LazyArray


class Tiling(NamedTuple):
    """Cuts an image into a grid of tiles, each of which is one row. A table's row is one tile.

    Where a tile reaches past the image, the edge pixels repeat. The views of a crosscoder lie side
    by side in one row.
    """

    example: tuple[int, ...]
    """(height, width, channels), as is `tile`."""
    tile: tuple[int, ...]
    views: tuple[int, ...] = ()
    """The widths of a crosscoder's views."""
    target: int | None = None
    """The width of a transcoder's target."""

    @classmethod
    def of(cls, schemas: Sequence[Schema], patch_size: int | None, *, has_target: bool) -> Tiling:
        if isinstance(schema := schemas[0], ImageSchema):
            height, width, channels = schema.shape
            side = patch_size or max(height, width)
            return cls(schema.shape, (min(side, height), min(side, width), channels))
        widths = [schema.shape[0] for schema in schemas]
        target = widths.pop() if has_target else None
        row = 1, 1, sum(widths)
        return cls(row, row, tuple(widths) if len(widths) > 1 else (), target)

    @classmethod
    def for_data(cls, data: Dataset, patch_size: int | None) -> Tiling:
        return cls.of(data.schemas, patch_size, has_target=data.has_target)

    @property
    def width(self) -> int:
        return math.prod(self.tile)

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.example[0] // self.tile[0]), -(-self.example[1] // self.tile[1])

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @property
    def patches(self) -> int:
        """The number of training rows in an example. Training takes a patch at every position."""
        return math.prod(n - side + 1 for n, side in zip(self.example, self.tile, strict=True))

    def rows[Array: (np.ndarray, jax.Array)](self, x: Array) -> Array:
        """Cut examples into a matrix of shape (examples * tiles, width)."""
        if self.tiles == 1:
            return x.reshape(len(x), self.width)
        (down, across), (height, width, channels) = self.grid, self.tile
        x = x[:, np.arange(down * height).clip(max=self.example[0] - 1)]
        x = x[:, :, np.arange(across * width).clip(max=self.example[1] - 1)]
        tiles = x.reshape(len(x), down, height, across, width, channels).swapaxes(2, 3)
        return tiles.reshape(-1, self.width)

    def join_tiles(self, rows: np.ndarray) -> np.ndarray:
        """Undo `rows` for images."""
        (down, across), (height, width, channels) = self.grid, self.tile
        tiles = rows.reshape(-1, down, across, height, width, channels).swapaxes(2, 3)
        images = tiles.reshape(-1, down * height, across * width, channels)
        return images[:, : self.example[0], : self.example[1]]

    def inputs(self, split: Split) -> lazy.Array:
        """The split's examples without any target, and with a crosscoder's views joined."""
        return lazy.side_by_side([*split.views.values()][: len(self.views) or 1])

    def input_rows(self, split: Split) -> np.ndarray:
        return self.rows(lazy.widened(self.inputs(split)))

    def target_rows(self, split: Split) -> np.ndarray | None:
        return lazy.widened([*split.views.values()][1]) if self.target else None

    def split_views(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.cumsum(self.views[:-1], dtype=int), axis=-1)

    def view_weights(self, rows: np.ndarray) -> np.ndarray:
        """A factor for each column that gives every view of these rows the same total variance."""
        if not self.views:
            return np.array(1.0)
        totals = np.array([view.var(axis=0, dtype=float).sum() for view in self.split_views(rows)])
        factors = (self.width / len(totals) / np.where(totals, totals, 1)) ** 0.5
        return np.repeat(factors, self.views)

    def training_rows(self, split: Split) -> LazyArray:
        """Every patch of the images, or every row with any target beside it.

        Rows keep the order of their files, which is quick to read and the same for rows in memory.
        """
        x = lazy.side_by_side([*split.views.values()])
        if x.ndim == 2:
            places = np.full(split.numbers.max() + 1, -1)  # This is quicker than an argsort.
            places[split.numbers] = np.arange(len(x))
            order = places[places >= 0]

            def read_rows(numbers: np.ndarray) -> np.ndarray:
                rows = x[order.take(numbers)]
                return np.asarray(rows)

            return LazyArray(read_rows, x.shape, x.dtype)
        windows = np.lib.stride_tricks.sliding_window_view(split.x, (1, *self.tile))[:, :, :, 0, 0]

        def read(numbers: np.ndarray) -> np.ndarray:
            # In Fortran order, consecutive numbers come from different images.
            places = np.unravel_index(numbers, windows.shape[:3], order="F")
            return windows[places].reshape(len(numbers), -1)

        return LazyArray(read, (len(x) * self.patches, self.width), x.dtype)
