"""From joined views to a `Dataset`: find the groups, split, and fit schemas on training rows."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sae_jax.data.dataset import UNLABELLED, Classes, Dataset, Description, Samples, Split
from sae_jax.data.groups import find_groups
from sae_jax.data.id_columns import settle
from sae_jax.data.lazy import Array, LazyArray, widened
from sae_jax.data.limits import check_size
from sae_jax.data.readers.contents import TRAIN, VALIDATION, Contents
from sae_jax.data.schemas import ImageSchema, JoinedSchema, Schema, TableSchema
from sae_jax.data.schemas.adjustment import Adjustment, Confound, find, totals_of_counts, values_of
from sae_jax.data.screening import remembered
from sae_jax.data.source import Source
from sae_jax.data.spelling import name_key
from sae_jax.data.splitter import Splits, Splitter, Wanted, choose_rows, is_sorted_by_class
from sae_jax.errors import UsageError, printable

_SCHEMA_ROWS = 1001


@dataclass
class Examples:
    """Views whose rows correspond. The first has the ids, groups and splits."""

    source: Source
    views: list[Contents]
    labels: np.ndarray | None = None
    classes: Classes = ()
    in_halves: bool = False
    side_by_side: bool = False
    """Whether the views become one, in which a view that a sample lacks is NaN."""
    has_target: bool = False
    """Whether the last view is to be predicted."""
    screens: bool = False
    """Whether padding and a few huge rows are left out."""
    asks: bool = True
    """Whether a doubtful column stops the job. An estimator has no flags to answer with."""
    left_out: dict[str, int] = field(default_factory=dict)

    def _settle_columns(self) -> None:
        first, *others = self.views
        for view in self.views[: len(self.views) - self.has_target]:
            if view.candidates:
                partner = others[0] if view is first and others else first
                target = (
                    self.labels
                    if partner is view or self.screens or self.side_by_side
                    else np.asarray(partner.x)
                )
                seeks_groups = first.groups is None and self.source.group is None
                settle(view, target, groups=seeks_groups, asks=self.asks)
                first.groups = view.groups if first.groups is None else first.groups

    def _nuisances(self) -> tuple[np.ndarray, ...]:
        first, found = self.views[0], list[np.ndarray]()
        for name in self.source.confounds:
            if (column := find(first.sheet, name)) is None:
                raise UsageError(
                    f"--confounds: {name!r} names the samples, or is a view's vectors."
                )
            found.append(values_of(column))
        for view, transform in zip(self.views, self._transforms, strict=True):
            coder = view.table or TableSchema.numbered(view.x.shape[1])
            numeric = [
                j for j, column in enumerate(coder.columns) if transform and not column.levels
            ]
            totals = totals_of_counts(np.asarray(view.x)[:, numeric]) if numeric else None
            found += [] if totals is None else [totals]
        return tuple(found)

    @property
    def _transforms(self) -> list[str | None]:
        """Of each view. A target that is a column of the first has none."""
        kinds = self.source.transforms
        found = [kinds.get(name, kinds.get(None)) for name in self.source.inputs]
        is_a_view = self.source.label is None
        return found + [kinds.get(None) if is_a_view else None] * (len(self.views) - len(found))

    def _screen_rows(self) -> None:
        view, padding, huge = self.views[0], *np.zeros((2, len(self.views[0].x)), bool)
        for own in self.views:
            # A category's first level is coded as 0.
            has_levels = bool(own.table and any(column.levels for column in own.table.columns))
            padding |= own.screen.is_padding & (not has_levels)
            padding |= own.blank & (own.table is None or bool(own.table.vector))
            huge |= own.screen.is_huge
        self.left_out = {"padding": int(padding.sum()), "huge": int(np.sum(huge & ~padding))}
        kept = np.flatnonzero(~(view.blank | padding | huge))
        for own in self.views:
            own.keep(kept)
        reasons = {"padding": "are padding", "huge": "are many times as large as the others"}
        view.notes += [
            f"{count:,} rows {reasons[kind]}, so they neither train nor count in the scores."
            for kind, count in self.left_out.items()
            if count
        ]
        if not len(view.x):
            raise UsageError(f"Every row of {self.source.name} is empty or all zeros.")

    def _add_labels(self, notes: list[str]) -> None:
        """Labels that only judge what was learnt without them. They have no part in the split."""
        if (view := self.views[0]).y is None:
            return
        try:
            self.labels, self.classes = view.numbered_classes()
        except UsageError as error:
            notes.append(f"There are no probes. {error}")

    def _divide(
        self, wanted: Wanted, given: np.ndarray, notes: list[str], *, shuffles: bool
    ) -> tuple[np.ndarray, Splits, list[Splits]]:
        """Each row's group, the rows of the whole set, and those of each fold."""
        first, labels = self.views[0], self.labels

        def divide() -> list[np.ndarray]:
            views, said = self.views[: len(self.views) - self.has_target], list[str]()
            inputs = [(view.x, view.screen.hashes) for view in views]
            target = self.views[1].x if len(self.views) > 1 and labels is None else labels
            # Published sets keep their order, so nothing is made of their runs or copies.
            in_sequence = (given == TRAIN) & (first.may_have_runs and not first.kept_order)
            groups = find_groups(
                inputs, target, first.groups, in_sequence, said if shuffles else []
            )
            strata = np.broadcast_to(np.int32(0), len(groups)) if labels is None else labels
            splitter = Splitter(strata, groups, shuffles, math.prod(first.x.shape[1:]))
            whole, folds = choose_rows(splitter, given, wanted, said)
            return [np.array(said, str), groups, *whole, *(rows for fold in folds for rows in fold)]

        # Rows that stay in their files have no labels, and are slow to divide.
        files = [
            file for view in self.views if isinstance(view.x, LazyArray) for file in view.files
        ]
        named = [first.groups.codes, first.groups.names] if first.groups and files else []
        hashes = [view.screen.hashes for view in self.views]
        content = files and _fingerprint([*hashes, given, *named], [first.x.shape, self.has_target])
        said, groups, *rows = remembered(files, (content, wanted), divide)
        notes += said.tolist()
        whole, *folds = (Splits(*rows[start : start + 3]) for start in range(0, len(rows), 3))
        return groups, whole, folds

    def split(self, wanted: Wanted) -> Dataset:
        is_adjusted = bool(self.source.confounds or self.source.transforms)
        if is_adjusted and any(view.x.ndim != 2 for view in self.views):
            raise UsageError("--confounds and --transform are for tables, and not for images.")
        if self.side_by_side and any(view.x.ndim != 2 for view in self.views):
            raise UsageError(
                "--views takes tables and rows for a classifier. Give images as --data."
            )
        self._settle_columns()
        if self.screens:
            self._screen_rows()
        first, labels = self.views[0], self.labels
        notes, order = [note for view in self.views for note in view.notes], first.kept_order
        given = first.given_splits
        if labels is not None:
            notes += check_classes(labels[given == TRAIN], self.classes, published=bool(order))
            if order and is_sorted_by_class(labels[given == TRAIN]):
                order = None
                notes.append("The training examples were sorted by class, so they are shuffled.")
        groups, whole, folds = self._divide(wanted, given, notes, shuffles=not order)

        no_labels = np.broadcast_to(np.int32(UNLABELLED), len(groups))
        if self.screens and self.source.label is not None:
            self._add_labels(notes)
        known = no_labels if self.labels is None else self.labels
        samples = Samples(first.row_ids, groups, known, first.captions, first.sheet, first.places)
        present = np.stack([~view.blank for view in self.views], axis=1)
        if len(self.views) > 1 and not present.all():
            samples = samples._replace(present=present)
        identity = self._identity(groups, given)
        if is_adjusted:
            samples = samples._replace(nuisances=self._nuisances())
            identity = _fingerprint(samples.nuisances, [identity, self._transforms])
        order = order or ("fixed shuffle" if labels is None else "fixed stratified shuffle")
        size = sum(math.prod(view.x.shape) * view.x.dtype.itemsize for view in self.views)
        check_size(len(folds) * size, "The folds", "Lower --test_folds.")

        def build(rows: Splits, fold: int | None) -> Dataset:
            # A fold is other data than the whole set, so no stored result may serve both.
            key = _fingerprint([], [identity, len(folds), fold]) if folds else identity
            splits, schemas, lines = self._take(rows, samples, wanted, in_place=fold is None)
            description = Description(
                source=printable(self.source.name),
                fingerprint=key,
                order=order,
                sizes=dict(zip(Splits._fields, map(len, splits), strict=True)),
                notes=[*map(printable, dict.fromkeys(notes))],
                columns=[*map(printable, lines)],
            )
            return Dataset(splits[0], splits[1], splits[2], schemas, self.classes, description)

        built, data = [build(rows, fold) for fold, rows in enumerate(folds)], build(whole, None)
        return replace(
            data,
            folds=tuple(replace(fold, whole=data.train) for fold in built),
            validation_given=bool((given == VALIDATION).any()),
            left_out=self.left_out,
            harvested=first.harvested,
            origins=tuple(view.harvested.origin if view.harvested else {} for view in self.views),
            has_target=self.has_target,
            label=self.source.label,
            has_named_groups=first.groups is not None,
        )

    def _identity(self, groups: np.ndarray, given: np.ndarray) -> str:
        facts: list[object] = [self.classes, [(v.x.shape, v.x.dtype.name) for v in self.views]]
        for table in (view.table for view in self.views if view.table):
            if table.named or any(column.levels for column in table.columns):
                facts.append([(name_key(column.name), column.levels) for column in table.columns])
        if self.side_by_side or (self.screens and len(self.views) > 1):  # Models go by the names.
            facts.append([self.has_target, *self.source.inputs])
        arrays = [*(view.screen.hashes for view in self.views), groups, given.astype(np.int8)]
        return _fingerprint(arrays if self.labels is None else [*arrays, self.labels], facts)

    def _table(
        self, view: Contents, name: str, x: Array, order: np.ndarray, count: int
    ) -> tuple[TableSchema, Array]:
        """The schema of the first `count` rows of `x`, and the features of all."""
        coder = view.table or TableSchema.numbered(x.shape[1])
        fills = not (self.has_target and view is self.views[-1])
        if isinstance(
            x, LazyArray
        ):  # It has no gaps and no categories, so a few rows show its schema.
            return coder.fitted(widened(x[: min(count, _SCHEMA_ROWS)]), fills=fills), x
        is_absent = view.blank[order[:count]] & (len(self.views) > 1)
        if is_absent.all():
            raise UsageError(f"No training sample has the view {name}. Leave it out.")
        table = coder.fitted(x[:count][~is_absent] if is_absent.any() else x[:count], fills=fills)
        return table, table.encode(x, coder)

    def _adjusted(
        self,
        table: TableSchema,
        features: Array,
        samples: Samples,
        order: np.ndarray,
        seen: np.ndarray,
        transform: str | None,
    ) -> tuple[TableSchema, np.ndarray]:
        """Fitted on the `seen` rows of `features`, which are the samples in this `order`."""
        x, names = np.asarray(features), self.source.confounds
        sheet = {name: find(samples.sheet, name)[order] for name in names}  # type: ignore[index]
        confounds = [
            Confound.fitted(name, values[order[seen]])
            for name, values in zip(names, samples.nuisances, strict=False)
        ]
        own = {name: cells[seen] for name, cells in sheet.items()}
        adjustment = Adjustment.fitted(x[seen], own, confounds, transform, table.numeric)
        return replace(table, adjustment=adjustment), adjustment(x, sheet, warns=False)

    def _take(
        self, rows: Splits, samples: Samples, wanted: Wanted, *, in_place: bool
    ) -> tuple[list[Split], tuple[Schema, ...], list[str]]:
        order, count = np.concatenate(rows), len(rows.train)
        schemas, arrays, lines = list[Schema](), list[Array](), []
        names = [*self.source.inputs]
        names += ["y" if names != ["y"] else "target"] * (
            len(names) < len(self.views) + self.in_halves
        )
        for name, view, transform in zip(names, self.views, self._transforms, strict=False):
            x = _reordered(view.x, order) if in_place else view.x[order]
            if isinstance(x, np.ndarray) and x.ndim == 4:
                resized = view is self.views[0] and self.source.image_size is not None
                image = ImageSchema(x.shape[1:], resized=resized, framed=view.framed)
                image = image.fitted(x[:count])
                parts = [replace(image, half=h) for h in (0, 1)] if self.in_halves else [image]
                schemas, arrays = [*schemas, *parts], arrays + [part.encode(x) for part in parts]
                lines += view.columns
                continue
            table, features = self._table(view, name, x, order, count)
            if transform or self.source.confounds:
                rows_seen = np.flatnonzero(~view.blank[rows.train])
                table, features = self._adjusted(
                    table, features, samples, order, rows_seen, transform
                )
            if self.side_by_side:
                features = np.where(
                    view.blank[order, None] & (len(self.views) > 1), np.nan, features
                )
            schemas.append(table)
            arrays.append(features)
            is_plain = table.shape == x.shape[1:] and not (view.table and not view.table.vector)
            prefix = name if self.source.views else f"View {len(schemas)}"
            own = [f"Rows of {x.shape[1]:,} values"] if is_plain else table.describe()
            own += table.adjustment.describe() if table.adjustment else []
            lines += [f"{prefix}. " * (len(self.views) > 1) + line for line in own + view.columns]

        if self.side_by_side:
            joined = JoinedSchema.of(dict(zip(names, schemas, strict=True)), takes_any=True)  # type: ignore[arg-type]
            names, schemas, arrays = ["x"], [joined], [np.hstack(arrays)]
        size = count if wanted.train_size is None else wanted.train_size
        if not 0 < size <= count:
            raise UsageError(
                f"--train_size={size} must be from 1 to {count}, the number of training examples "
                "once the other splits are set aside."
            )
        every = Split(samples, order, dict(zip(names, arrays, strict=True)))
        if (
            self.classes
            and size < count
            and len(np.setdiff1d(every.labels[:size], [UNLABELLED])) < 2
        ):
            raise UsageError(f"--train_size={size} leaves fewer than two classes. Raise it.")
        edge = count + len(rows.validation)
        return [every[:size], every[count:edge], every[edge:]], (*schemas,), lines


