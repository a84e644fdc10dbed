"""Several views of the same rows, for a model that reads them side by side."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from sae_jax.data.examples import is_reordered
from sae_jax.data.schemas.table import TableSchema
from sae_jax.data.source import Data, Picked, named_paths
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError


@dataclass(frozen=True)
class JoinedSchema(TableSchema):
    views: Mapping[str, TableSchema] = field(default_factory=dict)

    @classmethod
    def of(cls, views: Mapping[str, TableSchema]) -> JoinedSchema:
        columns = [
            column._replace(name=f"{name}: {column.name}")
            for name, view in views.items()
            for column in view.columns
        ]
        return cls(tuple(columns), views=views)

    def in_order[T](self, given: Mapping[str, T]) -> dict[str, T]:
        if not isinstance(given, Mapping) or given.keys() != self.views.keys():
            found = listed([*map(str, given)]) if isinstance(given, Mapping) else "no names"
            raise UsageError(
                f"This model takes the views {listed([*self.views])}, by name, and the input has "
                f"{found}. Give NAME=FILE,NAME=FILE or, in Python, a dict."
            )
        return {name: given[name] for name in self.views}

    def places(
        self, given: Data | Picked | Mapping[str, Data | Picked]
    ) -> dict[str, Data | Picked]:
        """Where each view is, from what `--views` takes, or from one place that has them all."""
        found: Mapping[str, object] = given  # type: ignore[assignment]
        if isinstance(given, str | os.PathLike):
            found, vectors = named_paths(os.fspath(given)), {v.vector for v in self.views.values()}
            if len(found) == 1 and len(vectors - {None}) == len(self.views):
                found = dict.fromkeys(self.views, os.fspath(given))
        return self.in_order(found)  # type: ignore[return-value]

    def convert(self, raw: object) -> np.ndarray:
        """The features of a mapping of views, whose rows are paired in order."""
        given = self.in_order(raw)  # type: ignore[arg-type,var-annotated]
        first, *others = given.values()
        if any(is_reordered(first, other) for other in others):
            raise UsageError("The views have one index in two orders. Sort them alike.")
        parts = [self.views[name].convert(x) for name, x in given.items()]
        if len(counts := {len(part) for part in parts}) > 1:
            raise UsageError(f"The views differ in their numbers of rows: {sorted(counts)}.")
        return np.hstack(parts)

    def apart(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of each view."""
        ends = np.cumsum([view.shape[0] for view in self.views.values()])
        return dict(zip(self.views, np.split(x, ends[:-1], axis=-1), strict=True))
