"""The tasks of one trial of `classify`, and the model that they leave."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import UNLABELLED, Dataset, ImageSchema
from sae_jax.engine.tasks import ABSENT, Cost, Nothing, Task, host_stage
from sae_jax.models import encoders, networks
from sae_jax.models.autoencoder import Params
from sae_jax.models.encoders import Network
from sae_jax.models.linear import Affine
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Fit, Status
from sae_jax.reporting.metrics import Accuracy
from sae_jax.settings import Config, known
from sae_jax.studies import pretraining, training
from sae_jax.studies.classify import stages
from sae_jax.studies.classify.settings import ClassifySettings
from sae_jax.studies.classify.stages import (
    Classifying,
    Denoising,
    FineTuning,
    FirstLabels,
    Logistic,
)
from sae_jax.studies.holdout import Part, Rows, View, choose_share, parts, scale
from sae_jax.studies.model import outputs_of
from sae_jax.studies.study import Predictor
from sae_jax.studies.training import Dropout, Optimising


class Weights(NamedTuple):
    scaling: Scaling
    network: encoders.Weights | None = None
    linear: Affine | None = None
    linear_share: float = 0.0


def _last_hidden(model: tuple[Network, encoders.Weights], x: jax.Array) -> jax.Array:
    return model[0].last_hidden(model[1], x)


def _logits(layer: networks.Layer, features: jax.Array) -> jax.Array:
    return features @ layer["kernel"] + layer["bias"]


@dataclasses.dataclass(frozen=True)
class Classifier(Predictor):
    """A network, logistic regression, or a weighted mean of their logits."""

    network: Network | None
    weights: Weights

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        rows = self.weights.scaling.traced(x.reshape(len(x), -1))
        return self.network.last_hidden(known(self.weights.network), rows) if self.network else rows

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        if self.network is None:
            return self.weights.scaling.rows(x)
        model = self.network, known(self.weights.network)
        return in_batches(_last_hidden, model, x, prepare=self.weights.scaling.rows)

    def outputs(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        w = self.weights
        if w.network is None:
            return known(w.linear)(features)
        logits = in_batches(_logits, w.network.layers[-1], features)
        if w.linear is None:
            return logits
        return logits + w.linear_share * (w.linear(w.scaling.rows(x)) - logits)


class Trained(NamedTuple):
    weights: Weights
    status: Status
    validation: float | None
    fit: Fit[encoders.Weights] | None
    """The network that had validation rows."""
    stack: list[Fit[Params]]
    ridge: float | None
    training_labels: int
    validation_labels: int


class Concluding(Config):
    network: Network | None
    linear: float | None
    labels: FirstLabels


@host_stage
def conclude(
    c: Concluding,
    _: Report,
    part: Part,
    scaling: Scaling,
    fit: Fit[encoders.Weights] | None,
    logistic: Logistic | None,
    chosen: Trained | None,
    *stack: Fit[Params],
) -> Trained:
    """Weigh the network against the linear model, or do as `chosen` did on fewer rows."""
    weights = Weights(scaling, fit and fit.params, logistic and logistic.affine, c.linear or 0.0)  # type: ignore[arg-type]
    status = Status.first_fault(*(one.status for one in (*stack, fit) if one))
    ridge, count = logistic.ridge if logistic else None, len(c.labels.rows(part.train))
    if chosen is not None:
        weights = weights._replace(linear_share=chosen.weights.linear_share)
        status = Status.first_fault(chosen.status, status)
        return chosen._replace(weights=weights, status=status, ridge=ridge, training_labels=count)

    def logits(share: float) -> np.ndarray:
        return outputs_of(
            Classifier(c.network, weights._replace(linear_share=share)), part.validation.x
        )

    truth = part.validation.y
    if fit and logistic and c.linear is None:
        share = choose_share(logits(0), logits(1), lambda mixed: stages.cross_entropy(mixed, truth))
        weights = weights._replace(linear_share=share)
    score = Accuracy().score(logits(weights.linear_share), truth)
    return Trained(weights, status, score, fit, [*stack], ridge, count, len(truth))


def network_of(s: ClassifySettings, shape: tuple[int, ...], classes: int) -> Network | None:
    return None if s.method == "linear" else training.network_of(s, shape, classes)


def _network_task(
    s: ClassifySettings,
    part: Part,
    network: Network,
    inputs: tuple[Task[object], ...],
) -> Task[Fit[encoders.Weights]]:
    optimising, widths = Optimising.of(s), [math.prod(network.shape), *network.widths]
    if s.method == "stacked" and s.penalise == "autoencoder":
        optimising = optimising.replace(l1=0.0, l2=0.0)
    classifying = Classifying.of(
        s, network=network, optimising=optimising, by_loss=part.is_refitted
    )
    length = optimising.batch_size, optimising.epochs
    if s.method == "ladder":
        cost = training.cost(widths, len(part.train), *length, copies=3)
        return stages.train_ladder(Denoising.of(s, classifying=classifying), *inputs, cost=cost)
    cost = training.cost(widths, s.labelled or int(np.sum(part.train.y != UNLABELLED)), *length)
    checks = 2 * min(optimising.epochs, 100) * len(part.validation) * networks.weight_count(widths)
    config = FineTuning(classifying=classifying, dropout=Dropout.of(s))
    return stages.fine_tune(config, *inputs, cost=cost._replace(flops=cost.flops + checks))


def plan(s: ClassifySettings, data: Dataset) -> Task[Trained]:
    first, together = parts(s, data, limited=s.labelled is not None)
    schema = data.schemas[0]
    width, network = math.prod(schema.shape), network_of(s, schema.shape, len(data.classes))
    scaling, labels = scale(View(), first.task), FirstLabels.of(s, classes=len(data.classes))

    def examples(part: Part) -> Task[Rows]:
        cost = Cost(400 * part.train.x.size, 2 * part.train.x.nbytes)
        return stages.examples(Nothing(), part.task, scaling, cost=cost)

    stack = []
    if s.method == "stacked":
        bounded, penalised = isinstance(schema, ImageSchema), s.penalise != "classifier"
        shape = len(first.train), width
        stack = pretraining.stack_tasks(s, examples(first), shape, bounded, penalised=penalised)

    def fitted(part: Part, guide: Task[object]) -> Task[object]:
        if network is None:
            return ABSENT
        known_labels = stages.labels(labels, part.task, scaling, guide)
        inputs = examples(part), known_labels, *stack
        return _network_task(s, part, network, inputs)

    def concluded(part: Part, fit: Task[object], chosen: Task[object]) -> Task[Trained]:
        rows, logistic = len(labels.rows(part.train)), ABSENT
        if network is None or s.linear != 0:
            rank = min(rows, width)
            cost = Cost(rows * width * (6 * rank + 20_000), 12 * rows * width + 32 * rank**2)
            logistic = stages.fit_logistic(labels, part.task, scaling, cost=cost)  # type: ignore[assignment]
        config = Concluding(network=network, linear=s.linear if network else 1.0, labels=labels)
        return conclude(config, part.task, scaling, fit, logistic, chosen, *stack)

    fit = fitted(first, ABSENT)
    chosen = concluded(first, fit, ABSENT)
    return chosen if together is None else concluded(together, fitted(together, fit), chosen)
