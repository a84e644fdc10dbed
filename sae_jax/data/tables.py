"""A CSV file, as spreadsheets save it, into a table of numbers and its labels."""

import array
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sae_jax.data import limits, numerals
from sae_jax.data.columns import Columns, choose_columns, column_names, known_names
from sae_jax.data.contents import Contents, Request
from sae_jax.data.sheets import Sheet, open_sheet
from sae_jax.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".txt")
_TOTAL_WORDS = ("total", "totals", "sum", "grand total")

Body = tuple[np.ndarray, list[str], list[str]]
"""The inputs, the text of the labels, and the cells of the last row."""


def read(path: Path, request: Request) -> Contents:
    if (size := path.stat().st_size) > limits.MAX_CSV_BYTES:
        raise UsageError(
            f"{path} is {size / limits.GIB:,.1f} GiB, and the limit for a CSV file is "
            f"{limits.MAX_CSV_BYTES / limits.GIB:g} GiB. Save it as an .npz file."
        )
    sheet = open_sheet(path, known_names(request), request.decimal)
    columns = choose_columns(sheet, request)
    decimal = request.decimal or _find_decimal(sheet, columns, request.trained.get("decimal"))

    x, labels, last_cells = _read_tidy(sheet, columns, decimal) or _read_any(
        sheet, columns, decimal
    )

    contents = Contents(x, notes=columns.notes)
    if sheet.skipped_lines:
        lines = ", ".join(map(str, sheet.skipped_lines))
        contents.notes.append(f"Text above the examples in {path.name} is left out (line {lines}).")
    if _ends_with_totals(x, last_cells):
        contents.x, labels = x[:-1], labels[:-1]
        contents.notes.append(f"The last row of {path.name} holds totals, so it is left out.")
    if columns.label is not None:
        contents.y = _parse_labels(labels, decimal)
        contents.notes += _label_notes(contents.y)
        contents.reading["label_position"] = columns.label
    every_name = column_names(sheet)
    names = [every_name[i] for i in columns.inputs]
    if sheet.header is not None and all(names):
        contents.reading["columns"] = names
    if request.decimal is not None:
        contents.reading["decimal"] = request.decimal
    return contents


def _read_tidy(sheet: Sheet, columns: Columns, decimal: str) -> Body | None:
    """NumPy's parser, for full rows of plain numbers with no quotes; None for any other file."""
    if decimal != "point" or sheet.holds('"'):
        return None
    inputs = set(columns.inputs)
    row_type = [(str(i), float if i in inputs else object) for i in range(sheet.width)]
    try:
        table = np.loadtxt(sheet.lines(), row_type, None, sheet.separator, ndmin=1)
    except ValueError:
        return None
    x = np.column_stack([table[str(i)] for i in columns.inputs])
    if not np.isfinite(x).all():
        return None
    labels = [] if columns.label is None else [*map(str.strip, table[str(columns.label)])]
    return x, labels, [*map(str, table[-1])]


def _read_any(sheet: Sheet, columns: Columns, decimal: str) -> Body:
    values, labels, last_cells = array.array("d"), [], []
    for line, cells in sheet.rows():
        values.fromlist(_parse_row(sheet, line, cells, columns.inputs, decimal))
        if columns.label is not None:
            labels.append(cells[columns.label].strip())
        last_cells = cells
    return np.frombuffer(values).reshape(-1, len(columns.inputs)), labels, last_cells


def _find_decimal(sheet: Sheet, columns: Columns, in_training: str | None) -> str:
    """The mark that the first telling number has. 1,234 and 1.234 tell nothing."""
    doubt = None
    for line, cell in _marked_cells(sheet, columns):
        possible = [mark for mark in numerals.MARKS if numerals.parse(cell, mark) is not None]
        if len(possible) == 1:
            return possible[0]
        # Between commas, a point is a decimal point.
        if possible and doubt is None and (sheet.separator != "," or "," in cell):
            doubt = line, cell
    if doubt is None:
        return "point"
    if in_training is not None:
        return in_training
    line, cell = doubt
    readings = " or ".join(f"{numerals.parse(cell, mark):g}" for mark in numerals.MARKS)
    raise UsageError(
        f"{sheet.path}, line {line}: {cell.strip()!r} could be {readings}. "
        "Pass --decimal=point or --decimal=comma."
    )


def _marked_cells(sheet: Sheet, columns: Columns) -> Iterator[tuple[int, str]]:
    if not (sheet.holds(".") or sheet.holds('"' if sheet.separator == "," else ",")):
        return
    used = columns.inputs if columns.label is None else [*columns.inputs, columns.label]
    for line, cells in sheet.rows():
        if "." in (joined := "".join(cells)) or "," in joined:
            yield from ((line, cells[i]) for i in used if "." in cells[i] or "," in cells[i])


def _parse_row(
    sheet: Sheet, line: int, cells: list[str], inputs: list[int], decimal: str
) -> list[float]:
    plain = numerals.parse_plain([cells[i] for i in inputs], decimal)
    if plain is not None and math.isfinite(sum(plain)):
        return plain
    values = []
    for i in inputs:
        value = numerals.parse(cells[i], decimal)
        if value is None or not math.isfinite(value):
            place = f"{sheet.path}, line {line}, column {column_names(sheet)[i] or i + 1}"
            raise UsageError(f"{place}: {_explain(cells[i].strip(), decimal)}")
        values.append(value)
    return values


def _explain(cell: str, decimal: str) -> str:
    if not cell or cell.lower() in numerals.MISSING_WORDS:
        return f"the value is missing ({cell or 'empty'}). Fill it in or remove the row."
    if numerals.parse(cell, decimal) is None and numerals.is_number(cell):
        return f"{cell!r} does not fit a file with a decimal {decimal}. Use one mark throughout."
    return f"{cell[:40]!r} is not a finite number. Correct it or remove the row."


def _ends_with_totals(x: np.ndarray, last_cells: list[str]) -> bool:
    is_named = any(cell.strip(" :").lower() in _TOTAL_WORDS for cell in last_cells)
    return len(x) > 2 and is_named and np.allclose(x[:-1].sum(axis=0), x[-1], rtol=1e-2)


def _parse_labels(labels: list[str], decimal: str) -> np.ndarray:
    """Numbers if all are, with NaN where one is missing; otherwise the text itself."""
    numbers = {}
    for label in set(labels):
        is_missing = not label or label.lower() in numerals.MISSING_WORDS
        value = math.nan if is_missing else numerals.parse(label, decimal)
        # TRUE stays a word, and a long code would lose digits as a float.
        if value is None or (not is_missing and label.isalpha()) or abs(value) >= 2**53:
            return np.array(labels)
        numbers[label] = value
    return np.array([numbers[label] for label in labels])


def _label_notes(labels: np.ndarray) -> list[str]:
    if labels.dtype.kind != "U":
        return []
    notes, seen = [], dict[str, str]()
    for label in np.unique(labels).tolist():
        if label.lower() in numerals.MISSING_WORDS:
            notes.append(f"The label {label!r} is read as a class. An empty cell means no label.")
        if (other := seen.setdefault(label.casefold(), label)) != label:
            notes.append(f"The labels {other!r} and {label!r} are read as different classes.")
    return notes
