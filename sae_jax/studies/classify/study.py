"""The `classify` study: pre-train without labels, then fine-tune a classifier."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from scipy.special import expit

from sae_jax.data import (
    UNLABELLED,
    Dataset,
    ImageSchema,
    JoinedSchema,
    Schema,
    Source,
    TableSchema,
    load_labelled,
)
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import in_batches
from sae_jax.models import canonical
from sae_jax.models.discriminant import sparse_maps
from sae_jax.models.encoders import NetworkArchitecture, NetworkWeights
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import Accuracy
from sae_jax.settings import not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, selection, training
from sae_jax.studies.classification import with_class_results
from sae_jax.studies.classify import plan
from sae_jax.studies.classify.linear import joined_widths
from sae_jax.studies.classify.plan import ClassifyPredictor, ClassifyResult, ClassifyWeights
from sae_jax.studies.classify.settings import LINEAR, PRESETS, ClassifySettings
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.pretraining import AutoencoderStack, resolve_pretraining
from sae_jax.studies.study import Evaluation, HeldOutResults, Outcome

_SHOWN_WEIGHTS, _SHOWN_EXAMPLES = 100, 12
_JACOBIAN_ROWS, _JACOBIAN_VALUES, _IMPORTANCE_ROWS = 128, 2**22, 5000
_UNLABELLED_SHARE = 0.75
_FEW_LABELS = 5000
_DEFAULT_BINNED_COLUMNS, _MAX_BINNED_COLUMNS = 32, 256
"""Binning needs a matrix that grows with the square of the columns."""
_STACKED_SETTINGS = (
    "activation", "input_dropout", "pretrain_epochs", "pretrain_rate", "corruption",
    "tied", "beta", "penalise",
)  # fmt: skip
"""Giving one of these asks for a stacked network."""


def _default_method(s: ClassifySettings, rows: int, labels: int, is_table: bool) -> str:
    if s.dropout or any(getattr(s, name) != s.spec(name).default for name in _STACKED_SETTINGS):
        return "stacked"
    if s.fallback and labels == rows:
        return "mlp"
    return "ladder" if is_table and rows - labels >= _UNLABELLED_SHARE * rows else "stacked"


def _with_tuned_mlp(s: ClassifySettings, labels: int, schema: Schema) -> ClassifySettings:
    """Fill in narrow layers and a high rate, which smoothing and decay keep from overfitting."""
    is_table, is_large = not isinstance(schema, ImageSchema), labels > _FEW_LABELS
    if is_table and not is_large:
        s = s.fill(layers=(64, 64), members=4)
    s = s.fill(layers=(256, 256), batch_size=256 if is_large else 64, activation="relu")
    has_bins = is_table and schema.shape[0] <= _DEFAULT_BINNED_COLUMNS and s.activation == "relu"
    epochs = training.epochs_for(labels, not_none(s.batch_size), 900, least=20 if is_table else 5)
    s = s.fill(epochs=epochs, bins=6 * has_bins, centre=not is_table)
    return s.fill(learning_rate=0.01, weight_decay=0.3, smoothing=0.1)


def _check_network(s: ClassifySettings, schema: Schema) -> None:
    if (s.members != 1 or s.bins) and (s.method != "mlp" or s.encoder != "none"):
        name = "members" if s.members != 1 else "bins"
        raise UsageError(f"{s.named(name)} needs {flag('method')}=mlp, with no encoder.")
    can_bin = not isinstance(schema, ImageSchema) and schema.shape[0] <= _MAX_BINNED_COLUMNS
    if s.bins and not (can_bin and s.activation == "relu"):
        raise UsageError(
            f"{s.named('bins')} needs relu units, and a table of at most "
            f"{_MAX_BINNED_COLUMNS} columns."
        )
    if s.method == "ladder" and (s.activation != "relu" or s.dropout or s.input_dropout):
        raise UsageError(f"A ladder has relu units, and {flag('noise')} in place of dropout.")
    if s.method == "ladder" and s.batch_size == 1:
        raise UsageError(
            f"A ladder normalises each batch, so {flag('batch_size')} must be at least 2."
        )


def _resolve(s: ClassifySettings, data: Dataset) -> ClassifySettings:
    s = training.with_sparse_method(selection.resolve_fallback(s, data), s.keep)
    train, schema = holdout.smallest_training_split(s, data), data.schemas[0]
    y = train.y[train.y != UNLABELLED]
    holdout.check_limit("labelled", s.labelled, len(y), "labelled training examples")
    if len(np.unique(y[: s.labelled])) < 2:
        raise UsageError(
            f"Training would see only one class. Raise {flag('labelled')} or {flag('train_size')}."
        )
    rows, labels, is_table = len(train), s.labelled or len(y), not isinstance(schema, ImageSchema)
    s = s if holdout.is_small(data) else s.fill(labelled=labels)
    s = s.fill(method=_default_method(s, rows, labels, is_table))
    if s.method != "mlp":
        training.refuse_encoder(s, "mlp")
    if s.method in LINEAR:
        return s
    if s.method == "ladder":
        s = s.fill(denoising=100.0, batch_size=100) if is_table else s.fill(denoising=1000.0)
    if s.method == "mlp" and not training.has_custom_network(s):
        s = _with_tuned_mlp(s, labels, schema)
    s = s.fill(
        smoothing=0.0,
        members=1,
        bins=0,
        layers=(training.default_width(math.prod(schema.shape)),) * 2,
        batch_size=128 if rows > 5000 else 32,
        linear=None if is_table else 0.0,
        dropout=0.0,
    )
    epoch_rows = rows if s.method == "ladder" else labels
    epochs = training.epochs_for(epoch_rows, not_none(s.batch_size), steps=2000, least=20)
    s = resolve_pretraining(s.fill(epochs=epochs), rows)
    _check_network(s, schema)
    return s


def _jacobians(model: tuple[NetworkArchitecture, NetworkWeights], x: jax.Array) -> jax.Array:
    return jax.vmap(jax.jacrev(lambda row: model[0].outputs(model[1], row[None])[0]))(x)


def _slopes(
    network: NetworkArchitecture | None, w: ClassifyWeights, x: np.ndarray, classes: int
) -> np.ndarray:
    """Differentiate the logits by the scaled columns, giving (rows, classes, columns).

    A linear model's slopes are the same everywhere, so it gets one row.
    """
    line = w.linear.kernel.T[None] if w.linear else np.zeros((1, classes, x.shape[1]))
    if network is None:
        return line
    rows = x[: int(np.clip(_JACOBIAN_VALUES // line.size, 4, _JACOBIAN_ROWS))]
    slopes = in_batches(_jacobians, (network, not_none(w.network)), rows, size=min(32, len(rows)))
    return slopes + w.linear_share * (line - slopes)


def _important_columns(
    s: ClassifySettings, result: ClassifyResult, data: Dataset
) -> tuple[panels.Panel, list[str]]:
    """Return the table of each column's importance and, for a sparse model, a finding."""
    schema, w, classes = cast(TableSchema, data.schemas[0]), result.weights, len(data.classes)
    train = data.train[data.train.labels != UNLABELLED][:_IMPORTANCE_ROWS]
    x, widths = w.scaled(train.x), joined_widths(schema)
    slopes = _slopes(plan.network_of(s, schema.shape, classes), w, x, classes) * w.sharpness
    slopes = slopes - slopes.mean(axis=1, keepdims=True)  # A shift of all logits changes nothing.
    importance = np.sqrt(np.mean(slopes**2, axis=(0, 1))) * x.std(axis=0)
    views = schema.views if isinstance(schema, JoinedSchema) else {"": schema}
    columns = {"view": np.repeat([*views], widths)} if len(views) > 1 else {}
    columns["column"] = np.array([name for view in views.values() for name in view.names])
    columns["importance"] = np.float64(importance).round(5)
    keep = cast(int | None, result.columns.get("chosen_keep"))
    if keep and (masks := holdout.resamples(train.groups, 1000 * x.size)):
        rows = np.nan_to_num(w.scaling.rows(train.x))
        fits = (
            sparse_maps(rows[m], train.y[m], widths, [keep], canonical.ROUGH_ITERATIONS)
            for m in masks
        )
        columns["stability"] = np.mean([maps[0].any(axis=1) for maps in fits], axis=0)
    for label, weights in zip(data.classes, slopes.mean(axis=0), strict=True):
        columns[f"weight_{label}"] = np.float64(weights).round(5)
    order = np.argsort(-importance, kind="stable")[: np.count_nonzero(importance) if keep else None]
    order = order[: panels.MOST_ROWS // classes]
    table = panels.table("Columns, most important first", {n: c[order] for n, c in columns.items()})
    finding = f"The model reads {len(order):,} of the {len(importance):,} columns."
    return table, [finding] if keep else []


def _first_layer(title: str, layer: Layer, shape: tuple[int, ...]) -> panels.Panel:
    tiles = layer["kernel"].T[:_SHOWN_WEIGHTS].reshape(-1, *shape)
    return panels.tiles(title, tiles, signed=True, compare=True)


def _describe_pretraining(
    s: ClassifySettings, result: ClassifyResult, held_out: HeldOutResults[ClassifyResult]
) -> tuple[float | None, dict[str, panels.Panel]]:
    """Return the autoencoders' squared error on the test rows and, for images, their panels."""
    parts = [part for part in held_out.parts if part.result.details.stack]
    if not (result.details.stack and parts):
        return None, {}
    schema, errors = parts[0].data.schemas[0], []
    for part in parts:
        x, fits = part.result.weights.scaled(part.data.test.x), part.result.details.stack
        stack = AutoencoderStack.of(s, params=[fit.params for fit in fits])
        rebuilt = in_batches(AutoencoderStack.reconstruct, stack, x)
        rebuilt = expit(rebuilt) if isinstance(schema, ImageSchema) else rebuilt
        errors.append(np.mean((rebuilt - x) ** 2))
    if not isinstance(schema, ImageSchema):
        return float(np.mean(errors)), {}
    tiles = np.vstack([x[:_SHOWN_EXAMPLES], rebuilt[:_SHOWN_EXAMPLES]]).reshape(-1, *schema.shape)
    layer = result.details.stack[0].params["encoder"]
    return float(np.mean(errors)), {
        "reconstructions": panels.tiles("Reconstructions", tiles, rows=("input", "rebuilt")),
        "weights_before": _first_layer("First layer, pre-trained", layer, schema.shape),
    }


class Classify(selection.NetworkStudy[ClassifySettings, ClassifyWeights, plan.ClassifyDetails]):
    name = "classify"
    settings = ClassifySettings
    presets = PRESETS
    metric = Accuracy()
    baseline_name = "logistic regression"
    sizes = ("layers", "batch_size", "train_size")
    task = ("train_size", "labelled")
    resolve, fit_task = staticmethod(_resolve), staticmethod(plan.fit_task)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_labelled(source, validation=True, test_folds=test_folds)

    def baselines(
        self, given: ClassifySettings, resolved: ClassifySettings
    ) -> Mapping[str, ClassifySettings]:
        linear = super().baselines(given, resolved)
        if resolved.method in ("mlp", *LINEAR):
            return linear
        # It has the same layers, so that only the pre-training differs.
        mlp = given.replace(method="mlp", fallback=False, layers=resolved.layers)
        return {"no pre-training": mlp, **linear}

    def restore(self, s: ClassifySettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        w = named(ClassifyWeights, weights)
        classes = len(w.network.layers[-1]["bias"]) if w.network else 0
        return ClassifyPredictor(plan.network_of(s, schemas[0].shape, classes), w)

    def score(self, predictor: Predictor, result: ClassifyResult, data: Dataset) -> Evaluation:
        return Evaluation(result.choices.score, predictor.outputs(data.test.x), data.test.y)

    def describe(
        self,
        s: ClassifySettings,
        result: ClassifyResult,
        data: Dataset,
        held_out: HeldOutResults[ClassifyResult],
    ) -> Outcome:
        shape, has_images = data.schemas[0].shape, isinstance(data.schemas[0], ImageSchema)
        error, shown = _describe_pretraining(s, result, held_out)
        if has_images and result.weights.network and s.encoder == "none":
            layer = result.weights.network.layers[0]
            shown["weights_after"] = _first_layer("First layer, trained with labels", layer, shape)
        score, sign = ("loss", -1) if result.details.stopped_by_loss else ("accuracy", 1)
        shown |= training.learning_curves(result.choices.history, score, sign)
        findings = list[str]()
        if not has_images:
            shown["columns"], findings = _important_columns(s, result, data)
        columns = {
            "reconstruction": error,
            "best_epoch": result.choices.epoch,
            "linear_share": result.weights.linear_share,
            **result.columns,
            "validation_labels": result.choices.rows,
        }
        history = {
            "classifier": recorded(result.choices.history),
            "autoencoders": [recorded(fit.history) for fit in result.details.stack],
        }
        outcome = Outcome(columns, history, {}, shown, findings)
        outcome = selection.with_chosen_method(outcome, s, held_out, result)
        return with_class_results(outcome, data, held_out)


STUDY = Classify()
