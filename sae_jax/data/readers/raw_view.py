"""What a reader is asked for, and the view that it returns, before any shuffle or split."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED, Classes
from sae_jax.data.groups import Groups
from sae_jax.data.harvested import HarvestedShards
from sae_jax.data.lazy import Array, LazyArray
from sae_jax.data.schemas import ImageSchema, Schema, TableSchema
from sae_jax.data.schemas.adjustment import Sheet
from sae_jax.data.screening import RowStats
from sae_jax.data.source import Source
from sae_jax.data.spelling import normalise_spellings
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table

type Values = np.ndarray | Table
TRAIN, VALIDATION, TEST = range(3)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tests", "holdout", "heldout"), TEST),
}


def split_in_name(name: str) -> int | None:
    """The split that one word of a file's or a folder's name gives, as in `test-00001`."""
    name = re.sub(r"(?i)(he|ho)ld[-_ ]out", "heldout", name)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    marks = {SPLIT_NAMES[word] for word in map(str.lower, words) if word in SPLIT_NAMES}
    return marks.pop() if len(marks) == 1 else None


def splits_from_sizes(*sizes: int) -> np.ndarray:
    """Returns each row's split, given the numbers of training, validation and test rows."""
    return np.repeat(np.arange(len(sizes), dtype=np.int8), sizes)


class ReadRequest(NamedTuple):
    source: Source
    purpose: Literal["labelled", "unlabelled", "first view", "second view", "inputs"]
    schema: Schema | None = None
    """The schema of the trained model that the inputs are for, if any."""
    shrink: bool = False
    """Whether large images get a working size."""
    wants_images: bool = False
    """Whether the command says that a three-dimensional array is images."""
    sheet_ids: Collection[str] = ()

    @property
    def streams(self) -> bool:
        """Whether a large view may stay in its files."""
        return self.purpose in ("unlabelled", "inputs")

    @property
    def image_size(self) -> tuple[int, int] | None:
        size = self.schema.image[:2] if isinstance(self.schema, ImageSchema) else None
        size = size or self.source.image_size
        return None if size is None or self.purpose == "second view" else (size[0], size[-1])

    @property
    def wanted_columns(self) -> Sequence[str]:
        """The names among which a file's array or column of vectors is sought."""
        vector = self.schema.vector if isinstance(self.schema, TableSchema) else None
        return self.source.columns or [*filter(None, [vector])]


class IdCandidates(NamedTuple):
    """Columns that may be ids. `id_columns` decides, once the target is known."""

    table: Table
    columns: Mapping[int, int | None]
    """Maps each such column of `table` to its column in `x`, or to None if it is no feature."""
    rows: np.ndarray
    """The table's row of each example."""


