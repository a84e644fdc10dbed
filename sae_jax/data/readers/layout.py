"""Finds the header and the examples among parsed rows, and drops titles, units and totals."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import multimode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.data.readers.raw_view import ReadRequest
from sae_jax.data.schemas import TableSchema
from sae_jax.data.spelling import decimal_marks, is_word, name_key, parse_number, split_unit
from sae_jax.data.tables.keys import USUAL_LABELS
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError

Rows = list[list[str]]
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 40, 60


def commonest(counts: Sequence[int]) -> int:
    return max(multimode(counts))


def trim_table(
    cells: Table, widths: tuple[int, ...] | None, separator: str, request: ReadRequest
) -> Table:
    """Returns the examples under their header. `widths` are the rows' lengths, if those differ."""
    head = _rows(cells, 0, _SAMPLE_ROWS)
    top, first = _find_start(head, cells.name, request)
    header = None if top is None else [column[top].as_py() or "" for column in cells.columns]
    width = len(cells.columns)
    if widths and first < len(widths):
        width = commonest(widths[first:]) if top is None else widths[top]
        if header and _has_row_names(head[first:], set(widths[first:]), width):
            header, width = ["", *header], width + 1
    kept = np.arange(first, len(cells))
    columns = [column[first:] for column in cells.columns[:width]]
    table = replace(cells, header=header and header[:width], columns=columns)
    table.locate = lambda row: cells.locate(int(kept[row]))
    if any(any(row) for i, row in enumerate(head[:first]) if i != top):
        table.notes.append(f"Text above the examples in {table.name} is left out.")

    is_example = ~_repeats_header(table)
    is_example[_find_end(table) :] = False
    for column in cells.columns[width:]:
        extra = pc.match_substring_regex(column[first:], r"\S").fill_null(False).to_numpy()
        if (extra := extra & is_example).any():
            raise UsageError(
                f"{table.name}, {table.locate(row := int(extra.argmax()))}: "
                f"{(widths or [])[kept[row]]} values, but the table has {width} columns. "
                f"Quote any value that contains {separator!r}."
            )
    if widths and (short := (np.array(widths[first:]) < width) & is_example).any():
        place = f"{table.name}, {table.locate(int(short.argmax()))}"
        if separator == " ":
            raise UsageError(f"{place}: a value is missing. Write NA in its place.")
        table.notes.append(f"{place}: the row ends early, so its last values count as missing.")
    if not is_example.all():
        table.columns, kept = [c.filter(pa.array(is_example)) for c in columns], kept[is_example]
    return table


def _rows(table: Table, start: int, count: int) -> Rows:
    columns = table.columns[:_SAMPLE_COLUMNS] + table.columns[_SAMPLE_COLUMNS:][-1:]
    cells = (column[start : start + count].to_pylist() for column in columns)
    return [[(cell or "").strip() for cell in row] for row in zip(*cells, strict=True)]


def _find_start(rows: Rows, name: str, request: ReadRequest) -> tuple[int | None, int]:
    """The index of the header, if there is one, and of the first example."""
    is_number = np.array([[bool(decimal_marks(cell)) for cell in row] for row in rows])
    is_text = np.array([[is_word(cell) for cell in row] for row in rows])
    # Examples start at the first full row that has numbers where the rows in general do.
    numeric = is_number.sum(axis=0) > is_text[is_number.any(axis=1)].sum(axis=0)
    numbers, words = is_number[:, numeric].sum(axis=1), is_text[:, numeric].sum(axis=1)
    filled = np.array([sum(map(bool, row)) for row in rows])
    is_full = 2 * filled > commonest([int(count) for count in filled if count] or [0])
    if (source := request.source).header is False:
        return None, int(is_full.argmax())
    start = int((is_full & (numbers > words) if numeric.any() else is_full).argmax())

    def names_in(i: int) -> list[str]:
        """Returns the words of row `i` that do not recur below it, as values would."""
        below = [row for row in rows[i + 1 :] if row != rows[i] or not numeric.any()]
        texts = [(j, rows[i][j]) for j in np.flatnonzero(is_text[i])]
        return [text for j, text in texts if all(text != row[j] for row in below)]

    def is_heading(i: int) -> bool:
        if not numeric.any():
            return bool(i == start and 2 * len(names_in(i)) > filled[i])
        return bool(words[i] and len(names_in(i)) == is_text[i].sum())

    def are_units(i: int) -> bool:
        has_values = any(split_unit(cell)[1] for cell in rows[i])
        return is_heading(i) and words[i] > 2 * numbers[i] and not has_values

    # The header is the row with names that we expect; or else a row of names that is about as
    # wide as the examples, unlike a title; or else the first row, if it is unlike those below.
    known = _known_names(request)
    for column in [*zip(*rows, strict=True)][:5]:  # Names that run down a column are no header.
        down = known & set(map(name_key, column))
        known -= down if len(down) > 2 else set()
    named = [len(known & set(map(name_key, names_in(i)))) for i in range(start + 1)]
    titles = [i for i in range(start) if 2 * len(names_in(i)) > is_text[i].sum()]
    above = min(titles, key=lambda i: abs(filled[i] - filled[start:].max()), default=0)
    last = max((j for row in rows[start:] for j, cell in enumerate(row) if cell), default=0)
    if any(named):
        top = max(range(start + 1), key=lambda i: (named[i], filled[i]))
    elif titles and (rows[above][last] or filled[above] >= max(2, int(numeric.sum()) - 1)):
        top = above
    elif source.header or is_heading(start) or _has_numbered_header(rows[start:], known, name):
        top = start
    else:
        return None, max(titles, default=-1) + 1
    first = top + 1
    while first < len(rows) - 1 and (are_units(first) or set("".join(rows[first])) == {"-"}):
        first += 1
    return top, first


