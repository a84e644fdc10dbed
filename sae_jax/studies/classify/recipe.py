"""The `classify` study: pre-train without labels, then fine-tune a classifier."""

import functools
from typing import Any

import jax
import numpy as np

from sae_jax.data import UNLABELLED, Dataset, Source, load_labelled
from sae_jax.engine.scheduler import Plan
from sae_jax.errors import UsageError
from sae_jax.models import networks
from sae_jax.reporting import exhibits
from sae_jax.studies import pretraining, training
from sae_jax.studies.classify import stages
from sae_jax.studies.classify.settings import ClassifySettings
from sae_jax.studies.model import Model, in_blocks
from sae_jax.studies.scaling import is_images, scaling_task, to_rows, training_rows, width_of
from sae_jax.studies.study import Outcome

SIZES = "--layers, --batch_size or --train_size"
_SHOWN_WEIGHTS, _SHOWN_EXAMPLES, _SHOWN_MISTAKES = 100, 12, 36


def load(source: Source) -> Dataset:
    return load_labelled(source, validation=True)


def baseline(s: ClassifySettings) -> ClassifySettings:
    return s.replace(method="mlp")


def resolve(s: Any, data: Dataset) -> ClassifySettings:
    rows = training_rows(s, data)
    labels = data.train.y[:rows][data.train.y[:rows] != UNLABELLED]
    if s.labelled is not None and s.labelled > len(labels):
        raise UsageError(
            f"--labelled={s.labelled} is more than the {len(labels):,} labelled training examples."
        )
    if len(np.unique(labels[: s.labelled])) < 2:
        raise UsageError("Training would see only one class. Raise --labelled or --train_size.")
    s = s.fill(
        labelled=len(labels),
        layers=(training.default_width(width_of(data.train.x)),) * 2,
        batch_size=128 if rows > 5000 else 32,
    )
    passed = rows if s.method == "ladder" else s.labelled
    s = s.fill(epochs=training.epochs_for(passed, s.batch_size, steps=2000, least=20))
    s = pretraining.resolve_pretraining(s, rows, used=s.method == "stacked")
    if s.method == "ladder" and (s.activation != "relu" or s.dropout or s.input_dropout):
        raise UsageError("A ladder has relu units, and --noise in place of dropout.")
    if s.method == "ladder" and s.batch_size < 2:
        raise UsageError("A ladder normalises each batch, so --batch_size must be at least 2.")
    return s


def plan(s: Any, data: Dataset) -> Plan:
    rows, inputs = training_rows(s, data), width_of(data.train.x)
    widths, scaling = [inputs, *s.layers, len(data.classes)], scaling_task(s)
    size: dict[str, float] = {
        "flops": 400 * rows * inputs,
        "memory": 2 * data.train.x[:rows].nbytes,
    }
    examples = stages.examples(s.pick("train_size"), scaling, **size)
    labels = stages.labels(s.pick("train_size", "labelled"), scaling, flops=0, memory=0)
    names, classes = (*training.NETWORK, "loss"), len(data.classes)
    if s.method == "ladder":
        picked = s.pick(*names, "noise", "denoising", classes=classes)
        size = training.cost(widths, rows, s.batch_size, s.epochs, copies=3)
        return {
            "scaling": scaling,
            "network": stages.train_ladder(picked, examples, labels, **size),
        }
    stack, unpenalised = [], {}
    if s.method == "stacked":
        bounded, penalised = is_images(data.train.x), s.penalise != "classifier"
        stack = pretraining.stack_tasks(s, examples, (rows, inputs), bounded, penalised=penalised)
        unpenalised = {"l1": 0.0, "l2": 0.0} if s.penalise == "autoencoder" else {}
    size = training.cost(widths, s.labelled, s.batch_size, s.epochs)
    size["flops"] += 2 * min(s.epochs, 100) * len(data.validation.x) * networks.weight_count(widths)
    picked = s.pick(*names, classes=classes, **unpenalised)
    return {
        "scaling": scaling,
        **{f"layer{depth}": task for depth, task in enumerate(stack)},
        "network": stages.fine_tune(picked, examples, labels, *stack, **size),
    }


