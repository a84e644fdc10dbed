"""How the columns of a view become features."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from sae_jax.data import lazy
from sae_jax.data.arrays import as_examples, check_finite, is_reordered, is_tabular, stack_columns
from sae_jax.data.limits import allocate
from sae_jax.data.schemas.adjustment import Adjustment, Sheet
from sae_jax.data.source import Data, SelectedArray, named_paths, split_name
from sae_jax.data.spelling import is_word, listed, loose_key, name_key, tidy
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table


_MAX_LEVELS = 100
SAMPLE_ROWS = 1001


class Column(NamedTuple):
    """What a model records of a column that it was trained on."""

    name: str
    position: int
    """Its position in the training file, counting from 0."""
    levels: tuple[str, ...] = ()
    """The values of a category, each of which is a feature. A column of numbers has none."""
    fill: float | None = None
    """The value that replaces a missing cell. With None, a missing cell is an error."""
    marks_gaps: bool = False

    @property
    def features(self) -> list[str]:
        values = [f"{self.name}={level}" for level in self.levels] or [self.name]
        return values + [f"{self.name} missing"] * self.marks_gaps


@dataclass(frozen=True)
class TableSchema:
    """Turns coded rows into features. A coded cell is a number, the index of a level, or NaN."""

    columns: tuple[Column, ...]
    named: bool = False
    """Whether the training table had a header."""
    file_width: int | None = None
    """The number of columns in the training table, with those that are no features."""
    label_position: int | None = None
    id: str | None = None
    decimal: str | None = None
    vector: str | None = None
    """The array, or the column of vectors, that held all the numbers."""
    adjustment: Adjustment | None = None

    @classmethod
    def numbered(cls, width: int) -> TableSchema:
        return cls(tuple(Column(str(j + 1), j) for j in range(width)))

    @property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.features]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (sum((len(c.levels) or 1) + c.marks_gaps for c in self.columns),)

    @property
    def numeric(self) -> list[int]:
        """The indices of the features that are numbers, rather than levels or marks of gaps."""
        starts = np.cumsum([0, *(len(column.features) for column in self.columns)]).tolist()
        return [start for start, c in zip(starts, self.columns, strict=False) if not c.levels]

    @property
    def has_categories(self) -> bool:
        return any(column.levels for column in self.columns)

    @property
    def confounds(self) -> list[str]:
        return [own.name for own in self.adjustment.confounds] if self.adjustment else []

    def adjusted(self, x: np.ndarray, sheet: Sheet) -> np.ndarray:
        return self.adjustment(x, sheet) if self.adjustment else x

    def confound_columns(self, *frames: object) -> Sheet:
        """The confounds' columns, from the last of these data frames or mappings that has each."""
        if not self.confounds:
            return {}
        from sae_jax.data.tables.frames import to_table

        found: dict[str, Table] = {}
        for raw in frames:
            if isinstance(raw, Mapping):
                found |= {name: to_table([cells]) for name, cells in raw.items()}
            elif is_tabular(raw):
                found |= (table := to_table([raw])).sheet(table.find_all(self.confounds))
        return found

    def fitted(self, coded: np.ndarray, *, fills: bool) -> TableSchema:
        """Keeps the commonest levels of these rows. With `fills`, their medians will fill gaps."""
        step = max(1, len(coded) // SAMPLE_ROWS) if fills else len(coded)
        sample = np.sort(coded[::step].T.copy())
        medians, columns = sample[:, sample.shape[1] // 2].tolist(), []
        # A minimum is NaN if any cell is. That of the whole array is several times quicker.
        has_gaps = np.isnan(coded.min(axis=0) if np.isnan(coded.min()) else coded[0]).tolist()
        for j, column in enumerate(self.columns):
            levels, fill = column.levels, medians[j]
            if levels or has_gaps[j]:
                known = coded[~np.isnan(coded[:, j]), j]
                fill = float(np.median(known)) if len(known) and not levels else 0.0
            if levels:
                counts = np.bincount(known.astype(int), minlength=len(levels))
                commonest = np.argsort(-counts, kind="stable")[: max(1, np.count_nonzero(counts))]
                levels = tuple(levels[i] for i in sorted(commonest[:_MAX_LEVELS]))
            columns.append(Column(*column[:2], levels, fill if fills else None, has_gaps[j]))
        return replace(self, columns=tuple(columns))

    def encode(self, coded: np.ndarray, coded_by: TableSchema) -> np.ndarray:
        """The features of rows whose codes index the levels of `coded_by`."""
        has_gaps = np.isnan(coded.min(initial=0))
        if not (has_gaps or any(c.levels or c.marks_gaps for c in self.columns)):
            return coded
        x, start = allocate((len(coded), *self.shape), coded.dtype, "The table's features"), 0
        for column, coder, cells in zip(self.columns, coded_by.columns, coded.T, strict=True):
            gaps, end = np.isnan(cells), start + (len(column.levels) or 1)
            if column.fill is None and gaps.any():
                raise UsageError(
                    f"Row {gaps.argmax() + 1} has no value in column {column.name!r}, and this "
                    "model cannot fill it in. Give one, or remove the row."
                )
            if column.levels:
                x[:, start:end] = cells[:, None] == [*map(coder.levels.index, column.levels)]
            else:
                x[:, start] = np.where(gaps, column.fill or 0, cells)
            start = end + column.marks_gaps
            x[:, end:start] = gaps[:, None]
        return x

    def convert(self, raw: object, confounds: object = None) -> np.ndarray:
        """The features of an array, or of a data frame whose columns are matched by name.

        `confounds` has those columns for the same rows, unless the data frame does.
        """
        return self.adjusted(self._features(raw), self.confound_columns(raw, confounds))

    def _features(self, raw: object) -> np.ndarray:
        if isinstance(raw, list) and np.asarray(raw[:1]).dtype.kind in "OU":
            raw = np.array(raw, object)
        if is_tabular(raw) or self.has_categories:
            from sae_jax.data.tables import frames  # Arrays need no pyarrow.

            table = frames.to_table([raw])
            if self.named or (j := table.vector_column([self.vector or ""])) is None:
                return self.encode(self.code(table), self)
            raw = np.concatenate(table.vector_columns[j].read().blocks)
        is_column = len(self.columns) == 1 and np.asarray(raw).ndim == 1
        x = as_examples(np.asarray(raw)[:, None] if is_column else raw)
        if x.shape[1:] != (len(self.columns),):
            raise UsageError(
                f"This model takes an array of shape (n, {len(self.columns)}), one example a row, "
                f"but the input has shape {x.shape}."
            )
        check_finite(x, "The input")
        return self.encode(x, self)

    def code(self, table: Table) -> np.ndarray:
        """Returns the coded rows of a new table. A level that the schema lacks becomes -1."""
        table.default_decimal = self.decimal
        pairs = zip(self.positions(table), self.columns, strict=True)
        return stack_columns([_code_column(table, j, column) for j, column in pairs])

    def positions(self, table: Table) -> list[int]:
        """Finds each column in `table`: by name if both have names, or else by position."""
        if self.named and table.header is not None:
            found = {c.name: table.find(_name_and_unit(table, c)[0]) for c in self.columns}
            if missing := [name for name, j in found.items() if j is None]:
                raise UsageError(
                    f"{table.name} lacks columns that the model was trained on: {listed(missing)}. "
                    "Add or rename them."
                )
            return [j for j in found.values() if j is not None]
        trained, label = [column.position for column in self.columns], self.label_position
        every = range(len(table.columns))
        plain = [j for j in every if not keys.looks_like_id(table, j)]
        if len(plain) == len(trained):
            return plain
        if not self.has_categories and not table.is_array:
            numeric = [j for j in plain if not all(map(is_word, table.sample(j)))]
            numeric = [j for j in numeric if name_key(table.names[j]) not in keys.USUAL_LABELS]
            if len(numeric) == len(trained):
                return numeric
        if len(plain) == self.file_width and not table.is_array:
            return [plain[j] for j in trained]
        if label is not None and len(plain) + 1 == self.file_width and not table.is_array:
            return [plain[j - (j > label)] for j in trained]
        raise UsageError(
            f"{table.name} has {len(every)} columns, but this model takes {len(trained)}: "
            f"{listed([column.name for column in self.columns])}. Give those, in that order."
        )

    def describe(self) -> list[str]:
        uses = {
            "Numbers": [c.name for c in self.columns if not c.levels],
            "Categories": [f"{c.name} ({len(c.levels)})" for c in self.columns if c.levels],
            "Gaps filled and marked": [c.name for c in self.columns if c.marks_gaps],
        }
        return [f"{use}: {listed(names)}" for use, names in uses.items() if names]

    def to_json(self) -> dict[str, object]:
        columns = [column._asdict() | {"levels": list(column.levels)} for column in self.columns]
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        own["adjustment"] = self.adjustment and vars(self.adjustment)
        return {"kind": "table", **own, "columns": columns}


def _name_and_unit(table: Table, column: Column) -> tuple[str, str]:
    """Splits a name such as `mass [kg]`, unless `table` has a column of just that name."""
    match = re.fullmatch(r"(.+) \[(\S+)\]", column.name)
    return (match[1], match[2]) if match and table.find(column.name) is None else (column.name, "")


def _code_column(table: Table, j: int, column: Column) -> np.ndarray:
    if not column.levels:
        return table.numbers(j, _name_and_unit(table, column)[1])
    index = {"": np.nan}
    index |= {form(text): i for form in (loose_key, tidy) for i, text in enumerate(column.levels)}
    codes, texts = table.distinct_texts(j)
    found = [index.get(tidy(text), index.get(loose_key(text), -1)) for text in texts]
    if unseen := [text for text, i in zip(texts, found, strict=True) if i == -1]:
        message = f"Column {column.name!r} has values that the model lacks: {listed(unseen)}."
        warnings.warn(f"{message} They count as none of {listed(column.levels)}.", stacklevel=2)
    return np.array(found, float)[codes]


def _blank_rows(raw: object) -> np.ndarray:
    """Marks the rows with no number in an array or a pandas frame. Other data has none."""
    if isinstance(raw, np.ndarray) and raw.dtype.kind == "f" and raw.ndim == 2:
        return np.isnan(raw).all(axis=1)
    if hasattr(raw, "select_dtypes") and len((numbers := raw.select_dtypes("number")).columns):
        return numbers.isna().all(axis=1).to_numpy()
    return np.zeros(1, bool)


@dataclass(frozen=True)
class JoinedSchema(TableSchema):
    views: Mapping[str, TableSchema] = field(default_factory=dict)
    takes_any: bool = False
    """Whether an example may lack some views, whose features are then NaN."""

    @classmethod
    def of(cls, views: Mapping[str, TableSchema], *, takes_any: bool = False) -> JoinedSchema:
        columns = [
            column._replace(name=f"{name}: {column.name}")
            for name, view in views.items()
            for column in view.columns
        ]
        return cls(tuple(columns), views=views, takes_any=takes_any)

    @property
    def confounds(self) -> list[str]:
        return next(iter(self.views.values())).confounds

    def in_order[T](self, given: Mapping[str, T]) -> dict[str, T]:
        """Checks the names of the `given` views, and returns them in the model's order."""
        names = [*map(str, given)] if isinstance(given, Mapping) else []
        is_enough = names and (self.takes_any or len(names) == len(self.views))
        if not (is_enough and {*names} <= self.views.keys()):
            raise UsageError(
                f"This model takes {'any of ' * self.takes_any}the views {listed([*self.views])}, "
                f"by name, and the input has {listed(names) or 'no names'}. Give "
                "NAME=FILE,NAME=FILE or, in Python, a dict."
            )
        return {name: given[name] for name in self.views if name in given}

    def places(
        self, given: Data | SelectedArray | Mapping[str, Data | SelectedArray]
    ) -> dict[str, Data | SelectedArray]:
        """Finds each view's data, in what `--views` takes or in one file that has them all."""
        found = cast(Mapping[str, Data | SelectedArray], given)
        if isinstance(given, str | os.PathLike):
            text, vectors = os.fspath(given), {view.vector for view in self.views.values()}
            found, is_named = named_paths(text), split_name(text)[0] in self.views
            if len(found) == 1 and not is_named and len(vectors - {None}) == len(self.views):
                found = dict.fromkeys(self.views, text)
        return self.in_order(found)

    def convert(self, raw: object, confounds: object = None) -> np.ndarray:
        """The features of a mapping of views, whose rows are paired in order."""
        given = self.in_order(raw)  # type: ignore[arg-type,var-annotated]
        first, *others = given.values()
        if any(is_reordered(first, other) for other in others):
            raise UsageError("The views have one index in two orders. Sort them alike.")
        sheet, parts = self.confound_columns(*given.values(), confounds), dict[str, np.ndarray]()
        for name, raw_view in given.items():
            own, is_absent = self.views[name], _blank_rows(raw_view) & self.takes_any
            if isinstance(raw_view, np.ndarray) and is_absent.any():
                raw_view = np.where(is_absent[:, None], 0, raw_view)
            features = own.adjusted(own._features(raw_view), sheet)
            parts[name] = np.where(is_absent[:, None], np.nan, features)
        if len(counts := {len(part) for part in parts.values()}) > 1:
            raise UsageError(f"The views differ in their numbers of rows: {sorted(counts)}.")
        return np.asarray(self.beside(parts))

    def beside(self, parts: Mapping[str, lazy.Array]) -> lazy.Array:
        """Joins the views' features side by side, with NaN for a view that is absent."""
        some = next(iter(parts.values()))
        absent = {
            name: np.full((len(some), *view.shape), np.nan, some.dtype)
            for name, view in self.views.items()
            if name not in parts
        }
        return lazy.side_by_side([{**parts, **absent}[name] for name in self.views])

    def to_json(self) -> dict[str, object]:
        return {"kind": "joined", "views": [[n, view.to_json()] for n, view in self.views.items()]}

    def apart(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Splits joined features into those of each view."""
        ends = np.cumsum([view.shape[0] for view in self.views.values()])
        return dict(zip(self.views, np.split(x, ends[:-1], axis=-1), strict=True))
