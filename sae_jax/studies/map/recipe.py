"""The `map` study: predict the second view from the first, with few pairs."""

import functools
from typing import Any

import jax
import numpy as np

from sae_jax.data import Dataset, Split, load_paired
from sae_jax.engine.scheduler import Plan
from sae_jax.engine.tasks import Task
from sae_jax.errors import UsageError
from sae_jax.models import networks
from sae_jax.reporting import exhibits
from sae_jax.studies import pretraining, training, views
from sae_jax.studies.map import stages
from sae_jax.studies.map.settings import MapSettings
from sae_jax.studies.model import Model, in_blocks
from sae_jax.studies.scaling import is_images, scaling_task, to_rows, training_rows
from sae_jax.studies.study import Outcome

SIZES = "--layers, --landmarks, --batch_size or --train_size"
GAMMAS = (0.0625, 0.25, 0.5, 1.0, 4.0)
_CLOSED_FORM = ("mean", "ridge", "kernel_ridge")
_CORRELATED = ("ae_dcca", "correlated_ae")
_ALIGNING = (
    "seed", "layers", "activation", "corruption", "correlation_weight", "correlation_ridge",
    "correlation_batch", "correlation_steps", "correlation_rate",
)  # fmt: skip
_SHOWN_EXAMPLES, _SHOWN_COLUMNS, _SHOWN_POINTS = 16, 4, 400

load = load_paired


def baseline(s: MapSettings) -> MapSettings:
    return MapSettings(method="ridge", train_size=s.train_size, labelled=s.labelled)