def _known_names(request: ReadRequest) -> set[str]:
    """The column names to expect, from the flags, a model's schema and common usage."""
    names = [name for _, name in request.source.named_columns if is_word(name)] + ["id"]
    if isinstance(request.schema, TableSchema) and request.schema.named:
        names += [column.name for column in request.schema.columns]
    elif request.source.label is None:
        names += USUAL_LABELS
    return set(map(name_key, names))


def _has_numbered_header(rows: Rows, known: set[str], name: str) -> bool:
    """Whether a first row of numbers is a header, as of years. Raises if that is in doubt."""
    cells, numbered = [cell for cell in rows[0] if cell], {n for n in known if decimal_marks(n)}
    if len(numbered) > 1 and len(numbered & set(cells)) >= min(len(numbered), _SAMPLE_COLUMNS - 5):
        return True
    parsed = [[parse_number(c, (decimal_marks(c) or ["point"])[0]) for c in row] for row in rows]
    values = np.ma.masked_invalid(np.array(parsed)[:, np.isfinite(parsed[0])])
    first, rest = values[0].data, values[1:]
    if len(first) < 2 or not rest.count():
        return False
    is_count = np.array_equal(first, np.arange(len(first)))
    if is_count and (len(first) > 4 or (rest % 1).any(axis=1).all()):
        return True
    steps = np.diff(first[:-1] if len(first) > 4 else first)  # The last may name the label.
    is_ordinary = (np.diff(rest[:, :4]) == steps[0]).all(axis=1).any()
    is_even = np.ptp(steps) == 0 and steps[0] != 0 and not is_ordinary
    if is_even and len(steps) > 3:
        return True
    low, high = rest.min(axis=0), rest.max(axis=0)
    is_apart = len(rest) > 8 and np.mean((first > 2 * high - low) | (first < 2 * low - high)) > 0.5
    if abs(np.sign(steps).sum()) == len(steps) and (is_apart or (is_even and len(steps) > 2)):
        raise UsageError(f"{name} may start with a header of numbers. Pass --header or --noheader.")
    return False


def _has_row_names(rows: Rows, widths: set[int], width: int) -> bool:
    """Whether the header is one cell short, as R writes it above a column of row names."""
    names = [row[0] for row in rows]
    are_names = len(set(names)) == len(names) and not any(re.match(r"-?\d*\.\d", n) for n in names)
    return are_names and widths == {width + 1} and any(row[-1] for row in rows)


def _repeats_header(table: Table) -> np.ndarray:
    named = [(j, name) for j, name in enumerate(table.header or ()) if is_word(name)][:8]
    repeats = np.full(len(table), bool(named) and len(table.columns) > 1)
    for j, name in named:
        if repeats.any():
            repeats &= pc.equal(table.columns[j], name).fill_null(False).to_numpy()
    return repeats


def _find_end(table: Table) -> int:
    """The number of rows above any footnotes and totals."""
    end, start = len(table), max(0, len(table) - _SAMPLE_ROWS)
    is_numbered = bool(end and decimal_marks(_rows(table, 0, 1)[0][0]))
    for i, row in reversed([*enumerate(_rows(table, start, _SAMPLE_ROWS), start)]):
        is_remark = is_word(row[0]) and (is_numbered or not re.match(r"\w\S*( \S+)?$", row[0]))
        is_total = any(re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", cell) for cell in row)
        is_alone = len(row) > 1 and not any(row[1:])
        if i > 1 and ((is_remark and is_alone) or (is_total and _is_sum_row(table, i))):
            end = i
        elif any(row):
            break
    if end < len(table):
        table.notes.append(f"{table.name}: totals or notes from {table.locate(end)} are left out.")
    return end


def _is_sum_row(table: Table, row: int) -> bool:
    """Whether most numbers in this row are the sums of their columns."""
    columns = [table.parsed(j) for j in range(min(len(table.columns), _SAMPLE_COLUMNS))]
    sums = [np.isclose(np.nansum(c[:row]), c[row], 1e-2) for c in columns if np.isfinite(c[row])]
    return 2 * sum(sums) > len(sums)
