"""Fit the settings of `features` to the data, or say why they cannot work."""

import numpy as np

from sae_jax.data import UNLABELLED, Dataset
from sae_jax.errors import UsageError
from sae_jax.models import learners
from sae_jax.models.extraction import Extractor
from sae_jax.ops.compiler import bfloat16_is_faster, in_x64
from sae_jax.ops.pooling import regions
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.scaling import is_images, training_rows

_FULL_BATCH_ACTIVATIONS = 2e7
_SAFE_EPSILON = 0.01
"""Whitening with a smaller epsilon would magnify the rounding of bfloat16."""


def resolve(s: FeaturesSettings, data: Dataset) -> FeaturesSettings:
    s = resolve_filters(s, data)
    labels = data.train.y[: training_rows(s, data)]
    check_classifier(s, labels[labels != UNLABELLED])
    return s


def check_classifier(s: FeaturesSettings, labels: np.ndarray) -> None:
    if len(np.unique(labels)) < 2:
        raise UsageError("The training examples hold fewer than two classes. Raise --train_size.")
    if not s.folds and (s.svm_c is None or (s.classifier != "linear" and s.gamma is None)):
        raise UsageError(
            "--folds=0 leaves nothing to choose by. Give --svm_c (and --gamma for a kernel), or "
            "raise --folds."
        )
    if s.folds > len(labels):
        raise UsageError(f"--folds={s.folds} is more than the {len(labels)} labelled examples.")


def resolve_learner(s: FeaturesSettings) -> FeaturesSettings:
    learner = learners.get(s.learner)
    small = s.learner == "sparse_ae" and s.patches * s.hidden <= _FULL_BATCH_ACTIVATIONS
    s = s.fill(solver="lbfgs" if small else "adam", learning_rate=learner.rate)
    if s.learner == "rbm" and s.solver == "lbfgs":
        raise UsageError("An RBM has no cost for L-BFGS to search. Use --solver=adam.")
    if s.learner == "topk_ae" and s.active > s.hidden:
        raise UsageError(f"--active={s.active} is more than --hidden={s.hidden}.")
    return s.fill(iterations=10 if learner.refit else 400 if s.solver == "lbfgs" else 2000)


def resolve_filters(s: FeaturesSettings, data: Dataset) -> FeaturesSettings:
    """All but the classifier."""
    if not is_images(data.train.x):
        raise UsageError(
            f"features needs images, but the data is a table of {data.train.x.shape[1]} columns. "
            "Use classify, or save the array with the shape (n, height, width)."
        )
    if s.learner == "pixels":
        return s
    height, width = data.train.x.shape[1:3]
    side = min(height, width)
    zoom = max(1, round(side / 32))
    s = s.fill(patch_size=min(side, max(2, side // 2), 6 * zoom), stride=zoom)
    if s.patch_size is not None and s.patch_size > side:
        raise UsageError(
            f"--patch_size={s.patch_size} is larger than the {height}x{width} images. Lower it."
        )
    rows, columns = Extractor.of(s).grid((height, width))
    pool = s.pool or min(2, rows, columns)
    if any(a == b for n in (rows, columns) for a, b in regions(n, pool, s.pool_overlap)):
        raise UsageError(
            f"--pool={pool} is finer than the {rows}x{columns} patch positions in an image. Lower "
            "--pool, --stride or --patch_size."
        )
    if s.decoder == "sigmoid" and (s.whiten != "none" or not s.normalise.startswith("clip")):
        raise UsageError("--decoder=sigmoid needs bounded patches: --normalise=clip --whiten=none.")
    s = s.fill(
        pool=pool, whiten_epsilon=0.1 if s.normalise in ("standardise", "keep_mean") else 1e-5
    )
    gentle = s.whiten == "none" or (s.whiten_epsilon or 0) >= _SAFE_EPSILON
    reduced = gentle and bfloat16_is_faster() and not in_x64()
    return resolve_learner(s.fill(precision="bfloat16" if reduced else "full"))
