"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Sequence

MARKS = ("point", "comma")
MISSING_WORDS = ("na", "n/a", "#n/a", "nan", "null", "?")
_CURRENCY = str.maketrans("", "", "$€£¥")
_TRUTH = {"true": 1.0, "false": 0.0}


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}'\u2019\s]\d{{3}})+"
    return re.compile(
        rf"([-+\u2212]?)((?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?\s?(%?)"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def parse(cell: str, decimal: str) -> float | None:
    """The cell's value, or None if it is not a number with this decimal mark."""
    cell = unicodedata.normalize("NFKC", cell).translate(_CURRENCY).strip()
    if cell.startswith("(") and cell.endswith(")"):  # Accountants' negatives.
        cell = f"-{cell[1:-1]}"
    if (match := _PATTERNS[decimal].fullmatch(cell)) is None:
        return _TRUTH.get(cell.lower())
    sign, digits, exponent, percent = match.groups()
    digits = re.sub(r"[^\d.]" if decimal == "point" else r"[^\d,]", "", digits).replace(",", ".")
    value = float(digits + (exponent or "")) / (100 if percent else 1)
    return value if sign in ("", "+") else -value


def is_number(cell: str) -> bool:
    return any(parse(cell, decimal) is not None for decimal in MARKS)


def parse_plain(cells: Sequence[str], decimal: str) -> list[float] | None:
    """A fast route for a row with nothing but digits and marks; None sends it to `parse`."""
    joined = "".join(cells)
    if "_" in joined or (decimal == "comma" and "." in joined):
        return None
    try:
        if decimal == "comma":
            return [float(cell.replace(",", ".")) for cell in cells]
        return list(map(float, cells))
    except ValueError:
        return None
