"""How the columns of a view become features."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from sae_jax.data.examples import as_examples, check_finite, is_tabular
from sae_jax.data.limits import allocate
from sae_jax.data.schemas.adjustment import Adjustment, Sheet
from sae_jax.data.schemas.columns import Column, Columns
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError

_MOST_LEVELS = 100
_SAMPLE_ROWS = 1001


@dataclass(frozen=True)
class TableSchema(Columns):
    """Works on coded rows, in which a cell is a number, the index of its level, or NaN."""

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
        """The places of the features that are numbers, and not levels or marks of gaps."""
        starts = np.cumsum([0, *(len(column.features) for column in self.columns)]).tolist()
        return [start for start, c in zip(starts, self.columns, strict=False) if not c.levels]

    @property
    def confounds(self) -> list[str]:
        return [own.name for own in self.adjustment.confounds] if self.adjustment else []

    def adjusted(self, x: np.ndarray, sheet: Sheet) -> np.ndarray:
        return self.adjustment(x, sheet) if self.adjustment else x

    def sheet_in(self, *frames: object) -> Sheet:
        """The confounds' columns, from the last of these data frames or mappings that has each."""
        if not self.confounds:
            return {}
        from sae_jax.data.tables.frames import to_table
        from sae_jax.data.tables.table import Table

        found: dict[str, Table] = {}
        for raw in frames:
            if isinstance(raw, Mapping):
                found |= {name: to_table([cells]) for name, cells in raw.items()}
            elif is_tabular(raw):
                found |= (table := to_table([raw])).sheet(table.find_all(self.confounds))
        return found

    def fitted(self, coded: np.ndarray, *, fills: bool) -> TableSchema:
        """With only the commonest levels in these rows, and their medians for the gaps."""
        # A target is never filled.
        sample = np.sort(
            coded[:: max(1, len(coded) // _SAMPLE_ROWS) if fills else len(coded)].T.copy()
        )
        medians, columns = sample[:, sample.shape[1] // 2].tolist(), []
        # The least of all cells is found several times faster than that of each column.
        has_gaps = np.isnan(coded.min(axis=0) if np.isnan(coded.min()) else coded[0]).tolist()
        for j, column in enumerate(self.columns):
            levels, fill = column.levels, medians[j]
            if levels or has_gaps[j]:
                known = coded[~np.isnan(coded[:, j]), j]
                fill = float(np.median(known)) if len(known) and not levels else 0.0
            if levels:
                counts = np.bincount(known.astype(int), minlength=len(levels))
                commonest = np.argsort(-counts, kind="stable")[: max(1, np.count_nonzero(counts))]
                levels = tuple(levels[i] for i in sorted(commonest[:_MOST_LEVELS]))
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
        return self.adjusted(self._features(raw), self.sheet_in(raw, confounds))

    def _features(self, raw: object) -> np.ndarray:
        if isinstance(raw, list) and np.asarray(raw[:1]).dtype.kind in "OU":
            raw = np.array(raw, object)
        if is_tabular(raw) or any(column.levels for column in self.columns):
            from sae_jax.data.schemas import matching  # Arrays need no pyarrow.
            from sae_jax.data.tables import frames

            table = frames.to_table([raw])
            if self.named or (j := table.vector_column([self.vector or ""])) is None:
                return self.encode(matching.code(table, self), self)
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