def resolve(s: Any, data: Dataset) -> MapSettings:
    rows = training_rows(s, data)
    s = s.fill(labelled=rows)
    if s.labelled > rows:
        raise UsageError(f"--labelled={s.labelled} is more than the {rows:,} training pairs.")
    if s.method in _CLOSED_FORM:
        return s
    if s.loss == "cross_entropy" and not is_images(data.train.y):
        raise UsageError("--loss=cross_entropy needs a second view of images. Use --loss=squared.")
    width, correlated = training.default_width(max(views.widths_of(data))), s.method in _CORRELATED
    code = max(1, min(100, s.labelled // 10)) if correlated else width
    s = s.fill(
        layers=(width, width) if s.method == "mlp" else (code,),
        batch_size=128 if s.labelled > 5000 else 32,
    )
    s = s.fill(epochs=training.epochs_for(s.labelled, s.batch_size, steps=3000, least=40))
    # Few pairs want strong warps, many want faint ones, and a table cannot have any.
    s = s.fill(
        warp=round(1.2 * (1000 / max(s.labelled, 1000)) ** 0.3, 2) * ("halves" in data.reading)
    )
    if correlated:
        seen = rows if s.correlate_all_pairs else s.labelled
        views.check_correlation_batch("correlation_batch", s.correlation_batch, seen, s.layers[-1])
    return pretraining.resolve_pretraining(s, rows, used=s.method != "mlp")


def _gammas(s: MapSettings) -> tuple[float | None, ...]:
    return (None,) if s.method == "ridge" else GAMMAS if s.gamma is None else (s.gamma,)


def _ridge_tasks(s: Any, data: Dataset, pairs: Task) -> Plan:
    (inputs, outputs), rows = views.widths_of(data), s.labelled + len(data.validation.x)
    width = inputs if s.method == "ridge" else min(s.landmarks, s.labelled)
    return {
        f"ridge{index}": stages.fit_ridge(
            s.pick("ridge", "landmarks", gamma=gamma, bounded=is_images(data.train.y)),
            pairs,
            flops=40 * rows * width * outputs + 100 * width**3,
            memory=4 * (rows * (width + outputs) + 6 * width**2),
        )
        for index, gamma in enumerate(_gammas(s))
    }


def _pretrained(s: Any, data: Dataset) -> Plan:
    """Both views' autoencoders, ending with the task that holds them as fine-tuning wants."""
    rows, widths = training_rows(s, data), views.widths_of(data)
    bounded = tuple(map(is_images, data.train))
    unpaired = [views.unpaired_task(s, data, view) for view in (0, 1)]
    layers = [
        task
        for view in (0, 1)
        for task in pretraining.stack_tasks(
            s, unpaired[view], (rows, widths[view]), bounded[view], view=view, penalised=False
        )
    ]
    stacks = stages.gather_stacks(s.pick("layers"), *layers, flops=0, memory=0)
    if s.method in _CORRELATED:
        pairs = views.pairs_task(s, data, rows if s.correlate_all_pairs else s.labelled)
        batch, joint = s.correlation_batch, s.method == "correlated_ae"
        size = training.cost([max(widths), *s.layers], batch, batch, s.correlation_steps, 6)
        picked = s.pick(*_ALIGNING, bounded=bounded)
        stacks = stages.align_codes(picked, stacks, pairs, *(unpaired if joint else ()), **size)
    return {f"layer{index}": task for index, task in enumerate(layers)} | {"stacks": stacks}


def plan(s: Any, data: Dataset) -> Plan:
    (inputs, outputs), bounded = views.widths_of(data), is_images(data.train.y)
    pairs = views.pairs_task(s, data, s.labelled)
    tasks: dict[str, Task] = {"scaling0": scaling_task(s, 0), "scaling1": scaling_task(s, 1)}
    if s.method == "mean":
        return tasks | {"fit": stages.fit_mean(s.pick(), pairs, flops=0, memory=0)}
    if s.method in _CLOSED_FORM:
        return tasks | _ridge_tasks(s, data, pairs)
    tasks |= _ridge_tasks(s, data, pairs) if s.blend else {}
    tasks |= {} if s.method == "mlp" else _pretrained(s, data)
    halves = views.halves_shape(s, data)
    picked = s.pick(*training.NETWORK, "loss", "warp", "mixup", bounded=bounded, halves=halves)
    size = training.cost([inputs, *s.layers, outputs], s.labelled, s.batch_size, s.epochs)
    stacks = [tasks["stacks"]] if "stacks" in tasks else []
    return tasks | {"fit": stages.fit_network(picked, pairs, *stacks, **size)}


def _best_ridge(s: MapSettings, results: dict[str, Any]) -> dict[str, Any]:
    fits = [results[f"ridge{index}"] | {"gamma": gamma} for index, gamma in enumerate(_gammas(s))]
    return max(fits, key=lambda fit: fit["score"])


def _chosen(s: MapSettings, results: dict[str, Any]) -> dict[str, Any]:
    return results.get("fit") or _best_ridge(s, results)


def assemble(s: MapSettings, results: dict[str, Any]) -> dict[str, Any]:
    scalings = [results["scaling0"], results["scaling1"]]
    weights = {"scalings": scalings, "mapping": _chosen(s, results)["params"]}
    if s.blend and s.method not in _CLOSED_FORM:
        weights["blended"] = _best_ridge(s, results)["params"]
    return weights


def _last_hidden(static: tuple[str, bool], mapping: dict[str, Any], x: jax.Array) -> jax.Array:
    x, hidden = stages.inputs_of(mapping, x), mapping["layers"][:-1]
    return networks.encode(hidden, static[0], x) if hidden else x


def _apply(function: Any, model: Model, x: np.ndarray, part: str = "mapping") -> np.ndarray:
    prepare = functools.partial(to_rows, scaling=model.weights["scalings"][0])
    static = model.settings.activation or "linear", len(model.views[1]["shape"]) == 3
    return in_blocks(function, static, model.weights[part], x, prepare)


features = functools.partial(_apply, _last_hidden)


def predict(model: Model, x: np.ndarray) -> np.ndarray:
    outputs, scaling = _apply(stages.outputs_of, model, x), model.weights["scalings"][1]
    if "blended" in model.weights:
        outputs += model.settings.blend * (_apply(stages.outputs_of, model, x, "blended") - outputs)
    if not model.views[1]["bytes"]:
        outputs = outputs * scaling["scale"] + scaling["offset"]
    return outputs.reshape(len(x), *model.views[1]["shape"])


def _error(predictions: np.ndarray, split: Split) -> float:
    truth = split.y / np.float32(255) if split.y.dtype == np.uint8 else split.y
    return float(np.mean((predictions - truth) ** 2, dtype=np.float64))


def _comparison(model: Model, test: Split, predictions: np.ndarray) -> exhibits.Exhibit:
    if not is_images(test.y):
        columns = range(min(_SHOWN_COLUMNS, test.y.shape[1]))
        truth, guess = (
            to_rows(y[:_SHOWN_POINTS], model.weights["scalings"][1]) for y in (test.y, predictions)
        )
        series = {f"column {c + 1}": (truth[:, c], guess[:, c]) for c in columns}
        return exhibits.curves(
            "Predictions, standardised", "truth", "prediction", series, dots=True
        )
    x, y = (view[:_SHOWN_EXAMPLES] for view in test)
    first, second = model.weights["scalings"]
    guess = predictions[: len(y)] * (255 if y.dtype == np.uint8 else 1)
    rows = {"prediction": to_rows(guess, second), "truth": to_rows(y, second)}
    rows = {name: row.reshape(y.shape) for name, row in rows.items()}
    if is_images(x) and x.shape[1::2] == y.shape[1::2]:
        given = to_rows(x, first).reshape(x.shape)
        rows = {"input": np.full_like(rows["truth"], 0.5)} | rows
        rows = {name: np.concatenate([given, row], axis=2) for name, row in rows.items()}
    return exhibits.tiles(
        "Predictions", np.concatenate([*rows.values()]), rows=[*rows], compare=True
    )


def evaluate(model: Model, results: dict[str, Any], data: Dataset) -> Outcome:
    s, predictions = model.settings, predict(model, data.test.x)
    fit = _chosen(s, results)
    columns = {
        "val_mse": _error(predict(model, data.validation.x), data.validation),
        "test_mse": _error(predictions, data.test),
        "best_epoch": fit.get("epoch"),
        "chosen_ridge": fit.get("ridge"),
        "chosen_gamma": fit.get("gamma"),
        "training_pairs": s.labelled,
        "validation_pairs": len(data.validation.x),
    }
    shown = {"predictions": _comparison(model, data.test, predictions)}
    if history := fit.get("history", {}):
        units = 1 if model.views[1]["bytes"] else results["scaling1"]["scale"].max() ** 2
        shown |= training.learning_curves(history, "MSE", sign=-units)
    findings = []
    if s.correlate_all_pairs and s.method in _CORRELATED:
        findings.append("The correlation stage saw every training pair, not only --labelled.")
    return Outcome(columns, history, {"predictions": predictions}, shown, findings)
