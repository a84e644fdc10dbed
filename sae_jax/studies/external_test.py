"""Score a saved model on an external test set."""

import dataclasses
import math

import numpy as np

from sae_jax.data import JoinedSchema, NewExamples, Source, TableSchema, read_inputs
from sae_jax.data.spelling import listed, loose_key, tidy
from sae_jax.errors import UsageError, flag
from sae_jax.ops.inference import jackknife
from sae_jax.reporting.metrics import Accuracy, Metric, SquaredError
from sae_jax.studies.classification import area_under_curve, balanced_accuracy
from sae_jax.studies.model import Model


def _outputs(model: Model, inputs: NewExamples) -> np.ndarray:
    return np.vstack([model.predictor.outputs(x) for x, *_ in inputs.blocks(len(inputs.x))])


def _headline(
    metric: Metric, outputs: np.ndarray, truth: np.ndarray, groups: np.ndarray | None
) -> str:
    groups = np.arange(len(truth)) if groups is None else groups
    scores = jackknife(metric.value, metric.tally(outputs, truth), groups, np.zeros_like(groups))
    value, low, high = map(metric.show, metric.estimate(scores))
    score = f"{value} (95% interval {low} to {high})"
    return f"On {len(truth):,} examples, the {metric.name} is {score}."


def _label_text(label: str | float) -> str:
    """A label as a table would spell it: 1.0 and True are "1", and NaN is empty."""
    if isinstance(label, str):
        return label
    return "" if math.isnan(label) else str(int(label) if label == round(label) else label)


def _class_numbers(model: Model, labels: np.ndarray | None) -> np.ndarray:
    """Each label's index among the model's classes, or -1 where it is missing."""
    if labels is None or labels.ndim > 1:
        raise UsageError(
            f"A classifier is scored against one column. Name it with {flag('label')}."
        )
    values, which = np.unique(labels, return_inverse=True)
    texts = [*map(_label_text, values.tolist())]
    names = [str(int(name) if isinstance(name, bool) else name) for name in model.classes]
    places = {form(name): n for form in (loose_key, tidy) for n, name in enumerate(names)}
    numbers = [places.get(tidy(text), places.get(loose_key(text), -1)) for text in texts]
    if unknown := [text for text, n in zip(texts, numbers, strict=True) if text and n < 0]:
        raise UsageError(
            f"The model has no class {listed(unknown)}, but only {listed(names)}. Correct or empty "
            f"those labels, or omit {flag('label')}."
        )
    return np.array(numbers, int)[which]


def _score_classes(model: Model, inputs: NewExamples) -> list[str]:
    truth = _class_numbers(model, inputs.labels)
    if not (is_known := truth >= 0).any():
        raise UsageError(f"No example has a label. Omit {flag('label')}.")
    outputs, truth = _outputs(model, inputs)[is_known], truth[is_known]
    groups = None if inputs.groups is None else inputs.groups[is_known]
    balanced = balanced_accuracy(truth, outputs.argmax(axis=1))
    found = [
        _headline(Accuracy(), outputs, truth, groups),
        f"The balanced accuracy is {balanced:.1%}, a balanced error of {1 - balanced:.3f}.",
    ]
    if len(model.classes) == 2:
        area = area_under_curve(truth, model.predictor.probabilities(outputs)[:, 1])
        found.append(f"The area under the ROC curve is {area:.3f}.")
    return found


def _score_regression(model: Model, source: Source, target: TableSchema) -> list[str]:
    from sae_jax.studies.map.study import mean_r_squared, r_squared

    both = JoinedSchema.of({"x": model.schema(), "y": target})  # type: ignore[dict-item]
    # The target is the second view if there is one, or else a column of the sheet or the input.
    place = next(own for own in (source.data2, source.sheet, source.data) if own is not None)
    views = {"x": source.data, "y": place}
    # `views` is refused unless `data` has its default.
    source = dataclasses.replace(source, data="digits", data2=None, label=None, views=views)
    inputs = read_inputs(source, both)
    x, truth = both.apart(np.asarray(inputs.x)).values()
    outputs = _outputs(model, inputs._replace(x=x))
    r2 = mean_r_squared(r_squared(truth, outputs))
    return [
        _headline(SquaredError(), outputs, truth, inputs.groups),
        f"The {'mean ' * (truth.shape[1] > 1)}R squared is {r2:.3f}.",
    ]


def score(model: Model, source: Source, inputs: NewExamples) -> list[str]:
    """Sentences on how well the model predicts the `label` of `source`, or its second view."""
    if model.classes:
        return _score_classes(model, inputs)
    if isinstance(model.target, TableSchema) and isinstance(model.schema(), TableSchema):
        return _score_regression(model, source, model.target)
    raise UsageError(
        f"Only a classifier, or a model from one table to another, is scored. Omit {flag('label')} "
        f"and {flag('data2')}."
    )
