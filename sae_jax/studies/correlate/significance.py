"""Permutation tests of each component. docs/correlate.md gives the reasons for these steps."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.data import Dataset
from sae_jax.data.schemas.adjustment import column_values, find_column
from sae_jax.models import canonical
from sae_jax.models.dcca import mean_correlations
from sae_jax.models.linear import fit_pca
from sae_jax.ops import permutations
from sae_jax.ops.inference import FOLD_INFLATION
from sae_jax.ops.permutations import GroupPermutations, held_out_p_values, refitted_p_value
from sae_jax.resources import blas_threads
from sae_jax.studies.correlate import plan
from sae_jax.studies.correlate.settings import LINEAR, CorrelateSettings
from sae_jax.studies.study import HeldOutResults

_LEVEL = 0.05
_TESTED_RIDGES, _TESTED_KEEPS = (0.05, 5.0), (10,)
"""Refits use these penalties, since one that was tuned on the true pairing would favour it."""
_MAX_REFITTED_ROWS, _MAX_REFITS, _REFIT_VALUES = 1500, 1000, 5e8
_SPARSE_COST, _REFIT_ROUNDS = 20, 10
_MAX_DRIFT_ROWS = 20_000


class ComponentTests(NamedTuple):
    p_values: np.ndarray
    """All NaN if no valid test exists."""
    findings: list[str]
    groups_drift: bool
    """Whether groups of rows depend on each other, so that no interval is valid."""

    @property
    def significant(self) -> int | None:
        return None if np.isnan(self.p_values).all() else int(np.sum(self.p_values < _LEVEL))


class _ScoredRows(NamedTuple):
    """The rows that a test permutes."""

    scores: np.ndarray
    numbers: np.ndarray
    folds: np.ndarray
    views: Sequence[np.ndarray] = ()
    """The scaled views, if the test refits the model."""

    def differences(self) -> _ScoredRows:
        """Subtract neighbours, in disjoint pairs. A random walk's differences are independent."""
        order = np.lexsort((self.numbers, self.folds))
        is_next = (np.diff(self.numbers[order]) == 1) & (np.diff(self.folds[order]) == 0)
        starts = np.flatnonzero(is_next & (self.numbers[order[:-1]] % 2 == 0))
        before, after = order[starts], order[starts + 1]
        scores, *views = (x[after] - x[before] for x in (self.scores, *self.views))
        return _ScoredRows(scores, self.numbers[before], self.folds[before], views)

    def less_class_means(self, data: Dataset) -> _ScoredRows:
        """Centre each class, so that a file that is sorted by its label is not taken for drift."""
        column = find_column(data.train.samples.sheet, data.label or "")
        if column is None or (labels := column_values(column)[self.numbers]).dtype.kind == "f":
            return self
        classes = np.unique_inverse(labels).inverse_indices
        means = permutations.group_means(self.scores, classes)
        return self._replace(scores=self.scores - means[classes])

    def drift(self, groups: np.ndarray | None) -> bool:
        """Whether neighbouring `groups` are alike or, with none given, neighbouring rows."""
        numbers, scores = np.sort(self.numbers), self.scores[np.argsort(self.numbers)]
        units = numbers if groups is None else groups[numbers]
        return len(numbers) > 2 and permutations.drifts(scores, units)

    def shuffles(self, data: Dataset, most_rows: float = np.inf) -> GroupPermutations:
        samples = data.train.samples
        patterns = () if samples.present is None else samples.present.T
        nuisances = [column[self.numbers] for column in (*samples.nuisances, *patterns)]
        return GroupPermutations(samples.groups[self.numbers], nuisances, most_rows)


def _first_objectives(
    views: list[np.ndarray],
    variances: list[np.ndarray],
    penalties: Sequence[float],
    orders: list[np.ndarray],
    *,
    sparse: bool,
) -> np.ndarray:
    """Fit one component at each penalty and permutation, and return its objective in that shape."""
    each = np.tile(penalties, len(orders[0]))
    ridges = [np.inf] * len(each) if sparse else each.tolist()
    gains = [np.float32(canonical.gains_at(variance, ridges)) for variance in variances]
    keep = [each.astype(int) if sparse else None] * len(views)
    permuted = [None, *(order.repeat(len(penalties), 0) for order in orders)]
    variants = canonical.ProblemBatch(gains, keep, permuted)
    return canonical.alternate(views, variants, 1, _REFIT_ROUNDS)[1].reshape(-1, len(penalties)).T


