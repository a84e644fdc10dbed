"""Named columns of cells, each of which can be read as numbers or as text."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.data.forms.tables import numerals
from sae_jax.data.limits import allocate, check_size
from sae_jax.data.spelling import name_key, tidy
from sae_jax.errors import UsageError


@dataclass
class Table:
    name: str
    header: list[str] | None
    columns: list[pa.ChunkedArray]
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"
    decimal: str | None = None
    doubts_points: bool = False
    """Whether 1.234 could be a thousand or more. Between commas, it never is."""
    usual_decimal: str | None = None
    is_array: bool = False
    index: Sequence[int] = ()
    """The columns that were a data frame's index."""
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns[0])

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Text with "" for a gap, or numbers with NaN; and each row's index among them."""
        first, rows = self.columns[0], np.arange(len(self))
        if len(self.columns) > 1:
            return stack([self.numbers(j) for j in range(len(self.columns))]), rows
        if not self.holds_text(0) and not pa.types.is_dictionary(first.type):
            return self.numbers(0) if first.null_count else first.to_numpy(), rows
        codes, texts = self.spelt(0)
        if texts.count("") > bool(first.null_count):
            self.notes.append(f"Cells such as NA in column {self.names[0]!r} are read as no value.")
        are_whole = all(re.fullmatch(r"(-?(0|[1-9]\d{0,14})([.,]0{1,2})?)?", t) for t in texts)
        are_many = len(texts) > min(20, len(self) // 5) and not any(map(numerals.is_word, texts))
        if are_whole or (are_many and (self.numbers(0) % 1 > 0).any()):
            return np.array([numerals.parse(text, self.mark) for text in texts]), codes
        return self._as_array(texts, len(texts)), codes

    @cached_property
    def names(self) -> list[str]:
        """A column is known by its place, from 1, if it has no name or repeats a number."""
        header = self.header or [""] * len(self.columns)
        names, seen = [], {""}
        for j, name in enumerate(re.sub(r"^'(.*)'$", r"\1", tidy(name)) for name in header):
            names.append(str(j + 1) if name in seen else name)
            seen.add(name if name.isdigit() else "")
        return names

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for j, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(j)
        return positions

    def find(self, name: object) -> int | None:
        """The column with this name, in any letter case unless that leaves two."""
        found = [] if name is None else self._positions.get(name_key(str(name)), [])
        exact = [j for j in found if self.names[j] == name]
        if len(found) > 1 and len(exact) != 1:
            raise UsageError(f"{self.name} has two columns named {name!r}. Rename one.")
        return next(iter(exact or found), None)

    def find_all(self, names: Sequence[str]) -> set[int]:
        return {j for j in map(self.find, names) if j is not None}

    def holds_text(self, j: int) -> bool:
        return self.columns[j].type == pa.string()

    def sample(self, j: int) -> list[str]:
        """The column's first values, as text."""
        return [str(cell).strip() for cell in self.columns[j].drop_null()[:200].to_pylist()]

    def count_distinct(self, j: int) -> int:
        return len(self.columns[j].drop_null().unique())

    def spelt(self, j: int) -> tuple[np.ndarray, list[str]]:
        """Each row's index among the column's distinct texts, and those, with "" for any gap."""
        coded = self.columns[j].cast(pa.string()).fill_null("").dictionary_encode().combine_chunks()
        texts = pc.utf8_trim_whitespace(coded.dictionary)
        gaps = pc.is_in(pc.ascii_lower(texts), pa.array(numerals.MISSING))
        return coded.indices.to_numpy(), pc.if_else(gaps, "", texts).to_pylist()

    def texts(self, j: int) -> np.ndarray:
        codes, texts = self.spelt(j)
        return self._as_array(texts, len(codes))[codes]

    def parsed(self, j: int, unit: str = "") -> np.ndarray:
        """The column's numbers, with NaN for a gap and an infinity for any other cell."""
        column = self.columns[j]
        if self.holds_text(j) and self.mark == "comma":
            column = pc.replace_substring(pc.replace_substring(column, ".", "_"), ",", ".")
        with contextlib.suppress(pa.ArrowException):
            return column.cast(pa.float64(), safe=False).to_numpy()
        with contextlib.suppress(pa.ArrowException):
            column = pc.utf8_trim_whitespace(column)
            gaps = pc.is_in(pc.ascii_lower(column), pa.array(numerals.NO_NUMBER))
            return pc.if_else(gaps, None, column).cast(pa.float64()).to_numpy()
        codes, texts = self.spelt(j)
        return np.array([numerals.parse(t.removesuffix(unit), self.mark) for t in texts])[codes]

    def numbers(self, j: int, unit: str = "") -> np.ndarray:
        values = self.parsed(j, unit)
        if (wrong := np.isinf(values)).any():
            cell = str(self.columns[j][row := int(wrong.argmax())]).strip()[:40]
            kind = f"number of {unit}" if unit else "finite number"
            fault = f"is not a {kind}. Correct it, empty the cell, or --ignore the column"
            if numerals.marks_of(cell):
                fault = f"does not fit a file with a decimal {self.mark}. Use one mark throughout"
            place = f"{self.name}, {self.locate(row)}, column {self.names[j]}"
            raise UsageError(f"{place}: {cell!r} {fault}.")
        return values

    @cached_property
    def mark(self) -> str:
        """The decimal mark that most telling numbers have. 1,234 and 1.234 tell nothing."""
        if self.decimal:
            return self.decimal
        texts = [column for j, column in enumerate(self.columns) if self.holds_text(j)]
        for rows, most in ((100, 500), (len(self), 20_000)):
            cells = pa.chunked_array([c for t in texts for c in t[:rows].chunks], pa.string())
            marked = cells.filter(pc.match_substring_regex(cells, r"^\PL*[.,]")).unique()[:most]
            marks = {c: numerals.marks_of(numerals.split_unit(c)[0]) for c in marked.to_pylist()}
            if votes := Counter(found[0] for found in marks.values() if len(found) == 1):
                return votes.most_common(1)[0][0]
        doubts = [cell for cell in marks if marks[cell] and (self.doubts_points or "," in cell)]
        if not doubts or self.usual_decimal:
            return self.usual_decimal if doubts and self.usual_decimal else "point"
        row = pc.index(cells, doubts[0]).as_py() % len(self)
        number, _ = numerals.split_unit(doubts[0])
        readings = " or ".join(f"{numerals.parse(number, mark):g}" for mark in numerals.MARKS)
        raise UsageError(
            f"{self.name}, {self.locate(row)}: {doubts[0].strip()!r} could be {readings}. "
            "Pass --decimal=point or --decimal=comma."
        )

    def _as_array(self, texts: list[str], rows: int) -> np.ndarray:
        size = 4 * rows * max(map(len, texts), default=0)
        check_size(size, f"A column of {self.name}", "Shorten its longest value.")
        return np.array(texts, str)


def stack(columns: list[np.ndarray]) -> np.ndarray:
    x = allocate((len(columns[0]), len(columns)), np.float64, "The table")
    for start in range(0, len(x), 4096):  # A block at a time stays in the cache.
        x[start : start + 4096] = np.array([c[start : start + 4096] for c in columns]).T
    return x
