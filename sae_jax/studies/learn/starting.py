"""`--init`: a dictionary to start from."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import jax
import numpy as np

from sae_jax.data import Dataset, TableSchema
from sae_jax.data.harvested import Origin
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError, flag
from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import export_of, is_affine
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import not_none
from sae_jax.studies.learn.coder import Coder, Weights, in_units, learner_of
from sae_jax.studies.learn.settings import BASELINES, LearnSettings
from sae_jax.studies.learn.tiling import Tiling

if TYPE_CHECKING:
    from sae_jax.studies.model import Model

_DIGEST = re.compile(r" \([0-9a-f]{8}\)$")
_MEASURED_ROWS = 2048
_INHERITED = ("learner", "hidden", "patch_size", "scale", "skip")


def _learner_name(model: Model) -> str:
    return cast(LearnSettings, model.settings).learner


def _path(init: str) -> str:
    return _DIGEST.sub("", init)


@functools.lru_cache(1)
def _model(path: str) -> Model:
    from sae_jax.studies.model import load

    model = load(path)
    if model.study != "learn" or _learner_name(model) in BASELINES:
        raise UsageError(f"{flag('init')} needs a dictionary that `learn` can train.")
    return model


def coder_of(s: LearnSettings) -> Coder:
    return cast(Coder, _model(_path(not_none(s.init))).predictor)


def origin_of(s: LearnSettings) -> Origin:
    return _model(_path(not_none(s.init))).origin


def implied(init: object) -> Mapping[str, object]:
    """The settings that continue a model. `init` gains its digest, so that a changed one is new."""
    _model.cache_clear()
    model, digest = _model(path := _path(os.fspath(cast(str, init)))), hashlib.sha256()
    for array in jax.tree.leaves(model.weights):
        digest.update(np.ascontiguousarray(array).data)
    values = {name: model.settings.values[name] for name in _INHERITED}
    # A trained dictionary needs none of the devices that help a new one to find its directions.
    calm = {"tied": False, "k_anneal": 1.0, "as_topk": 0.0}
    own = LEARNERS.specs(_learner_name(model))
    theirs = model.settings.options if model.knows_its_data else {}
    values |= {n: v for n, v in {**theirs, **calm}.items() if n in own}
    return values | {"precondition": False, "init": f"{path} ({digest.hexdigest()[:8]})"}


def _rows_of(tiling: Tiling) -> str:
    widths = " and ".join(f"{width:,}" for width in tiling.views or [tiling.width])
    return f"rows of {widths}" + (f" with targets of {tiling.target:,}" if tiling.target else "")


def resolve(s: LearnSettings, data: Dataset) -> LearnSettings:
    """Refuses a start that does not fit. `active` is the model's own, or else its L0 here."""
    model, coder, tiling = (
        _model(_path(not_none(s.init))),
        coder_of(s),
        Tiling.for_data(data, s.patch_size),
    )
    learner, kinds = coder.learner.build(), [*map(_rows_of, (coder.tiling, tiling))]
    if kinds[0] != kinds[1]:
        raise UsageError(f"{flag('init')} takes {kinds[0]}, and these are {kinds[1]}.")
    for then, now in zip(model.schemas, data.schemas, strict=True):
        if isinstance(then, TableSchema) and then.named and then.names != getattr(now, "names", 0):
            raise UsageError(f"{flag('init')} was trained on other columns, or in another order.")
    if tiling.views and [*model.views] != [*data.train.views]:
        raise UsageError(f"{flag('init')} has the views {listed(model.views)}, in that order.")
    if s.skip is not None and s.skip != ("skip" in coder.weights.params):
        raise UsageError(f"A skip path cannot be added to {flag('init')}, or taken from it.")
    form = export_of(learner)
    if s.active is None and form and "k" in form.config:
        s = s.replace(active=form.config["k"])
    elif s.active is None and model.knows_its_data:
        s = s.replace(active=model.settings.values["active"])
    elif s.active is None:
        codes = coder.sparse_codes(tiling.input_rows(data.train[:_MEASURED_ROWS])[:_MEASURED_ROWS])
        s = s.replace(active=max(1, round(codes.nnz / codes.shape[0])))
    is_alike = s.learner == _learner_name(model) or (
        s.learner not in BASELINES
        and form is not None
        and getattr(export_of(learner_of(s).build()), "architecture", None) == form.architecture
    )
    if not is_alike or s.hidden != learner.hidden or s.tied or s.precondition:
        raise UsageError(
            f"{flag('init')} is a {_learner_name(model)} of {learner.hidden:,} units. Omit "
            f"{flag('learner')}, {flag('hidden')}, {flag('tied')} and {flag('precondition')}."
        )
    is_trainable = "adam" in learner.solvers and s.solver != "lbfgs" and learner.decodes
    if not (is_affine(learner) and is_trainable) or coder.weights.scaling.bends:
        raise UsageError(
            f"{flag('init')} needs a learner with the usual `encode` and a decoder, which is "
            "trained by minibatches on rows whose tails are not compressed."
        )
    return s


def other_origin(s: LearnSettings, data: Dataset) -> list[str]:
    """A finding, if the start was trained at another place than these rows are from."""
    then, now = (
        (origin.get("hook_name"), origin.get("model_name"))
        for origin in (origin_of(s), data.harvested.origin if data.harvested else {})
    )
    if None in (*then, *now) or then == now:
        return []
    return [
        "The start was trained at {} of {}, but these rows are from {} of {}.".format(*then, *now)
    ]


def rescaled(weights: Weights, scaling: Scaling, target: Scaling | None) -> Params:
    """The same codes and outputs, from rows and targets that are scaled in another way."""
    if scaling.bends:
        raise UsageError(
            f"{flag('init')} cannot follow compressed tails. Give {flag('scale')}=shared."
        )
    params = in_units(weights, scaling, target or scaling)
    return jax.tree.map(lambda array: np.asarray(array, jax.numpy.result_type(float)), params)
