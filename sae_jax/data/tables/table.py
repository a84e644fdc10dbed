"""Named columns of cells, each of which can be read as numbers or as text."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.data import lazy, spelling
from sae_jax.data.arrays import stack_columns
from sae_jax.data.groups import Groups
from sae_jax.data.limits import check_size
from sae_jax.data.spelling import listed, name_key, tidy
from sae_jax.data.tables import vectors
from sae_jax.errors import UsageError


@dataclass
class Table:
    """Arrow columns with an optional header. Methods refer to a column by its index, `j`."""

    name: str
    header: list[str] | None
    columns: list[pa.ChunkedArray]
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"
    decimal: str | None = None
    points_may_group_digits: bool = False
    """Whether 1.234 could mean 1234. In a comma-separated file it never does."""
    default_decimal: str | None = None
    is_array: bool = False
    is_literal: bool = False
    """Whether cells such as NA are words, as in a vocabulary, rather than gaps."""
    index: Sequence[int] = ()
    """The columns that were a data frame's index."""
    annotations: Sequence[int] = ()
    """The columns that the file marks as metadata, such as AnnData's `obs`."""
    lists: dict[int, vectors.VectorColumn] = field(default_factory=dict)
    """The columns that hold lists of numbers. In `columns`, their cells are empty."""
    notes: list[str] = field(default_factory=list)
    bounded: set[int] = field(default_factory=set, init=False)
    """The columns in which `parsed` has met a value such as <1.2."""

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: np.ndarray) -> Table:
        """These rows, where -1 gives an empty one."""
        chosen = pa.array(rows, mask=rows < 0)
        columns = [column.take(chosen) for column in self.columns]
        return replace(self, columns=columns, locate=lambda row: self.locate(rows[row]))

    def single_column(self, j: int, decimal: str | None = None) -> Table:
        return replace(self.with_columns([j]), decimal=decimal, index=(), notes=self.notes)

    def sheet(self, chosen: Iterable[int]) -> dict[str, Table]:
        """These columns by name, each as a table."""
        return {self.names[j]: self.single_column(j, self.decimal) for j in chosen}

    def filled_from(self, other: Table) -> Table:
        """Fills the gaps in a table of one column from another such table."""
        cells = (table.columns[0].cast(pa.string()) for table in (self, other))
        return replace(self, columns=[pc.coalesce(*cells)])

    def with_columns(self, chosen: Sequence[int]) -> Table:
        names = [self.header[j] if self.header and j < 1 else self.names[j] for j in chosen]
        return replace(
            self,
            header=names,
            columns=[self.columns[j] for j in chosen],
            index=[k for k, j in enumerate(chosen) if j in self.index],
            annotations=(),
            lists={k: self.lists[j] for k, j in enumerate(chosen) if j in self.lists},
        )

    def transposed(self) -> Table:
        """The header becomes the first column, and the first column of text the header."""
        words = [j for j in range(len(self.columns)) if self.is_words(j)]
        is_numbered = self.header is not None and not self.header[0].strip()
        naming = next(iter([*self.index, *[0] * is_numbered, *words]), None)
        kept = [j for j in range(len(self.columns)) if j != naming and j not in words]
        if dropped := [self.names[j] for j in words if j != naming]:
            self.notes.append(f"These columns of text are no samples: {listed(dropped)}.")
        if not kept:
            raise UsageError(f"{self.name} has no columns of numbers to transpose.")
        kind = pa.string() if any(map(self.holds_text, kept)) else pa.float64()
        cells = pa.concat_arrays([self.columns[j].cast(kind).combine_chunks() for j in kept])
        cells = cells.take(np.arange(len(cells)).reshape(len(kept), -1).T.ravel())
        columns = [cells[start : start + len(kept)] for start in range(0, len(cells), len(kept))]
        header = [""] * len(self) if naming is None else self.texts(naming).tolist()
        if has_ids := self.header is not None:
            header, columns = ["", *header], [pa.array([self.names[j] for j in kept]), *columns]
        return replace(
            self,
            header=None if naming is None else header,
            columns=[pa.chunked_array([column]) for column in columns],
            locate=lambda row: f"sample {self.names[kept[row]]}",
            index=range(has_ids),
            annotations=(),
        )

    @cached_property
    def vector_columns(self) -> dict[int, vectors.VectorColumn]:
        texts = [j for j in range(len(self.columns)) if len(self) and self.holds_text(j)]
        found = {j: vectors.of_text(self.columns[j], self.place_of(j)) for j in texts}
        return {j: column for j, column in found.items() if column} | self.lists

    def vector_column(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> int | None:
        """Finds the column of vectors that is `wanted` or, if none is named, the one of floats."""
        found, named = self.vector_columns, self.find_all(wanted)
        chosen = named & found.keys() if named else {j for j in found if found[j].has_floats}
        if len(chosen := chosen - self.find_all(unwanted)) > 1 or (chosen and len(named) > 1):
            names = listed([self.names[j] for j in sorted(chosen)])
            is_absent = any(wanted) and not named
            fix = f"but none in {listed(wanted)}" if is_absent else "name one with --columns, alone"
            raise UsageError(f"{self.name} has vectors in {names}; {fix}.")
        return min(chosen, default=None)

    def place_of(self, j: int) -> str:
        return f"The column {self.names[j]!r} of {self.name}"

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns label values and each row's index among them. A gap is "" or NaN."""
        first, rows = self.columns[0], np.arange(len(self))
        if len(self.columns) > 1:
            return stack_columns([self.numbers(j) for j in range(len(self.columns))]), rows
        if not self.holds_text(0) and not self.is_categorical(0):
            return self.numbers(0) if first.null_count else first.to_numpy(), rows
        codes, texts = self.distinct_texts(0)
        if texts.count("") > bool(first.null_count):
            self.notes.append(f"Cells such as NA in column {self.names[0]!r} are read as no value.")
        are_whole = all(re.fullmatch(r"(-?(0|[1-9]\d{0,14})([.,]0{1,2})?)?", t) for t in texts)
        are_many = len(texts) > min(20, len(self) // 5) and not any(map(spelling.is_word, texts))
        if are_whole or (are_many and (self.numbers(0) % 1 > 0).any()):
            return np.array(
                [spelling.parse_number(text, self.decimal_mark) for text in texts]
            ), codes
        return self._as_array(texts, len(texts)), codes

    @cached_property
    def names(self) -> list[str]:
        """The header. A column with no name, or a repeated number, goes by its position."""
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

    def is_categorical(self, j: int) -> bool:
        return pa.types.is_dictionary(self.columns[j].type)

    def sample(self, j: int) -> list[str]:
        """The column's first values, as text."""
        return [str(cell).strip() for cell in self.columns[j].drop_null()[:200].to_pylist()]

    def is_words(self, j: int) -> bool:
        """Whether most of the column's first cells are not numbers."""
        return 2 * sum(map(spelling.is_word, cells := self.sample(j)[:20])) > len(cells)

    def count_distinct(self, j: int) -> int:
        return len(self.columns[j].drop_null().unique())

    def distinct_texts(self, j: int) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index among the column's distinct texts, and those. A gap is ""."""
        coded = self.columns[j].cast(pa.string()).fill_null("").dictionary_encode().combine_chunks()
        texts = pc.utf8_trim_whitespace(coded.dictionary)
        gaps = pc.is_in(
            pc.ascii_lower(texts), pa.array([""] if self.is_literal else spelling.MISSING)
        )
        return coded.indices.to_numpy(), pc.if_else(gaps, "", texts).to_pylist()

    def texts(self, j: int) -> np.ndarray:
        codes, texts = self.distinct_texts(j)
        return self._as_array(texts, len(codes))[codes]

    def lazy_texts(self, j: int) -> lazy.LazyArray:
        alone = self.single_column(j)
        return lazy.of_strings(len(self), lambda rows: alone[rows].texts(0))

    def groups(self, j: int) -> Groups:
        codes, texts = self.distinct_texts(j)
        return Groups.of(self._as_array(texts, len(texts)))[codes]

    def codes(self, j: int) -> tuple[np.ndarray, bool]:
        """Returns the column's numbers, or else codes for its texts, and whether it is text."""
        with contextlib.suppress(pa.ArrowException):
            return self.columns[j].cast(pa.float64(), safe=False).to_numpy(), False
        coded = self.columns[j].cast(pa.string()).dictionary_encode().combine_chunks()
        return coded.indices.cast(pa.float64()).to_numpy(zero_copy_only=False), True

    def parsed(self, j: int, unit: str = "") -> np.ndarray:
        """The column's numbers, with NaN for a gap and an infinity for any other cell."""
        column = self.columns[j]
        if self.holds_text(j) and self.decimal_mark == "comma":
            column = pc.replace_substring(pc.replace_substring(column, ".", "_"), ",", ".")
        with contextlib.suppress(pa.ArrowException):
            return column.cast(pa.float64(), safe=False).to_numpy()
        with contextlib.suppress(pa.ArrowException):
            column = pc.utf8_trim_whitespace(column)
            gaps = pc.is_in(pc.ascii_lower(column), pa.array(spelling.MISSING_NUMBER))
            return pc.if_else(gaps, None, column).cast(pa.float64()).to_numpy()
        codes, texts = self.distinct_texts(j)
        bare = [text.lstrip(spelling.BOUNDS).removesuffix(unit) for text in texts]
        if any(text[0] in spelling.BOUNDS for text in texts if text):
            self.bounded.add(j)
        return np.array([spelling.parse_number(text, self.decimal_mark) for text in bare])[codes]

    def numbers(self, j: int, unit: str = "") -> np.ndarray:
        """Like `parsed`, but a cell that is neither a number nor a gap is an error."""
        values = self.parsed(j, unit)
        if (wrong := np.isinf(values)).any():
            cell = str(self.columns[j][row := int(wrong.argmax())]).strip()[:40]
            kind = f"number of {unit}" if unit else "finite number"
            fault = f"is not a {kind}. Correct it, empty the cell, or --ignore the column"
            if spelling.decimal_marks(cell):
                mark = self.decimal_mark
                fault = f"does not fit a file with a decimal {mark}. Use one mark throughout"
            place = f"{self.name}, {self.locate(row)}, column {self.names[j]}"
            raise UsageError(f"{place}: {cell!r} {fault}.")
        return values

    @cached_property
    def decimal_mark(self) -> str:
        """The mark that most unambiguous numbers have. 1,234 and 1.234 are ambiguous."""
        if self.decimal:
            return self.decimal
        texts = [column for j, column in enumerate(self.columns) if self.holds_text(j)]
        for rows, most in ((100, 500), (len(self), 20_000)):
            cells = pa.chunked_array([c for t in texts for c in t[:rows].chunks], pa.string())
            marked = cells.filter(pc.match_substring_regex(cells, r"^\PL*[.,]")).unique()[:most]
            marks = {
                c: spelling.decimal_marks(spelling.split_unit(c)[0]) for c in marked.to_pylist()
            }
            if votes := Counter(found[0] for found in marks.values() if len(found) == 1):
                return votes.most_common(1)[0][0]
        doubts = [
            cell for cell in marks if marks[cell] and (self.points_may_group_digits or "," in cell)
        ]
        if not doubts or self.default_decimal:
            return self.default_decimal if doubts and self.default_decimal else "point"
        row = pc.index(cells, doubts[0]).as_py() % len(self)
        number, _ = spelling.split_unit(doubts[0])
        readings = " or ".join(
            f"{spelling.parse_number(number, mark):g}" for mark in spelling.DECIMAL_MARKS
        )
        raise UsageError(
            f"{self.name}, {self.locate(row)}: {doubts[0].strip()!r} could be {readings}. "
            "Pass --decimal=point or --decimal=comma."
        )

    def _as_array(self, texts: list[str], rows: int) -> np.ndarray:
        size = 4 * rows * max(map(len, texts), default=0)
        check_size(size, f"A column of {self.name}", "Shorten its longest value.")
        return np.array(texts, str)
