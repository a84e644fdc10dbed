"""Turns joined views into a `Dataset`: finds groups, splits, and fits schemas on training rows."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sae_jax.data.dataset import UNLABELLED, Classes, DataDescription, Dataset, Samples, Split
from sae_jax.data.groups import find_groups
from sae_jax.data.id_columns import drop_id_columns
from sae_jax.data.lazy import Array, LazyArray, widened
from sae_jax.data.limits import check_size
from sae_jax.data.readers.raw_view import TRAIN, VALIDATION, RawView
from sae_jax.data.schemas import ImageSchema, JoinedSchema, Schema, TableSchema
from sae_jax.data.schemas.adjustment import (
    Adjustment,
    Confound,
    column_values,
    find_column,
    log_totals,
)
from sae_jax.data.schemas.table import SAMPLE_ROWS
from sae_jax.data.screening import cached
from sae_jax.data.source import Source
from sae_jax.data.spelling import name_key
from sae_jax.data.splitter import SplitConfig, SplitRows, Splitter, is_sorted_by_class, split_rows
from sae_jax.errors import UsageError, printable


@dataclass
class JoinedViews:
    """Views whose rows correspond. The first view holds the ids, groups and given splits."""

    source: Source
    views: list[RawView]
    labels: np.ndarray | None = None
    classes: Classes = ()
    in_halves: bool = False
    """Whether each image is cut into a left view and a right view."""
    side_by_side: bool = False
    """Whether the views are concatenated into one, with NaN where a sample lacks a view."""
    has_target: bool = False
    """Whether the last view is to be predicted."""
    drops_outliers: bool = False
    """Whether padding and a few huge rows are left out, as dictionary learning needs."""
    strict: bool = True
    """Whether a doubtful column is an error. An estimator has no flags to settle it, and warns."""

    def to_dataset(self, config: SplitConfig) -> Dataset:
        are_rows = all(view.x.ndim == 2 for view in self.views)
        is_adjusted = bool(self.source.confounds or self.source.transforms)
        if is_adjusted and not are_rows:
            raise UsageError("--confounds and --transform are for tables, and not for images.")
        if self.side_by_side and not are_rows:
            raise UsageError(
                "--views takes tables and rows for a classifier. Give images as --data."
            )
        self._drop_id_columns()
        left_out = self._drop_outliers() if self.drops_outliers else {}
        first, labels = self.views[0], self.labels
        notes = [note for view in self.views for note in view.notes]
        given, order = first.given_splits, first.kept_order
        if labels is not None:
            notes += _check_classes(labels[given == TRAIN], self.classes, published=bool(order))
            if order and is_sorted_by_class(labels[given == TRAIN]):
                order = None
                notes.append("The training examples were sorted by class, so they are shuffled.")
        groups, (whole, *folds) = self._split_rows(config, notes, shuffles=not order)
        order = order or ("fixed shuffle" if labels is None else "fixed stratified shuffle")

        # These labels are for probes alone, so they are read only after the split.
        if self.drops_outliers and self.source.label is not None and first.y is not None:
            try:
                self.labels, self.classes = first.encode_labels()
            except UsageError as error:
                notes.append(f"There are no probes. {error}")
        samples, fingerprint = self._samples(groups), self._fingerprint(groups)
        if is_adjusted:
            samples = samples._replace(nuisances=self._nuisances())
            fingerprint = _digest(samples.nuisances, [fingerprint, self._transforms])
        size = sum(math.prod(view.x.shape) * view.x.dtype.itemsize for view in self.views)
        check_size(len(folds) * size, "The folds", "Lower --test_folds.")

        def build(rows: SplitRows, fold: int | None) -> Dataset:
            every, schemas, lines = self._encode(rows, samples, in_place=fold is None)
            splits = self._cut(every, rows, config.train_size)
            description = DataDescription(
                source=printable(self.source.name),
                # Each fold has its own fingerprint, so that no stored result serves two of them.
                fingerprint=_digest([], [fingerprint, len(folds), fold]) if folds else fingerprint,
                order=order,
                sizes=dict(zip(SplitRows._fields, map(len, splits), strict=True)),
                notes=[*map(printable, dict.fromkeys(notes))],
                columns=[*map(printable, lines)],
            )
            return Dataset(*splits, schemas, self.classes, description)

        # The whole set comes last, because it reorders the views in place.
        built, data = [build(rows, fold) for fold, rows in enumerate(folds)], build(whole, None)
        return replace(
            data,
            folds=tuple(replace(fold, whole=data.train) for fold in built),
            validation_given=bool((given == VALIDATION).any()),
            left_out=left_out,
            harvested=first.harvested,
            origins=tuple(view.harvested.origin if view.harvested else {} for view in self.views),
            has_target=self.has_target,
            label=self.source.label,
            has_named_groups=first.groups is not None,
        )

    @property
    def _inputs(self) -> list[RawView]:
        return self.views[:-1] if self.has_target else self.views

    @property
    def _transforms(self) -> list[str | None]:
        """The transform of each view. A target that `--label` names has none."""
        kinds = self.source.transforms
        found = [kinds.get(name, kinds.get(None)) for name in self.source.inputs]
        of_target = kinds.get(None) if self.source.label is None else None
        return found + [of_target] * (len(self.views) - len(found))

    def _drop_id_columns(self) -> None:
        first, *others = self.views
        for view in filter(lambda view: view.candidates, self._inputs):
            target = self.labels
            if others and not (self.drops_outliers or self.side_by_side):
                target = np.asarray((others[0] if view is first else first).x)
            seeks_groups = first.groups is None and self.source.group is None
            drop_id_columns(view, target, groups=seeks_groups, strict=self.strict)
            first.groups = first.groups or view.groups

    def _drop_outliers(self) -> dict[str, int]:
        """Leaves out blank rows, padding and huge rows, and counts the last two."""
        first = self.views[0]
        padding, huge = np.zeros((2, len(first.x)), bool)
        for view in self.views:
            # A category's first level is coded as 0, so a row of zeros may then be a real one.
            if not (view.schema and view.schema.has_categories):
                padding |= view.stats.is_padding
            if view.schema is None or view.schema.vector:
                padding |= view.is_blank
            huge |= view.stats.is_outlier
        counts = {"padding": int(padding.sum()), "huge": int(np.sum(huge & ~padding))}
        kept = np.flatnonzero(~(first.is_blank | padding | huge))
        if not len(kept):
            raise UsageError(f"Every row of {self.source.name} is empty or all zeros.")
        for view in self.views:
            view.keep_rows(kept)
        reasons = {"padding": "are padding", "huge": "are many times as large as the others"}
        first.notes += [
            f"{count:,} rows {reasons[kind]}, so they neither train nor count in the scores."
            for kind, count in counts.items()
            if count
        ]
        return counts

    def _split_rows(
        self, config: SplitConfig, notes: list[str], *, shuffles: bool
    ) -> tuple[np.ndarray, list[SplitRows]]:
        """Returns each row's group, and the splits of the whole set and then of each fold."""
        first, labels, given = self.views[0], self.labels, self.views[0].given_splits

        def compute() -> list[np.ndarray]:
            inputs, said = [(view.x, view.stats.hashes) for view in self._inputs], list[str]()
            target = self.views[1].x if len(self.views) > 1 and labels is None else labels
            # Published sets keep their order, so their runs and copies are ignored.
            ordered = (given == TRAIN) & (first.may_have_runs and not first.kept_order)
            groups = find_groups(inputs, target, first.groups, ordered, said if shuffles else [])
            strata = np.broadcast_to(np.int32(0), len(groups)) if labels is None else labels
            splitter = Splitter(strata, groups, shuffles, math.prod(first.x.shape[1:]))
            whole, folds = split_rows(splitter, given, config, said)
            return [np.array(said, str), groups, *itertools.chain(whole, *folds)]

        # Splitting rows that stay in their files is slow, so it is cached. They have no labels.
        files = [path for v in self.views if isinstance(v.x, LazyArray) for path in v.files]
        named = [first.groups.codes, first.groups.names] if first.groups else []
        arrays = [*(view.stats.hashes for view in self.views), given, *named]
        content = files and _digest(arrays, [first.x.shape, self.has_target])
        said, groups, *rows = cached(files, (content, config), compute)
        notes += said.tolist()
        return groups, [SplitRows(*three) for three in itertools.batched(rows, 3, strict=True)]

    def _samples(self, groups: np.ndarray) -> Samples:
        first, labels = self.views[0], self.labels
        labels = np.broadcast_to(np.int32(UNLABELLED), len(groups)) if labels is None else labels
        samples = Samples(first.row_ids, groups, labels, first.captions, first.sheet, first.places)
        present = np.stack([~view.is_blank for view in self.views], axis=1)
        lacks_views = len(self.views) > 1 and not present.all()
        return samples._replace(present=present) if lacks_views else samples

    def _fingerprint(self, groups: np.ndarray) -> str:
        facts: list[object] = [self.classes, [(v.x.shape, v.x.dtype.name) for v in self.views]]
        for schema in (view.schema for view in self.views):
            if schema and (schema.named or schema.has_categories):
                facts.append([(name_key(column.name), column.levels) for column in schema.columns])
        # These models refer to their views by name.
        if self.side_by_side or (self.drops_outliers and len(self.views) > 1):
            facts.append([self.has_target, *self.source.inputs])
        given = self.views[0].given_splits.astype(np.int8)
        arrays = [*(view.stats.hashes for view in self.views), groups, given]
        return _digest(arrays if self.labels is None else [*arrays, self.labels], facts)

    def _nuisances(self) -> tuple[np.ndarray, ...]:
        """The values of each confound, and then the log totals of each view of counts."""
        found = list[np.ndarray]()
        for name in self.source.confounds:
            if (column := find_column(self.views[0].sheet, name)) is None:
                raise UsageError(
                    f"--confounds: {name!r} names the samples, or is a view's vectors."
                )
            found.append(column_values(column))
        for view in itertools.compress(self.views, self._transforms):
            numeric = [j for j, column in enumerate(view.coding.columns) if not column.levels]
            if (totals := log_totals(np.asarray(view.x)[:, numeric])) is not None:
                found.append(totals)
        return tuple(found)

    def _encode(
        self, rows: SplitRows, samples: Samples, *, in_place: bool
    ) -> tuple[Split, tuple[Schema, ...], list[str]]:
        """Fits each view's schema on the training rows, and encodes all rows with it.

        Returns the three splits end to end, the schemas, and lines that describe the columns.
        """
        order, names = np.concatenate(rows), [*self.source.inputs]
        if len(names) < len(self.views) + self.in_halves:
            names.append("target" if names == ["y"] else "y")
        schemas, arrays, lines = list[Schema](), list[Array](), list[str]()
        for name, view, transform in zip(names, self.views, self._transforms, strict=False):
            x = _reorder_in_place(view.x, order) if in_place else view.x[order]
            if isinstance(x, np.ndarray) and x.ndim == 4:
                resized = view is self.views[0] and self.source.image_size is not None
                image = ImageSchema(x.shape[1:], resized=resized, framed=view.framed)
                image = image.fitted(x[: len(rows.train)])
                parts = [replace(image, half=h) for h in (0, 1)] if self.in_halves else [image]
                schemas += parts
                arrays += [part.encode(x) for part in parts]
                lines += view.column_notes
                continue
            schema, features = self._encode_table(view, name, x, rows.train)
            if transform or self.source.confounds:
                seen = np.flatnonzero(~view.is_blank[rows.train])
                schema, features = self._adjust(schema, features, samples, order, seen, transform)
            if self.side_by_side and len(self.views) > 1:
                features = np.where(view.is_blank[order, None], np.nan, features)
            schemas.append(schema)
            arrays.append(features)
            title = name if self.source.views else f"View {len(schemas)}"
            prefix = f"{title}. " if len(self.views) > 1 else ""
            lines += [prefix + line for line in _describe_columns(view, schema)]
        if self.side_by_side:
            joined = JoinedSchema.of(dict(zip(names, schemas, strict=True)), takes_any=True)  # type: ignore[arg-type]
            names, schemas, arrays = ["x"], [joined], [np.hstack(arrays)]
        return Split(samples, order, dict(zip(names, arrays, strict=True))), (*schemas,), lines

    def _encode_table(
        self, view: RawView, name: str, x: Array, train: np.ndarray
    ) -> tuple[TableSchema, Array]:
        """Returns a view's fitted schema and its features. `x` starts with the `train` rows."""
        coding, fills = view.coding, not (self.has_target and view is self.views[-1])
        if isinstance(x, LazyArray):  # It has no gaps or categories, so a few rows are enough.
            return coding.fitted(widened(x[: min(len(train), SAMPLE_ROWS)]), fills=fills), x
        seen, is_absent = x[: len(train)], view.is_blank[train] & (len(self.views) > 1)
        if is_absent.all():
            raise UsageError(f"No training sample has the view {name}. Leave it out.")
        schema = coding.fitted(seen[~is_absent] if is_absent.any() else seen, fills=fills)
        return schema, schema.encode(x, coding)

    def _adjust(
        self,
        schema: TableSchema,
        features: Array,
        samples: Samples,
        order: np.ndarray,
        seen: np.ndarray,
        transform: str | None,
    ) -> tuple[TableSchema, np.ndarray]:
        """Transforms `features` and removes the confounds' effect, as fitted on the `seen` rows.

        The rows of `features` are the `samples` in this `order`.
        """
        x, names = np.asarray(features), self.source.confounds
        sheet = {name: find_column(samples.sheet, name)[order] for name in names}  # type: ignore[index]
        confounds = [
            Confound.fitted(name, values[order[seen]])
            for name, values in zip(names, samples.nuisances, strict=False)
        ]
        seen_sheet = {name: cells[seen] for name, cells in sheet.items()}
        adjustment = Adjustment.fitted(x[seen], seen_sheet, confounds, transform, schema.numeric)
        return replace(schema, adjustment=adjustment), adjustment(x, sheet, warns=False)

    def _cut(self, every: Split, rows: SplitRows, size: int | None) -> tuple[Split, Split, Split]:
        """Cuts `every` into the three splits, and keeps the first `size` training rows."""
        count, test_start = len(rows.train), len(rows.train) + len(rows.validation)
        size = count if size is None else size
        if not 0 < size <= count:
            raise UsageError(
                f"--train_size={size} must be from 1 to {count}, the number of training examples "
                "once the other splits are set aside."
            )
        train = every[:size]
        if self.classes and size < count and len(np.setdiff1d(train.labels, [UNLABELLED])) < 2:
            raise UsageError(f"--train_size={size} leaves fewer than two classes. Raise it.")
        return train, every[count:test_start], every[test_start:]


def _describe_columns(view: RawView, schema: TableSchema) -> list[str]:
    is_plain = schema.shape == view.x.shape[1:] and (view.schema is None or view.schema.vector)
    lines = [f"Rows of {view.x.shape[1]:,} values"] if is_plain else schema.describe()
    return lines + (schema.adjustment.describe() if schema.adjustment else []) + view.column_notes


def _check_classes(trained: np.ndarray, classes: Classes, *, published: bool) -> list[str]:
    """Raises unless each class has a training label. A published set only gets a note."""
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


def _digest(arrays: Sequence[np.ndarray], facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _reorder_in_place(array: Array, order: np.ndarray) -> Array:
    """Returns `array[order]`. Long rows move a few columns at a time, to spare a second copy."""
    if isinstance(array, LazyArray) or array[0].nbytes <= 256:
        return array[order]
    if np.array_equal(order, np.arange(len(array))):
        return array
    columns = array.reshape(len(array), -1)
    step = math.ceil(columns.shape[1] / 16)
    for start in range(0, columns.shape[1], step):
        columns[: len(order), start : start + step] = columns[order, start : start + step]
    return columns.reshape(array.shape)[: len(order)]
