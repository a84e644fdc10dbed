"""Reads delimited text as a `Table`. pyarrow parses it, and every cell is kept as text."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from sae_jax.data import lazy, limits
from sae_jax.data.readers import layout
from sae_jax.data.readers.raw_view import ReadRequest
from sae_jax.data.spelling import decimal_marks, has_number, is_word
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError

# In order of preference: a comma can also be a decimal mark, so it comes last.
_SEPARATORS = "\t;|,"
type Text = bytes | pa.Buffer
"""Text that needs no repair stays in Arrow's memory, since a copy costs a sixth of the parse."""


def read(path: Path, request: ReadRequest) -> Table:
    text = read_utf8(path, request.source.encoding)
    # Drop Excel's line "sep=;" and any opening comments. The last comment is NumPy's header.
    if opening := re.match(rb"sep=.\n|(?:#(?: .*)?\n)*# +(?=[^\s,;|])", text):
        text = b"\n" * opening[0].count(b"\n") + bytes(text[opening.end() :])
    separator, width = _choose_separator(text, path, request.source.decimal)
    mark, has_quotes = separator.encode(), any(b'"' in block for block in _blocks(text))
    if separator == " ":
        cells = re.compile(rb'"[^"]*"\S*|\S+').findall if has_quotes else bytes.split
        text = b"\n".join(b" ".join(cells(line)) for line in bytes(text).split(b"\n"))
    elif mark + b' "' in bytes(text[:10_000]):  # A quote counts only at the very start of a cell.
        text = re.sub(rb'(?<=[%b]) +"(?=[^"%b])' % (mark, mark), b'"', text)

    try:
        columns, widths = _parse(text, separator, width, has_quotes), None
    except pa.ArrowInvalid:  # Titles, R's header and trimmed rows: pad them all to one width.
        _, records, widths = zip(*_records(text, mark, width), strict=True)
        limits.check_size(8 * len(widths) * (most := max(widths)), path)
        padded = b"\n".join(r + mark * (most - n) for r, n in zip(records, widths, strict=True))
        try:
            columns = _parse(padded + b"\n", separator, most, has_quotes)
        except pa.ArrowInvalid as error:
            raise UsageError(f"{path} has an unclosed quotation mark: {error!s:.200}") from error

    table = Table(
        str(path), None, columns, lambda row: f"line {_records(text, mark, width)[row][0]}"
    )
    if has_quotes and separator != " ":
        whole_row = rf"\n([^\n{separator}]*[{separator}]){{{min(width - 1, 100)}}}"
        row = pc.index(pc.match_substring_regex(columns[-1], whole_row), True).as_py()
        # A cell of prose may have lines that look like rows, but then every quote ends a cell.
        cell = rb'(?:"(?:[^"]++|"")*+" *|[^"%b\n][^%b\n]*+)?' % (mark, mark)
        if row >= 0 and not re.fullmatch(rb"(?:%b[%b\n])*+%b" % (cell, mark, cell), text):
            raise UsageError(f"{path}, {table.locate(row)}: there is an unclosed quotation mark.")
    table.points_may_group_digits = separator in "\t;|" and width > 1
    if not table.points_may_group_digits:
        has_commas_in_cells = has_quotes if separator == "," else b"," in bytes(text)
        table.decimal = None if has_commas_in_cells else "point"
    return layout.trim_table(table, widths, separator, request)


def _blocks(text: Text) -> Iterator[bytes]:
    return (
        bytes(memoryview(text)[span]) for span in lazy.row_blocks(np.frombuffer(text, np.uint8))
    )


