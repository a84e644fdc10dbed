"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import functools
import math
import re
import unicodedata

MARKS = ("point", "comma")
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
NO_NUMBER = (*MISSING, "none", "missing", ".", "-", "--", "\u2013", "\u2014")
"""These mark a gap among numbers, though some could be a class or a category."""
BOUNDS = "<>=\u2264\u2265"
"""A value past an instrument's limit, such as <1.2, is read as that limit."""
_CURRENCY = str.maketrans("", "", "$€£¥")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(NO_NUMBER, math.nan)


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}'\u2019\s]\d{{3}})+"
    return re.compile(
        rf"([-+\u2212]?)((?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?\s?(%?)"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_UNIT = r"(?!st$|nd$|rd$|th$|[eE][-+]?\d)(?:°|[^\W\d])[^\s\d,;|]{0,7}[23]?"  # Not 3rd, nor 1e3.
_MEASUREMENT = re.compile(rf"([-+]?\d[\d.,]*+)\s?({_UNIT})")


@functools.lru_cache(4096)  # The search for the header asks about each cell many times.
def parse(cell: str, decimal: str) -> float:
    """The cell's value with this decimal mark: NaN for a gap, and infinity for anything else."""
    cell = unicodedata.normalize("NFKC", cell).translate(_CURRENCY).strip()
    if cell.startswith("(") and cell.endswith(")"):  # Accountants' negatives.
        cell = f"-{cell[1:-1]}"
    elif cell.endswith("-") and cell[0].isdigit():
        cell = f"-{cell[:-1]}"
    if (match := _PATTERNS[decimal].fullmatch(cell)) is None:
        return _WORDS.get(cell.lower(), math.inf)
    sign, digits, exponent, percent = match.groups()
    digits = re.sub(r"[^\d.]" if decimal == "point" else r"[^\d,]", "", digits).replace(",", ".")
    value = float(digits + (exponent or "")) / (100 if percent else 1)
    return value if sign in ("", "+") else -value


def split_unit(cell: str) -> tuple[str, str]:
    """`5 kg` as its number and its unit. Any other cell has no unit."""
    match = _MEASUREMENT.fullmatch(cell.strip())
    return (match[1], match[2]) if match else (cell, "")


def marks_of(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark in MARKS if math.isfinite(parse(cell, mark))]


def has_number(cell: str) -> bool:
    """Whether the cell is a number, with or without a unit."""
    return bool(marks_of(split_unit(cell)[0]))


def is_word(cell: str) -> bool:
    return all(math.isinf(parse(cell, mark)) for mark in MARKS)
