"""The p-value of each component. docs/correlate.md gives the reasons for these steps."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.data import Dataset, Split
from sae_jax.data.schemas.adjustment import find, values_of
from sae_jax.models import canonical
from sae_jax.models.linear import spectrum
from sae_jax.ops.correlation import mean_correlations
from sae_jax.ops.inference import FOLD_INFLATION
from sae_jax.ops.permutations import (
    Shuffles,
    drifts,
    group_means,
    held_out_p_values,
    refitted_p_value,
)
from sae_jax.resources import blas_threads
from sae_jax.studies.correlate.plan import Correlator, Trained
from sae_jax.studies.correlate.settings import LINEAR, CorrelateSettings
from sae_jax.studies.correlate.stages import scaled_views
from sae_jax.studies.study import HeldOutResults

LEVEL = 0.05
_TESTED_RIDGES, _TESTED_KEEPS = (0.05, 5.0), (10,)
"""A penalty that was chosen for the true order would favour it, so a test refits at these."""
_MOST_REFITTED_ROWS, _MOST_REFITS, _REFIT_VALUES = 1500, 1000, 5e8
_SPARSE_COST, _TEST_ROUNDS = 20, 10
_MOST_CHECKED_ROWS = 20_000


class Tests(NamedTuple):
    p_values: np.ndarray
    """NaN where there is no valid one."""
    findings: list[str]
    drifts: bool
    """Whether groups of rows depend on each other."""


class _Rows(NamedTuple):
    """What a test permutes. `arrays` have these rows along their first axis."""

    arrays: Sequence[np.ndarray]
    numbers: np.ndarray
    folds: np.ndarray

    def changes(self) -> _Rows:
        """From a row to the next, in pairs that share no row. A random walk's are independent."""
        order = np.lexsort((self.numbers, self.folds))
        is_next = (np.diff(self.numbers[order]) == 1) & (np.diff(self.folds[order]) == 0)
        starts = np.flatnonzero(is_next & (self.numbers[order[:-1]] % 2 == 0))
        before, after = order[starts], order[starts + 1]
        arrays = [x[after] - x[before] for x in self.arrays]
        return _Rows(arrays, self.numbers[before], self.folds[before])

    def shuffles(self, data: Dataset, most_rows: float = np.inf) -> Shuffles:
        samples = data.train.samples
        patterns = () if samples.present is None else samples.present.T
        nuisances = [own[self.numbers] for own in (*samples.nuisances, *patterns)]
        return Shuffles(samples.groups[self.numbers], nuisances, most_rows)


def _less_labels(scores: np.ndarray, data: Dataset, numbers: np.ndarray) -> np.ndarray:
    """A file that is sorted by its label is no series."""
    column = find(data.train.samples.sheet, data.label or "")
    if column is None or (labels := values_of(column)[numbers]).dtype.kind == "f":
        return scores
    which = np.unique_inverse(labels).inverse_indices
    return scores - group_means(scores, which)[which]


def _drifts(rows: _Rows, data: Dataset, *, by_group: bool = True, in_changes: bool = False) -> bool:
    rows = rows._replace(arrays=[_less_labels(rows.arrays[0], data, rows.numbers)])
    rows = rows.changes() if in_changes else rows
    numbers, order = np.sort(rows.numbers), np.argsort(rows.numbers)
    groups = data.train.samples.groups[numbers] if by_group else numbers
    return len(order) > 2 and drifts(rows.arrays[0][order], groups)


def _strengths(
    views: list[np.ndarray],
    variances: list[np.ndarray],
    penalties: Sequence[float],
    orders: list[np.ndarray],
    *,
    sparse: bool,
) -> np.ndarray:
    """(penalties, orders): the objective of the first component."""
    each = np.tile(penalties, len(orders[0]))
    ridges = [np.inf] * len(each) if sparse else each.tolist()
    gains = [np.float32(canonical.gains_at(own, ridges)) for own in variances]
    keep = [each.astype(int) if sparse else None] * len(views)
    variants = canonical.Variants(
        gains, keep, [None, *(own.repeat(len(penalties), 0) for own in orders)]
    )
    return canonical.alternate(views, variants, 1, _TEST_ROUNDS)[1].reshape(-1, len(penalties)).T


