"""`--init`: continue to train a saved dictionary, or only evaluate it."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from typing import cast

import jax
import numpy as np

from sae_jax.data import Dataset, TableSchema
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError, flag
from sae_jax.models.learner import export_of, is_affine
from sae_jax.models.learners import LEARNERS
from sae_jax.studies.learn.coder import Coder, learner_of
from sae_jax.studies.learn.settings import BASELINES, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.model import Model, load

_DIGEST = re.compile(r" \([0-9a-f]{8}\)$")
_L0_ROWS = 2048
_INHERITED = ("learner", "hidden", "patch_size", "scale", "skip")
_NO_WARM_UP = {"tied": False, "k_anneal": 1.0, "as_topk": 0.0}
"""These settings help a new dictionary to find its directions, which a trained one has done."""
_load = functools.lru_cache(1)(load)


def load_model(init: str) -> Model:
    model = _load(_DIGEST.sub("", init))
    if model.study != "learn" or model.settings.values["learner"] in BASELINES:
        raise UsageError(f"{flag('init')} needs a dictionary that `learn` can train.")
    return model


def with_inherited(given: Mapping[str, object]) -> Mapping[str, object]:
    """Add the saved model's settings to those that the user gave.

    A digest of the weights is appended to `init`, so that a changed model makes a new trial.
    """
    _load.cache_clear()
    path = _DIGEST.sub("", os.fspath(cast(str, given["init"])))
    model, digest = load_model(path), hashlib.sha256()
    for array in jax.tree.leaves(model.weights):
        digest.update(np.ascontiguousarray(array).data)
    values = {name: model.settings.values[name] for name in _INHERITED}
    declared = LEARNERS.specs(str(values["learner"]))
    options = {**(model.settings.options if model.has_training_statistics else {}), **_NO_WARM_UP}
    values |= {name: value for name, value in options.items() if name in declared}
    return {**values, "precondition": False, **given, "init": f"{path} ({digest.hexdigest()[:8]})"}


def _describe_rows(tiling: Tiling) -> str:
    widths = " and ".join(f"{width:,}" for width in tiling.views or [tiling.width])
    return f"rows of {widths}" + (f" with targets of {tiling.target:,}" if tiling.target else "")


def resolve(s: LearnSettings, data: Dataset, model: Model) -> LearnSettings:
    """Refuse a model that does not fit the data or the settings, and fill in `active`."""
    coder, tiling = cast(Coder, model.predictor), Tiling.for_data(data, s.patch_size)
    if (expected := _describe_rows(coder.tiling)) != (actual := _describe_rows(tiling)):
        raise UsageError(f"{flag('init')} takes {expected}, and these are {actual}.")
    for old, new in zip(model.schemas, data.schemas, strict=True):
        if isinstance(old, TableSchema) and old.named and old.names != getattr(new, "names", None):
            raise UsageError(f"{flag('init')} was trained on other columns, or in another order.")
    if tiling.views and [*model.views] != [*data.train.views]:
        raise UsageError(f"{flag('init')} has the views {listed(model.views)}, in that order.")
    if s.skip is not None and s.skip != ("skip" in coder.weights.params):
        raise UsageError(f"A skip path cannot be added to {flag('init')}, or taken from it.")

    learner, name = coder.learner.build(), model.settings.values["learner"]
    export = export_of(learner)
    if s.active is None and export and "k" in export.config:
        s = s.replace(active=export.config["k"])
    elif s.active is None and model.has_training_statistics:
        s = s.replace(active=model.settings.values["active"])
    elif s.active is None:
        codes = coder.sparse_codes(tiling.input_rows(data.train[:_L0_ROWS])[:_L0_ROWS])
        s = s.replace(active=max(1, round(codes.nnz / codes.shape[0])))

    has_same_code = s.learner == name or (
        s.learner not in BASELINES
        and export is not None
        and getattr(export_of(learner_of(s).build()), "architecture", None) == export.architecture
    )
    if not has_same_code or s.hidden != learner.hidden or s.tied or s.precondition:
        raise UsageError(
            f"{flag('init')} is a {name} of {learner.hidden:,} units. Omit "
            f"{flag('learner')}, {flag('hidden')}, {flag('tied')} and {flag('precondition')}."
        )
    is_trainable = "adam" in learner.solvers and s.solver != "lbfgs" and learner.decodes
    if not (is_affine(learner) and is_trainable) or coder.weights.scaling.is_compressed:
        raise UsageError(
            f"{flag('init')} needs a learner with the usual `encode` and a decoder, which is "
            "trained by minibatches on rows whose tails are not compressed."
        )
    return s


def compare_origins(init: str, data: Dataset) -> list[str]:
    """A finding, if the saved model was trained on another hook or network than the data's."""
    origins = load_model(init).origin, data.harvested.origin if data.harvested else {}
    old, new = ((origin.get("hook_name"), origin.get("model_name")) for origin in origins)
    if None in (*old, *new) or old == new:
        return []
    finding = "The start was trained at {} of {}, but these rows are from {} of {}."
    return [finding.format(*old, *new)]
