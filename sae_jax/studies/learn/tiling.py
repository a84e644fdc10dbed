"""Examples as rows. A table's are rows already, and an image is cut into patches."""

import math
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from sae_jax.data import ImageSchema, Schema, Split
from sae_jax.data.lazy import Lazy

Array = TypeVar("Array", np.ndarray, jax.Array)


class Tiling(NamedTuple):
    """An example as a grid of rows that cover it once. Past an image's edge, the edge repeats."""

    example: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def of(cls, schema: Schema, patch_size: int | None) -> "Tiling":
        if not isinstance(schema, ImageSchema):
            return cls((1, 1, *schema.shape), (1, 1, *schema.shape))
        height, width, channels = schema.shape
        side = patch_size or max(height, width)
        return cls(schema.shape, (min(side, height), min(side, width), channels))

    @property
    def width(self) -> int:
        return math.prod(self.tile)

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.example[0] // self.tile[0]), -(-self.example[1] // self.tile[1])

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    def rows(self, x: Array) -> Array:
        """(examples * tiles, width)."""
        if self.tiles == 1:
            return x.reshape(len(x), self.width)
        (down, across), (height, width, channels) = self.grid, self.tile
        x = x[:, np.arange(down * height).clip(max=self.example[0] - 1)]
        x = x[:, :, np.arange(across * width).clip(max=self.example[1] - 1)]
        tiles = x.reshape(len(x), down, height, across, width, channels).swapaxes(2, 3)
        return tiles.reshape(-1, self.width)

    def examples(self, rows: np.ndarray) -> np.ndarray:
        (down, across), (height, width, channels) = self.grid, self.tile
        tiles = rows.reshape(-1, down, across, height, width, channels).swapaxes(2, 3)
        whole = tiles.reshape(-1, down * height, across * width, channels)
        return whole[:, : self.example[0], : self.example[1]]

    @property
    def patches(self) -> int:
        """How many rows an example gives training, which takes a patch at every position."""
        return math.prod(n - side + 1 for n, side in zip(self.example, self.tile, strict=True))

    def training_rows(self, split: Split) -> Lazy:
        """In an order that is quick to read, and the same whether rows are read now or later."""
        (x,) = split.views.values()
        if x.ndim == 2:
            order = np.argsort(split.numbers)
            return Lazy(lambda numbers: np.asarray(x[order[numbers]]), x.shape, x.dtype)
        windows = np.lib.stride_tricks.sliding_window_view(split.x, (1, *self.tile))[:, :, :, 0, 0]

        def read(numbers: np.ndarray) -> np.ndarray:
            """Neighbouring numbers are in different images."""
            places = np.unravel_index(numbers, windows.shape[:3], order="F")
            return windows[places].reshape(len(numbers), -1)

        return Lazy(read, (len(x) * self.patches, self.width), x.dtype)
