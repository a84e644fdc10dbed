"""The networks of `classify`, the model that a trial leaves, and the tasks that fit it."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax

from sae_jax.data import UNLABELLED, ImageSchema, JoinedSchema
from sae_jax.engine.tasks import (
    ABSENT,
    Cost,
    NoConfig,
    Task,
    checkpointed,
    device_stage,
    host_stage,
)
from sae_jax.kernels.batches import ProgressCallback, in_batches
from sae_jax.kernels.blocks import map_blocks
from sae_jax.kernels.compiler import is_off
from sae_jax.models import ladder, networks
from sae_jax.models.autoencoder import Params
from sae_jax.models.encoders import NetworkArchitecture, NetworkWeights
from sae_jax.models.factors import FactorModel
from sae_jax.models.linear import Affine
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.minibatch import IndexStream, TrainingBudget, TrainingProblem, stateless
from sae_jax.optimize.process import Fit, Process, Terms
from sae_jax.reporting.metrics import Accuracy
from sae_jax.settings import Config, Scalar, not_none, traced
from sae_jax.studies import pretraining, selection, training
from sae_jax.studies.classify import linear
from sae_jax.studies.classify.linear import DiscriminantConfig, LabelsConfig, LinearClassifier
from sae_jax.studies.classify.settings import LINEAR, ClassifySettings
from sae_jax.studies.holdout import PaddedRows, TrainingData, ViewConfig, compact_rows, scale
from sae_jax.studies.predictor import Predictor, ViewEncoder
from sae_jax.studies.training import DropoutConfig, Indices, OptimizerConfig, Statistics, to_float

_NORMALISING_ROWS = 4096


class TrainingLabels(NamedTuple):
    """The only labels that a network sees: the first `labelled`, and the validation split's."""

    rows: PaddedRows
    y: jax.Array
    validation_x: jax.Array
    validation_y: PaddedRows
    budget: TrainingBudget


@host_stage
def examples(_: NoConfig, __: ProgressCallback, part: TrainingData, scaling: Scaling) -> PaddedRows:
    return part.pad_train(compact_rows(part.train.x, scaling))


@host_stage
def labels(
    c: LabelsConfig,
    _: ProgressCallback,
    part: TrainingData,
    scaling: Scaling,
    budget: TrainingBudget,
) -> TrainingLabels:
    rows = PaddedRows.of(c.rows(part.train), part.padded_labels)
    x, y = map(part.pad_validation, (scaling.rows(part.validation.x), part.validation.y))
    return TrainingLabels(rows, jax.device_put(part.train.y[rows.values]), x.values, y, budget)


class ClassifierConfig(Config):
    """What fine-tuning and the ladder share."""

    network: NetworkArchitecture
    optimizer: OptimizerConfig
    loss: str
    smoothing: Scalar = traced()
    stops_by_loss: bool
    """Whether the validation loss chooses the epoch, since too few rows validate for accuracy."""

    def losses(self, logits: jax.Array, y: jax.Array) -> jax.Array:
        targets = jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype)
        if not is_off(self.smoothing):
            targets = optax.smooth_labels(targets, self.smoothing)
        if self.loss == "squared":
            return jnp.sum((jax.nn.softmax(logits) - targets) ** 2, axis=1)
        return optax.softmax_cross_entropy(logits, targets)

    def train[P, S](
        self,
        problem: TrainingProblem[P, S, NetworkWeights],
        streams: list[IndexStream],
        seen: TrainingLabels,
    ) -> Process[Fit[NetworkWeights]]:
        def score(weights: NetworkWeights) -> jax.Array:
            forward, y = functools.partial(self.network.outputs, weights), seen.validation_y
            logits = map_blocks(forward, seen.validation_x, self.network.block_rows)
            if self.stops_by_loss:
                return y.mean(-self.replace(smoothing=0.0).losses(logits, y.values))
            return y.mean(logits.argmax(axis=1) == y.values)

        scorer = score if len(seen.validation_x) else None
        return training.train(self.optimizer, problem, streams, score=scorer, budget=seen.budget)


class FineTuneConfig(Config):
    classifier: ClassifierConfig
    dropout: DropoutConfig
    centre: bool
    bins: int
    members: int


@checkpointed
@device_stage
def fine_tune(
    c: FineTuneConfig, x: PaddedRows, seen: TrainingLabels, *stack: Fit[Params]
) -> Process[Fit[NetworkWeights]]:
    """Train a network on the labels, starting from the pre-trained `stack` if there is one."""
    network, inputs = c.classifier.network, training.fit_inputs(x.values, c.centre, c.bins)
    if c.bins:
        network = network.replace(shape=(x.values.shape[1] * (c.bins + 1),))

    def init(key: jax.Array) -> tuple[NetworkWeights, Statistics]:
        weights, statistics = network.init(key)
        *hidden, output = weights.layers
        hidden = [fit.params["encoder"] for fit in stack] or hidden
        return weights._replace(layers=[*hidden, jax.tree.map(jnp.zeros_like, output)]), statistics

    def step(
        weights: NetworkWeights, statistics: Statistics, key: jax.Array, rows: Indices
    ) -> tuple[Terms, Statistics]:
        batch, y = to_float(x.values[seen.rows.values[rows[0]]]), seen.y[rows[0]]
        logits, statistics = network.train(weights, statistics, inputs(batch), c.dropout.noise(key))
        return {"classification": c.classifier.losses(logits, y).mean()}, statistics

    member = TrainingProblem(init, step, NetworkWeights.with_statistics)
    problem = training.ensemble(member, c.members).then(inputs.fold_into)
    return c.classifier.train(problem, [seen.rows.stream(c.classifier.optimizer.batch_size)], seen)


