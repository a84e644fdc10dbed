"""Fill in the `auto` settings of `learn` from the data, and refuse those that cannot work."""

import math

import numpy as np

from sae_jax.data import Dataset, ImageSchema, TableSchema
from sae_jax.data.lazy import widened
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.compiler import devices
from sae_jax.models.learner import is_affine, takes_targets
from sae_jax.models.learners import LEARNERS
from sae_jax.models.sparse_coder import SparseCoder
from sae_jax.optimize import optimizers
from sae_jax.settings import not_none
from sae_jax.studies.holdout import check_limit
from sae_jax.studies.learn import warm_start
from sae_jax.studies.learn.coder import learner_of
from sae_jax.studies.learn.settings import BASELINES, OVERRIDDEN, PCA, RIDGE, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import resolve_solver

_WHOLE_IMAGE_PIXELS, _PATCH_SIZE = 256, 8
_MIXED_UNITS_RATIO = 10
_EXPANSION, _ROWS_PER_UNIT, _INPUTS_PER_ACTIVE_UNIT = 8, 16, 6
_FIRINGS, _CROWDED_FIRINGS = 12_000, 140_000
_MIN_STEPS, _SMALL_DATA_STEPS, _MAX_PATCH_STEPS, _MAX_EPOCHS = 500, 1000, 2000, 25
_TUNED_STEPS, _FINE_TUNING_RATE = 500, 0.3
_MAX_WHITENED_WIDTH = 8192
_ADAM_BETAS = {"beta1": 0.6, "beta2": 0.9}
"""These are low because a unit fires on other rows as it turns, so old gradients soon mislead."""


def _has_mixed_units(data: Dataset) -> bool:
    """Whether the named columns of a table have very different standard deviations."""
    for schema, x in zip(data.schemas, data.train[:10_000].views.values(), strict=True):
        if isinstance(schema, TableSchema) and schema.named:
            spreads = np.std(widened(x), axis=0, dtype=np.float64)
            if spreads.max() > _MIXED_UNITS_RATIO * spreads.min(where=spreads > 0, initial=np.inf):
                return True
    return False


def _resolve_rows(s: LearnSettings, data: Dataset) -> LearnSettings:
    check_limit("train_size", s.train_size, len(data.train), "training examples")
    if isinstance(schema := data.schemas[0], ImageSchema):
        height, width = schema.shape[:2]
        is_small = height * width <= _WHOLE_IMAGE_PIXELS
        s = s.fill(patch_size=max(height, width) if is_small else _PATCH_SIZE)
        check_limit("patch_size", s.patch_size, max(height, width), "pixels of an image's side")
    elif s.patch_size is not None:
        raise UsageError(f"{flag('patch_size')} cuts images, but the data is rows. Omit it.")
    return s if s.scale else s.fill(scale="columns" if _has_mixed_units(data) else "shared")