def read_utf8(path: Path, encoding: str | None) -> Text:
    """Returns the file's text as UTF-8, with plain line ends and no byte-order mark."""
    limit = limits.MAX_CSV_BYTES
    with pa.input_stream(path) as stream:  # This unpacks .gz, .bz2 and .zst.
        size = stream.size() if stream.seekable() else limit + 1
        if path.stat().st_size > limit or len(raw := stream.read_buffer(size)) > limit:
            raise UsageError(
                f"{path} is past the limit for a CSV file, {limit / limits.GIB:g} GiB. Save it as "
                "Parquet or as an .npz file."
            )
    if not encoding and all(
        b.isascii() and b"\0" not in b and b"\r" not in b for b in _blocks(raw)
    ):
        return raw
    try:
        if b"\0" in (text := str(raw, encoding or "utf-8").encode().removeprefix(codecs.BOM_UTF8)):
            raise UnicodeError("it has a zero byte")
    except (UnicodeError, LookupError) as error:
        raise UsageError(
            f'{path} is not text in {encoding or "UTF-8"} ({error}). Save it as "CSV UTF-8", or '
            "name its encoding, such as --encoding=cp1252 or --encoding=utf-16. If it is binary, "
            "have the program that wrote it save CSV, Parquet or .npy."
        ) from error
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _choose_separator(text: Text, path: Path, decimal: str | None) -> tuple[str, int]:
    """The separator that reveals the most numbers, and the usual number of cells that it gives."""
    lines = (line[0].decode() for line in re.finditer(rb".+", text) if line[0].strip())
    head = [
        re.sub(r'"([^"]*)"', lambda quoted: "x" if is_word(quoted[1][:30]) else "0", line)
        for line in itertools.islice(lines, 40)
    ]
    if not head:
        raise UsageError(f"{path} is empty. It needs one example a row.")

    def score(separator: str | None) -> tuple[int, bool, int]:
        rows = [line.split(separator) for line in head]
        width = layout.commonest([len(row) for row in rows])
        numbers = sum(has_number(cell) for row in rows for cell in row[:10])
        return numbers * (width > 1), width > 1 and len(rows[0]) == width, width

    best = max(_SEPARATORS, key=score)
    # A mark that the header lacks lies inside cells, if another divides every line alike.
    for other in _SEPARATORS if len(head) > 1 and best not in head[0] else ():
        if len({line.count(other) for line in head}) == 1 and other in head[0]:
            return other, head[0].count(other) + 1
    (numbers, _, width), (spaced, _, spaced_width) = score(best), score(None)
    is_text = width == 1 or (2 * spaced > len(head) * spaced_width and len(head[0].split()) > 1)
    if not numbers and spaced and is_text and not all(map(decimal_marks, head[1:] or [""])):
        return " ", spaced_width
    # "1,5" on each line is two columns, or one column with a decimal comma.
    is_single = all("comma" in decimal_marks(line) for line in head[1:] or [""])
    if best == "," and is_single and decimal != "point":
        if decimal == "comma":
            return ";", 1
        if len({line.count(",") for line in head}) > 1:
            raise UsageError(
                f"{path}: {next(line for line in head[::-1] if ',' in line)!r} could be one number "
                "or two. Pass --decimal=comma or --decimal=point."
            )
    return (best if width > 1 else ","), width


def to_arrow_buffer(text: Text) -> pa.Buffer:
    """Copies bytes to Arrow's memory. If Python owns them, Arrow's threads can abort at exit."""
    if not isinstance(text, bytes):
        return text
    (stream := pa.BufferOutputStream()).write(text)
    return stream.getvalue()


def _parse(text: Text, separator: str, width: int, has_quotes: bool) -> list[pa.ChunkedArray]:
    types = {str(j): pa.string() for j in range(width)}
    return csv.read_csv(
        to_arrow_buffer(text),
        csv.ReadOptions(column_names=[*types], block_size=min(max(2**22, 4096 * width), 2**26)),
        csv.ParseOptions(
            delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=width > 1
        ),
        csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False
        ),
    ).columns


def _records(text: Text, separator: bytes, width: int) -> list[tuple[int, bytes, int]]:
    """The line, text and number of cells of each row. Quotes may hide separators and line ends."""
    quoted = rb'"(?<![^%b\n]")(?:[^"]|"")*+"' % separator
    text, records, line, start = bytes(text), [], 1, 0
    for bare in re.sub(quoted, lambda m: b"_" * len(m[0]), text).removesuffix(b"\n").split(b"\n"):
        if (record := text[start : start + len(bare)]).strip(b" ") or width == 1:
            records.append((line, record, bare.count(separator) + 1))
        line, start = line + record.count(b"\n") + 1, start + len(bare) + 1
    return records
