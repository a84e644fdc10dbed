"""The `correlate` study: codes of two views that agree, scored on held-out pairs."""

import functools
from typing import Any

import jax
import numpy as np

from sae_jax.data import Dataset, Split, load_paired
from sae_jax.engine.scheduler import Plan
from sae_jax.errors import UsageError
from sae_jax.models import networks
from sae_jax.ops import kernels
from sae_jax.ops.correlation import column_correlations, project
from sae_jax.reporting import exhibits
from sae_jax.studies import training, views
from sae_jax.studies.correlate import stages
from sae_jax.studies.correlate.settings import CorrelateSettings
from sae_jax.studies.model import Model, in_blocks
from sae_jax.studies.scaling import scaling_task, to_rows, training_rows
from sae_jax.studies.study import Outcome

SIZES = "--layers, --landmarks, --batch_size or --train_size"
_DEEP = ("layers2", "method", "objective", "outputs", "solver", "correlation_weight", "warp")

load = load_paired


def baseline(s: CorrelateSettings) -> CorrelateSettings:
    return CorrelateSettings(method="cca", train_size=s.train_size, components=s.components)


def resolve(s: Any, data: Dataset) -> CorrelateSettings:
    rows, narrower = training_rows(s, data), min(views.widths_of(data))
    s = s.fill(components=max(1, min(50, narrower, rows // 20)))
    if s.components > min(narrower, rows - 1):
        raise UsageError(
            f"--components={s.components} is more than the data allows: the narrower view has "
            f"{narrower} columns, and there are {rows:,} training pairs."
        )
    if s.method == "kcca" and s.components > s.landmarks:
        raise UsageError(f"--components={s.components} is more than --landmarks={s.landmarks}.")
    if s.method in ("cca", "kcca"):
        return s
    width = training.default_width(max(views.widths_of(data)))
    s = s.fill(layers=(width, width), activation="relu", outputs=s.components)
    s = s.fill(
        layers2=s.layers, warp=0.45 * ("halves" in data.reading), batch_size=max(250, 5 * s.outputs)
    )
    if s.outputs < s.components:
        raise UsageError(f"--components={s.components} is more than --outputs={s.outputs}.")
    full_batch = s.solver == "lbfgs"
    if full_batch and (s.dropout or s.input_dropout or s.warp):
        raise UsageError("L-BFGS needs a fixed cost: dropout and warps need --solver=minibatch.")
    views.check_correlation_batch(
        "batch_size", rows if full_batch else s.batch_size, rows, s.outputs
    )
    return s.fill(epochs=100 if full_batch else training.epochs_for(rows, s.batch_size, 1000, 10))


def plan(s: Any, data: Dataset) -> Plan:
    rows, inputs = training_rows(s, data), max(views.widths_of(data))
    pairs, linear = views.pairs_task(s, data, rows), ("components", "ridge")
    if s.method in ("cca", "kcca"):
        width = inputs if s.method == "cca" else min(s.landmarks, rows)
        size: dict[str, float] = {
            "flops": (10 * rows + 200 * width) * width**2,
            "memory": 8 * width * (rows + 6 * width),
        }
        if s.method == "cca":
            codes = stages.linear_cca(s.pick(*linear), pairs, **size)
        else:
            codes = stages.kernel_cca(s.pick(*linear, "gamma", "landmarks"), pairs, **size)
    else:
        picked = s.pick(*training.NETWORK, *linear, *_DEEP, halves=views.halves_shape(s, data))
        copies = 2 if s.method == "dcca" else 4
        size = training.cost([inputs, *s.layers, s.outputs], rows, s.batch_size, s.epochs, copies)
        codes = stages.deep_cca(picked, pairs, **size)
    return {"scaling0": scaling_task(s, 0), "scaling1": scaling_task(s, 1), "codes": codes}


def assemble(_: CorrelateSettings, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "scalings": [results["scaling0"], results["scaling1"]],
        "views": results["codes"]["views"],
    }


def _variates(activation: str, view: dict[str, Any], x: jax.Array) -> jax.Array:
    if "layers" in view:
        x = networks.forward(view["layers"], activation, x)
    elif "basis" in view:
        x = kernels.similarities(x, "rbf", view["basis"])
    return project(x, view)


def _squared_errors(activation: str, view: dict[str, Any], x: jax.Array) -> jax.Array:
    codes = networks.forward(view["layers"], activation, x)
    return ((networks.forward(view["decoder"], activation, codes) - x) ** 2).mean(axis=1)


def _apply(function: Any, model: Model, x: np.ndarray, view: int = 0) -> np.ndarray:
    prepare = functools.partial(to_rows, scaling=model.weights["scalings"][view])
    return in_blocks(function, model.settings.activation, model.weights["views"][view], x, prepare)


features = functools.partial(_apply, _variates)


def evaluate(model: Model, results: dict[str, Any], data: Dataset) -> Outcome:
    def variates(split: Split) -> list[np.ndarray]:
        return [features(model, x, view) for view, x in enumerate(split)]

    codes = {"validation": variates(data.validation), "test": variates(data.test)}
    spectra = {
        name: column_correlations(*(code.astype(np.float64) for code in pair))
        for name, pair in codes.items()
    }
    columns = {
        "val_correlation": spectra["validation"].sum(),
        "test_correlation": spectra["test"].sum(),
    }
    if model.settings.method == "correlated_ae":
        errors = [_apply(_squared_errors, model, x, view) for view, x in enumerate(data.test)]
        columns["reconstruction"] = np.mean(errors)
    series = {name: (np.arange(1, len(values) + 1), values) for name, values in spectra.items()}
    shown = {
        "spectrum": exhibits.curves("Correlation spectrum", "component", "correlation", series)
    }
    if history := results["codes"].get("history", {}):
        shown |= training.learning_curves(history, "correlation")
    predictions = {"features": codes["test"][0], "features2": codes["test"][1]}
    return Outcome(columns, history | {"spectrum": spectra}, predictions, shown, [])
