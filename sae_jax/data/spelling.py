"""Names, labels and numbers as people and spreadsheets write them."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from sae_jax.errors import printable

_MAX_TYPOS, _MAX_TYPO_SHARE = 5, 0.02
DECIMAL_MARKS = ("point", "comma")
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
MISSING_NUMBER = (*MISSING, "none", "missing", ".", "-", "--", "\u2013", "\u2014")
"""These mark a gap among numbers, though some could be a class or a category."""
BOUNDS = "<>=\u2264\u2265"
"""A value past an instrument's limit, such as <1.2, is read as that limit."""
_CURRENCY = str.maketrans("", "", "$€£¥")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(MISSING_NUMBER, math.nan)


def tidy(text: str) -> str:
    """Normalises spaces and accents. macOS stores the accents of folder names decomposed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    """A key that is equal for names that differ only in letter case or spacing."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold()


def loose_key(value: str) -> str:
    """Like `name_key`, but it also ignores all spaces and a final full stop."""
    return name_key(value).replace(" ", "").removesuffix(".")


def normalise_spellings(texts: Sequence[str], counts: Sequence[int], notes: list[str]) -> list[str]:
    """Replaces each rare variant, in letter case or spacing, by the commonest spelling.

    Spellings that are both common, such as the chords CM7 and Cm7, stay apart.
    """
    rows = Counter[str]()
    for text, count in zip(texts, counts, strict=True):
        rows[tidy(text)] += count
    commonest, chosen = dict[str, str](), {}
    for text, count in rows.most_common():
        usual = commonest.setdefault(loose_key(text), text)
        is_typo = count <= min(rows[usual] / 4, max(_MAX_TYPOS, _MAX_TYPO_SHARE * rows[usual]))
        chosen[text] = usual if is_typo else text
        if text != usual and len(notes) < 20:
            verb = "is read as" if chosen[text] == usual else "is kept apart from"
            notes.append(f"{text!r} {verb} {usual!r}, which differs only in case or spacing.")
    return [chosen[tidy(text)] for text in texts]


def listed(names: Sequence[str], most: int = 12) -> str:
    """Joins names for a message, leaving out the middle of a long list."""
    shown = names if len(names) <= most else [*names[: most - 3], "...", *names[-2:]]
    return printable(", ".join(name[:40] for name in shown))


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}'\u2019\s]\d{{3}})+"
    return re.compile(
        rf"([-+\u2212]?)((?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?\s?(%?)"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_UNIT = r"(?!st$|nd$|rd$|th$|[eE][-+]?\d)(?:°|[^\W\d])[^\s\d,;|]{0,7}[23]?"  # Not 3rd, nor 1e3.
_MEASUREMENT = re.compile(rf"([-+]?\d[\d.,]*+)\s?({_UNIT})")


@functools.lru_cache(4096)  # The search for the header asks about each cell many times.
def parse_number(cell: str, decimal: str) -> float:
    """Reads a cell with this decimal mark. A gap gives NaN, and any other text gives infinity."""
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
    """Splits `5 kg` into its number and its unit. The unit of any other cell is ""."""
    match = _MEASUREMENT.fullmatch(cell.strip())
    return (match[1], match[2]) if match else (cell, "")


def decimal_marks(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark in DECIMAL_MARKS if math.isfinite(parse_number(cell, mark))]


def has_number(cell: str) -> bool:
    """Whether the cell is a number, with or without a unit."""
    return bool(decimal_marks(split_unit(cell)[0]))


def is_word(cell: str) -> bool:
    """Whether the cell is neither a number nor a gap."""
    return all(math.isinf(parse_number(cell, mark)) for mark in DECIMAL_MARKS)
