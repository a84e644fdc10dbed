"""The columns of a table that a classifier rests on."""

import jax
import numpy as np

from sae_jax.data import UNLABELLED, Dataset, JoinedSchema, TableSchema
from sae_jax.models import canonical, encoders
from sae_jax.models.discriminant import sparse_maps
from sae_jax.ops.batches import in_batches
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.settings import not_none
from sae_jax.studies.classify.plan import Classifier, widths_of
from sae_jax.studies.holdout import resamples

_ROWS, _SLOPES, _RESAMPLED_ROWS = 128, 2**22, 5000


def _jacobians(model: tuple[encoders.Network, encoders.NetworkWeights], x: jax.Array) -> jax.Array:
    return jax.vmap(jax.jacrev(lambda row: model[0].outputs(model[1], row[None])[0]))(x)


def _slopes(model: Classifier, x: np.ndarray, classes: int) -> np.ndarray:
    """(rows, classes, columns): of the logits by the scaled columns. A line has one row of them."""
    w = model.weights
    line = w.linear.kernel.T[None] if w.linear else np.zeros((1, classes, x.shape[1]))
    if model.network is None:
        return line
    rows = x[: int(np.clip(_SLOPES // line.size, 4, _ROWS))]
    curve = in_batches(
        _jacobians, (model.network, not_none(w.network)), rows, size=min(32, len(rows))
    )
    return curve + w.linear_share * (line - curve)


def table(model: Classifier, data: Dataset, keep: int | None) -> tuple[Panel, list[str]]:
    """columns.csv, and findings. Only a sparse model has a `keep`."""
    schema, train = data.schemas[0], data.train[data.train.labels != UNLABELLED][:_RESAMPLED_ROWS]
    assert isinstance(schema, TableSchema)
    x = model.weights.scaling.rows(model.completed(train.x))
    slopes = _slopes(model, x, len(data.classes)) * model.weights.sharpness
    slopes = slopes - slopes.mean(axis=1, keepdims=True)  # A shift of all logits changes nothing.
    importance = np.sqrt(np.mean(slopes**2, axis=(0, 1))) * x.std(axis=0)
    views = schema.views if isinstance(schema, JoinedSchema) else {"": schema}
    names = [name for view in views.values() for name in view.names]
    owners = np.repeat([*views], widths_of(schema))
    columns = ({"view": owners} if len(views) > 1 else {}) | {"column": np.array(names)}
    columns["importance"] = np.float64(importance).round(5)
    rows = np.nan_to_num(model.weights.scaling.rows(train.x))
    if keep and (masks := resamples(train.groups, 1000 * rows.size)):
        each = (
            sparse_maps(rows[mask], train.y[mask], widths_of(schema), [keep], canonical.ROUGH)
            for mask in masks
        )
        columns["stability"] = np.mean([maps[0].any(axis=1) for maps in each], axis=0)
    for label, own in zip(data.classes, slopes.mean(axis=0), strict=True):
        columns[f"weight_{label}"] = np.float64(own).round(5)
    order = np.argsort(-importance, kind="stable")[: np.count_nonzero(importance) if keep else None]
    order = order[: panels.MOST_ROWS // len(data.classes)]
    found = panels.table("Columns, most important first", {n: c[order] for n, c in columns.items()})
    return found, [f"The model reads {len(order):,} of the {len(names):,} columns."] * bool(keep)