def _refitted_p_values(
    s: CorrelateSettings, rows: _ScoredRows, shuffles: GroupPermutations
) -> np.ndarray:
    """Test, for each component, whether the views are still related without the earlier ones."""
    used = (x[shuffles.rows] for x in (rows.scores, *rows.views))
    scores, *views = (x - x.mean(axis=0) for x in used)
    given, sparse = plan.linear_penalty(s), s.method == "sparse"
    penalties = [given] if given is not None else _TESTED_KEEPS if sparse else _TESTED_RIDGES
    p_values = np.zeros(scores.shape[2])
    for k in range(len(p_values)):
        residuals, variances = [], []
        for view, x in enumerate(views):
            earlier = np.linalg.qr(scores[:, view, :k])[0]
            residual = x - earlier @ (earlier.T @ x)
            axes = None if sparse else fit_pca(residual)
            residuals.append(np.float32(axes.along(residual) if axes else residual))
            variances.append(axes.variances if axes else np.ones(1))

        values = sum(x.size for x in residuals) * (_SPARSE_COST if sparse else 1)
        refits = int(min(_MAX_REFITS, _REFIT_VALUES / max(1, values)))
        fit = functools.partial(_first_objectives, residuals, variances, penalties, sparse=sparse)
        p_values[k:] = max(p_values[k], refitted_p_value(fit, shuffles, len(views), refits))
        if p_values[k] > _LEVEL:
            break
    return p_values


def _confirmed(p_values: np.ndarray, test: _ScoredRows, data: Dataset) -> np.ndarray:
    """Require held-out rows to agree with the refits.

    A later component may hold what an imperfect first one left, so it must pass the held-out test
    too. The first need only correlate positively.
    """
    if len(test.scores) <= 2:
        return np.r_[p_values[0], np.ones_like(p_values[1:])]
    confirmed = np.maximum(p_values, held_out_p_values(test.scores, test.shuffles(data)))
    if mean_correlations(test.scores, np.ones(test.scores.shape[:2], bool))[0] > 0:
        confirmed[0] = p_values[0]
    return confirmed


def component_tests(
    s: CorrelateSettings,
    model: plan.CorrelatePredictor,
    data: Dataset,
    held_out: HeldOutResults[plan.CorrelateResult],
) -> ComponentTests:
    """Test the components of `model`, the final one, with which `held_out` has been aligned."""
    refits = bool(data.folds) and s.method in LINEAR
    sizes = [len(part.data.test) for part in held_out.parts]
    numbers = held_out.joined(lambda _, fold: fold.test.numbers)
    every = test = _ScoredRows(held_out.outputs, numbers, np.arange(len(sizes)).repeat(sizes))
    if refits or len(data.train) <= _MAX_DRIFT_ROWS:
        splits = data.train, data.validation, data.test
        numbers = np.concatenate([split.numbers for split in splits])
        views = plan.scaled_views(data.train, model.weights.scalings).arrays if refits else []
        every = _ScoredRows(np.vstack([*map(model.scores, splits)]), numbers, 0 * numbers, views)

    centred, groups, findings = every.less_class_means(data), data.train.samples.groups, list[str]()
    if groups_drift := centred.drift(groups):
        findings.append(
            "The rows drift, or are sorted, beyond the runs that were held out. Unrelated series "
            "can then correlate strongly, so the correlations alone show no relation, and have no "
            "interval."
        )

    def untested(reason: str) -> ComponentTests:
        blank = np.full(test.scores.shape[2], np.nan)
        return ComponentTests(blank, [*findings, f"There are no p-values: {reason}."], groups_drift)

    # Unnamed groups are runs cut from a series, and runs that touch are never quite independent.
    if groups_drift or (not data.has_named_groups and centred.drift(None)):
        if centred.differences().drift(groups):
            return untested("the rows' changes drift too")
        findings.append("The rows are a series, so the p-values test the changes from row to row.")
        every, test = every.differences(), test.differences()
    rows, most = (every, _MAX_REFITTED_ROWS) if refits else (test, np.inf)
    if not (len(rows.numbers) and (shuffles := rows.shuffles(data, most)).are_enough):
        return untested("too few independent rows or groups can change places")
    if refits:
        with blas_threads(0):
            p_values = _refitted_p_values(s, every, shuffles)
        p_values = _confirmed(p_values, test, data)
    else:
        p_values = held_out_p_values(test.scores, shuffles, FOLD_INFLATION if data.folds else 1)
    return ComponentTests(p_values, findings, groups_drift)
