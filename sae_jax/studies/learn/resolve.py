"""Fit the settings of `learn` to the data, or say why they cannot work."""

import numpy as np

from sae_jax.data import Dataset, ImageSchema, TableSchema
from sae_jax.errors import UsageError, flag
from sae_jax.models.learners import LEARNERS
from sae_jax.models.sparse_coder import SparseCoder
from sae_jax.ops.compiler import devices
from sae_jax.settings import known
from sae_jax.studies.holdout import check_limit
from sae_jax.studies.learn.settings import PCA, SHARED, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import with_solver

_WHOLE_IMAGE_PIXELS, _PATCH_SIZE = 256, 8
_MIXED_UNITS = 10
"""Columns whose deviations differ by more than this factor are taken to be in different units."""
_EXPANSION, _ROWS_A_UNIT = 8, 16
_FEWEST_STEPS, _MOST_PATCH_STEPS = 1000, 2000
_TUNED_STEPS = 500
"""A learner's own rate suits a run this short. A longer one gains from less noise."""


def _in_mixed_units(data: Dataset) -> bool:
    if not (isinstance(data.schemas[0], TableSchema) and data.schemas[0].named):
        return False
    spreads = np.std(data.train.x[:10_000], axis=0, dtype=np.float64)
    return bool(spreads.max() > _MIXED_UNITS * spreads.min(where=spreads > 0, initial=np.inf))


def _resolve_rows(s: LearnSettings, data: Dataset) -> LearnSettings:
    check_limit("train_size", s.train_size, len(data.train), "training examples")
    if isinstance(schema := data.schemas[0], ImageSchema):
        height, width = schema.shape[:2]
        whole = height * width <= _WHOLE_IMAGE_PIXELS
        s = s.fill(patch_size=max(height, width) if whole else _PATCH_SIZE)
        check_limit("patch_size", s.patch_size, max(height, width), "pixels of an image's side")
    elif s.patch_size is not None:
        raise UsageError(f"{flag('patch_size')} cuts images, but the data is rows. Omit it.")
    return s if s.scale else s.fill(scale="columns" if _in_mixed_units(data) else "shared")


def _resolve_dictionary(s: LearnSettings, rows: int, width: int) -> LearnSettings:
    usual = max(1, min(32, width // 8))
    if s.learner == PCA:
        s = s.fill(active=usual)
        return s.replace(hidden=min(known(s.active), width))
    roomy = min(_EXPANSION * width, rows // _ROWS_A_UNIT)
    s = s.fill(hidden=max(roomy, 2 * (s.active or usual)))
    s = s.fill(active=min(usual, known(s.hidden)))
    own = LEARNERS.specs(s.learner)
    if issubclass(LEARNERS[s.learner], SparseCoder):
        s = s.fill(tied=SparseCoder.tied, revival=SparseCoder.revival)
    return s.fill(**{n: own[n].default for n in SHARED if n in own and not own[n].optional})


def resolve(s: LearnSettings, data: Dataset) -> LearnSettings:
    s = _resolve_rows(s, data)
    tiling = Tiling.of(data.schemas[0], s.patch_size)
    rows = (s.train_size or len(data.train)) * tiling.patches
    s = _resolve_dictionary(s, rows, tiling.width)
    check_limit("devices", s.devices, len(devices()), "devices that JAX sees")
    if s.learner == PCA:
        return s
    kind = LEARNERS[s.learner]
    s = with_solver(s, kind, rows=np.inf)
    if s.solver != "adam" or "adam" not in kind.solvers:
        return s
    s = s.fill(batch_size=int(np.clip(rows // 8, 16, 1024)))
    s = s.replace(batch_size=max(2, min(known(s.batch_size), rows)))
    one_pass = rows // known(s.batch_size)
    most = _MOST_PATCH_STEPS if tiling.tiles > 1 else one_pass
    s = s.fill(iterations=max(_FEWEST_STEPS, min(one_pass, most)))
    calm = min(1, _TUNED_STEPS / known(s.iterations)) ** 0.5
    return s.fill(learning_rate=float(f"{kind.rate * calm:.2g}"))
