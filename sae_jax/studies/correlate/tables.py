"""The tables and plots of `correlate`: loadings, held-out scores, and what explains those."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import fdtrc

from sae_jax.data import Dataset, TableSchema
from sae_jax.data.schemas.adjustment import column_values, find_column
from sae_jax.data.spelling import name_key
from sae_jax.models import canonical
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.studies.correlate.plan import CorrelatePredictor, scaled_views
from sae_jax.studies.holdout import resamples

_LOADING_ROWS = 10_000
_SHOWN_COMPONENTS, _SHOWN_POINTS, _MAX_COLOURS = 3, 400, 10
_NOTABLE_SHARE, _NOTABLE_P_VALUE, _MAX_FINDINGS = 0.25, 1e-3, 4


def view_names(data: Dataset) -> list[str | int]:
    """Return the views' names, or their numbers if the user gave none."""
    names: list[str | int] = [*data.train.views]
    return [0, 1] if names == ["x", "y"] else names


def _stabilities(
    views: Sequence[np.ndarray],
    groups: np.ndarray,
    weights: Sequence[np.ndarray],
    scores: np.ndarray,
    penalty: float,
    sparse: bool,
) -> list[np.ndarray] | None:
    """Return the share of resamples in which each weight is not 0 and has the model's sign."""
    masks = resamples(groups, 4 * sum(x.size * min(x.shape) for x in views))
    votes = [np.zeros(w.shape) for w in weights]
    for rows in masks:
        path = canonical.CanonicalPath([x[rows] for x in views], scores.shape[2], sparse=sparse)
        fits = path.at(penalty, 2 * canonical.ROUGH_ITERATIONS)
        refitted = [x @ fit.projection.projection for x, fit in zip(views, fits, strict=True)]
        order, correlations = canonical.match_components(scores, np.stack(refitted, axis=1))
        for total, w, fit in zip(votes, weights, fits, strict=True):
            signs = np.sign(fit.weights[:, order] * correlations)
            total += np.where(w == 0, signs != 0, signs == np.sign(w))
    return [total / len(masks) for total in votes] if masks else None


def loadings(model: CorrelatePredictor, data: Dataset, penalty: float | None) -> Panel:
    """Tabulate each column's correlation with each component, on the training rows.

    A linear method, which has a `penalty`, also gets its weights and their stability.
    """
    train, encoders = data.train[:_LOADING_ROWS], model.weights.views
    views, scores = scaled_views(train, model.weights.scalings).arrays, model.scores(train)
    sparse, weights, stabilities = encoders[0].weights is not None, None, None
    if penalty is not None:
        weights = [np.asarray(e.weights if sparse else e.cca.projection) for e in encoders]  # type: ignore[union-attr]
        stabilities = _stabilities(views, train.groups, weights, scores, penalty, sparse)
    parts = []
    for view, (name, schema) in enumerate(zip(view_names(data), data.schemas, strict=True)):
        both = (v - v.mean(axis=0) for v in (views[view], scores[:, view]))
        a, b = (v / np.where(v.std(axis=0) > 0, v.std(axis=0), 1) for v in both)
        names = getattr(schema, "names", None)
        names = names or ["pixel {} {} {}".format(*place) for place in np.ndindex(schema.shape)]
        blank = np.full((len(names), b.shape[1]), np.nan)
        columns = {
            "view": np.full(blank.size, name),
            "column": np.repeat(names, b.shape[1]),
            "component": np.tile(np.arange(1, b.shape[1] + 1), len(names)),
            "loading": np.float64(a.T @ b / len(a)).round(4),
            "weight": weights[view] if weights else blank,
            "stability": stabilities[view] if stabilities else blank,
        }
        parts.append(columns)
    joined = {name: np.concatenate([part[name].ravel() for part in parts]) for name in parts[0]}
    order = np.lexsort((-np.abs(joined["loading"]), joined["weight"] == 0, joined["component"]))
    return panels.table("Loadings, strongest first", {n: c[order] for n, c in joined.items()})