@dataclass
class RawView:
    """One view in the input's own order, with what the input says of each row.

    The caller may reorder `x` in place.
    """

    x: Array
    """Images, or a table's coded rows."""
    y: Values | None = None
    """Labels or a second view, as the input has them."""
    splits: np.ndarray | None = None
    ids: Array | None = None
    id_kind: Literal["file", "name", "row name"] | None = None
    """A row name was added by the program that saved the table, and may mean nothing outside it."""
    groups: Groups | None = None
    captions: Array | None = None
    schema: TableSchema | None = None
    """How the rows are coded, with every level that the input has."""
    column_names: Sequence[str] = ()
    """The names that flags such as `--label` may refer to."""
    class_names: tuple[str, ...] | None = None
    """The name of each integer label, where the publisher gives names."""
    kept_order: str | None = None
    """The name of the input's order if that is to be kept. None asks for the fixed shuffle."""
    may_have_runs: bool = True
    framed: bool = False
    """Whether the images were fitted into a working size."""
    locate: Callable[[int], tuple[str, int]] | None = None
    """Returns the file that a row came from, and its position there."""
    files: Sequence[Path] = ()
    """The shards that the rows come from."""
    lengths: np.ndarray | None = None
    """The number of rows in each sequence, if the input has sequences."""
    harvested: HarvestedShards | None = None
    has_vectors_in_y: bool = False
    """Whether an array `y` of float vectors lies beside the rows, and has not been read."""
    places: np.ndarray | None = None
    """Each row's position in the input. None if no rows were left out."""
    stats: RowStats = field(init=False)
    sheet: Sheet = field(default_factory=dict)
    candidates: list[IdCandidates] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    column_notes: list[str] = field(default_factory=list)

    @property
    def row_ids(self) -> Array:
        numbers = LazyArray(lambda rows: rows + 1, (len(self.x),), np.dtype(int))
        return numbers if self.ids is None else self.ids

    @property
    def given_splits(self) -> np.ndarray:
        return np.zeros(len(self.x), np.int8) if self.splits is None else self.splits

    @property
    def coding(self) -> TableSchema:
        """`schema`, or numbered columns for a plain matrix."""
        return self.schema or TableSchema.numbered(self.x.shape[1])

    @property
    def is_blank(self) -> np.ndarray:
        return self.stats.is_blank

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of `y`, and each row's index among them."""
        y = self.y
        assert y is not None
        return (y, np.arange(len(y))) if isinstance(y, np.ndarray) else y.labels()

    def encode_labels(self) -> tuple[np.ndarray, Classes]:
        """Returns each row's class number, and the classes."""
        numbers, classes = number_classes(*self.labels(), self.notes)
        if self.class_names is not None:
            classes = tuple(self.class_names[int(label)] for label in classes)
        elif classes[:2] == (-1, 0):
            self.notes.append("The label -1 is read as a class. NaN or empty text means no label.")
        return numbers, classes

    def keep_rows(self, rows: np.ndarray) -> None:
        """Keeps only these rows, in this order, together with their metadata."""
        if len(rows) == len(self.x) and (rows[1:] > rows[:-1]).all():
            return
        self.ids, self.stats = self.row_ids, RowStats(*(values[rows] for values in self.stats))
        self.places = rows if self.places is None else self.places[rows]
        self.take_fields(rows, "x", "y", "splits", "ids", "groups", "captions")
        self.sheet = {name: cells[rows] for name, cells in self.sheet.items()}

    def keep_rows_or_blanks(self, rows: np.ndarray) -> None:
        """Like `keep_rows`, but -1 gives a blank row, for a sample that this view lacks."""
        if (rows < 0).any():
            self._append_blank_row()
        self.keep_rows(rows % len(self.x))

    def _append_blank_row(self) -> None:
        rows = np.append(np.arange(len(self.x)), -1)
        self.x = np.vstack([self.x, np.full((1, self.x.shape[1]), np.nan, self.x.dtype)])
        self.ids, self.captions = np.append(np.asarray(self.row_ids).astype(str), ""), None
        blank = zip(self.stats, (0, True, True, False, 0), strict=True)
        self.stats = RowStats(*(np.append(own, own.dtype.type(last)) for own, last in blank))
        self.splits, self.places = np.append(self.given_splits, np.int8(TRAIN)), None
        self.groups = self.groups and Groups.of(np.append(self.groups.row_names, ""))
        if isinstance(self.y, np.ndarray):
            self.y = np.append(self.y, "" if self.y.dtype.kind == "U" else np.nan)
        elif self.y is not None:
            self.y = self.y[rows]
        self.sheet = {name: cells[rows] for name, cells in self.sheet.items()}
        self.candidates = [c._replace(rows=np.append(c.rows, -1)) for c in self.candidates]

    def take_fields(self, rows: np.ndarray, *fields: str) -> None:
        """Indexes the named fields, and the id candidates, by `rows`."""
        for name in fields:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values[rows])
        self.candidates = [found._replace(rows=found.rows[rows]) for found in self.candidates]


def are_classes(y: np.ndarray) -> bool:
    """Whether `y` is text, one-hot rows, or the numbers 0 to K - 1, rather than a quantity."""
    if y.shape[1:] not in ((), (1,)):
        return _is_one_hot(y)
    if y.dtype.kind not in "iuf":
        return True
    values = np.unique(y[~np.isnan(y)])
    return np.array_equal(values, np.arange(len(values)))


def number_classes(
    labels: np.ndarray, rows: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, Classes]:
    """Returns the class numbers of `labels[rows]`, and the classes. "" or NaN is no label."""
    if _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape[1:] not in ((), (1,)) or labels.dtype.kind not in "biufSU":
        raise UsageError(
            f"The labels are {labels.dtype} of shape {labels.shape}, but there must be one for "
            "each example, a whole number or text. For a second view, use correlate or map."
        )
    values, which = np.unique(labels.ravel(), return_inverse=True)
    counts = np.bincount(which := which[rows], minlength=len(values))
    if values.dtype.kind in "SU":
        texts = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
        values = np.array(normalise_spellings(texts.tolist(), counts.tolist(), notes), str)
    known = values != "" if values.dtype.kind == "U" else ~np.isnan(values)
    classes = np.unique(values[known])
    is_float = classes.dtype.kind == "f"
    if is_float and len(odd := classes[np.isinf(classes) | (classes != classes.round())]):
        raise UsageError(
            f"The labels are continuous (one is {odd[0]:g}), but classes must be whole "
            "numbers or text. To predict a quantity, use the map study."
        )
    numbers = np.where(known, np.searchsorted(classes, values), UNLABELLED).astype(np.int32)
    return numbers[which], tuple(int(c) if isinstance(c, float) else c for c in classes.tolist())


def _is_one_hot(y: np.ndarray) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return False
    return bool((y.sum(axis=1) == 1).all() and ((y == 0) | (y == 1)).all())