class LadderConfig(Config):
    classifier: ClassifierConfig
    noise: Scalar = traced()
    denoising: Scalar = traced()


@checkpointed
@device_stage
def train_ladder(
    c: LadderConfig, all_rows: PaddedRows, seen: TrainingLabels
) -> Process[Fit[NetworkWeights]]:
    """Train a ladder network, which denoises all rows while it classifies the labelled ones."""
    x, batch_size = all_rows.values, c.classifier.optimizer.batch_size
    network = ladder.Ladder((x.shape[1], *c.classifier.network.widths))
    streams = [all_rows.stream(batch_size)]
    if len(seen.y) < len(x):
        streams.append(seen.rows.stream(max(2, batch_size // 2)))

    def loss(params: ladder.Params, key: jax.Array, rows: Indices) -> Terms:
        def noisy_pass(batch: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return network.bind({"params": params})(batch, key, c.noise)

        clean, (first, second) = to_float(x[rows[0]]), jax.random.split(key)
        logits, denoised = noisy_pass(clean, first)
        if len(rows) > 1:
            logits, _ = noisy_pass(to_float(x[seen.rows.values[rows[1]]]), second)
        return {
            "classification": c.classifier.losses(logits, seen.y[rows[-1]]).mean(),
            "denoising": c.denoising * jnp.mean((denoised - clean) ** 2),
        }

    def export(params: ladder.Params) -> NetworkWeights:
        return NetworkWeights(ladder.to_layers(params, to_float(x[:_NORMALISING_ROWS])))

    problem = stateless(lambda key: network.init(key, to_float(x[:2]), key, 0.0)["params"], loss)
    return c.classifier.train(problem.then(export), streams, seen)


class ClassifyWeights(NamedTuple):
    scaling: Scaling
    network: NetworkWeights | None = None
    linear: Affine | None = None
    linear_share: float = 0.0
    sharpness: float = 1.0
    """The inverse temperature of the softmax."""
    factors: FactorModel | None = None
    """These impute missing views, in a model of several views."""

    def imputed(self, x: np.ndarray) -> np.ndarray:
        return linear.impute(x, self.factors, self.scaling)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        return self.scaling.rows(self.imputed(x))


def _last_hidden(model: tuple[NetworkArchitecture, NetworkWeights], x: jax.Array) -> jax.Array:
    return model[0].last_hidden(model[1], x)


def _logits(layer: networks.Layer, features: jax.Array) -> jax.Array:
    return features @ layer["kernel"] + layer["bias"]


@dataclasses.dataclass(frozen=True)
class ClassifyPredictor(Predictor):
    """A network, a linear model, or a weighted mean of their logits."""

    network: NetworkArchitecture | None
    weights: ClassifyWeights

    @property
    def shares(self) -> dict[str, float]:
        return {"linear_share": self.weights.linear_share}

    def encoder(self, view: int) -> ViewEncoder[tuple[NetworkArchitecture, NetworkWeights] | None]:
        model = (self.network, not_none(self.weights.network)) if self.network else None
        return ViewEncoder(self.weights.scaling, _last_hidden if model else None, model)  # type: ignore[arg-type]

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        return super().features(self.weights.imputed(x), view)

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(self.weights.sharpness * np.float64(outputs), axis=1)

    def head(self, features: np.ndarray) -> np.ndarray:
        if (network := self.weights.network) is None:
            return not_none(self.weights.linear)(features)
        return in_batches(_logits, network.layers[-1], features)

    def blended(self, x: np.ndarray) -> dict[str, np.ndarray]:
        w = self.weights
        return {"linear_share": w.linear(w.scaled(x))} if w.network and w.linear else {}


class ClassifyDetails(NamedTuple):
    stack: list[Fit[Params]]
    stopped_by_loss: bool


ClassifyResult = selection.Fitted[ClassifyWeights, ClassifyDetails]


class ClassifyResultConfig(Config):
    network: NetworkArchitecture | None
    linear: float | None
    labels: LabelsConfig


@host_stage
def conclude(
    c: ClassifyResultConfig,
    _: ProgressCallback,
    part: TrainingData,
    scaling: Scaling,
    fit: Fit[NetworkWeights] | None,
    line: LinearClassifier | None,
    factors: FactorModel | None,
    *stack: Fit[Params],
) -> ClassifyResult:
    """Blend the network with the linear model, and calibrate it, on the validation rows."""
    x, y = part.validation.x, part.validation.y
    weights = ClassifyWeights(
        scaling, fit.params if fit else None, line.affine if line else None, factors=factors
    )
    choices = selection.choose_blend(
        ClassifyPredictor(c.network, weights),
        x,
        {"linear_share": c.linear},
        functools.partial(selection.cross_entropy, y=y),
        functools.partial(Accuracy().score, truth=y),
    )
    if not part.has_refit and choices.score is not None:
        choices = choices._replace(criterion=choices.score)
    if c.network and len(x):  # Label smoothing and early stopping leave a network underconfident.
        blend = weights._replace(linear_share=choices.tuned["linear_share"])
        sharpness = selection.choose_sharpness(ClassifyPredictor(c.network, blend).outputs(x), y)[0]
        choices = choices._replace(tuned={**choices.tuned, "sharpness": sharpness})
    columns: dict[str, object] = {
        "chosen_ridge": line.ridge if line else None,
        **({"chosen_keep": line.keep} if line and line.keep else {}),
        "training_labels": len(c.labels.rows(part.train)),
    }
    details = ClassifyDetails([*stack], part.has_refit)
    return selection.fitted(weights, choices, columns, details, fit, stack)


def network_of(
    s: ClassifySettings, shape: tuple[int, ...], classes: int
) -> NetworkArchitecture | None:
    return None if s.method in LINEAR else training.network_of(s, shape, classes)


def _imputed(
    part: TrainingData, scaling: Task[Scaling], sparse: Task[object] = ABSENT
) -> tuple[Task[TrainingData], Task[object]]:
    """Plan the rows with their missing views filled in, and the factors that fill them."""
    if not isinstance(part.schemas[0], JoinedSchema):
        return part.task, ABSENT
    factors = linear.factors(NoConfig(), part.task, scaling, sparse)
    return linear.complete(NoConfig(), part.task, scaling, factors), factors


def _examples_task(part: TrainingData, scaling: Task[Scaling]) -> Task[PaddedRows]:
    cost = Cost(400 * part.train.x.size, 2 * part.train.x.nbytes)
    return examples(NoConfig(), _imputed(part, scaling)[0], scaling, cost=cost)


def _network_task(
    s: ClassifySettings, part: TrainingData, network: NetworkArchitecture, *inputs: Task[object]
) -> Task[Fit[NetworkWeights]]:
    optimizer, widths = OptimizerConfig.of(s), [math.prod(network.shape), *network.widths]
    if s.method == "stacked" and s.penalise == "autoencoder":
        optimizer = optimizer.replace(l1=0.0, l2=0.0)
    classifier = ClassifierConfig.of(
        s, network=network, optimizer=optimizer, stops_by_loss=part.has_refit
    )
    batch, epochs = optimizer.batch_size, optimizer.epochs
    if s.method == "ladder":
        cost = training.cost(widths, len(part.train), batch, epochs, copies=3)
        return train_ladder(LadderConfig.of(s, classifier=classifier), *inputs, cost=cost)
    rows = s.labelled or int(np.sum(part.train.y != UNLABELLED))
    cost = training.cost(widths, rows, batch, epochs, copies=not_none(s.members))
    validating = 2 * min(epochs, 100) * len(part.validation) * networks.weight_count(widths)
    config = FineTuneConfig.of(s, classifier=classifier, dropout=DropoutConfig.of(s))
    return fine_tune(config, *inputs, cost=cost._replace(flops=cost.flops + validating))


def fit_task(s: ClassifySettings, inputs: selection.FitInputs) -> Task[ClassifyResult]:
    part, tuning, schema = inputs.part, inputs.tuning, inputs.part.schemas[0]
    width, network = math.prod(schema.shape), network_of(s, schema.shape, inputs.classes)
    scaling, chosen = scale(ViewConfig(), tuning.task), LabelsConfig.of(s, classes=inputs.classes)
    rank = min(count := len(chosen.rows(part.train)), width)
    cost = Cost(count * width * (6 * rank + 20_000), 12 * count * width + 32 * rank**2)

    fit: Task[object] = ABSENT
    line: Task[object] = ABSENT
    stack = []
    if s.method == "stacked":
        x, shape = _examples_task(tuning, scaling), (len(tuning.train), width)
        bounded, penalised = isinstance(schema, ImageSchema), s.penalise != "classifier"
        stack = pretraining.stack_tasks(s, x, shape, bounded, penalised=penalised)
    if s.method == "sparse":
        sparse = DiscriminantConfig(labels=chosen, keep=s.keep)
        line = linear.fit_sparse(sparse, part.task, scaling, cost=cost)
    rows, factors = _imputed(part, scaling, line)
    if network is not None:
        seen = labels(chosen, rows, scaling, inputs.budget)
        fit = _network_task(s, part, network, _examples_task(part, scaling), seen, *stack)
    if s.method == "linear" or (network and s.linear != 0):
        line = linear.fit_logistic(chosen, rows, scaling, cost=cost)
    share = s.linear if network else 1.0
    config = ClassifyResultConfig(network=network, linear=share, labels=chosen)
    return conclude(config, part.task, scaling, fit, line, factors, *stack)