def scores_table(data: Dataset, ids: np.ndarray, scores: np.ndarray, present: np.ndarray) -> Panel:
    """Tabulate the held-out scores of as many leading components as a table can hold."""
    scores = scores[..., : max(1, panels.MOST_ROWS // present.size)]
    rows, views, components = np.nonzero(np.broadcast_to(present[..., None], scores.shape))
    columns = {
        "id": ids[rows],
        "view": np.array(view_names(data))[views],
        "component": components + 1,
        "score": np.float64(scores[rows, views, components]).round(5),
    }
    return panels.table("Held-out scores", columns)


def _regress(values: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Regress each score on one column. Return the adjusted R squared and the F test's p-value."""
    is_known = ~np.isnan(values) if values.dtype.kind == "f" else values != ""
    values, scores = values[is_known], scores[is_known]
    _, _, which, counts = np.unique_all(values)
    degrees = 1 if values.dtype.kind == "f" else len(counts) - 1
    if len(counts) < 2 or 3 * (degrees + 1) > len(values):
        return None
    scores = scores - scores.mean(axis=0)
    if values.dtype.kind == "f":
        between = ((values - values.mean()) @ scores) ** 2 / (len(values) * values.var())
    else:
        between = np.array([np.sum(np.bincount(which, z) ** 2 / counts) for z in scores.T])
    share, rest = between / (np.sum(scores**2, axis=0) + 1e-30), len(values) - degrees - 1
    p_values = fdtrc(degrees, rest, share / np.maximum(1 - share, 1e-12) * rest / degrees)
    return np.maximum(1 - (1 - share) * (len(values) - 1) / rest, 0), p_values


def sheet_effects(
    data: Dataset, numbers: np.ndarray, scores: np.ndarray
) -> tuple[Panel | None, list[str], str | None]:
    """Measure how much of `scores`, (rows, components), each column of the sample sheet explains.

    Returns a table, findings, and the categorical column that explains most.
    """
    found, is_category = dict[str, tuple[np.ndarray, np.ndarray]](), dict[str, bool]()
    for name, column in data.train.samples.sheet.items():
        values = column_values(column)[numbers]
        if result := _regress(values, scores):
            found[name], is_category[name] = result, values.dtype.kind != "f"
    if not found:
        return None, [], None
    shares, p_values = (np.array(part) for part in zip(*found.values(), strict=True))
    names, components = np.indices(shares.shape).reshape(2, -1)
    columns = {"column": np.array([*found])[names], "component": components + 1}
    columns |= {"explained": shares.ravel().round(4), "p_value": p_values.ravel()}
    order = np.argsort(-shares.ravel(), kind="stable")
    table = panels.table("What the sheet explains", {n: c[order] for n, c in columns.items()})
    is_clear = ((shares > _NOTABLE_SHARE) & (p_values < _NOTABLE_P_VALUE)).ravel()
    findings, leading = list[str](), None
    for place in order[is_clear[order]][:_MAX_FINDINGS]:
        name = str(columns["column"][place])
        leading = leading or (name if is_category[name] else None)
        share, component = shares.flat[place], components[place] + 1
        finding = f"The column {name} explains {share:.0%} of component {component}."
        if not findings and name_key(name) != name_key(data.label or ""):
            finding += f" If it is of no interest, pass --confounds={name}."
        findings.append(finding)
    return table, findings, leading


def sample_plots(
    data: Dataset, numbers: np.ndarray, scores: np.ndarray, present: np.ndarray, colour: str | None
) -> Iterator[tuple[str, Panel]]:
    """Plot held-out scores, coloured by the column `colour` if that has few distinct values."""
    shown = np.arange(0, len(numbers), -(-len(numbers) // _SHOWN_POINTS))
    column, kinds = find_column(data.train.samples.sheet, colour or ""), {"": shown}
    if column is not None:
        labels = column[numbers[shown]].texts(0)
        if len(distinct := np.unique(labels).tolist()) <= _MAX_COLOURS:
            kinds = {name or "unknown": shown[labels == name] for name in distinct}
    names = [name if isinstance(name, str) else f"view {name}" for name in view_names(data)]
    scores = np.where(present[..., None], scores, np.nan)
    points = {
        f"component {n + 1}": (scores[shown, 0, n], scores[shown, 1, n])
        for n in range(min(_SHOWN_COMPONENTS, scores.shape[2]))
    }
    if len(kinds) > 1:
        points = {kind: (scores[rows, 0, 0], scores[rows, 1, 0]) for kind, rows in kinds.items()}
    title = "Held-out pairs" + " of component 1" * (len(kinds) > 1)
    yield "paired_scores", panels.curves(title, names[0], names[1], points, dots=True)
    if scores.shape[2] > 1 and isinstance(data.schemas[0], TableSchema):
        for view, name in enumerate(names):
            points = {k: (scores[i, view, 0], scores[i, view, 1]) for k, i in kinds.items()}
            labelling = f"Samples in {name}", "component 1", "component 2"
            yield f"samples_{view + 1}", panels.curves(*labelling, points, dots=True)
