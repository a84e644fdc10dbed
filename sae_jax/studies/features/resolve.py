"""Fit the settings of `features` to the data, or say why they cannot work."""

import numpy as np

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, Schema
from sae_jax.errors import UsageError, flag
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.compiler import bfloat16_is_faster, in_x64
from sae_jax.ops.patches import positions
from sae_jax.ops.pooling import regions
from sae_jax.settings import known
from sae_jax.studies import holdout
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.learner_settings import with_solver

_SAFE_EPSILON = 0.01
"""Whitening with a smaller epsilon would magnify the rounding of bfloat16."""


def resolve(s: FeaturesSettings, data: Dataset) -> FeaturesSettings:
    s = resolve_filters(s, data.schemas[0])
    labels = holdout.whole_part(s, holdout.smallest(data)).train.y
    check_classifier(s, labels[labels != UNLABELLED])
    return s


def check_classifier(s: FeaturesSettings, labels: np.ndarray) -> None:
    if len(np.unique(labels)) < 2:
        raise UsageError(
            f"The training examples hold fewer than two classes. Raise {flag('train_size')}."
        )
    if not s.folds and (s.svm_c is None or (s.classifier != "linear" and s.gamma is None)):
        raise UsageError(
            f"{s.named('folds')} leaves nothing to choose by. Give {flag('svm_c')} (and "
            f"{flag('gamma')} for a kernel), or raise {flag('folds')}."
        )
    holdout.check_limit("folds", s.folds, len(labels), "labelled examples")


def resolve_learner(s: FeaturesSettings) -> FeaturesSettings:
    kind = LEARNERS[s.learner]
    s = with_solver(s, kind, rows=s.patches)
    is_descent = {"adam", "lbfgs"}.intersection(kind.solvers)
    return s.fill(iterations=2000, learning_rate=kind.rate) if is_descent else s


def resolve_filters(s: FeaturesSettings, schema: Schema) -> FeaturesSettings:
    """All but the classifier."""
    if not isinstance(schema, ImageSchema):
        raise UsageError(
            f"features needs images, but the data is a table of {schema.shape[0]} columns. "
            "Use classify, or save the array with the shape (n, height, width)."
        )
    if s.learner == "pixels":
        return s
    height, width = schema.shape[:2]
    side = min(height, width)
    zoom = max(1, round(side / 32))
    s = s.fill(patch_size=min(side, max(2, side // 2), 6 * zoom), stride=zoom)
    if known(s.patch_size) > side:
        raise UsageError(
            f"{s.named('patch_size')} is larger than the {height}x{width} images. Lower it."
        )
    rows, columns = (positions(n, known(s.patch_size), known(s.stride)) for n in (height, width))
    s = s.fill(pool=min(2, rows, columns))
    if any(a == b for n in (rows, columns) for a, b in regions(n, known(s.pool), s.pool_overlap)):
        raise UsageError(
            f"{s.named('pool')} is finer than the {rows}x{columns} patch positions in an image. "
            f"Lower {flag('pool')}, {flag('stride')} or {flag('patch_size')}."
        )
    is_bounded = s.whiten == "none" and s.normalise.startswith("clip")
    if s.options.get("decoder") == "sigmoid" and not is_bounded:
        raise UsageError(
            f"{s.named('decoder')} needs bounded patches: "
            f"{flag('normalise')}=clip {flag('whiten')}=none."
        )
    s = s.fill(whiten_epsilon=0.1 if s.normalise in ("standardise", "keep_mean") else 1e-5)
    gentle = s.whiten == "none" or known(s.whiten_epsilon) >= _SAFE_EPSILON
    reduced = gentle and bfloat16_is_faster() and not in_x64()
    return resolve_learner(s.fill(precision="bfloat16" if reduced else "full"))
