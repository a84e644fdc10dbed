"""Columns whose cells are vectors, or sequences of vectors, as lists or as text."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.data.lazy import Array
from sae_jax.errors import UsageError

_NUMBER = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|\.\.\.)"
_DECIMAL = r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?"
_BETWEEN = r"[\s,;|]+"
_OPENING, _CLOSING = r"^(?:\w+\()?[\[({]\s*", r"\s*[\])}].*$"
# Two numbers in brackets may be an interval, and bare whole numbers a telephone number.
_AS_TEXT = re.compile(
    rf"{_OPENING}{_NUMBER}(?:{_BETWEEN}{_NUMBER}){{2}}|{_DECIMAL}(?:{_BETWEEN}{_DECIMAL}){{2}}"
)


class Vectors(NamedTuple):
    blocks: list[Array]
    """Matrices whose rows, end to end, are the vectors."""
    lengths: np.ndarray | None
    """How many vectors each cell has, where the cells are sequences."""


class VectorColumn(NamedTuple):
    read: Callable[[], Vectors]
    has_floats: bool
    """Lists of whole numbers are more often token ids than features."""


def number_type(kind: pa.DataType) -> pa.DataType | None:
    """The numbers at the bottom of a list type, or None for any other type."""
    kind = getattr(kind, "storage_type", kind)
    if not (kind.num_fields and hasattr(kind, "value_type")):
        return None
    inner = kind.value_type
    return (
        inner if pa.types.is_floating(inner) or pa.types.is_integer(inner) else number_type(inner)
    )


def _matrix(lists: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The innermost lists as rows, and how many each cell has if the lists are nested."""
    tensor, values = getattr(lists.type, "shape", ()), getattr(lists, "storage", lists)
    if isinstance(lists, pa.FixedShapeTensorArray) and not lists.null_count:
        rows = lists.to_numpy_ndarray()
        counts = np.full(len(rows), rows[0].size // rows.shape[-1]) if len(tensor) > 1 else None
        return rows.reshape(-1, rows.shape[-1]), counts
    edges = None
    while number_type(values.type.value_type):
        ends = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))
        values, edges = values.flatten(), ends if edges is None else ends[edges]
    if len(widths := values.value_lengths().drop_null().unique()) > 1:
        raise ValueError(f"its lists differ in length: {widths[0]} and {widths[1]}")
    if len(values) and not len(widths):
        raise ValueError(f"{len(values):,} cells in a row are empty")
    rows = values.flatten().to_numpy(zero_copy_only=False)
    rows = rows.reshape(len(values) - values.null_count, widths[0].as_py() if len(widths) else 0)
    if values.null_count:  # An empty cell is a row of gaps.
        gaps = np.flatnonzero(values.is_null()) - np.arange(values.null_count)
        rows = np.insert(rows.astype(np.result_type(rows, np.float16)), gaps, np.nan, axis=0)
    return rows, None if edges is None else np.diff(edges)


def of_lists(
    kind: pa.DataType,
    batches: Callable[[], Iterable[pa.Array]],
    where: str,
    keep: Callable[[np.ndarray], Array] = np.asarray,
) -> VectorColumn:
    """Wraps a column of lists. `keep` is given each batch's matrix, and may move it to disk."""

    def read() -> Vectors:
        blocks, lengths = list[Array](), list[np.ndarray]()
        try:
            for rows, counts in map(_matrix, filter(len, batches())):
                if blocks and len(rows) and rows.shape[1] != (width := blocks[0].shape[1]):
                    raise ValueError(f"its lists differ in length: {width} and {rows.shape[1]}")
                blocks += [keep(rows)] if len(rows) else []
                lengths += [] if counts is None else [counts]
        except ValueError as error:
            if isinstance(error, UsageError):
                raise
            fix = "Correct that, or --ignore the column."
            raise UsageError(f"{where} is not one matrix: {error!s:.200}. {fix}") from error
        return Vectors(blocks, np.concatenate(lengths) if lengths else None)

    return VectorColumn(read, pa.types.is_floating(number_type(kind)))


def of_text(column: pa.ChunkedArray, where: str) -> VectorColumn | None:
    """Wraps a column of cells such as `[0.1, 0.2, 0.3]`, if its first cell is one."""
    first = column[0].as_py() or "".join(column[:50].drop_null()[:1].to_pylist())
    if not _AS_TEXT.match(first := first.strip()):
        return None

    def batches() -> Iterable[pa.Array]:
        for chunk in column.chunks:
            bare = pc.utf8_trim_whitespace(chunk)
            bare = pc.replace_substring_regex(bare, f"(?s){_OPENING}|{_CLOSING}", "")
            if pc.any(pc.match_substring(bare, "...")).as_py():
                raise ValueError("it was shortened with '...' when it was saved")
            yield pc.split_pattern_regex(bare, _BETWEEN).cast(kind)

    kind = pa.list_(pa.float64())
    return of_lists(kind, batches, where)._replace(has_floats="." in first)
