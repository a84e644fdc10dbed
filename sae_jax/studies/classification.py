"""The scores, tables and figures that `classify` and `features` both report."""

from pathlib import PurePath

import numpy as np

from sae_jax.data import Dataset, ImageSchema
from sae_jax.ops.scaling import pixel_scaling
from sae_jax.reporting import panels
from sae_jax.studies.study import HeldOutResults, Outcome, TrialResult

_SHOWN_MISTAKES = 36
_LARGEST_SIDE = 96


def _mistakes[R: TrialResult](data: Dataset, held_out: HeldOutResults[R]) -> panels.Panel | None:
    """Show the most confident mistakes, as images or as a table of ids."""
    scores, truth, schema = held_out.outputs, held_out.truth, data.schemas[0]
    wrong = np.flatnonzero(scores.argmax(axis=1) != truth)
    if not len(wrong):
        return None
    margins = scores[wrong].max(axis=1) - scores[wrong, truth[wrong]]
    worst = wrong[np.argsort(-margins)]
    classes, ids = np.asarray(data.classes), held_out.ids[worst]
    labels = {"truth": classes[truth[worst]], "prediction": classes[scores[worst].argmax(axis=1)]}
    if not isinstance(schema, ImageSchema):
        return panels.table("Mistakes, worst first", {"id": ids} | labels)
    step = -(-max(schema.shape[:2]) // _LARGEST_SIDE)
    images = held_out.joined(lambda _, fold: fold.test.x[:, ::step, ::step])
    images = images[worst[:_SHOWN_MISTAKES]]
    names = [PurePath(row).name if isinstance(row, str) else f"row {row}" for row in ids.tolist()]
    captions = [
        f"{a} \u2192 {b}\n{name}" for a, b, name in zip(*labels.values(), names, strict=True)
    ]
    pixels = pixel_scaling(schema.low, schema.high).rows(images).reshape(images.shape)
    title = "Worst mistakes: truth \u2192 prediction"
    return panels.tiles(title, pixels, captions=captions[:_SHOWN_MISTAKES])


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    counts = np.bincount(truth)
    hits, is_seen = np.bincount(truth, predicted == truth), counts > 0
    recalls = hits[is_seen] / counts[is_seen]
    return float(recalls.mean())


def area_under_curve(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Return how often a row of class 1 outranks one of class 0. A tie counts half."""
    negatives, positives = np.sort(probabilities[truth == 0]), probabilities[truth == 1]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    pairs = len(positives) * len(negatives)
    return float(below / (2 * pairs)) if pairs else np.nan


def with_class_results[R: TrialResult](
    own: Outcome, data: Dataset, held_out: HeldOutResults[R]
) -> Outcome:
    """Add the confusion matrix, the predictions and further scores to a study's outcome."""
    truth, predicted = held_out.truth, held_out.outputs.argmax(axis=1)
    balanced, majority = balanced_accuracy(truth, predicted), np.bincount(truth).max() / len(truth)
    probabilities = np.vstack([p.predictor.probabilities(p.scored.outputs) for p in held_out.parts])
    columns = {"test_balanced_accuracy": balanced, "majority_share": majority}
    finding = (
        f"The balanced accuracy is {balanced:.1%}, and the commonest class is {majority:.1%} of "
        "the test rows."
    )
    if held_out.estimate.low <= majority:
        finding += " The model is not shown to be better than always answering that majority class."
    if len(data.classes) == 2:
        columns["test_auc"] = area_under_curve(truth, probabilities[:, 1])
        finding += f" The area under the ROC curve is {columns['test_auc']:.3f}."
    shown = {**own.panels, "confusion": panels.confusion(truth, predicted, data.classes)}
    if mistakes := _mistakes(data, held_out):
        shown["mistakes"] = mistakes
    classes = np.asarray(data.classes)
    predictions = {"predictions": classes[predicted], "labels": classes[truth]}
    predictions["probabilities"] = probabilities.astype(np.float32)
    if probabilities.size <= panels.MOST_ROWS and not isinstance(data.schemas[0], ImageSchema):
        cells = {"id": held_out.ids, "label": classes[truth], "prediction": classes[predicted]}
        for name, column in zip(data.classes, probabilities.T, strict=True):
            cells[f"probability_{name}"] = column.round(6)
        shown["scores"] = panels.table("Held-out predictions", cells)
    return Outcome(
        {**columns, **own.columns}, own.history, predictions, shown, [finding, *own.findings]
    )
