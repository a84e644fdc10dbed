"""Converts data frames of pandas, polars and Arrow, and arrays that hold text, to a `Table`."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa

from sae_jax.data.tables import vectors
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd


def to_table(parts: Sequence[object], name: str = "The data") -> Table:
    """Joins the parts end to end, with their columns matched by name."""
    first, *rest = tables = [_one_table(part, name) for part in parts]
    if not first.columns:
        raise UsageError(f"{name} has no columns. Give it at least one.")
    if odd := [table for table in rest if sorted(table.names) != sorted(first.names)]:
        raise UsageError(f"{odd[0].name} has other columns than {first.name}. Make them alike.")
    if not rest:
        return first
    columns, starts = [], np.cumsum([0, *map(len, tables)])
    places = [table.names.index if table.names != first.names else None for table in tables]
    for j, key in enumerate(first.names):
        pieces = [t.columns[at(key) if at else j] for t, at in zip(tables, places, strict=True)]
        if len({piece.type for piece in pieces}) > 1:
            pieces = [piece.cast(pa.string()) for piece in pieces]
        columns.append(pa.chunked_array([c for p in pieces for c in p.chunks], pieces[0].type))

    def locate(row: int) -> str:
        table = tables[part := int(np.searchsorted(starts, row, "right")) - 1]
        return f"{table.locate(row - starts[part])} of {table.name}"

    decimal = first.decimal if all(table.decimal == first.decimal for table in rest) else None
    notes = [note for table in tables for note in table.notes]
    return replace(first, name=name, columns=columns, locate=locate, decimal=decimal, notes=notes)


def of_columns(
    name: str, header: list[str] | None, values: Sequence[pa.ChunkedArray | Iterable[object]]
) -> Table:
    """Makes a table from one sequence of values for each column."""
    table = Table(name, header, [*map(_column, values)])
    for j, column in enumerate(table.columns):
        if vectors.number_type(column.type):
            where = table.place_of(j)
            table.lists[j] = vectors.of_lists(column.type, column.iterchunks, where)
            table.columns[j] = pa.chunked_array([pa.nulls(len(column), pa.string())])
    return table


def _one_table(raw: object, name: str) -> Table:
    if isinstance(raw, Table):
        return raw
    raw = raw.to_frame() if hasattr(raw, "to_frame") and not hasattr(raw, "columns") else raw
    if hasattr(raw, "iloc"):
        return _of_pandas(cast("pd.DataFrame", raw), name)
    if hasattr(raw, "__arrow_c_stream__"):
        table = pa.table(raw)
        keys = (table.schema.pandas_metadata or {}).get("index_columns", ())
        header = ["index" if key.startswith("__index_") else key for key in table.column_names]
        saved_index = [j for j, key in enumerate(table.column_names) if key in keys]
        return replace(of_columns(name, header, table.columns), index=saved_index)
    array = np.asarray(raw)
    if hasattr(raw, "columns") or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise UsageError(
            f"{name} is a {type(raw).__name__} of shape {array.shape}. Give an array of shape "
            "(n, columns), or a data frame of pandas, polars or Arrow that is not lazy."
        )
    return replace(of_columns(name, None, [*np.atleast_2d(array.T)]), is_array=True)


def _of_pandas(frame: pd.DataFrame, name: str) -> Table:
    """The index becomes the first columns, unless it is the default one."""
    index = []
    if frame.index.names != [None] or not np.array_equal(frame.index, np.arange(len(frame))):
        levels = [(key, j) for j, key in enumerate(frame.index.names) if key not in frame.columns]
        index = [(key or "index", frame.index.get_level_values(j)) for key, j in levels]
    named = [*index, *frame.items()]
    header = [str(key) for key, _ in named]
    return replace(of_columns(name, header, [v for _, v in named]), index=range(len(index)))


def _column(values: pa.ChunkedArray | Iterable[object]) -> pa.ChunkedArray:
    """Numbers, lists of them, truth values and categories keep their type; the rest is text."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        column = (
            values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
        )
        column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
        kind = column.type
        if pa.types.is_dictionary(kind):  # Arrow cannot cast polars's categories to text directly.
            column = column.cast(pa.dictionary(pa.int32(), pa.string()))
            return column.cast(pa.string()).dictionary_encode()
        if pa.types.is_duration(kind):  # Each frame has its own unit of time.
            return pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        return column if is_number or vectors.number_type(kind) else column.cast(pa.string())
    cells = values.to_pylist() if isinstance(values, pa.ChunkedArray) else values
    if all(getattr(cell, "ndim", 0) for cell in cells):  # Matrices, or another library's arrays.
        return pa.chunked_array([[list(np.asarray(cell)) for cell in cells]])
    return pa.chunked_array([[None if v is None else str(v) for v in cells]], pa.string())
