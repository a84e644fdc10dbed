"""Parts of the rows, as blocks of neighbours: long enough to read fast, short enough to mix."""

import dataclasses
from typing import Self

import numpy as np

from sae_jax.streaming.rows import Numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    starts: Numbers
    lengths: Numbers

    @classmethod
    def whole(cls, rows: int) -> Self:
        return cls(np.zeros(1, np.int64), np.array([rows], np.int64))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        starts, lengths = zip(*((part.starts, part.lengths) for part in parts), strict=True)
        return cls(np.concatenate(starts), np.concatenate(lengths))

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    def __getitem__(self, index: Numbers | slice) -> Self:
        return type(self)(self.starts[index], self.lengths[index])

    def numbers(self) -> Numbers:
        """Every row's number.

        >>> Blocks(np.array([10, 3]), np.array([2, 3])).numbers().tolist()
        [10, 11, 3, 4, 5]
        """
        before = np.cumsum(self.lengths) - self.lengths
        return np.repeat(self.starts - before, self.lengths) + np.arange(self.rows)

    def at(self, positions: Numbers) -> Numbers:
        """`numbers()[positions]`, without listing them all."""
        before = np.cumsum(self.lengths) - self.lengths
        block = np.searchsorted(before, positions, side="right") - 1
        return self.starts[block] + positions - before[block]

    def first(self, rows: int) -> Self:
        lengths = np.diff(np.minimum(np.cumsum(self.lengths), rows), prepend=0)
        return type(self)(self.starts[lengths > 0], lengths[lengths > 0])

    def cut(self, most: int) -> Self:
        """The same rows, in blocks of at most `most`."""
        counts = -(-self.lengths // most)
        offsets = most * Blocks(np.zeros_like(counts), counts).numbers()
        starts, lengths = np.repeat(self.starts, counts), np.repeat(self.lengths, counts)
        return type(self)(starts + offsets, np.minimum(lengths - offsets, most))