def assemble(_: ClassifySettings, results: dict[str, Any]) -> dict[str, Any]:
    return {"scaling": results["scaling"], "layers": results["network"]["params"]}


def _forward(activation: str, layers: list[networks.Layer], x: jax.Array) -> jax.Array:
    return networks.forward(layers, activation, x)


def _encode(activation: str, layers: list[networks.Layer], x: jax.Array) -> jax.Array:
    return networks.encode(layers[:-1], activation, x)


def _apply(function: Any, model: Model, x: np.ndarray) -> np.ndarray:
    prepare = functools.partial(to_rows, scaling=model.weights["scaling"])
    return in_blocks(function, model.settings.activation, model.weights["layers"], x, prepare)


features = functools.partial(_apply, _encode)
predict = functools.partial(_apply, _forward)


def _mistakes(data: Dataset, model: Model, logits: np.ndarray) -> exhibits.Exhibit | None:
    guesses, truth = logits.argmax(axis=1), data.test.y
    wrong = np.flatnonzero(guesses != truth)
    margins = logits[wrong].max(axis=1) - logits[wrong, truth[wrong]]
    worst = wrong[np.argsort(-margins)][:_SHOWN_MISTAKES]
    if not len(worst):
        return None
    images = to_rows(data.test.x[worst], model.weights["scaling"]).reshape(
        -1, *data.test.x.shape[1:]
    )
    captions = [f"{data.classes[truth[i]]} \u2192 {data.classes[guesses[i]]}" for i in worst]
    return exhibits.tiles("Worst mistakes: truth \u2192 prediction", images, captions=captions)


def evaluate(model: Model, results: dict[str, Any], data: Dataset) -> Outcome:
    s, fit, shape = model.settings, results["network"], data.train.x.shape[1:]
    logits, images = predict(model, data.test.x), is_images(data.train.x)
    guesses = logits.argmax(axis=1)
    stack = [results[name] for name in results if name.startswith("layer")]
    shown, reconstruction = {}, None

    def weights(title: str, layer: networks.Layer) -> exhibits.Exhibit:
        tiles = layer["kernel"].T[:_SHOWN_WEIGHTS].reshape(-1, *shape)
        return exhibits.tiles(title, tiles, signed=True, compare=True)

    if stack:
        x, params = to_rows(data.test.x, model.weights["scaling"]), [f["params"] for f in stack]
        rebuilt = in_blocks(pretraining.reconstruct, (s.activation, images), params, x, lambda b: b)
        reconstruction = np.mean((rebuilt - x) ** 2)
        if images:
            pairs = np.concatenate([x[:_SHOWN_EXAMPLES], rebuilt[:_SHOWN_EXAMPLES]])
            shown["reconstructions"] = exhibits.tiles(
                "Reconstructions", pairs.reshape(-1, *shape), rows=("input", "rebuilt")
            )
            shown["weights_before"] = weights("First layer, pre-trained", params[0]["encoder"])
    if images:
        shown["weights_after"] = weights("First layer, trained with labels", fit["params"][0])
        if mistakes := _mistakes(data, model, logits):
            shown["mistakes"] = mistakes
    shown |= training.learning_curves(fit["history"], "accuracy")
    shown["confusion"] = exhibits.confusion(data.test.y, guesses, data.classes)
    columns = {
        "val_accuracy": fit["score"],
        "test_accuracy": np.mean(guesses == data.test.y),
        "reconstruction": reconstruction,
        "best_epoch": fit["epoch"],
        "training_labels": s.labelled,
        "validation_labels": len(data.validation.y),
    }
    history = {"classifier": fit["history"], "autoencoders": [f["history"] for f in stack]}
    predictions = {"predictions": model.labels(guesses), "labels": model.labels(data.test.y)}
    return Outcome(columns, history, predictions, shown, [])
