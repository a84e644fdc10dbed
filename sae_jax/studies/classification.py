"""What the studies that predict a class report alike."""

from pathlib import PurePath

import numpy as np

from sae_jax.data import Dataset, ImageSchema
from sae_jax.ops.scaling import between
from sae_jax.reporting import exhibits
from sae_jax.studies.study import HeldOut, Outcome, Trained

_SHOWN_MISTAKES = 36
_LARGEST_SIDE = 96


def _mistakes[R: Trained](data: Dataset, held_out: HeldOut[R]) -> exhibits.Exhibit | None:
    scores, truth, schema = held_out.outputs, held_out.truth, data.schemas[0]
    wrong = np.flatnonzero(scores.argmax(axis=1) != truth)
    if not len(wrong):
        return None
    margins = scores[wrong].max(axis=1) - scores[wrong, truth[wrong]]
    worst = wrong[np.argsort(-margins)]
    classes, ids = np.asarray(data.classes), held_out.ids[worst]
    labels = {"truth": classes[truth[worst]], "prediction": classes[scores[worst].argmax(axis=1)]}
    if not isinstance(schema, ImageSchema):
        return exhibits.table("Mistakes, worst first", {"id": ids} | labels)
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
    return exhibits.tiles(title, pixels, captions=captions[:_SHOWN_MISTAKES])


def with_classes[R: Trained](own: Outcome, data: Dataset, held_out: HeldOut[R]) -> Outcome:
    """A study's own outcome, with what every classifier adds to it."""
    truth, guesses = held_out.truth, held_out.outputs.argmax(axis=1)
    counts = np.bincount(truth)
    recalls = np.bincount(truth, guesses == truth)[counts > 0] / counts[counts > 0]
    balanced, majority = recalls.mean(), counts.max() / len(truth)
    finding = (
        f"The balanced accuracy is {balanced:.1%}, and the commonest class is {majority:.1%} of "
        "the test rows."
    )
    if held_out.estimate.low <= majority:
        finding += " The model is not shown to be better than always answering that majority class."
    shown = {**own.exhibits, "confusion": exhibits.confusion(truth, guesses, data.classes)}
    if mistakes := _mistakes(data, held_out):
        shown["mistakes"] = mistakes
    classes = np.asarray(data.classes)
    return Outcome(
        {"test_balanced_accuracy": balanced, "majority_share": majority, **own.columns},
        own.history,
        {"predictions": classes[guesses], "labels": classes[truth]},
        shown,
        [finding, *own.findings],
    )
