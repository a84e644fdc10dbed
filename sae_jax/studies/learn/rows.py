"""Examples as rows. A table's are rows already, and an image is cut into patches."""

import math
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from sae_jax.data import Dataset, ImageSchema, Schema
from sae_jax.streaming.blocks import Blocks
from sae_jax.streaming.patches import PatchRows
from sae_jax.streaming.rows import ArrayRows, Rows
from sae_jax.studies.learn.loading import Streamed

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


class Training(NamedTuple):
    """The training rows are these `blocks` of `rows`."""

    rows: Rows
    blocks: Blocks


def training_size(data: Dataset) -> int:
    return data.training.rows if isinstance(data, Streamed) else len(data.train)


def training_rows(data: Dataset, tiling: Tiling, train_size: int | None) -> Training:
    if isinstance(data, Streamed):
        return Training(data.shards, data.training.first(train_size or data.training.rows))
    x = data.train.x[:train_size]
    rows = PatchRows(x, (tiling.tile[0], tiling.tile[1])) if x.ndim == 4 else ArrayRows(x)
    return Training(rows, Blocks.whole(len(rows)))
