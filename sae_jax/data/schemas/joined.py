"""The schema of a model that reads several views side by side."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from sae_jax.data import lazy
from sae_jax.data.arrays import is_reordered
from sae_jax.data.schemas.table import TableSchema
from sae_jax.data.source import Data, SelectedArray, named_paths, split_name
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError


def _blank_rows(raw: object) -> np.ndarray:
    """Marks the rows with no number in an array or a pandas frame. Other data has none."""
    if isinstance(raw, np.ndarray) and raw.dtype.kind == "f" and raw.ndim == 2:
        return np.isnan(raw).all(axis=1)
    if hasattr(raw, "select_dtypes") and len((numbers := raw.select_dtypes("number")).columns):
        return numbers.isna().all(axis=1).to_numpy()
    return np.zeros(1, bool)


@dataclass(frozen=True)
class JoinedSchema(TableSchema):
    views: Mapping[str, TableSchema] = field(default_factory=dict)
    takes_any: bool = False
    """Whether an example may lack some views, whose features are then NaN."""

    @classmethod
    def of(cls, views: Mapping[str, TableSchema], *, takes_any: bool = False) -> JoinedSchema:
        columns = [
            column._replace(name=f"{name}: {column.name}")
            for name, view in views.items()
            for column in view.columns
        ]
        return cls(tuple(columns), views=views, takes_any=takes_any)

    @property
    def confounds(self) -> list[str]:
        return next(iter(self.views.values())).confounds

    def in_order[T](self, given: Mapping[str, T]) -> dict[str, T]:
        """Checks the names of the `given` views, and returns them in the model's order."""
        names = [*map(str, given)] if isinstance(given, Mapping) else []
        is_enough = names and (self.takes_any or len(names) == len(self.views))
        if not (is_enough and {*names} <= self.views.keys()):
            raise UsageError(
                f"This model takes {'any of ' * self.takes_any}the views {listed([*self.views])}, "
                f"by name, and the input has {listed(names) or 'no names'}. Give "
                "NAME=FILE,NAME=FILE or, in Python, a dict."
            )
        return {name: given[name] for name in self.views if name in given}

    def places(
        self, given: Data | SelectedArray | Mapping[str, Data | SelectedArray]
    ) -> dict[str, Data | SelectedArray]:
        """Finds each view's data, in what `--views` takes or in one file that has them all."""
        found = cast(Mapping[str, Data | SelectedArray], given)
        if isinstance(given, str | os.PathLike):
            text, vectors = os.fspath(given), {view.vector for view in self.views.values()}
            found, is_named = named_paths(text), split_name(text)[0] in self.views
            if len(found) == 1 and not is_named and len(vectors - {None}) == len(self.views):
                found = dict.fromkeys(self.views, text)
        return self.in_order(found)

    def convert(self, raw: object, confounds: object = None) -> np.ndarray:
        """The features of a mapping of views, whose rows are paired in order."""
        given = self.in_order(raw)  # type: ignore[arg-type,var-annotated]
        first, *others = given.values()
        if any(is_reordered(first, other) for other in others):
            raise UsageError("The views have one index in two orders. Sort them alike.")
        sheet, parts = self.sheet_in(*given.values(), confounds), dict[str, np.ndarray]()
        for name, raw_view in given.items():
            own, is_absent = self.views[name], _blank_rows(raw_view) & self.takes_any
            if isinstance(raw_view, np.ndarray) and is_absent.any():
                raw_view = np.where(is_absent[:, None], 0, raw_view)
            features = own.adjusted(own._features(raw_view), sheet)
            parts[name] = np.where(is_absent[:, None], np.nan, features)
        if len(counts := {len(part) for part in parts.values()}) > 1:
            raise UsageError(f"The views differ in their numbers of rows: {sorted(counts)}.")
        return np.asarray(self.beside(parts))

    def beside(self, parts: Mapping[str, lazy.Array]) -> lazy.Array:
        """Joins the views' features side by side, with NaN for a view that is absent."""
        some = next(iter(parts.values()))
        absent = {
            name: np.full((len(some), *view.shape), np.nan, some.dtype)
            for name, view in self.views.items()
            if name not in parts
        }
        return lazy.beside([{**parts, **absent}[name] for name in self.views])

    def to_json(self) -> dict[str, object]:
        return {"kind": "joined", "views": [[n, view.to_json()] for n, view in self.views.items()]}

    def apart(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Splits joined features into those of each view."""
        ends = np.cumsum([view.shape[0] for view in self.views.values()])
        return dict(zip(self.views, np.split(x, ends[:-1], axis=-1), strict=True))