def _fingerprint(arrays: Sequence[np.ndarray], facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _reordered(array: Array, order: np.ndarray) -> Array:
    """`array[order]`. Long rows move in place, a few columns at a time, to spare a second copy."""
    if isinstance(array, LazyArray) or array[0].nbytes <= 256:
        return array[order]
    if np.array_equal(order, np.arange(len(array))):
        return array
    columns = array.reshape(len(array), -1)
    for start in range(0, columns.shape[1], step := -(-columns.shape[1] // 16)):
        columns[: len(order), start : start + step] = columns[order, start : start + step]
    return columns.reshape(array.shape)[: len(order)]


def check_classes(trained: np.ndarray, classes: Classes, *, published: bool) -> list[str]:
    """Raises if these training labels cannot train a classifier; notes a lesser fault."""
    seen = np.bincount(trained[trained != UNLABELLED], minlength=len(classes)) > 0
    if seen.sum() < 2:
        found = f"one class, {classes[seen.argmax()]!r}" if seen.any() else "no labels"
        raise UsageError(f"The training data has {found}. Give examples of at least two classes.")
    if seen.all():
        return []
    fault = f"The class {classes[seen.argmin()]!r} is held out but has no training example"
    if not published:
        raise UsageError(f"{fault}. Check its spelling, add some, or remove the class.")
    return [f"{fault} ({np.sum(~seen)} such classes in all)."]
