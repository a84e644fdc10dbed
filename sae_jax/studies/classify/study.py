"""The `classify` study: pre-train without labels, then fine-tune a classifier."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np
from scipy.special import expit

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, Schema, Source, load_labelled
from sae_jax.errors import UsageError, flag
from sae_jax.models.networks import Layer
from sae_jax.ops.batches import in_batches
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import Accuracy
from sae_jax.settings import not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, pretraining, training
from sae_jax.studies.classification import with_classes
from sae_jax.studies.classify import important, plan
from sae_jax.studies.classify.plan import Classifier, Details, Trained, Weights
from sae_jax.studies.classify.settings import LINEAR, PRESETS, ClassifySettings
from sae_jax.studies.fallback import NetworkStudy, resolve_fallback, with_verdict
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import Evaluation, HeldOutResults, Outcome

_SHOWN_WEIGHTS, _SHOWN_EXAMPLES = 100, 12
_UNLABELLED_SHARE = 0.75
_FEW_LABELS = 5000
_USUAL_BINNED, _MOST_BINNED = 32, 256
"""Columns. Binning needs a matrix that grows with their square."""
_NOT_FOR_LADDERS = (
    "activation", "input_dropout", "pretrain_epochs", "pretrain_rate", "corruption",
    "tied", "beta", "penalise",
)  # fmt: skip
"""Giving one of these asks for a stacked network."""


def _quick_recipe(s: ClassifySettings, labels: int, schema: Schema) -> ClassifySettings:
    """Narrow layers take large steps, and smoothing and decay keep those from overfitting."""
    is_table, is_large = not isinstance(schema, ImageSchema), labels > _FEW_LABELS
    if is_table and not is_large:
        s = s.fill(layers=(64, 64), members=4)
    s = s.fill(layers=(256, 256), batch_size=256 if is_large else 64, activation="relu")
    has_bins = is_table and schema.shape[0] <= _USUAL_BINNED and s.activation == "relu"
    epochs = training.epochs_for(labels, not_none(s.batch_size), 900, least=20 if is_table else 5)
    s = s.fill(epochs=epochs, bins=6 * has_bins, centre=not is_table)
    return s.fill(learning_rate=0.01, weight_decay=0.3, smoothing=0.1)


def _resolve(s: ClassifySettings, data: Dataset) -> ClassifySettings:
    s = resolve_fallback(s, data).fill(method="sparse" if s.keep else None)
    if s.keep and s.method != "sparse":
        raise UsageError(f"{flag('keep')} needs {flag('method')}=sparse.")
    train, schema = holdout.whole_part(s, holdout.smallest(data)).train, data.schemas[0]
    rows, labels = len(train), train.y[train.y != UNLABELLED]
    holdout.check_limit("labelled", s.labelled, len(labels), "labelled training examples")
    if len(np.unique(labels[: s.labelled])) < 2:
        raise UsageError(
            f"Training would see only one class. Raise {flag('labelled')} or {flag('train_size')}."
        )
    s = s if holdout.is_small(data) else s.fill(labelled=len(labels))
    is_table = not isinstance(schema, ImageSchema)
    is_plain = not s.dropout and all(
        getattr(s, name) == s.spec(name).default for name in _NOT_FOR_LADDERS
    )
    is_scarce = _UNLABELLED_SHARE * rows <= rows - len(labels[: s.labelled])
    s = s.fill(
        method="mlp" if s.fallback and is_plain and rows == len(labels[: s.labelled]) else None
    )
    s = s.fill(method="ladder" if is_table and is_plain and is_scarce else "stacked")
    if s.method == "ladder":
        s = s.fill(denoising=100.0, batch_size=100) if is_table else s.fill(denoising=1000.0)
    if s.method != "mlp":
        training.refuse_encoder(s, "mlp")
    if s.method in LINEAR:
        return s
    if s.method == "mlp" and not training.has_own_network(s):
        s = _quick_recipe(s, len(labels[: s.labelled]), schema)
    s = s.fill(
        smoothing=0.0,
        members=1,
        bins=0,
        layers=(training.default_width(math.prod(schema.shape)),) * 2,
        batch_size=128 if rows > 5000 else 32,
        linear=None if is_table else 0.0,
        dropout=0.0,
    )
    passed, batch = (
        rows if s.method == "ladder" else len(labels[: s.labelled]),
        not_none(s.batch_size),
    )
    s = s.fill(epochs=training.epochs_for(passed, batch, steps=2000, least=20))
    s = pretraining.resolve_pretraining(s, rows, used=s.method != "mlp")
    for name in ("members",) * (s.members != 1) + ("bins",) * bool(s.bins):
        if s.method != "mlp" or s.encoder != "none":
            raise UsageError(f"{s.named(name)} needs {flag('method')}=mlp, with no encoder.")
    if s.bins and not (is_table and schema.shape[0] <= _MOST_BINNED and s.activation == "relu"):
        raise UsageError(
            f"{s.named('bins')} needs relu units, and a table of at most {_MOST_BINNED} columns."
        )
    if s.method == "ladder" and (s.activation != "relu" or s.dropout or s.input_dropout):
        raise UsageError(f"A ladder has relu units, and {flag('noise')} in place of dropout.")
    if s.method == "ladder" and batch < 2:
        raise UsageError(
            f"A ladder normalises each batch, so {flag('batch_size')} must be at least 2."
        )
    return s


def _first_layer(title: str, layer: Layer, shape: tuple[int, ...]) -> panels.Panel:
    tiles = layer["kernel"].T[:_SHOWN_WEIGHTS].reshape(-1, *shape)
    return panels.tiles(title, tiles, signed=True, compare=True)


def _rebuilt(s: ClassifySettings, result: Trained, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The scaled test rows, and what the pre-trained stack makes of them."""
    x = result.weights.scaling.rows(Classifier(None, result.weights).completed(data.test.x))
    model = pretraining.Units.of(s), [fit.params for fit in result.details.stack]
    outputs = in_batches(pretraining.reconstruct, model, x)
    return x, expit(outputs) if isinstance(data.schemas[0], ImageSchema) else outputs


