"""Data frames of pandas, polars and Arrow, and arrays that hold text."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sae_jax.data.forms.tables.table import Table
from sae_jax.errors import UsageError


def to_table(parts: Sequence[object], name: str = "The data") -> Table:
    """The parts end to end, with their columns matched by name."""
    first, *rest = tables = [_one_table(part, name) for part in parts]
    if not first.columns:
        raise UsageError(f"{name} has no columns. Give it at least one.")
    if any(sorted(table.names) != sorted(first.names) for table in rest):
        raise UsageError(f"{name} has other columns in one split than in another. Make them alike.")
    for j, column_name in enumerate(first.names if rest else ()):
        pieces = [table.columns[table.names.index(column_name)] for table in tables]
        if len({piece.type for piece in pieces}) > 1:
            pieces = [piece.cast(pa.string()) for piece in pieces]
        first.columns[j] = pa.chunked_array([c for p in pieces for c in p.chunks], pieces[0].type)
    return first


def _one_table(raw: Any, name: str) -> Table:
    if isinstance(raw, Table):
        return raw
    raw = raw.to_frame() if hasattr(raw, "to_frame") and not hasattr(raw, "columns") else raw
    if hasattr(raw, "iloc"):
        index = []
        if raw.index.names != [None] or not np.array_equal(raw.index, np.arange(len(raw))):
            levels = [(key, j) for j, key in enumerate(raw.index.names) if key not in raw.columns]
            index = [(key or "index", raw.index.get_level_values(j)) for key, j in levels]
        named = [*index, *raw.items()]
        header, columns = [str(key) for key, _ in named], [_column(v) for _, v in named]
        return Table(name, header, columns, index=range(len(index)))
    if hasattr(raw, "__arrow_c_stream__"):
        table = pa.table(raw)
        keys = (table.schema.pandas_metadata or {}).get("index_columns", ())
        header = ["index" if key.startswith("__index_") else key for key in table.column_names]
        saved_index = [j for j, key in enumerate(table.column_names) if key in keys]
        return Table(name, header, [*map(_column, table.columns)], index=saved_index)
    array = np.asarray(raw)
    if hasattr(raw, "columns") or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise UsageError(
            f"{name} is a {type(raw).__name__} of shape {array.shape}. Give an array of shape "
            "(n, columns), or a data frame of pandas, polars or Arrow that is not lazy."
        )
    return Table(name, None, [*map(_column, np.atleast_2d(array.T))], is_array=True)


def _column(values: Any) -> pa.ChunkedArray:
    """Numbers, truth values and declared categories keep their type; the rest becomes text."""
    is_arrow = isinstance(values, pa.ChunkedArray)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        column = values if is_arrow else pa.array(values, from_pandas=True)
        column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
        kind = column.type
        if pa.types.is_dictionary(kind):  # Arrow decodes polars's kind only by way of its own.
            column = column.cast(pa.dictionary(pa.int32(), pa.string()))
            return column.cast(pa.string()).dictionary_encode()
        if pa.types.is_duration(kind):  # Each frame has its own unit of time.
            return pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        return column if is_number else column.cast(pa.string())
    cells = values.to_pylist() if is_arrow else values
    return pa.chunked_array([[None if v is None else str(v) for v in cells]], pa.string())
