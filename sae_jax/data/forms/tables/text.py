"""A file of delimited text into a `Table`. pyarrow parses it, and every cell stays as spelt."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from sae_jax.data import limits
from sae_jax.data.forms.contents import Request
from sae_jax.data.forms.tables import layout, numerals
from sae_jax.data.forms.tables.table import Table
from sae_jax.errors import UsageError

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference: a comma can also be a decimal mark, so it comes last.
_SEPARATORS = "\t;|,"


def read(path: Path, request: Request) -> Table:
    text = _read_text(path, request.source.encoding or "utf-8")
    # Excel's line "sep=;" goes, and so do opening comments but the last, which is NumPy's header.
    if opening := re.match(r"sep=.\n|(?:#(?: .*)?\n)*# +(?=[^\s,;|])", text):
        text = "\n" * opening[0].count("\n") + text[opening.end() :]
    separator, width = _choose_separator(text, path, request.source.decimal)
    if separator == " ":
        cells = re.compile(r'"[^"]*"\S*|\S+').findall if '"' in text else str.split
        text = "\n".join(" ".join(cells(line)) for line in text.split("\n"))
    elif f'{separator} "' in text[:10_000]:
        text = re.sub(rf'(?<=[{separator}]) +"(?=[^"{separator}])', '"', text)

    def filled_records() -> list[tuple[int, str, int]]:
        return [record for record in _records(text, separator) if record[1] or width == 1]

    try:
        columns, widths = _parse(text, separator, width), None
    except pa.ArrowInvalid:  # Titles, R's header and trimmed rows: pad them all to one width.
        records = filled_records()
        widths = [count for _, _, count in records]
        limits.check_size(8 * len(widths) * (most := max(widths)), path)
        padded = "".join(f"{record}{separator * (most - n)}\n" for _, record, n in records)
        try:
            columns = _parse(padded, separator, most)
        except pa.ArrowInvalid as error:
            raise UsageError(
                f"{path}: {str(error)[:200]}. Look for a stray quotation mark."
            ) from error

    table = Table(str(path), None, columns, lambda row: f"line {filled_records()[row][0]}")
    if '"' in text and (swallowed := _swallowing_row(columns, separator)) is not None:
        raise UsageError(f"{path}, {table.locate(swallowed)}: there is an unclosed quotation mark.")
    table.doubts_points = separator in "\t;|" and width > 1
    if not ("," in text if separator != "," else '"' in text) and not table.doubts_points:
        table.decimal = "point"
    return layout.arrange(table, widths, separator, request)


def _read_text(path: Path, encoding: str) -> str:
    too_large = path.stat().st_size > limits.MAX_CSV_BYTES
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding) as file:
            text = "" if too_large else file.read(limits.MAX_CSV_BYTES + 1).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        text = "\0"
    if too_large or len(text) > limits.MAX_CSV_BYTES:
        limit = f"{limits.MAX_CSV_BYTES / limits.GIB:g} GiB"
        raise UsageError(f"{path} is past the limit for a CSV file, {limit}. Save it as Parquet.")
    if "\0" in text:
        raise UsageError(
            f'{path} is not text in {encoding}. Save it as "CSV UTF-8", or name its encoding, '
            "such as --encoding=cp1252 or --encoding=utf-16."
        )
    return text


def _choose_separator(text: str, path: Path, decimal: str | None) -> tuple[str, int]:
    """The separator that reveals the most numbers, and the usual number of cells that it gives."""
    head = [
        line[1] for _, line in zip(range(40), re.finditer(r"(?m)^(.*\S.*)", text), strict=False)
    ]
    if not head:
        raise UsageError(f"{path} is empty. It needs one example a row.")
    head = [
        re.sub(r'"[^"]*"', lambda m: "x" if numerals.is_word(m[0][1:-1]) else "0", h) for h in head
    ]

    def merit(separator: str | None) -> tuple[int, bool, int]:
        rows = [line.split(separator) for line in head]
        width = layout.usual([len(row) for row in rows])
        numbers = sum(bool(numerals.marks_of(cell)) for row in rows for cell in row[:10])
        return numbers * (width > 1), width > 1 and len(rows[0]) == width, width

    best = max(_SEPARATORS, key=merit)
    (numbers, _, width), (spaced, _, spaced_width) = merit(best), merit(None)
    is_text = width == 1 or 2 * spaced > len(head) * spaced_width
    if not numbers and spaced and is_text and not all(map(numerals.marks_of, head[1:] or [""])):
        return " ", spaced_width
    # "1,5" on each line is two columns, or one column with a decimal comma.
    is_single = all("comma" in numerals.marks_of(line) for line in head[1:] or [""])
    if best == "," and is_single and decimal != "point":
        if decimal == "comma":
            return ";", 1
        if len({line.count(",") for line in head}) > 1:
            raise UsageError(
                f"{path}: {next(line for line in head[::-1] if ',' in line)!r} could be one number "
                "or two. Pass --decimal=comma or --decimal=point."
            )
    return (best if width > 1 else ","), width


def _parse(text: str, separator: str, width: int) -> list[pa.ChunkedArray]:
    names = [str(j) for j in range(width)]
    return csv.read_csv(
        pa.py_buffer(text.encode()),
        csv.ReadOptions(column_names=names, block_size=min(max(2**22, 4096 * width), 2**26)),
        csv.ParseOptions(
            delimiter=separator, newlines_in_values='"' in text, ignore_empty_lines=width > 1
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    ).columns


def _swallowing_row(columns: list[pa.ChunkedArray], separator: str) -> int | None:
    """A row whose last cell holds whole further rows, as one with an unclosed quote does."""
    whole_row = rf"\n([^\n{separator}]*[{separator}]){{{min(len(columns) - 1, 100)}}}"
    row = pc.index(pc.match_substring_regex(columns[-1], whole_row), True).as_py()
    return row if row >= 0 and separator != " " else None


def _records(text: str, separator: str) -> Iterator[tuple[int, str, int]]:
    """Each record's line, text and number of cells. Quotes may hide separators and line ends."""
    quoted = rf'"(?<![^{separator}\n]")(?:[^"]|"")*+"'
    line, start = 1, 0
    for bare in re.sub(quoted, lambda m: "_" * len(m[0]), text).removesuffix("\n").split("\n"):
        record = text[start : start + len(bare)]
        yield line, record, bare.count(separator) + 1
        line, start = line + record.count("\n") + 1, start + len(bare) + 1
