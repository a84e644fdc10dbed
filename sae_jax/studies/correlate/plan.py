"""The tasks of one trial of `correlate`, and the model that they leave."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import Dataset, Schema
from sae_jax.engine.tasks import ABSENT, Cost, Nothing, Task, host_stage
from sae_jax.models.encoders import Network
from sae_jax.models.objectives import OBJECTIVES
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.correlation import project
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import History, Status
from sae_jax.reporting.metrics import TotalCorrelation
from sae_jax.settings import Config, known
from sae_jax.studies import training, views
from sae_jax.studies.correlate import stages
from sae_jax.studies.correlate.settings import CorrelateSettings
from sae_jax.studies.correlate.stages import (
    Codes,
    Deep,
    Encoder,
    FullBatch,
    Kernel,
    Linear,
    LinearCodes,
    Minibatches,
)
from sae_jax.studies.holdout import Part, View, parts, scale
from sae_jax.studies.study import Predictor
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
class Correlator(Predictor):
    networks: Networks
    weights: Weights

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        rows = self.weights.scalings[view].traced(x.reshape(len(x), -1))
        return _variates((self.networks[view], self.weights.views[view]), rows)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        model = self.networks[view], self.weights.views[view]
        return in_batches(_variates, model, x, prepare=self.weights.scalings[view].rows)


class Trained(NamedTuple):
    weights: Weights
    status: Status
    validation: list[np.ndarray]
    """Both views' codes of the validation rows."""
    history: History
    ridge: float | None = None
    """Where it was chosen."""

    @property
    def score(self) -> float | None:
        return TotalCorrelation().score(*self.validation)


@host_stage
def conclude(
    c: Networks, _: Report, part: Part, codes: Codes | LinearCodes, *scalings: Scaling
) -> Trained:
    if isinstance(codes, LinearCodes):
        encoders = [Encoder(cca) for cca in codes.projections]
        status, history, ridge = Status.OK, {}, codes.ridge
    else:
        encoders, status, history, ridge = (
            codes.params,
            Status(int(codes.status)),
            codes.history,
            None,
        )
    model = Correlator(c, Weights([*scalings], encoders))
    validation = [model.features(x, view) for view, x in enumerate(part.validation.views)]
    return Trained(model.weights, status, validation, history, ridge)


@host_stage
def refitted(_: Nothing, __: Report, chosen: Trained, final: Trained) -> Trained:
    status = Status.first_fault(chosen.status, final.status)
    return chosen._replace(weights=final.weights, status=status, ridge=final.ridge)


def networks_of(s: CorrelateSettings, schemas: Sequence[Schema]) -> Networks:
    if s.method in ("cca", "kcca"):
        return Networks()
    first, second = (
        training.network_of(s, schema.shape, known(s.outputs), hidden)
        for schema, hidden in zip(schemas, (s.layers, s.layers2), strict=True)
    )
    return Networks(first=first, second=second)


def _codes(
    s: CorrelateSettings, part: Part, scalings: list[Task[Scaling]], guide: Task[object]
) -> Task[Codes | LinearCodes]:
    rows, inputs, linear = len(part.train), max(views.widths_of(part.schemas)), Linear.of(s)
    pairs = views.pairs_task(part, None, scalings)
    if s.method in ("cca", "kcca"):
        rank = min(inputs if s.method == "cca" else s.landmarks, rows)
        cost = Cost(
            (10 * max(rows, inputs) + 200 * rank) * rank**2, 8 * rank * (rows + inputs + 6 * rank)
        )
        if s.method == "cca":
            return stages.linear_cca(linear, part.task, *scalings, cost=cost)
        return stages.kernel_cca(Kernel.of(s, linear=linear), pairs, cost=cost)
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
    if s.solver == "lbfgs":
        return stages.deep_cca_by_lbfgs(FullBatch.of(s, deep=deep), pairs, cost=cost)
    warping = views.warping(s.warp, part.schemas)
    config = Minibatches(
        deep=deep, optimising=Optimising.of(s), dropout=Dropout.of(s), warping=warping
    )
    return stages.deep_cca(config, pairs, guide, cost=cost)


def plan(s: CorrelateSettings, data: Dataset) -> Task[Trained]:
    (first, together), networks = parts(s, data), networks_of(s, data.schemas)

    def trained(part: Part, guide: Task[object]) -> tuple[Task[object], Task[Trained]]:
        scalings = [scale(View(view=view), part.task) for view in (0, 1)]
        codes = _codes(s, part, scalings, guide)
        return codes, conclude(networks, part.task, codes, *scalings)

    codes, chosen = trained(first, ABSENT)
    return chosen if together is None else refitted(Nothing(), chosen, trained(together, codes)[1])
