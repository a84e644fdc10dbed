"""From checked views to a `Dataset`: fingerprint, split, and fit the schemas on training rows."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sae_jax.data.dataset import UNLABELLED, Classes, Dataset, Description, Split
from sae_jax.data.forms.contents import TRAIN, VALIDATION, Contents
from sae_jax.data.labels import check_classes
from sae_jax.data.limits import check_size
from sae_jax.data.schemas import ImageSchema, Schema, TableSchema
from sae_jax.data.source import Source, name_of
from sae_jax.data.spelling import name_key, printable
from sae_jax.data.splits import Carver, Rows, Wanted, choose_rows, is_sorted_by_class
from sae_jax.data.splits.units import find_units
from sae_jax.errors import UsageError


@dataclass
class Examples:
    """One or two views whose rows correspond. The first has the ids, groups and splits."""

    source: Source
    views: list[Contents]
    numbers: np.ndarray | None = None
    classes: Classes = ()
    in_halves: bool = False

    def split(self, wanted: Wanted) -> Dataset:
        first, numbers = self.views[0], self.numbers
        notes, order = [note for view in self.views for note in view.notes], first.kept_order
        given = first.given_splits
        if numbers is not None:
            notes += check_classes(numbers[given == TRAIN], self.classes, published=bool(order))
            if order and is_sorted_by_class(numbers[given == TRAIN]):
                order = None
                notes.append("The training examples were sorted by class, so they are shuffled.")
        target = self.views[1].x if len(self.views) > 1 else numbers
        # Published sets keep their order, so nothing is made of their runs or copies.
        in_sequence = (given == TRAIN) & (first.may_have_runs and not first.kept_order)
        units = find_units(first.x, target, first.groups, in_sequence, [] if order else notes)
        strata = np.zeros(len(units), np.int32) if numbers is None else numbers
        whole, folds = choose_rows(Carver(strata, units, not order), given, wanted, notes)

        arrays = [first.x] if target is None else [first.x, target]
        facts: list[object] = [self.classes, np.bincount(given, minlength=3).tolist()]
        for table in (view.table for view in self.views if view.table):
            if table.named or any(column.levels for column in table.columns):
                facts.append([(name_key(column.name), column.levels) for column in table.columns])
        identity = _fingerprint(arrays if first.groups is None else [*arrays, units], facts)
        order = order or ("fixed shuffle" if numbers is None else "fixed stratified shuffle")
        check_size(len(folds) * sum(a.nbytes for a in arrays), "The folds", "Lower --test_folds.")

        def build(rows: Rows, fold: int | None) -> Dataset:
            # A fold is other data than the whole set, so no stored result may serve both.
            key = _fingerprint([], [identity, len(folds), fold]) if folds else identity
            splits, schemas, lines = self._take(rows, units, wanted, in_place=fold is None)
            description = Description(
                source=name_of(self.source.data),
                fingerprint=key,
                order=order,
                sizes=dict(zip(Rows._fields, map(len, splits), strict=True)),
                notes=[*map(printable, dict.fromkeys(notes))],
                columns=[*map(printable, lines)],
            )
            return Dataset(splits[0], splits[1], splits[2], schemas, self.classes, description)

        built = tuple(build(rows, fold) for fold, rows in enumerate(folds))
        is_given = bool((given == VALIDATION).any())
        return replace(build(whole, None), folds=built, validation_given=is_given)

    def _take(
        self, rows: Rows, units: np.ndarray, wanted: Wanted, *, in_place: bool
    ) -> tuple[list[Split], tuple[Schema, ...], list[str]]:
        order, count = np.concatenate(rows), len(rows.train)
        schemas, arrays, lines = list[Schema](), list[np.ndarray](), []
        for i, view in enumerate(self.views):
            x = _reordered(view.x, order) if in_place else view.x[order]
            if x.ndim == 4:
                resized = i == 0 and self.source.image_size is not None
                image = ImageSchema(x.shape[1:], resized=resized, framed=view.framed)
                image = image.fitted(x[:count])
                parts = [replace(image, half=h) for h in (0, 1)] if self.in_halves else [image]
                schemas, arrays = [*schemas, *parts], arrays + [part.encode(x) for part in parts]
                lines += view.columns
                continue
            coder = view.table or TableSchema.numbered(x.shape[1])
            table = coder.fitted(x[:count], fills=i == 0)
            schemas, arrays = [*schemas, table], [*arrays, table.encode(x, coder)]
            if view.table or table.shape != x.shape[1:]:
                prefix = f"View {i + 1}. " * (len(self.views) > 1)
                lines += [prefix + line for line in table.describe() + view.columns]
        if len(arrays) == 1:
            no_labels = np.full(len(units), UNLABELLED, np.int32)
            arrays.append((no_labels if self.numbers is None else self.numbers)[order])
        arrays += [self.views[0].row_ids[order], units[order]]

        size = count if wanted.train_size is None else wanted.train_size
        if not 0 < size <= count:
            raise UsageError(
                f"--train_size={size} must be from 1 to {count}, the number of training examples "
                "once the other splits are set aside."
            )
        if self.classes and size < count and len(np.setdiff1d(arrays[1][:size], [UNLABELLED])) < 2:
            raise UsageError(f"--train_size={size} leaves fewer than two classes. Raise it.")
        edge = count + len(rows.validation)
        spans = slice(size), slice(count, edge), slice(edge, None)
        return [Split(*(array[span] for array in arrays)) for span in spans], (*schemas,), lines


def _fingerprint(arrays: Sequence[np.ndarray], facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _reordered(array: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`array[order]`. Long rows move in place, a few columns at a time, to spare a second copy."""
    if np.array_equal(order, np.arange(len(array))):
        return array
    if array[0].nbytes <= 256:
        return array.take(order, axis=0)
    columns = array.reshape(len(array), -1)
    for start in range(0, columns.shape[1], step := -(-columns.shape[1] // 16)):
        columns[: len(order), start : start + step] = columns[order, start : start + step]
    return columns.reshape(array.shape)[: len(order)]
