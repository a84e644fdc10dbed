"""What the readers hand to the studies."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from sae_jax.data.schemas import Schema

UNLABELLED = -1
Classes = tuple[str | int | bool, ...]


@dataclass(frozen=True)
class Split:
    """Rows that keep their identity."""

    x: np.ndarray
    """Finite numbers in the data's own units: (n, height, width, channels) or (n, features)."""
    y: np.ndarray
    """int32 class numbers (`UNLABELLED` where there is none), or the second view."""
    ids: np.ndarray
    """Each row's id, its file, or its number in the input, from 1."""
    groups: np.ndarray
    """int32. Rows that share a number are not independent of each other."""

    @property
    def views(self) -> tuple[np.ndarray, np.ndarray]:
        return self.x, self.y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | np.ndarray) -> "Split":
        return Split(self.x[rows], self.y[rows], self.ids[rows], self.groups[rows])

    def joined(self, other: "Split") -> "Split":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Split(*map(np.concatenate, pairs))


class Description(TypedDict):
    source: str
    fingerprint: str
    order: str
    sizes: dict[str, int]
    notes: list[str]
    columns: list[str]


@dataclass(frozen=True)
class Dataset:
    """The splits of one data set. A split that was not asked for has no rows."""

    train: Split
    validation: Split
    test: Split
    schemas: tuple[Schema, ...]
    classes: Classes
    description: Description
    folds: tuple["Dataset", ...] = ()
    """If there are any, they hold the validation and test rows, and `train` has every row."""
    validation_given: bool = False
    """Whether the data itself set the validation rows aside."""


class Inputs(NamedTuple):
    """Examples in the input's own order, and their files if they came from image files."""

    x: np.ndarray
    ids: np.ndarray
    files: list[str] | None
