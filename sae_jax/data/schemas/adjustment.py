"""Optional steps before a study sees a table: a log transform, and regressing out confounds."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sae_jax.data.spelling import listed, loose_key, name_key
from sae_jax.errors import UsageError, flag

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table

type Sheet = Mapping[str, Table]
"""Columns about the rows, by name. Each is a table of one column."""
_MAX_NUMBERED_LEVELS = 12
_MIN_COUNT_COLUMNS = 10
"""The total of fewer columns is a measurement in itself, and not a sequencing depth."""


def _level_names(column: Table) -> np.ndarray:
    """Returns the cells as text, spelt alike for 1 and 1.0, and for A and a."""
    numbers, (codes, texts) = column.parsed(0), column.distinct_texts(0)
    keys = np.array([*map(loose_key, texts)], object)[codes]
    is_number = np.isfinite(numbers)
    keys[is_number] = [f"{number:.15g}" for number in numbers[is_number]]
    return keys.astype(str)


def column_values(column: Table) -> np.ndarray:
    """Returns floats for a quantity, and text for a category such as batches 1 to 4."""
    numbers = column.parsed(0)
    distinct = np.unique(numbers[~np.isnan(numbers)])
    are_few = len(distinct) <= min(_MAX_NUMBERED_LEVELS, len(numbers) // 4)
    is_category = np.isinf(distinct).any() or (are_few and not (distinct % 1).any())
    return _level_names(column) if is_category else numbers


def find_column(sheet: Sheet, name: str) -> Table | None:
    """Returns the column with this name in any letter case, or None."""
    return next((sheet[key] for key in sheet if name_key(key) == name_key(name)), None)


class Confound(NamedTuple):
    name: str
    levels: Sequence[str] = ()
    """The values of a category, with "" for a gap. A quantity has none."""
    mean: float = 0.0
    """The mean of a quantity, which replaces its gaps."""

    @classmethod
    def fitted(cls, name: str, values: np.ndarray) -> Confound:
        if values.dtype.kind == "f":
            known = values[~np.isnan(values)]
            return cls(name, mean=float(known.mean()) if len(known) else 0.0)
        return cls(name, np.unique(values).tolist())

    def design(self, column: Table, *, warns: bool) -> np.ndarray:
        """Returns this confound's columns of the design matrix."""
        if not self.levels:
            return np.nan_to_num(column.numbers(0) - self.mean)[:, None]
        keys = _level_names(column)
        if warns and (unseen := np.setdiff1d(keys, self.levels).tolist()):
            fault = f"The confound {self.name!r} has values that training lacked: {listed(unseen)}."
            warnings.warn(f"{fault} Their effect stays in the rows.", stacklevel=2)
        return keys[:, None] == np.array(self.levels)


def _are_whole(x: np.ndarray) -> bool:
    """Whether the values are whole. Halves pass, since the median that fills a gap may be one."""
    return not (2 * x % 1 > 0).any()


def log_totals(x: np.ndarray) -> np.ndarray | None:
    """Returns the logarithm of each row's total, or None if the values are not counts."""
    are_counts = x.shape[1] >= _MIN_COUNT_COLUMNS and _are_whole(x)
    return np.log1p(np.nansum(x.clip(0), axis=1, dtype=float)) if are_counts else None