def _resolve_dictionary(s: LearnSettings, rows: int, width: int) -> LearnSettings:
    default_l0 = max(1, min(32, width // 8))
    if s.learner == PCA:
        s = s.fill(active=default_l0)
        return s.replace(hidden=min(not_none(s.active), width))
    if s.learner == RIDGE:
        return s.replace(hidden=1)
    is_anneal_auto = s.k_anneal is None
    # A tied kernel's rows are inputs and not units, so `row_adam` does not suit it.
    s = s.fill(optimizer="adam" if s.tied else None).fill(**LEARNERS[s.learner].defaults)
    units = min(_EXPANSION * width, rows // _ROWS_PER_UNIT)
    s = s.fill(hidden=max(units, 2 * (s.active or default_l0)))
    s = s.fill(active=min(default_l0, not_none(s.hidden)))
    if is_anneal_auto and s.k_anneal is not None:
        # If annealing starts from a denser code than this, wrong directions can fit a row too.
        most = min(width, not_none(s.hidden)) / (_INPUTS_PER_ACTIVE_UNIT * not_none(s.active))
        s = s.replace(k_anneal=round(float(np.clip(most, 1, s.k_anneal)), 2))
    specs = LEARNERS.specs(s.learner)
    required = [name for name in OVERRIDDEN if name in specs and not specs[name].optional]
    return s.fill(**{name: specs[name].default for name in required})


def _resolve_target(s: LearnSettings, *, has_target: bool) -> LearnSettings:
    if not has_target:
        if s.skip or s.learner == RIDGE:
            raise UsageError(
                f"{flag('skip') if s.skip else s.named('learner')} is for a transcoder. Give its "
                f"target with {flag('data2')} or {flag('target')}."
            )
        return s.replace(skip=None)
    if s.learner != RIDGE and (s.solver == "lbfgs" or not takes_targets(learner_of(s).build())):
        raise UsageError(
            f"{s.named('learner')} cannot predict a target. A transcoder needs an untied learner, "
            "trained by minibatches, whose `step` or `loss` takes `y`, such as topk_ae."
        )
    return s.fill(skip=True)


def default_steps(s: LearnSettings, rows: int, width: int, *, are_patches: bool) -> int:
    """Enough steps for rare units to find their directions, but too few to memorise the rows."""
    active, batch = not_none(s.active), not_none(s.batch_size)
    # An average unit should fire this often. The active units of a row blur each other's
    # gradients, so a denser code needs more firings.
    firings, epoch = max(_FIRINGS, _CROWDED_FIRINGS * active / width), rows / batch
    steps = firings * not_none(s.hidden) / (active * batch)
    steps = np.clip(steps, _MIN_STEPS, max(_SMALL_DATA_STEPS, _MAX_EPOCHS * epoch))
    steps = max(steps, min(epoch, _MAX_PATCH_STEPS) if are_patches else epoch)
    return 100 * math.ceil(steps / 100)  # A multiple of 100 divides into rounds of equal length.


def _resolve_preconditioning(s: LearnSettings, width: int) -> LearnSettings:
    learner = learner_of(s).build()
    is_possible = takes_targets(learner) and is_affine(learner)
    if s.precondition and not is_possible:
        raise UsageError(
            f"{flag('precondition')} needs an untied learner that takes targets and keeps the "
            "usual `encode`. Omit it."
        )
    # Whitening costs a product with a width x width matrix in each step. That pays for a wide
    # dictionary, and for a skip path, which learns slowly without it.
    is_worth_it = learner.hidden >= 2 * width or bool(s.skip and width <= _MAX_WHITENED_WIDTH)
    # A plug-in's `constrain` may assume that the rows are not whitened.
    is_safe = isinstance(learner, SparseCoder) and s.learner not in LEARNERS.plugged
    return s.fill(precondition=is_possible and is_worth_it and is_safe)


def _resolve_optimizer(s: LearnSettings, rate: float) -> LearnSettings:
    optimizers.check(not_none(s.optimizer))
    accepted = optimizers.settings_read_by(not_none(s.optimizer))
    for name in ("learning_rate", *_ADAM_BETAS):
        if name not in accepted and getattr(s, name) is not None:
            raise UsageError(f"{s.named('optimizer')} takes no {flag(name)}. Omit it.")
    if s.optimizer in ("adam", "row_adam"):
        s = s.fill(**_ADAM_BETAS)
    rate *= (2 if s.skip is None else 4) if s.precondition else 1
    rate *= _FINE_TUNING_RATE if s.init else 1
    # The learner's rate is tuned for a short run. A longer run gains from less noise.
    rate *= min(1, _TUNED_STEPS / (s.iterations or 1)) ** 0.5
    return s.fill(learning_rate=float(f"{rate:.2g}") if accepted else None)


def resolve(s: LearnSettings, data: Dataset) -> LearnSettings:
    s = _resolve_rows(s, data)
    if s.init:
        s = warm_start.resolve(s, data, warm_start.load_model(s.init))
    elif s.iterations == 0:
        raise UsageError(
            f"{flag('iterations')}=0 judges a dictionary. Name one with {flag('init')}."
        )
    tiling = Tiling.for_data(data, s.patch_size)
    rows = (s.train_size or len(data.train)) * tiling.patches
    s = _resolve_target(_resolve_dictionary(s, rows, tiling.width), has_target=data.has_target)
    check_limit("devices", s.devices, len(devices()), "devices that JAX sees")
    if s.learner in BASELINES:
        return s
    kind = LEARNERS[s.learner]
    s = resolve_solver(s, kind, rows=np.inf)
    if s.solver != "adam" or "adam" not in kind.solvers:
        return s
    s = s.replace(batch_size=max(2, min(s.batch_size or int(np.clip(rows // 8, 16, 1024)), rows)))
    s = s.fill(iterations=default_steps(s, rows, tiling.width, are_patches=tiling.tiles > 1))
    s = _resolve_preconditioning(s, tiling.width)
    return _resolve_optimizer(s.fill(optimizer="adam"), kind.rate)
