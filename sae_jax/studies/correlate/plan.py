"""The tasks of one trial of `correlate`, and the model that they leave."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import Dataset, Schema, Split
from sae_jax.engine.tasks import Cost, Task, host_stage
from sae_jax.models.encoders import Network
from sae_jax.models.linear import CCAPath
from sae_jax.models.objectives import OBJECTIVES
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report
from sae_jax.ops.correlation import Projection, column_correlations, project
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Status
from sae_jax.reporting.metrics import TotalCorrelation
from sae_jax.settings import Config, known
from sae_jax.studies import predictor, training, views
from sae_jax.studies.correlate import stages
from sae_jax.studies.correlate.settings import CorrelateSettings
from sae_jax.studies.correlate.stages import (
    ClosedForm,
    Codes,
    Deep,
    Encoder,
    FullBatch,
    Kernel,
    Linear,
    Minibatches,
)
from sae_jax.studies.fallback import rival_of
from sae_jax.studies.holdout import Part, View, parts, scale
from sae_jax.studies.selection import Choices, Fitted, Guide, choose_and_refit
from sae_jax.studies.training import Dropout, Optimising


class Weights(NamedTuple):
    scalings: list[Scaling]
    views: list[Encoder]


class Networks(Config):
    first: Network | None = None
    second: Network | None = None

    def __getitem__(self, view: int) -> Network | None:
        return (self.first, self.second)[view]


def _variates(model: tuple[Network | None, Encoder], x: jax.Array) -> jax.Array:
    network, encoder = model
    if network is not None:
        x = network.outputs(known(encoder.network), x)
    elif encoder.basis is not None:
        x = kernels.similarities(x, "rbf", encoder.basis)
    return project(x, known(encoder.cca))


@dataclasses.dataclass(frozen=True)
class Correlator(predictor.Predictor):
    networks: Networks
    weights: Weights

    def encoder(self, view: int) -> predictor.Encoder[tuple[Network | None, Encoder]]:
        model = self.networks[view], self.weights.views[view]
        return predictor.Encoder(self.weights.scalings[view], _variates, model)


Trained = Fitted[Weights, list[np.ndarray]]
"""Its details are both views' codes of the validation rows."""


class Concluding(Config):
    networks: Networks
    linear: Linear


def _with_cca(c: Concluding, weights: Weights, train: Split) -> list[Encoder]:
    """The networks' encoders, each followed by the linear CCA of their training codes."""
    width = known(c.networks.first).widths[-1]
    unchanged = Projection(np.zeros(width), np.eye(width))
    bare = weights._replace(views=[view._replace(cca=unchanged) for view in weights.views])
    model = Correlator(c.networks, bare)
    a, b = (np.nan_to_num(model.features(x, view)) for view, x in enumerate(train.arrays))
    ccas = CCAPath(a, b, c.linear.components).at(float(known(c.linear.ridge)))
    return [view._replace(cca=cca) for view, cca in zip(weights.views, ccas, strict=True)]


@host_stage
def conclude(
    c: Concluding, _: Report, part: Part, codes: Codes | ClosedForm, *scalings: Scaling
) -> Trained:
    fit, ridge = (None, codes.ridge) if isinstance(codes, ClosedForm) else (codes, None)
    encoders = codes.params
    if c.networks.first:
        encoders = _with_cca(c, Weights([*scalings], encoders), part.train)
    model = Correlator(c.networks, Weights([*scalings], encoders))
    held_out = [model.features(x, view) for view, x in enumerate(part.validation.arrays)]
    choices = Choices(TotalCorrelation().score(*held_out), len(part.validation)).with_network(fit)
    if choices.score is not None:
        # No blend softens a wrong choice here, so a network must win by a standard error.
        variances = (1 - column_correlations(*held_out) ** 2) ** 2 / choices.rows
        choices = choices._replace(merit=choices.score, doubt=float(variances.sum()) ** 0.5)
    status = Status(int(fit.status)) if fit else Status.OK
    return Fitted(model.weights, status, choices, {"chosen_ridge": ridge}, held_out)


def networks_of(s: CorrelateSettings, schemas: Sequence[Schema]) -> Networks:
    if s.method in ("cca", "kcca"):
        return Networks()
    first, second = (
        training.network_of(s, schema.shape, known(s.outputs), hidden)
        for schema, hidden in zip(schemas, (s.layers, s.layers2), strict=True)
    )
    return Networks(first=first, second=second)


def _codes(
    s: CorrelateSettings, part: Part, scalings: list[Task[Scaling]], guide: Guide
) -> Task[Codes | ClosedForm]:
    rows, inputs, linear = len(part.train), max(views.widths_of(part.schemas)), Linear.of(s)
    if s.method in ("cca", "kcca"):
        rank = min(inputs if s.method == "cca" else s.landmarks, rows)
        cost = Cost(
            (10 * max(rows, inputs) + 200 * rank) * rank**2, 8 * rank * (rows + inputs + 6 * rank)
        )
        if s.method == "cca":
            return stages.linear_cca(linear, part.task, *scalings, cost=cost)
        return stages.kernel_cca(Kernel.of(s, linear=linear), part.task, *scalings, cost=cost)
    networks, decodes = networks_of(s, part.schemas), s.method == "correlated_ae"
    deep = Deep(
        first=known(networks.first),
        second=known(networks.second),
        objective=OBJECTIVES.choose(s.objective, s.values, components=s.components, ridge=s.ridge),
        linear=linear,
        leverage=s.leverage if s.solver == "minibatch" else 0.0,
        correlation_weight=s.correlation_weight if decodes else None,
    )
    length = known(s.batch_size), known(s.epochs)
    cost = training.cost([inputs, *deep.first.widths], rows, *length, copies=4 if decodes else 2)
    is_padded = part.is_refitted and s.solver == "minibatch"
    pairs = views.pairs_task(part, None, scalings, padded=is_padded)
    if s.solver == "lbfgs":
        return stages.deep_cca_by_lbfgs(FullBatch.of(s, deep=deep), pairs, cost=cost)
    warping = views.warping(s.warp, part.schemas)
    config = Minibatches.of(
        s, deep=deep, optimising=Optimising.of(s), dropout=Dropout.of(s), warping=warping
    )
    return stages.deep_cca(config, pairs, guide.budget, cost=cost)


def plan(s: CorrelateSettings, data: Dataset) -> Task[Trained]:
    config, rival = (
        Concluding(networks=networks_of(s, data.schemas), linear=Linear.of(s)),
        rival_of(s),
    )

    def fitted(part: Part, guide: Guide) -> Task[Trained]:
        scalings = [scale(View(view=view), part.task) for view in (0, 1)]
        return conclude(config, part.task, _codes(s, part, scalings, guide), *scalings)

    return choose_and_refit(fitted, *parts(s, data), plan(rival, data) if rival else None)