@dataclasses.dataclass(frozen=True, eq=False)
class Adjustment:
    """The features become `transformed - (design - centre) @ effects`.

    The design has the confounds and, for counts, each row's log total and the square of that. A
    transform alone would leave the depth in the data, since shallow rows have more zeros.
    """

    transform: str | None
    numeric: Sequence[int]
    """The features that are transformed."""
    floor: float | None
    """Smaller values are raised to this before the logarithm. None, for counts, adds 1 instead."""
    depths: Sequence[float] = ()
    """The least and the largest log total of counts in training."""
    confounds: Sequence[Confound] = ()
    centre: Sequence[float] = ()
    effects: Sequence[Sequence[float]] = ()

    @classmethod
    def fitted(
        cls,
        x: np.ndarray,
        sheet: Sheet,
        confounds: Sequence[Confound],
        transform: str | None,
        numeric: Sequence[int],
    ) -> Adjustment:
        values, floor, depths = x[:, numeric], None, list[float]()
        if transform and not _are_whole(values):
            floor = float(values.min(where=values > 0, initial=np.inf)) / 2
        elif transform and (totals := log_totals(values)) is not None:
            depths = [float(totals.min()), float(totals.max())]
        bare = cls(transform, numeric if transform else (), floor, depths, confounds)
        design, y = bare._design(x, sheet, warns=False), bare._transformed(x)
        centre, spread = design.mean(axis=0), design.std(axis=0) + 1e-300
        effects, _, rank, _ = np.linalg.lstsq((design - centre) / spread, y - y.mean(axis=0), 1e-9)
        if 2 * rank > len(x):
            raise UsageError(
                f"{flag('confounds')} would take {rank:,} degrees of freedom from {len(x):,} "
                "training rows. Check that no quantity has a word in it, and that none is an id."
            )
        effects = effects * (spread > 1e-200)[:, None] / spread[:, None]
        return dataclasses.replace(bare, centre=centre.tolist(), effects=effects.tolist())

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Adjustment:
        return cls(**{**content, "confounds": [Confound(*own) for own in content["confounds"]]})

    def _transformed(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(float)
        if (values := x[:, self.numeric]).min(initial=0) < 0:
            raise UsageError(
                f"{flag('transform')}={self.transform} is for counts and amounts, but a view has "
                f"the value {values.min():g}. To transform one view, give NAME={self.transform}."
            )
        logs = np.log1p(values) if self.floor is None else np.log(np.maximum(values, self.floor))
        if self.transform == "clr":
            logs = logs - logs.mean(axis=1, keepdims=True)
        x[:, self.numeric] = logs
        return x

    def _confound_design(self, rows: int, sheet: Sheet, *, warns: bool) -> np.ndarray:
        parts = [np.empty((rows, 0))]
        for confound in self.confounds:
            if (column := find_column(sheet, confound.name)) is None or len(column) != rows:
                raise UsageError(
                    f"This model removes the effect of {confound.name!r}, so it needs that column "
                    "for every row. Give a --sheet or, in Python, confounds=FRAME."
                )
            parts.append(confound.design(column, warns=warns))
        return np.hstack(parts)

    def _design(self, x: np.ndarray, sheet: Sheet, *, warns: bool) -> np.ndarray:
        design = self._confound_design(len(x), sheet, warns=warns)
        if not self.depths:
            return design
        totals = np.log1p(x[:, self.numeric].clip(0).sum(axis=1, dtype=float))
        depth = totals.clip(*self.depths) - np.mean(self.depths)
        return np.c_[design, depth, depth**2]

    def _effect(self, design: np.ndarray) -> np.ndarray | float:
        count = design.shape[1]
        return (design - self.centre[:count]) @ np.array(self.effects[:count]) if count else 0.0

    def __call__(self, x: np.ndarray, sheet: Sheet, *, warns: bool = True) -> np.ndarray:
        effect = self._effect(self._design(x, sheet, warns=warns))
        return (self._transformed(x) - effect).astype(x.dtype)

    def with_confounds(self, adjusted: np.ndarray, sheet: Sheet) -> np.ndarray:
        """Puts the confounds' effect back into predictions of adjusted rows."""
        return adjusted + self._effect(self._confound_design(len(adjusted), sheet, warns=False))

    def describe(self) -> list[str]:
        removed = [confound.name for confound in self.confounds]
        removed += ["the total of the counts"] * bool(self.depths)
        lines = [f"Transform: {self.transform}"] * bool(self.transform)
        return lines + [f"Effects removed: {listed(removed)}"] * bool(removed)
