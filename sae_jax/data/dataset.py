"""The data that studies receive: named views of the same rows, split by row number."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np

from sae_jax.data.harvested import HarvestedShards, Origin
from sae_jax.data.lazy import Array, widened
from sae_jax.data.schemas import Schema
from sae_jax.data.schemas.adjustment import Sheet

_BLOCK_VALUES = 2**24
UNLABELLED = -1
Classes = tuple[str | int | bool, ...]


class Samples(NamedTuple):
    """What is known about each row of a data set, apart from its views."""

    ids: Array
    """Its id, its file, its place in a shard, or its number in the input, counting from 1."""
    groups: np.ndarray
    """int32. Rows that share a number are not independent of each other."""
    labels: np.ndarray
    """int32 class numbers, with `UNLABELLED` where there is none."""
    captions: Array | None = None
    """The text that the row was computed from, if the input has it."""
    sheet: Sheet = {}
    """The sample sheet's columns, and any label or confound that came with a view."""
    places: np.ndarray | None = None
    """Its position in the input, counting from 0. None if no rows were left out."""
    present: np.ndarray | None = None
    """(rows, views): which views each row has. None if every row has them all."""
    nuisances: tuple[np.ndarray, ...] = ()
    """Variables that could make views agree for no reason of interest: the confounds, as text or
    floats, and the log totals of counts."""

    def places_of(self, numbers: np.ndarray) -> np.ndarray:
        """Converts row numbers to positions in the input."""
        return numbers if self.places is None else self.places[numbers]

    def numbers_of(self, places: np.ndarray) -> np.ndarray:
        """Converts positions in the input to row numbers."""
        return places if self.places is None else np.searchsorted(self.places, places)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a data set."""

    samples: Samples
    numbers: np.ndarray
    """The index of each of these rows in `samples`."""
    views: Mapping[str, Array]
    """Finite numbers in the data's own units: (n, height, width, channels) or (n, features)."""

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        """The views in order, all in memory."""
        return [*map(widened, self.views.values())]

    @property
    def x(self) -> np.ndarray:
        return self.arrays[0]

    @property
    def y(self) -> np.ndarray:
        """The second view or, where there is one view, the class numbers."""
        return self.arrays[1] if len(self.views) > 1 else self.labels

    @property
    def labels(self) -> np.ndarray:
        return self.samples.labels[self.numbers]

    @property
    def present(self) -> np.ndarray:
        """(rows, views): which views each row has. The values of an absent view are only filler."""
        every = self.samples.present
        return np.ones((len(self), len(self.views)), bool) if every is None else every[self.numbers]

    @property
    def ids(self) -> np.ndarray:
        return np.asarray(self.samples.ids[self.numbers])

    @property
    def groups(self) -> np.ndarray:
        return self.samples.groups[self.numbers]

    @property
    def places(self) -> np.ndarray:
        return self.samples.places_of(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        views = {name: view[rows] for name, view in self.views.items()}
        return Split(self.samples, self.numbers[rows], views)

    def with_views(self, *arrays: np.ndarray) -> Split:
        """The same rows, with other values in their first views."""
        views = {**self.views, **dict(zip(self.views, arrays, strict=False))}
        return dataclasses.replace(self, views=views)

    def joined(self, other: Split) -> Split:
        views = {name: np.concatenate([x, other.views[name]]) for name, x in self.views.items()}
        return Split(self.samples, np.append(self.numbers, other.numbers), views)


class DataDescription(TypedDict):
    """What a run records of its data."""

    source: str
    fingerprint: str
    order: str
    sizes: dict[str, int]
    notes: list[str]
    columns: list[str]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of one data set. A split that was not asked for has no rows."""

    train: Split
    validation: Split
    test: Split
    schemas: tuple[Schema, ...]
    classes: Classes
    description: DataDescription
    folds: tuple[Dataset, ...] = ()
    """If the data is cross-validated, these hold the held-out rows, and `train` has every row."""
    whole: Split | None = None
    """In a fold: every row of the set."""
    validation_given: bool = False
    """Whether the data itself set the validation rows aside."""
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """How many rows are in no split because they are `padding` or `huge`."""
    harvested: HarvestedShards | None = None
    """The shards of the first view, if `harvest` wrote them."""
    origins: tuple[Origin, ...] = ()
    """The model and layer of each view. It is empty for a view that was not harvested."""
    has_target: bool = False
    """Whether the last view is to be predicted from the others."""
    label: str | None = None
    """The name that `--label` gave."""
    has_named_groups: bool = False
    """If not, a group of several rows is a run of neighbours, or a row with its copies."""


class NewExamples(NamedTuple):
    """Examples for a trained model, in the input's order. Only image files have `files`."""

    x: Array
    ids: Array
    files: list[str] | None
    sheet: Sheet = {}
    labels: np.ndarray | None = None
    """As in the input: text with "" for a gap, or numbers with NaN."""
    groups: np.ndarray | None = None

    def blocks(self, most: int) -> Iterator[tuple[np.ndarray, np.ndarray, Sheet]]:
        """Yields blocks of examples, ids and confounds. An empty input gives one empty block."""
        step = max(1, min(most, _BLOCK_VALUES // math.prod(self.x.shape[1:])))
        for start in range(0, len(self.x) or 1, step):
            rows = np.arange(start, min(start + step, len(self.x)))
            x, ids = (np.asarray(own[start : start + step]) for own in (self.x, self.ids))
            yield x, ids, {name: cells[rows] for name, cells in self.sheet.items()}
