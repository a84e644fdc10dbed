"""The tasks of one trial of `correlate`, and the model that they leave."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import Dataset, Schema, Split
from sae_jax.engine.tasks import Cost, Task, host_stage
from sae_jax.models.canonical import CanonicalPath, filled
from sae_jax.models.encoders import Network
from sae_jax.models.objectives import OBJECTIVES
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report
from sae_jax.ops.correlation import Projection, mean_correlations, project
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Status
from sae_jax.settings import Config, not_none, traced
from sae_jax.studies import predictor, training, views
from sae_jax.studies.correlate import stages
from sae_jax.studies.correlate.settings import CLOSED_FORM, CorrelateSettings
from sae_jax.studies.correlate.stages import (
    ClosedForm,
    Codes,
    Deep,
    Encoder,
    FullBatch,
    Kernel,
    Linear,
    Minibatches,
    Penalised,
)
from sae_jax.studies.fallback import rival_of
from sae_jax.studies.holdout import TrainingData, ViewConfig, parts, scale
from sae_jax.studies.selection import Choices, Fitted, Guide, choose_and_refit
from sae_jax.studies.training import DropoutConfig, OptimizerConfig


class Weights(NamedTuple):
    scalings: list[Scaling]
    views: list[Encoder]


Networks = tuple[Network | None, ...]
"""One for each view."""


def _variates(model: tuple[Network | None, Encoder], x: jax.Array) -> jax.Array:
    network, encoder = model
    if network is not None:
        x = network.outputs(not_none(encoder.network), x)
    elif encoder.basis is not None:
        x = kernels.similarities(x, "rbf", encoder.basis)
    return project(x, not_none(encoder.cca))


@dataclasses.dataclass(frozen=True)
class Correlator(predictor.Predictor):
    networks: Networks
    weights: Weights

    def encoder(self, view: int) -> predictor.ViewEncoder[tuple[Network | None, Encoder]]:
        model = self.networks[view], self.weights.views[view]
        return predictor.ViewEncoder(self.weights.scalings[view], _variates, model)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        own = self.weights.views[view]
        if self.networks[view] or own.basis:
            return super().features(x, view)
        # One product takes less time than compiling it would.
        rows, (mean, projection) = self.weights.scalings[view].rows(x), not_none(own.cca)
        return (rows - np.asarray(mean, rows.dtype)) @ np.asarray(projection, rows.dtype)

    def scores(self, split: Split) -> np.ndarray:
        """(rows, views, components), with the mean where a row lacks a view."""
        views = (self.features(x, view) for view, x in enumerate(split.arrays))
        return np.stack([*map(filled, views, split.present.T, strict=True)], axis=1)


Trained = Fitted[Weights, np.ndarray]
"""Its details are each component's correlation on the validation rows."""


class Concluding(Config):
    networks: Networks = traced()
    linear: Linear
    sparse: bool


def _with_cca(c: Concluding, weights: Weights, train: Split) -> list[Encoder]:
    """The networks' encoders, each followed by the linear CCA of their training codes."""
    width = not_none(c.networks[0]).widths[-1]
    unchanged = Projection(np.zeros(width), np.eye(width))
    bare = weights._replace(views=[view._replace(cca=unchanged) for view in weights.views])
    codes = np.nan_to_num(Correlator(c.networks, bare).scores(train)).swapaxes(0, 1)
    found = CanonicalPath([*codes], c.linear.components).at(float(not_none(c.linear.ridge)))
    return [
        view._replace(cca=own.projection) for view, own in zip(weights.views, found, strict=True)
    ]