def _refitted(s: CorrelateSettings, rows: _Rows, shuffles: Shuffles) -> np.ndarray:
    """For each component: whether the views are still related without the earlier ones.

    `rows` has the model's scores, and then the scaled views.
    """
    scores, *views = (x[shuffles.rows] - x[shuffles.rows].mean(axis=0) for x in rows.arrays)
    given = {"cca": s.ridge, "pls": np.inf, "sparse": s.keep}[str(s.method)]
    is_sparse, found = s.method == "sparse", np.zeros(scores.shape[2])
    penalties = [given] if given is not None else _TESTED_KEEPS if is_sparse else _TESTED_RIDGES
    for done in range(len(found)):
        rests, variances = [], []
        for view, x in enumerate(views):
            axes = np.linalg.qr(scores[:, view, :done])[0]
            rest = x - axes @ (axes.T @ x)
            own = None if is_sparse else spectrum(rest)
            rests.append(np.float32(own.along(rest) if own else rest))
            variances.append(own.variances if own else np.ones(1))

        values = sum(x.size for x in rests) * (_SPARSE_COST if is_sparse else 1)
        most = int(min(_MOST_REFITS, _REFIT_VALUES / max(1, values)))
        strengths = functools.partial(_strengths, rests, variances, penalties, sparse=is_sparse)
        found[done:] = max(found[done], refitted_p_value(strengths, shuffles, len(views), most))
        if found[done] > LEVEL:
            break
    return found


def _all_rows(model: Correlator, splits: Sequence[Split], *, with_views: bool) -> _Rows:
    numbers = np.concatenate([split.numbers for split in splits])
    arrays = [np.concatenate([model.scores(split) for split in splits])]
    arrays += scaled_views(splits[0], model.weights.scalings).arrays if with_views else []
    return _Rows(arrays, numbers, 0 * numbers)


def p_values_of(
    s: CorrelateSettings, model: Correlator, data: Dataset, held_out: HeldOutResults[Trained]
) -> Tests:
    """`s` and `model` are those of all rows, and `held_out` has been aligned with them."""
    sizes, refits = (
        [len(part.data.test) for part in held_out.parts],
        bool(data.folds) and s.method in LINEAR,
    )
    numbers = held_out.joined(lambda _, fold: fold.test.numbers)
    tested = _Rows([held_out.outputs], numbers, np.arange(len(sizes)).repeat(sizes))
    every, said = tested, list[str]()
    if refits or len(data.train) <= _MOST_CHECKED_ROWS:
        every = _all_rows(model, (data.train, data.validation, data.test), with_views=refits)
    untested = np.full(held_out.outputs.shape[2], np.nan)
    if is_long := _drifts(every, data):
        said.append(
            "The rows drift, or are sorted, beyond the runs that were held out. Unrelated series "
            "can then correlate strongly, so the correlations alone show no relation, and have no "
            "interval."
        )
    # Runs were cut from a series, and those that touch are never quite independent.
    if is_long or (not data.has_named_groups and _drifts(every, data, by_group=False)):
        if _drifts(every, data, in_changes=True):
            return Tests(
                untested, [*said, "There are no p-values: the rows' changes drift too."], is_long
            )
        said.append("The rows are a series, so the p-values test the changes from row to row.")
        every, tested = every.changes(), tested.changes()
    rows, most = (every, _MOST_REFITTED_ROWS) if refits else (tested, np.inf)
    if not (len(rows.numbers) and (shuffles := rows.shuffles(data, most)).are_enough):
        fault = "too few independent rows or groups can change places"
        return Tests(untested, [*said, f"There are no p-values: {fault}."], is_long)
    (scores,) = tested.arrays
    if not refits:
        inflation = FOLD_INFLATION if data.folds else 1
        return Tests(held_out_p_values(scores, shuffles, inflation), said, is_long)
    with blas_threads(0):
        p_values = _refitted(s, every, shuffles)
    # A later component may hold what an imperfect first one left, so held-out rows must agree.
    agreed, is_replicated = np.ones_like(p_values), True
    if len(scores) > 2:
        agreed = np.maximum(p_values, held_out_p_values(scores, tested.shuffles(data)))
        is_replicated = mean_correlations(scores, np.ones(scores.shape[:2], bool))[0] > 0
    return Tests(np.r_[(p_values if is_replicated else agreed)[0], agreed[1:]], said, is_long)
