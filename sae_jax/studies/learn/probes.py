"""What the units are worth: how well a few of them tell a label, beside raw columns and PCA."""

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
from sae_jax.reporting.panels import Panel
from sae_jax.resources import blas_threads, factoring
from sae_jax.studies.learn.coder import Coder

COUNTS = (1, 5, 20, "all")
MOST_CLASSES = 100
_MOST_EXAMPLES, _MOST_ROWS, _ROWS_AT_ONCE = 20_000, 2**20, 2**14
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
"""For rows with a mean squared length of 100."""
_RANKED_UNITS = 20
_NAMES = {"raw": "the raw columns", "pca": "PCA"}
type Matrix = np.ndarray | sparse.csr_array


class _Examples(NamedTuple):
    """Labelled examples of one split. A sequence or an image is the mean of its rows."""

    rows: Split
    owners: np.ndarray
    """Each row's example."""
    labels: np.ndarray
    groups: np.ndarray

    def means(self, coder: Coder, code: Callable[[np.ndarray], Matrix]) -> sparse.csr_array:
        x, tiles, total = coder.tiling.inputs(self.rows), coder.tiling.tiles, 0
        shares = np.float32(1 / (tiles * np.bincount(self.owners)))
        for start in range(0, len(x), step := max(1, _ROWS_AT_ONCE // tiles)):
            codes = code(coder.tiling.rows(widened(x[start : start + step])))
            owners = self.owners[start : start + step].repeat(tiles)
            places = owners, np.arange(len(owners))
            mixing = sparse.csr_array((shares[owners], places), (len(shares), len(owners)))
            total = total + mixing @ sparse.csr_array(codes)
        return total


def _examples(split: Split, data: Dataset, tiles: int) -> _Examples:
    split = split[np.flatnonzero(split.labels != UNLABELLED)]
    records = data.harvested.records_of(split.places) if data.harvested else split.places
    every = np.unique(records)
    most = min(_MOST_EXAMPLES, 1 + _MOST_ROWS * len(every) // max(1, len(records) * tiles))
    is_taken = np.isin(records, host_generator(0, "probes").permutation(every)[:most])
    order = np.flatnonzero(is_taken)[np.argsort(split.places[is_taken])]
    _, first, owners = np.unique(records[order], return_index=True, return_inverse=True)
    split = split[order]
    return _Examples(split, owners, split.labels[first], split.groups[first])


def _contrasts(x: Matrix, labels: np.ndarray, classes: int) -> np.ndarray:
    """(classes, columns): each column's correlation with being of a class."""
    members = np.float64(labels == np.arange(classes)[:, None])
    members = (members - members.mean(axis=1)[:, None]) / (members.std(axis=1)[:, None] + 1e-30)
    variances = (x**2).mean(axis=0, dtype=float) - x.mean(axis=0, dtype=float) ** 2
    spreads = np.sqrt(np.where(variances > 1e-6 * variances.mean(), variances, np.inf))
    return (members @ x) / (len(labels) * spreads)


def _guesses(xs: Sequence[Matrix], splits: Sequence[_Examples], count: int | str) -> np.ndarray:
    """The test examples' classes, by logistic regression on `count` columns for each class."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    (train, validation, test), labels = xs, splits[0].labels
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if isinstance(count, str):
            gain = np.float32(10 * (len(labels) / ((train**2).sum() + 1e-30)) ** 0.5)
            model, best = LogisticRegression(warm_start=True, max_iter=200), (-1.0, labels)
            for penalty in _PENALTIES:
                model.set_params(alpha=penalty).fit(gain * train, labels)
                score = model.score(gain * validation, splits[1].labels)
                best = max(best, (score, model.predict(gain * test)), key=lambda pair: pair[0])
            return best[1]
        classes, scores = np.unique(labels), []
        for label, own in zip(
            classes, _contrasts(train, labels, classes[-1] + 1)[classes], strict=True
        ):
            chosen = np.argsort(-np.abs(own), kind="stable")[:count]
            seen, new = (sparse.csr_array(x[:, chosen]).toarray() for x in (train, test))
            spreads = seen.std(axis=0) + 1e-12
            model = LogisticRegression().fit(seen / spreads, labels == label)
            scores.append(model.decision_function(new / spreads))
    return classes[np.argmax(scores, axis=0)]


def _accuracies(xs: Sequence[Matrix], splits: Sequence[_Examples]) -> dict[int | str, GroupScores]:
    test, found = splits[2], {}
    with blas_threads(0):
        for count in COUNTS:
            tallies = np.c_[_guesses(xs, splits, count) == test.labels, np.ones(len(test.labels))]
            found[count] = jackknife(Accuracy().value, tallies, test.groups, 0 * test.groups)
    return found


class _Task:
    """What all trials on one data set share."""

    def __init__(self, data: Dataset, coder: Coder) -> None:
        every = data.train, data.validation, data.test
        self.splits = [_examples(split, data, coder.tiling.tiles) for split in every]
        self._coder = coder

    @functools.cached_property
    def plain(self) -> dict[str, dict[int | str, GroupScores]]:
        scale = self._coder.weights.scaling.rows
        raw = [split.means(self._coder, scale).toarray() for split in self.splits]
        raw = [x - raw[0].mean(axis=0) for x in raw]
        with factoring(raw[0].shape[1]):
            axes = np.linalg.eigh(np.float64(raw[0].T @ raw[0]))[1].astype(raw[0].dtype)
        found = {"raw": raw, "pca": [x @ axes for x in raw]}
        return {name: _accuracies(xs, self.splits) for name, xs in found.items()}


_latest: dict[tuple[object, ...], _Task] = {}


def _verdict(
    own: dict[int | str, GroupScores], plain: dict[str, dict[int | str, GroupScores]]
) -> list[str]:
    show, found = Accuracy().show, []
    for count, units in own.items():
        name = max(plain, key=lambda name: plain[name][count].value)
        rival = plain[name][count]
        gain = Metric.estimate(Accuracy(), units._replace(scores=units.scores - rival.scores))
        word = "beat" if gain.low > 0 else "lose to" if gain.high < 0 else "are within noise of"
        size = "all of them" if count == "all" else f"{count} for each class"
        found.append(
            f"With {size}, the units {word} {_NAMES[name]} in telling the label: "
            f"{show(units.value)} against {show(rival.value)}."
        )
    return found


def probe(coder: Coder, data: Dataset) -> tuple[dict[str, float], dict[str, Panel], list[str]]:
    """Cells of results.csv, tables and findings."""
    if not data.classes:
        return {}, {}, []
    if (
        key := (
            data.description["fingerprint"],
            coder.tiling,
            coder.weights.scaling.scale.tobytes(),
        )
    ) not in _latest:
        _latest.clear()
        _latest[key] = _Task(data, coder)
    train, *others = splits = (task := _latest[key]).splits
    if not (
        1 < len(np.unique(train.labels)) <= MOST_CLASSES and all(len(s.labels) for s in others)
    ):
        fault = f"2 to {MOST_CLASSES} classes among the training rows, and labelled held-out rows"
        return {}, {}, [f"There are no probes: they need {fault}."]
    codes = [split.means(coder, coder.sparse_codes) for split in splits]
    found = {"units": _accuracies(codes, splits)} | task.plain
    rows = [
        (name, count, *Accuracy().estimate(units))
        for name, own in found.items()
        for count, units in own.items()
    ]
    header = ["representation", "k", "test_accuracy", "test_accuracy_low", "test_accuracy_high"]
    probes = panels.TablePanel(kind="table", title="Probes", header=header, rows=[*map(list, rows)])
    seen, tested = (_contrasts(codes[i], splits[i].labels, len(data.classes)) for i in (0, 2))
    ranked = np.argsort(-np.abs(seen), axis=1, kind="stable")[:, :_RANKED_UNITS].T
    ranks, classes = np.indices(ranked.shape).reshape(2, -1)
    columns = {"class": np.array(data.classes)[classes], "rank": 1 + ranks, "unit": ranked.ravel()}
    columns |= {"correlation": seen[classes, ranked.ravel()]}
    columns |= {"test_correlation": tested[classes, ranked.ravel()]}
    tables: dict[str, Panel] = {
        "probes": probes,
        "label_units": panels.table("The units that go most with each class", columns),
    }
    cells = {f"test_probe_{count}": units.value for count, units in found["units"].items()}
    return cells, tables, _verdict(found["units"], task.plain)
