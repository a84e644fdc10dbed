"""What a reader is asked for, and what it returns before any shuffle or split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from sae_jax.data.schemas import ImageSchema, Schema, TableSchema
from sae_jax.data.source import Source

if TYPE_CHECKING:
    from sae_jax.data.forms.tables.table import Table

Values: TypeAlias = "np.ndarray | Table"
TRAIN, VALIDATION, TEST = range(3)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


class Request(NamedTuple):
    source: Source
    purpose: Literal["labelled", "unlabelled", "first view", "second view", "inputs"]
    schema: Schema | None = None
    """That of the model which the inputs are for."""

    @property
    def image_size(self) -> tuple[int, int] | None:
        size = self.schema.image[:2] if isinstance(self.schema, ImageSchema) else None
        size = size or self.source.image_size
        return None if size is None or self.purpose == "second view" else (size[0], size[-1])


@dataclass
class Contents:
    """Every example in the input's own order. The caller may reorder `x` in place."""

    x: np.ndarray
    """Images, or a table's coded rows."""
    y: "Values | None" = None
    """Labels or a second view, as the input has them."""
    sizes: Sequence[int] | None = None
    """The number of training, validation and test rows, which come in that order."""
    ids: np.ndarray | None = None
    id_kind: Literal["file", "name", "row name"] | None = None
    """A row name comes from whatever saved the table, and may mean nothing outside it."""
    groups: np.ndarray | None = None
    table: TableSchema | None = None
    """How the rows are coded, with every level that the input has."""
    header: Sequence[str] = ()
    """The names that flags may use."""
    class_names: tuple[str, ...] | None = None
    """The name of each integer label, where the publisher gives names."""
    kept_order: str | None = None
    """What to call the order if it is to be kept; None asks for the fixed shuffle."""
    may_have_runs: bool = True
    framed: bool = False
    """Whether the images were fitted into a working size."""
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)

    @property
    def row_ids(self) -> np.ndarray:
        return np.arange(1, len(self.x) + 1) if self.ids is None else self.ids

    @property
    def given_splits(self) -> np.ndarray:
        return np.repeat(np.arange(3, dtype=np.int8), self.sizes or (len(self.x), 0, 0))

    @property
    def blank(self) -> np.ndarray:
        """Whether each row has no value at all."""
        blank = np.isnan(self.x[:, 0]) if self.x.ndim == 2 else np.zeros(len(self.x), bool)
        blank[blank] = np.isnan(self.x[blank]).all(axis=tuple(range(1, self.x.ndim)))
        return blank

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of `y`, which a table gives once each, and each row's index among them."""
        y = self.y
        assert y is not None
        return (y, np.arange(len(y))) if isinstance(y, np.ndarray) else y.labels()

    def keep(self, rows: np.ndarray) -> None:
        if not np.array_equal(rows, np.arange(len(self.x))):
            self.sizes = np.bincount(self.given_splits[rows], minlength=3).tolist()
            self.ids, self.x = self.row_ids[rows], self.x[rows]
            self.groups = None if self.groups is None else self.groups[rows]