class Classify(NetworkStudy[ClassifySettings, Weights, Details]):
    name = "classify"
    settings = ClassifySettings
    presets = PRESETS
    metric = Accuracy()
    baseline_name = "logistic regression"
    sizes = ("layers", "batch_size", "train_size")
    task = ("train_size", "labelled")
    paired = True
    resolve, plan = staticmethod(_resolve), staticmethod(plan.plan)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_labelled(source, validation=True, test_folds=test_folds)

    def baselines(
        self, given: ClassifySettings, resolved: ClassifySettings
    ) -> Mapping[str, ClassifySettings]:
        plain = {**super().baselines(given, resolved)}
        if resolved.method in ("mlp", *LINEAR):
            return plain
        # The same layers, so that only the pre-training differs.
        alone = given.replace(method="mlp", fallback=False, layers=resolved.layers)
        return {"no pre-training": alone} | plain

    def restore(self, s: ClassifySettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        own = named(Weights, weights)
        classes = len(own.network.layers[-1]["bias"]) if own.network else 0
        return Classifier(plan.network_of(s, schemas[0].shape, classes), own)

    def score(self, predictor: Predictor, result: Trained, data: Dataset) -> Evaluation:
        return Evaluation(result.choices.score, predictor.outputs(data.test.x), data.test.y)

    def describe(
        self, s: ClassifySettings, result: Trained, data: Dataset, held_out: HeldOutResults[Trained]
    ) -> Outcome:
        shape, images = data.schemas[0].shape, isinstance(data.schemas[0], ImageSchema)
        shown, errors = dict[str, panels.Panel](), []
        for _, fold, trained, _ in held_out.parts if result.details.stack else ():
            if trained.details.stack:
                x, rebuilt = _rebuilt(s, trained, fold)
                errors.append(np.mean((rebuilt - x) ** 2))
        if images and errors:
            pairs = np.concatenate([x[:_SHOWN_EXAMPLES], rebuilt[:_SHOWN_EXAMPLES]]).reshape(
                -1, *shape
            )
            shown["reconstructions"] = panels.tiles(
                "Reconstructions", pairs, rows=("input", "rebuilt")
            )
            shown["weights_before"] = _first_layer(
                "First layer, pre-trained", result.details.stack[0].params["encoder"], shape
            )
        if images and result.weights.network and s.encoder == "none":
            layer = result.weights.network.layers[0]
            shown["weights_after"] = _first_layer("First layer, trained with labels", layer, shape)
        history, by_loss = result.choices.history, result.details.by_loss
        shown |= training.learning_curves(history, *(("loss", -1) if by_loss else ("accuracy", 1)))
        columns = {
            "reconstruction": np.mean(errors) if errors else None,
            "best_epoch": result.choices.epoch,
            "linear_share": result.weights.linear_share,
            **result.columns,
            "validation_labels": result.choices.rows,
        }
        curves = {
            "classifier": recorded(history),
            "autoencoders": [recorded(fit.history) for fit in result.details.stack],
        }
        said = list[str]()
        if not images:
            model = Classifier(plan.network_of(s, shape, len(data.classes)), result.weights)
            keep = cast(int | None, result.columns.get("chosen_keep"))
            shown["columns"], said = important.table(model, data, keep)
        outcome = with_verdict(Outcome(columns, curves, {}, shown, said), s, held_out, result)
        return with_classes(outcome, data, held_out)


STUDY = Classify()
