"""The layout of a CSV file: its separator, its header, and where its examples start."""

import contextlib
import csv
import dataclasses
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from sae_jax.data.numerals import MISSING_WORDS, is_number, parse
from sae_jax.errors import UsageError

# In order of preference: a comma can also be a decimal mark, so it comes last.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 40


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    header: list[str] | None
    width: int
    """The number of columns, up to the last that has a name or a value."""
    first_line: int
    skipped_lines: list[int]
    """Titles and other text above the examples."""

    def rows(self) -> Iterator[Row]:
        """The examples, each `width` cells long, without empty rows or repeats of the header."""
        for line, cells in _read_rows(self.path, self.separator, strict=True):
            if line < self.first_line:
                continue
            if _used_width(cells) > self.width:
                raise UsageError(
                    f"{self.path}, line {line}: {_used_width(cells)} values, but the table has "
                    f"{self.width} columns. Quote any value that contains {self.separator!r}."
                )
            cells = cells[: self.width] + [""] * (self.width - len(cells))
            if cells != self.header or all(map(is_number, cells)):
                yield Row(line, cells)

    def lines(self) -> Iterator[str]:
        """The text from the first example on, which is far quicker to go through than `rows`."""
        with self.path.open(encoding="utf-8-sig") as file, _reporting_encoding(self.path):
            yield from itertools.islice(file, self.first_line - 1, None)

    def holds(self, text: str) -> bool:
        return any(text in line for line in self.lines())


def name_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def open_sheet(path: Path, known_names: Collection[str], decimal: str | None) -> Sheet:
    """Finds the layout from the first rows. `known_names` are `name_key`s that mark the header."""
    separator, sample = _choose_separator(path, decimal)
    numeric = _numeric_columns(sample)
    if not numeric:
        raise UsageError(
            f"{path} has no rows of numbers. It needs one example a row, with commas, semicolons "
            "or tabs between the values."
        )

    def numbers_in(row: Row) -> int:
        cells = [row.cells[i] for i in numeric if i < len(row.cells)]
        return sum(is_number(cell) or cell.strip().lower() in MISSING_WORDS for cell in cells)

    header = _named_header(sample, known_names)
    if header is None:
        start = next(i for i, row in enumerate(sample) if 2 * numbers_in(row) > len(numeric))
        if _is_numbered_header(sample[start:], known_names):
            header = sample[start]
        elif start:
            widest = max(sample[:start], key=_filled)
            header = (
                widest if _filled(widest) >= max(len(numeric) - 1, min(len(numeric), 2)) else None
            )
    below = [row for row in sample if header is None or row.line > header.line]
    least = 1 if header else min(len(numeric), 2)
    body = list(itertools.dropwhile(lambda row: numbers_in(row) < least, below))
    if not body:
        raise UsageError(f"{path} has a header but no rows of numbers below it.")

    width = _used_width(header.cells) if header else max(_used_width(row.cells) for row in body)
    skipped = [row.line for row in sample if row.line < body[0].line and row is not header]
    names = header.cells[:width] if header else None
    return Sheet(path, separator, names, width, body[0].line, skipped)


@contextlib.contextmanager
def _reporting_encoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error


def _read_rows(path: Path, separator: str, *, strict: bool = False) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file, _reporting_encoding(path):
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                # Excel reads a first line such as "sep=;" as an instruction, and some tools add it.
                is_hint = line == 1 and re.fullmatch("sep=.?", "".join(cells))
                if _used_width(cells) and not is_hint:
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:  # Otherwise this is a trial of a separator, and a wrong one may fail.
                raise UsageError(
                    f"{path}, line {line}: {error}. Look for a stray or unclosed quotation mark."
                ) from error


def _choose_separator(path: Path, decimal: str | None) -> tuple[str, list[Row]]:
    """The separator that reveals the most numbers, and the first rows as it splits them."""
    samples = {s: list(itertools.islice(_read_rows(path, s), _SAMPLE_ROWS)) for s in _SEPARATORS}
    best = max(samples, key=lambda s: sum(is_number(c) for row in samples[s] for c in row.cells))

    # "1,5" on each line is two columns, or one column with a decimal comma.
    lines = samples[";"]
    is_single = [len(row.cells) == 1 and parse(row.cells[0], "comma") is not None for row in lines]
    if best == "," and decimal != "point" and len(lines) > 1 and all(is_single[1:]):
        if decimal == "comma":
            return ";", lines
        if len({len(row.cells) for row in samples[","]}) > 1:
            line, cells = next(row for row in reversed(lines) if "," in row.cells[0])
            raise UsageError(
                f"{path}, line {line}: {cells[0]!r} could be one number or two. "
                "Pass --decimal=comma or --decimal=point."
            )
    return best, samples[best]


def _numeric_columns(sample: list[Row]) -> list[int]:
    rows = [[i for i, cell in enumerate(row.cells) if is_number(cell)] for row in sample]
    rows = [row for row in rows if row]
    counts = Counter(itertools.chain.from_iterable(rows))
    return sorted(i for i, count in counts.items() if 2 * count > len(rows))


def _named_header(sample: list[Row], known_names: Collection[str]) -> Row | None:
    """The row that has the most known names. Numbers do not count: any row might have those."""
    words = {name for name in known_names if not is_number(name)}

    def score(row: Row) -> tuple[int, int]:
        return len(words.intersection(map(name_key, row.cells))), _filled(row)

    best = max(sample, key=score)
    return best if score(best)[0] else None


def _is_numbered_header(rows: list[Row], known_names: Collection[str]) -> bool:
    """Whether the first row has all the known names, or is 0, 1, 2, ... as pandas writes."""
    if len(known_names) > 1 and set(known_names) <= set(map(name_key, rows[0].cells)):
        return True
    cells = [cell for cell in rows[0].cells if cell]
    if len(rows) < 2 or cells != [str(i) for i in range(len(cells))]:
        return False
    return len(cells) > 4 or not any(all(map(str.isdigit, row.cells)) for row in rows[1:])


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _used_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
