"""Sparse probing: how well a few units predict a label, compared with raw columns and PCA."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sae_jax.data import UNLABELLED, Dataset, Split
from sae_jax.data.lazy import widened
from sae_jax.ops.inference import GroupScores, jackknife
from sae_jax.ops.random import host_generator
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import Accuracy, Metric
from sae_jax.resources import blas_threads, factorisation_threads
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.scores import Analysis

_PROBE_SIZES = (1, 5, 20, "all")
_MAX_CLASSES, _MAX_EXAMPLES, _MAX_ROWS, _ROWS_AT_ONCE = 100, 20_000, 2**20, 2**14
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
"""These suit rows with a mean squared length of 100."""
_RANKED_UNITS = 20
_BASELINE_NAMES = {"raw": "the raw columns", "pca": "PCA"}
type _Matrix = np.ndarray | sparse.csr_array
type _Accuracies = dict[int | str, GroupScores]


class _ProbeSplit(NamedTuple):
    """The labelled examples of one split. A harvested sequence or image has several rows."""

    rows: Split
    example_of_row: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def sample(cls, split: Split, data: Dataset, tiles: int) -> _ProbeSplit:
        split = split[np.flatnonzero(split.labels != UNLABELLED)]
        records = data.harvested.records_of(split.places) if data.harvested else split.places
        distinct = np.unique(records)
        most = min(_MAX_EXAMPLES, 1 + _MAX_ROWS * len(distinct) // max(1, len(records) * tiles))
        is_taken = np.isin(records, host_generator(0, "probes").permutation(distinct)[:most])
        order = np.flatnonzero(is_taken)[np.argsort(split.places[is_taken])]
        _, first, example = np.unique(records[order], return_index=True, return_inverse=True)
        split = split[order]
        return cls(split, example, split.labels[first], split.groups[first])

    def mean_pool(self, coder: Coder, encode: Callable[[np.ndarray], _Matrix]) -> sparse.csr_array:
        """The mean of `encode` over the rows of each example."""
        x, tiles, total = coder.tiling.inputs(self.rows), coder.tiling.tiles, 0
        weights = np.float32(1 / (tiles * np.bincount(self.example_of_row)))
        for start in range(0, len(x), step := max(1, _ROWS_AT_ONCE // tiles)):
            codes = encode(coder.tiling.rows(widened(x[start : start + step])))
            examples = self.example_of_row[start : start + step].repeat(tiles)
            entries = weights[examples], (examples, np.arange(len(examples)))
            pooling = sparse.csr_array(entries, (len(weights), len(examples)))
            total = total + pooling @ sparse.csr_array(codes)
        return total


def _class_correlations(x: _Matrix, labels: np.ndarray, classes: int) -> np.ndarray:
    """(classes, columns): the correlation of each column with membership of each class."""
    members = np.float64(labels == np.arange(classes)[:, None])
    members = (members - members.mean(axis=1)[:, None]) / (members.std(axis=1)[:, None] + 1e-30)
    variances = (x**2).mean(axis=0, dtype=float) - x.mean(axis=0, dtype=float) ** 2
    spreads = np.sqrt(np.where(variances > 1e-6 * variances.mean(), variances, np.inf))
    return (members @ x) / (len(labels) * spreads)


def _predict(xs: Sequence[_Matrix], splits: Sequence[_ProbeSplit], size: int | str) -> np.ndarray:
    """Classify the test examples by logistic regression, on `size` columns for each class."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    (train, validation, test), labels = xs, splits[0].labels
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), blas_threads(0):
        if isinstance(size, str):
            gain = np.float32(10 * (len(labels) / ((train**2).sum() + 1e-30)) ** 0.5)
            model, fits = LogisticRegression(warm_start=True, max_iter=200), []
            for penalty in _PENALTIES:
                model.set_params(alpha=penalty).fit(gain * train, labels)
                accuracy = model.score(gain * validation, splits[1].labels)
                fits.append((accuracy, model.predict(gain * test)))
            return max(fits, key=lambda fit: fit[0])[1]
        classes, scores = np.unique(labels), []
        correlations = _class_correlations(train, labels, classes[-1] + 1)
        for label in classes:
            chosen = np.argsort(-np.abs(correlations[label]), kind="stable")[:size]
            x_train, x_test = (sparse.csr_array(x[:, chosen]).toarray() for x in (train, test))
            spreads = x_train.std(axis=0) + 1e-12
            model = LogisticRegression().fit(x_train / spreads, labels == label)
            scores.append(model.decision_function(x_test / spreads))
    return classes[np.argmax(scores, axis=0)]