@host_stage
def conclude(
    c: Concluding, _: Report, part: TrainingData, codes: Codes | ClosedForm, *scalings: Scaling
) -> Trained:
    fit, penalty = (None, codes.penalty) if isinstance(codes, ClosedForm) else (codes, None)
    encoders = codes.params
    if c.networks[0]:
        encoders = _with_cca(c, Weights([*scalings], encoders), part.train)
    model, rows = Correlator(c.networks, Weights([*scalings], encoders)), len(part.validation)
    spectrum = mean_correlations(model.scores(part.validation), part.validation.present)
    choices = Choices(float(spectrum.sum()) if rows else None, rows).with_network(fit)
    if choices.score is not None:
        # No blend softens a wrong choice here, so a network must win by a standard error.
        doubt = float(np.sum((1 - spectrum**2) ** 2) / rows) ** 0.5
        choices = choices._replace(merit=choices.score, doubt=doubt)
    status = Status(int(fit.status)) if fit else Status.OK
    chosen: dict[str, object] = {"chosen_ridge": None if c.sparse else penalty}
    chosen |= {"chosen_keep": int(not_none(penalty))} if c.sparse else {}
    return Fitted(model.weights, status, choices, chosen, spectrum)


def networks_of(s: CorrelateSettings, schemas: Sequence[Schema]) -> Networks:
    if s.method in CLOSED_FORM:
        return (None,) * len(schemas)
    return tuple(
        training.network_of(s, schema.shape, not_none(s.outputs), s.layers2 if view else s.layers)
        for view, schema in enumerate(schemas)
    )


def _codes(
    s: CorrelateSettings, part: TrainingData, scalings: list[Task[Scaling]], guide: Guide
) -> Task[Codes | ClosedForm]:
    rows, inputs, linear = len(part.train), max(views.widths_of(part.schemas)), Linear.of(s)
    if s.method in CLOSED_FORM:
        rank, count = min(s.landmarks if s.method == "kcca" else inputs, rows), len(scalings)
        flops = (5 * max(rows, inputs) + 100 * rank) * count * rank**2
        cost = Cost(flops, 4 * count * rank * (rows + inputs + 6 * rank))
        if s.method == "kcca":
            return stages.kernel_cca(Kernel.of(s, linear=linear), part.task, *scalings, cost=cost)
        penalty = {"cca": s.ridge, "pls": math.inf, "sparse": s.keep}[not_none(s.method)]
        config = Penalised.of(s, sparse=s.method == "sparse", penalty=penalty)
        return stages.linear_cca(config, part.task, *scalings, cost=cost)
    networks, decodes = networks_of(s, part.schemas), s.method == "correlated_ae"
    deep = Deep(
        networks=tuple(map(not_none, networks)),
        objective=OBJECTIVES.choose(s.objective, s.values, components=s.components, ridge=s.ridge),
        linear=linear,
        leverage=s.leverage if s.solver == "minibatch" else 0.0,
        correlation_weight=s.correlation_weight if decodes else None,
    )
    length, copies = (not_none(s.batch_size), not_none(s.epochs)), len(networks) * (1 + decodes)
    cost = training.cost([inputs, *deep.networks[0].widths], rows, *length, copies=copies)
    is_padded = part.is_refitted and s.solver == "minibatch"
    pairs = views.pairs_task(part, None, scalings, padded=is_padded)
    if s.solver == "lbfgs":
        return stages.deep_cca_by_lbfgs(FullBatch.of(s, deep=deep), pairs, cost=cost)
    warping = views.warping(s.warp, part.schemas)
    minibatches = Minibatches.of(
        s, deep=deep, optimising=OptimizerConfig.of(s), dropout=DropoutConfig.of(s), warping=warping
    )
    return stages.deep_cca(minibatches, pairs, guide.budget, cost=cost)


def plan(s: CorrelateSettings, data: Dataset) -> Task[Trained]:
    networks, rival = networks_of(s, data.schemas), rival_of(s)
    config = Concluding(networks=networks, linear=Linear.of(s), sparse=s.method == "sparse")

    def fitted(part: TrainingData, guide: Guide) -> Task[Trained]:
        scalings = [scale(ViewConfig(view=view), part.task) for view in range(len(networks))]
        return conclude(config, part.task, _codes(s, part, scalings, guide), *scalings)

    return choose_and_refit(fitted, *parts(s, data), plan(rival, data) if rival else None)
