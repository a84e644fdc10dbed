"""The tasks of one trial of `classify`, and the model that they leave."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from sae_jax.data import UNLABELLED, Dataset, ImageSchema, JoinedSchema, Schema
from sae_jax.engine.tasks import ABSENT, Cost, NoConfig, Task, host_stage
from sae_jax.models import encoders, networks
from sae_jax.models.autoencoder import Params
from sae_jax.models.encoders import Network
from sae_jax.models.factors import Factors
from sae_jax.models.linear import Affine
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Fit, Status
from sae_jax.reporting.metrics import Accuracy
from sae_jax.settings import Config, not_none
from sae_jax.studies import pretraining, training
from sae_jax.studies.classify import stages
from sae_jax.studies.classify.settings import LINEAR, ClassifySettings
from sae_jax.studies.classify.stages import (
    Classifying,
    Denoising,
    FineTuning,
    FirstLabels,
    Logistic,
    Selecting,
)
from sae_jax.studies.fallback import rival_of
from sae_jax.studies.holdout import PaddedRows, TrainingData, ViewConfig, parts, scale
from sae_jax.studies.predictor import Predictor, ViewEncoder
from sae_jax.studies.selection import (
    Fitted,
    Guide,
    choose_and_refit,
    choose_blend,
    choose_sharpness,
    cross_entropy,
)
from sae_jax.studies.training import DropoutConfig, OptimizerConfig


class Weights(NamedTuple):
    scaling: Scaling
    network: encoders.NetworkWeights | None = None
    linear: Affine | None = None
    linear_share: float = 0.0
    sharpness: float = 1.0
    """What the logits are multiplied by, on their way to probabilities."""
    factors: Factors | None = None
    """Of a model of several views."""


def _last_hidden(model: tuple[Network, encoders.NetworkWeights], x: jax.Array) -> jax.Array:
    return model[0].last_hidden(model[1], x)


def _logits(layer: networks.Layer, features: jax.Array) -> jax.Array:
    return features @ layer["kernel"] + layer["bias"]


@dataclasses.dataclass(frozen=True)
class Classifier(Predictor):
    """A network, logistic regression, or a weighted mean of their logits."""

    network: Network | None
    weights: Weights

    @property
    def shares(self) -> dict[str, float]:
        return {"linear_share": self.weights.linear_share}

    def encoder(self, view: int) -> ViewEncoder[tuple[Network, encoders.NetworkWeights] | None]:
        model = (self.network, not_none(self.weights.network)) if self.network else None
        return ViewEncoder(self.weights.scaling, _last_hidden if model else None, model)  # type: ignore[arg-type]

    def completed(self, x: np.ndarray) -> np.ndarray:
        return stages.completed(x, self.weights.factors, self.weights.scaling)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return super().features(self.completed(x), view)

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(self.weights.sharpness * np.float64(outputs), axis=1)

    def head(self, features: np.ndarray) -> np.ndarray:
        if (network := self.weights.network) is None:
            return not_none(self.weights.linear)(features)
        return in_batches(_logits, network.layers[-1], features)

    def blended(self, x: np.ndarray) -> dict[str, np.ndarray]:
        w = self.weights
        if not (w.network and w.linear):
            return {}
        return {"linear_share": w.linear(w.scaling.rows(self.completed(x)))}


class Details(NamedTuple):
    stack: list[Fit[Params]]
    by_loss: bool
    """Whether the validation loss chose the epoch, and not the accuracy."""


Trained = Fitted[Weights, Details]


class Concluding(Config):
    network: Network | None
    linear: float | None
    labels: FirstLabels


@host_stage
def conclude(
    c: Concluding,
    _: Report,
    part: TrainingData,
    scaling: Scaling,
    fit: Fit[encoders.NetworkWeights] | None,
    logistic: Logistic | None,
    factors: Factors | None,
    *stack: Fit[Params],
) -> Trained:
    """Weigh the network against the linear model."""
    weights = Weights(scaling, fit and fit.params, logistic and logistic.affine)  # type: ignore[arg-type]
    weights = weights._replace(factors=factors)
    choices = choose_blend(
        Classifier(c.network, weights),
        part.validation.x,
        {"linear_share": c.linear},
        functools.partial(cross_entropy, y=part.validation.y),
        functools.partial(Accuracy().score, truth=part.validation.y),
    )
    if not part.is_refitted and choices.score is not None:
        choices = choices._replace(merit=choices.score)
    if c.network and choices.rows:  # Smoothed labels and early stopping leave it too doubtful.
        blend = Classifier(c.network, weights._replace(linear_share=choices.shares["linear_share"]))
        sharpness, _losses = choose_sharpness(blend.outputs(part.validation.x), part.validation.y)
        choices = choices._replace(shares={**choices.shares, "sharpness": sharpness})
    columns: dict[str, object] = {
        "chosen_ridge": logistic.ridge if logistic else None,
        **({"chosen_keep": logistic.keep} if logistic and logistic.keep else {}),
        "training_labels": len(c.labels.rows(part.train)),
    }
    return Fitted(
        weights._replace(**choices.shares),  # type: ignore[arg-type]
        Status.first_fault(*(one.status for one in (*stack, fit) if one)),
        choices.with_network(fit),
        columns,
        Details([*stack], part.is_refitted),
    )


def widths_of(schema: Schema) -> tuple[int, ...]:
    """Of each view."""
    views = schema.views.values() if isinstance(schema, JoinedSchema) else [schema]
    return tuple(math.prod(view.shape) for view in views)


def network_of(s: ClassifySettings, shape: tuple[int, ...], classes: int) -> Network | None:
    return None if s.method in LINEAR else training.network_of(s, shape, classes)


def _network_task(
    s: ClassifySettings,
    part: TrainingData,
    network: Network,
    inputs: tuple[Task[object], ...],
) -> Task[Fit[encoders.NetworkWeights]]:
    optimising, widths = OptimizerConfig.of(s), [math.prod(network.shape), *network.widths]
    if s.method == "stacked" and s.penalise == "autoencoder":
        optimising = optimising.replace(l1=0.0, l2=0.0)
    classifying = Classifying.of(
        s, network=network, optimising=optimising, by_loss=part.is_refitted
    )
    length = optimising.batch_size, optimising.epochs
    if s.method == "ladder":
        cost = training.cost(widths, len(part.train), *length, copies=3)
        return stages.train_ladder(Denoising.of(s, classifying=classifying), *inputs, cost=cost)
    cost = training.cost(
        widths,
        s.labelled or int(np.sum(part.train.y != UNLABELLED)),
        *length,
        copies=not_none(s.members),
    )
    checks = 2 * min(optimising.epochs, 100) * len(part.validation) * networks.weight_count(widths)
    config = FineTuning.of(s, classifying=classifying, dropout=DropoutConfig.of(s))
    return stages.fine_tune(config, *inputs, cost=cost._replace(flops=cost.flops + checks))


def plan(s: ClassifySettings, data: Dataset) -> Task[Trained]:
    first, together = parts(s, data, limited=s.labelled is not None)
    schema = data.schemas[0]
    width, network = math.prod(schema.shape), network_of(s, schema.shape, len(data.classes))
    scaling, labels = scale(ViewConfig(), first.task), FirstLabels.of(s, classes=len(data.classes))

    def rows_of(
        part: TrainingData, sparse: Task[object] = ABSENT
    ) -> tuple[Task[TrainingData], Task[object]]:
        """With every view in each row, and the factors that fill those in."""
        if not isinstance(schema, JoinedSchema):
            return part.task, ABSENT
        factors = stages.factors(NoConfig(), part.task, scaling, sparse)
        return stages.complete(NoConfig(), part.task, scaling, factors), factors

    def examples(part: TrainingData) -> Task[PaddedRows]:
        cost = Cost(400 * part.train.x.size, 2 * part.train.x.nbytes)
        return stages.examples(NoConfig(), rows_of(part)[0], scaling, cost=cost)

    stack = []
    if s.method == "stacked":
        bounded, penalised = isinstance(schema, ImageSchema), s.penalise != "classifier"
        shape = len(first.train), width
        stack = pretraining.stack_tasks(s, examples(first), shape, bounded, penalised=penalised)

    def fitted(part: TrainingData, guide: Guide) -> Task[Trained]:
        fit: Task[object] = ABSENT
        logistic: Task[object] = ABSENT
        rank = min(count := len(labels.rows(part.train)), width)
        cost = Cost(count * width * (6 * rank + 20_000), 12 * count * width + 32 * rank**2)
        if s.method == "sparse":
            selecting = Selecting(labels=labels, widths=widths_of(schema), keep=s.keep)
            logistic = stages.fit_sparse(selecting, part.task, scaling, cost=cost)
        rows, factors = rows_of(part, logistic)
        if network is not None:
            known_labels = stages.labels(labels, rows, scaling, guide.budget)
            fit = _network_task(s, part, network, (examples(part), known_labels, *stack))
        if s.method == "linear" or (network and s.linear != 0):
            logistic = stages.fit_logistic(labels, rows, scaling, cost=cost)
        config = Concluding(network=network, linear=s.linear if network else 1.0, labels=labels)
        return conclude(config, part.task, scaling, fit, logistic, factors, *stack)

    rival = rival_of(s)
    return choose_and_refit(fitted, first, together, plan(rival, data) if rival else None)
