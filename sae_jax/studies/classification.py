"""What the studies that predict a class report alike."""

from pathlib import PurePath

import numpy as np

from sae_jax.data import Dataset, ImageSchema
from sae_jax.ops.scaling import between
from sae_jax.reporting import panels
from sae_jax.studies.study import HeldOutResults, Outcome, TrialResult

_SHOWN_MISTAKES = 36
_LARGEST_SIDE = 96


def _mistakes[R: TrialResult](data: Dataset, held_out: HeldOutResults[R]) -> panels.Panel | None:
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
    images = held_out.joined(lambda _, fold: fold.test.x[:, ::step, ::step])[
        worst[:_SHOWN_MISTAKES]
    ]
    names = [PurePath(row).name if isinstance(row, str) else f"row {row}" for row in ids.tolist()]
    captions = [
        f"{a} \u2192 {b}\n{name}" for a, b, name in zip(*labels.values(), names, strict=True)
    ]
    pixels = between(schema.low, schema.high).rows(images).reshape(images.shape)
    title = "Worst mistakes: truth \u2192 prediction"
    return panels.tiles(title, pixels, captions=captions[:_SHOWN_MISTAKES])


def balanced_accuracy(truth: np.ndarray, guesses: np.ndarray) -> float:
    counts = np.bincount(truth)
    return float(np.mean(np.bincount(truth, guesses == truth)[counts > 0] / counts[counts > 0]))


def area_under_curve(truth: np.ndarray, chances: np.ndarray) -> float:
    """How often a row of class 1 has a higher chance than one of class 0. A tie counts half."""
    others, own = np.sort(chances[truth == 0]), chances[truth == 1]
    below = sum(np.searchsorted(others, own, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(own) * len(others))) if len(own) * len(others) else np.nan


def with_classes[R: TrialResult](
    own: Outcome, data: Dataset, held_out: HeldOutResults[R]
) -> Outcome:
    """A study's own outcome, with what every classifier adds to it."""
    truth, guesses = held_out.truth, held_out.outputs.argmax(axis=1)
    balanced, majority = balanced_accuracy(truth, guesses), np.bincount(truth).max() / len(truth)
    chances = np.vstack([p.predictor.probabilities(p.scored.outputs) for p in held_out.parts])
    columns = {"test_balanced_accuracy": balanced, "majority_share": majority}
    if len(data.classes) == 2:
        columns["test_auc"] = area_under_curve(truth, chances[:, 1])
    finding = (
        f"The balanced accuracy is {balanced:.1%}, and the commonest class is {majority:.1%} of "
        "the test rows."
    )
    if held_out.estimate.low <= majority:
        finding += " The model is not shown to be better than always answering that majority class."
    shown = {**own.panels, "confusion": panels.confusion(truth, guesses, data.classes)}
    if mistakes := _mistakes(data, held_out):
        shown["mistakes"] = mistakes
    classes = np.asarray(data.classes)
    predictions = {"predictions": classes[guesses], "labels": classes[truth]}
    if chances.size <= panels.MOST_ROWS and not isinstance(data.schemas[0], ImageSchema):
        cells = {"id": held_out.ids, "label": classes[truth], "prediction": classes[guesses]}
        cells |= {
            f"probability_{c}": p.round(6) for c, p in zip(data.classes, chances.T, strict=True)
        }
        shown["scores"] = panels.table("Held-out predictions", cells)
    if "test_auc" in columns:
        finding += f" The area under the ROC curve is {columns['test_auc']:.3f}."
    predictions["probabilities"] = chances.astype(np.float32)
    return Outcome(
        {**columns, **own.columns}, own.history, predictions, shown, [finding, *own.findings]
    )
