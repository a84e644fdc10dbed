"""The sample sheet: a table about the samples, joined to them by id."""

import os

import numpy as np

from sae_jax.buckets.copies import local_input
from sae_jax.data import readers
from sae_jax.data.joining import forms_of_ids, partners
from sae_jax.data.limits import reporting_damage
from sae_jax.data.readers import roles
from sae_jax.data.readers.contents import Contents, ReadRequest
from sae_jax.data.source import name_of
from sae_jax.data.spelling import listed
from sae_jax.data.tables import frames, keys
from sae_jax.errors import UsageError


class Sheet:
    def __init__(self, request: ReadRequest) -> None:
        self._request, source = request, request.source
        raw: object = source.sheet
        if isinstance(raw, str | os.PathLike):
            with reporting_damage(name_of(raw)):
                raw = readers.open_file(local_input(raw), request).get("x")
        self._table = table = frames.to_table([raw], "The sheet")
        table.decimal = source.decimal or table.decimal
        taken = table.find_all([*source.ignore, *source.confounds, *filter(None, [source.label])])
        tried = [j for j in range(len(table.columns)) if j not in taken and len(table)]
        tried = [j for j in tried if not j or keys.is_key(table, j) or table.is_words(j)]
        named = table.find(source.id)
        tried = (
            sorted(tried, key=lambda j: keys.is_row_name(table, j)) if named is None else [named]
        )
        self._ids = {j: table.texts(j) for j in tried}
        is_used = bool(taken) or table.find(source.group) is not None
        self._is_in_order = is_used and not any(keys.is_unique(table, j) for j in tried)

    @property
    def ids(self) -> set[str]:
        """The values of every column that could name the samples, in one letter case."""
        unique = (ids for j, ids in self._ids.items() if keys.is_unique(self._table, j))
        return {name.casefold() for ids in unique for name in ids.tolist()} - {""}

    def _rows_of(self, contents: Contents) -> tuple[np.ndarray, int | None]:
        """The sheet's row for each example, or -1, and the column that they were found by."""
        table, forms = self._table, forms_of_ids(contents)
        for own, (j, ids) in ((own, item) for own in forms for item in self._ids.items()):
            are_row_names = contents.id_kind == "row name" or keys.is_row_name(table, j)
            if (rows := partners(own, ids, are_row_names=are_row_names)) is not None:
                return rows, j
        if self._is_in_order and len(table) == len(contents.x):
            contents.notes.append("The sheet has no ids, so its rows are taken in order.")
            return np.arange(len(table)), None
        ids = next(iter(self._ids.values()), np.array([]))
        names, counts = np.unique(ids[ids != ""], return_counts=True)
        if forms and (counts > 1).any() and np.isin(names, forms[0]).any():
            raise UsageError(
                f"{table.name} has {str(names[counts.argmax()])!r} twice. Keep one row."
            )
        mine = f"has {listed(forms[0][:3].tolist())}" if forms else "has no ids"
        raise UsageError(
            f"{table.name} cannot be joined to the data: it has ids such as "
            f"{listed(ids[:3].tolist()) or 'none'}, and the data {mine}. Name the column of ids "
            "with --id, pass --transpose if the samples are in columns, or --ignore the sheet's "
            "ids to take its rows in order."
        )

    def describe(self, contents: Contents) -> None:
        """Gives `contents` the sheet's labels and groups."""
        rows, joined_by = self._rows_of(contents)
        if absent := np.count_nonzero((rows < 0) & ~contents.blank):
            contents.notes.append(f"{absent:,} examples are not in the sheet.")
        others = [j for j in range(len(self._table.columns)) if j != joined_by]
        contents.header = [*contents.header, *self._table.names]
        if not others:
            return
        table, own = self._table.with_columns(others)[rows], Contents(contents.x)
        roles.describe_rows(own, table, self._request)
        contents.y = contents.y if own.y is None else own.y
        if own.groups is not None and (
            contents.groups is None
            or self._request.source.group is not None
            or len(own.groups.names) < len(contents.groups.names)
        ):
            contents.groups = own.groups
        contents.sheet = {**contents.sheet, **table.sheet(range(len(table.columns)))}
        contents.captions = contents.captions if own.captions is None else own.captions
        contents.candidates += own.candidates
        contents.columns += [f"Sheet. {line}" for line in own.columns if not line.startswith("Id")]
        contents.notes += own.notes
