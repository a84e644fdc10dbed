"""What training needs from its data: any rows, by number."""

import dataclasses
from typing import Protocol

import numpy as np
import numpy.typing as npt

Numbers = npt.NDArray[np.int64]
Matrix = npt.NDArray[np.generic]
"""Rows in the type that they are stored in, which may be bfloat16."""


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, numbers: Numbers) -> Matrix:
        """These rows, in this order. Neighbours may be much cheaper to read than strangers."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayRows:
    values: Matrix

    def __len__(self) -> int:
        return len(self.values)

    def take(self, numbers: Numbers) -> Matrix:
        return self.values[numbers]


def stretches(numbers: Numbers) -> list[tuple[int, int]]:
    """(start, stop) of each stretch of `numbers` that counts up by one.

    >>> stretches(np.array([4, 5, 6, 9, 9]))
    [(0, 3), (3, 4), (4, 5)]
    """
    edges = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    return list(zip(edges[:-1], edges[1:], strict=True))  # noqa: RUF007
