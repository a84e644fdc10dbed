"""What a model records of the columns that it was trained on."""

from dataclasses import dataclass
from typing import NamedTuple


class Column(NamedTuple):
    name: str
    position: int
    """Where it stood in the training file, from 0."""
    levels: tuple[str, ...] = ()
    """The values of a category, each of which is a feature. A column of numbers has none."""
    fill: float | None = None
    """What a missing cell becomes; None refuses one."""
    marks_gaps: bool = False

    @property
    def features(self) -> list[str]:
        values = [f"{self.name}={level}" for level in self.levels] or [self.name]
        return values + [f"{self.name} missing"] * self.marks_gaps


@dataclass(frozen=True)
class Columns:
    columns: tuple[Column, ...]
    named: bool = False
    file_width: int | None = None
    label_position: int | None = None
    id: str | None = None
    decimal: str | None = None
    vector: str | None = None
    """The array, or the column of vectors, that held all the numbers."""