def _accuracies(xs: Sequence[_Matrix], splits: Sequence[_ProbeSplit]) -> _Accuracies:
    test, accuracies = splits[2], {}
    for size in _PROBE_SIZES:
        tallies = np.c_[_predict(xs, splits, size) == test.labels, np.ones(len(test.labels))]
        accuracies[size] = jackknife(Accuracy().value, tallies, test.groups, 0 * test.groups)
    return accuracies


class _ProbeTask:
    """The examples and the baselines, which all trials on one data set share."""

    def __init__(self, data: Dataset, coder: Coder) -> None:
        splits, self._coder = (data.train, data.validation, data.test), coder
        self.splits = [_ProbeSplit.sample(split, data, coder.tiling.tiles) for split in splits]

    @functools.cached_property
    def baselines(self) -> dict[str, _Accuracies]:
        scale = self._coder.weights.scaling.rows
        raw = [split.mean_pool(self._coder, scale).toarray() for split in self.splits]
        raw = [x - raw[0].mean(axis=0) for x in raw]
        with factorisation_threads(raw[0].shape[1]):
            axes = np.linalg.eigh(np.float64(raw[0].T @ raw[0]))[1].astype(raw[0].dtype)
        pca = [x @ axes for x in raw]
        return {"raw": _accuracies(raw, self.splits), "pca": _accuracies(pca, self.splits)}


_last_task: dict[tuple[object, ...], _ProbeTask] = {}


def _verdict(size: int | str, units: GroupScores, baselines: dict[str, _Accuracies]) -> str:
    name = max(baselines, key=lambda name: baselines[name][size].value)
    best, metric = baselines[name][size], Accuracy()
    gain = Metric.estimate(metric, units._replace(scores=units.scores - best.scores))
    verb = "beat" if gain.low > 0 else "lose to" if gain.high < 0 else "are within noise of"
    count = "all of them" if size == "all" else f"{size} for each class"
    return (
        f"With {count}, the units {verb} {_BASELINE_NAMES[name]} in telling the label: "
        f"{metric.show(units.value)} against {metric.show(best.value)}."
    )


def _rank_units(data: Dataset, train: np.ndarray, test: np.ndarray) -> panels.TablePanel:
    """List each class's most correlated units, given the training and test correlations."""
    ranked = np.argsort(-np.abs(train), axis=1, kind="stable")[:, :_RANKED_UNITS].T
    (ranks, classes), units = np.indices(ranked.shape).reshape(2, -1), ranked.ravel()
    columns = {"class": np.array(data.classes)[classes], "rank": 1 + ranks, "unit": units}
    columns |= {"correlation": train[classes, units], "test_correlation": test[classes, units]}
    return panels.table("The units that go most with each class", columns)


def probe(coder: Coder, data: Dataset) -> Analysis:
    key = data.description["fingerprint"], coder.tiling, coder.weights.scaling.scale.tobytes()
    if key not in _last_task:
        _last_task.clear()
        _last_task[key] = _ProbeTask(data, coder)
    train, validation, test = splits = (task := _last_task[key]).splits
    has_held_out = len(validation.labels) and len(test.labels)
    if not (has_held_out and 1 < len(np.unique(train.labels)) <= _MAX_CLASSES):
        need = f"2 to {_MAX_CLASSES} classes among the training rows, and labelled held-out rows"
        return Analysis({}, {}, [f"There are no probes: they need {need}."])

    codes = [split.mean_pool(coder, coder.sparse_codes) for split in splits]
    units = _accuracies(codes, splits)
    header = ["representation", "k", "test_accuracy", "test_accuracy_low", "test_accuracy_high"]
    rows: list[list[str | float]] = [
        [name, size, *Accuracy().estimate(scores)]
        for name, accuracies in ({"units": units} | task.baselines).items()
        for size, scores in accuracies.items()
    ]
    table = panels.TablePanel(kind="table", title="Probes", header=header, rows=rows)
    both = (_class_correlations(codes[i], splits[i].labels, len(data.classes)) for i in (0, 2))
    return Analysis(
        {f"test_probe_{size}": scores.value for size, scores in units.items()},
        {"probes": table, "label_units": _rank_units(data, *both)},
        [_verdict(size, scores, task.baselines) for size, scores in units.items()],
    )
