"""The `features` study: learn filters from patches, convolve and pool, fit an SVM."""

import math
from typing import Any

import numpy as np

from sae_jax.data import UNLABELLED, Dataset, Source, load_labelled
from sae_jax.engine.scheduler import Plan, Scheduler
from sae_jax.engine.tasks import Host, StageSettings, host_stage
from sae_jax.errors import UsageError
from sae_jax.models import extraction
from sae_jax.models.learners import sparse_ae
from sae_jax.ops.random import keys
from sae_jax.optimize.gradient_check import check_gradient
from sae_jax.reporting import exhibits
from sae_jax.studies.features import classifier, filters
from sae_jax.studies.features.resolve import resolve as resolve
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.model import Model
from sae_jax.studies.scaling import training_rows
from sae_jax.studies.study import Outcome

SIZES = "--hidden, --patches, --pool, --landmarks or --train_size"
PHASES = {
    "learn_seconds": ("sample_patches", "learn_filters"),
    "extract_seconds": ("extract_training", "extract_test"),
    "classify_seconds": ("kernel_features", "fit_svm"),
}
_PREDICTION_VALUES = 2**28


def load(source: Source) -> Dataset:
    return load_labelled(source, validation=False)


def baseline(s: FeaturesSettings) -> FeaturesSettings:
    return FeaturesSettings(
        learner="pixels", train_size=s.train_size, grayscale=s.grayscale, folds=1
    )


@host_stage()
def extract_training(s: StageSettings, host: Host, learnt: dict[str, Any]) -> Any:
    images, labels = (array[: s.train_size] for array in host.data.train)
    if (labels == UNLABELLED).any():
        images, labels = images[labels != UNLABELLED], labels[labels != UNLABELLED]
    x = extraction.extract(s.extractor, learnt["weights"], images, host.report)
    return classifier.labelled_features(x, labels, classifier.standardise(x))


@host_stage()
def extract_test(s: StageSettings, host: Host, learnt: dict[str, Any]) -> Any:
    return {"x": extraction.extract(s.extractor, learnt["weights"], host.data.test.x, host.report)}


def plan(s: Any, data: Dataset) -> Plan:
    learnt, extractor = filters.filters_task(s, data), filters.extractor_of(s)
    shape = data.train.x.shape[1:]
    width = extraction.feature_count(extractor, shape, s.hidden)
    flops = 200 * width
    if s.learner != "pixels":
        patches = (1 + s.flip) * math.prod(extractor.grid(shape))
        flops += 2 * patches * filters.patch_width(s, data) * s.hidden
    rows = int(np.count_nonzero(data.train.y[: training_rows(s, data)] != UNLABELLED))
    test_rows = len(data.test.x)
    picked = s.pick("train_size", extractor=extractor)
    training = extract_training(picked, learnt, flops=rows * flops, memory=4 * rows * width)
    return {
        "filters": learnt,
        **classifier.classifier_tasks(s, training, rows, width, len(data.classes)),
        "test": extract_test(picked, learnt, flops=test_rows * flops, memory=4 * test_rows * width),
    }


def gradient_error(s: FeaturesSettings, data: Dataset) -> float:
    """`check_gradient` of the sparse cost, for a small autoencoder on a few of the patches."""
    if s.learner != "sparse_ae":
        raise UsageError("--check_gradient checks the cost of --learner=sparse_ae.")
    small = s.replace(hidden=min(s.hidden, 10), patches=min(s.patches, 100))
    (sample,) = Scheduler([{"it": filters.filters_task(small, data).inputs[0]}], data=data)
    patches, key = sample.results["it"]["patches"].astype(np.float64), keys(s.seed)[0]
    params = sparse_ae.init(small, key, patches)
    return check_gradient(lambda p: sparse_ae.loss(small, p, key, patches), params)


def assemble(s: FeaturesSettings, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "filters": results["filters"]["weights"],
        "svm": classifier.chosen_svm(s, results)["head"],
    }


def features(model: Model, x: np.ndarray) -> np.ndarray:
    return extraction.extract(filters.extractor_of(model.settings), model.weights["filters"], x)


def predict_from_features(model: Model, pooled: np.ndarray) -> np.ndarray:
    return classifier.svm_scores(model.settings.classifier, model.weights["svm"], pooled)


def predict(model: Model, x: np.ndarray) -> np.ndarray:
    parts = np.array_split(x, 1 + len(x) * len(model.weights["svm"]["mean"]) // _PREDICTION_VALUES)
    return np.concatenate([predict_from_features(model, features(model, part)) for part in parts])


def evaluate(model: Model, results: dict[str, Any], data: Dataset) -> Outcome:
    s, learnt = model.settings, results["filters"]
    fit = classifier.chosen_svm(s, results)
    guesses = predict_from_features(model, results["test"]["x"]).argmax(axis=1)
    columns = {
        "val_accuracy": fit["score"],
        "test_accuracy": np.mean(guesses == data.test.y),
        "cost": None,
        **learnt.get("measures", {}),
        "chosen_c": fit["c"],
        **({"chosen_gamma": fit["gamma"]} if "gamma" in fit else {}),
    }
    shown, findings = {}, []
    if s.learner != "pixels":
        shown["patches"] = exhibits.tiles("Sampled patches", learnt["shown"])
        images = filters.filter_images(s, learnt)
        shown["filters"] = exhibits.tiles("Filters", images, signed=True, compare=True)
    if history := learnt.get("history"):
        series = {"cost": (history["step"], history["loss"])}
        shown["cost"] = exhibits.curves("The learner's cost", "iteration", "cost", series, log="y")
    if s.svm_c is None:
        order = np.argsort(fit["tried"]["c"])
        series = {"accuracy": (fit["tried"]["c"][order], fit["tried"]["score"][order])}
        shown["svm_c"] = exhibits.curves("Choosing C", "C", "held-out accuracy", series, log="x")
    shown["confusion"] = exhibits.confusion(data.test.y, guesses, data.classes)
    if dead := int(columns.get("dead_units", 0)):
        findings.append(f"{dead} of {s.hidden} units are dead: they respond to no patch.")
    if s.gamma is None and fit.get("gamma") in (classifier.GAMMAS[0], classifier.GAMMAS[-1]):
        findings.append(f"The best gamma, {fit['gamma']}, is at the edge of those tried. Scan it.")
    history = {"learner": learnt.get("history", {}), "svm": fit["tried"]}
    predictions = {"predictions": model.labels(guesses), "labels": model.labels(data.test.y)}
    return Outcome(columns, history, predictions, shown, findings)
