"""The methods of `correlate`, the model that a trial leaves, and the tasks that fit it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Schema, Split
from sae_jax.engine.tasks import Cost, Task, checkpointed, device_stage, host_stage, kept
from sae_jax.kernels.batches import ProgressCallback, in_batches
from sae_jax.kernels.blocks import map_blocks
from sae_jax.kernels.compiler import is_off
from sae_jax.models import dcca, landmarks, networks
from sae_jax.models.canonical import CanonicalPath, fill_absent_rows, keeps_for
from sae_jax.models.dcca import (
    OBJECTIVES,
    DecodedView,
    Objective,
    Projection,
    correlated_autoencoder_loss,
    mean_correlations,
    over_pairs,
    project,
)
from sae_jax.models.encoders import NetworkArchitecture, NetworkWeights
from sae_jax.ops import nystrom
from sae_jax.ops.random import keys
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize import lbfgs
from sae_jax.optimize.minibatch import IndexStream, TrainingBudget, TrainingProblem
from sae_jax.optimize.process import Fit, Process, Terms
from sae_jax.settings import ComponentConfig, Config, Scalar, not_none, traced
from sae_jax.studies import selection, training
from sae_jax.studies.correlate.settings import CLOSED_FORM, CorrelateSettings
from sae_jax.studies.holdout import TrainingData, ViewConfig, held_out_splits, scale
from sae_jax.studies.predictor import Predictor, ViewEncoder
from sae_jax.studies.training import DropoutConfig, Indices, OptimizerConfig, Statistics
from sae_jax.studies.views import Pairs, WarpConfig, pairs_task, view_widths, warp_config

_EARLY_STOPPING_ROWS = 4096
_RIDGES = (*np.logspace(3, -4, 15), 1e-6, 1e-8, 1e-10, 1e-12)


class ViewWeights(NamedTuple):
    """The encoder of one view: a network or a kernel, if any, and then a projection."""

    cca: Projection | None = None
    network: NetworkWeights | None = None
    decoder: list[networks.Layer] | None = None
    basis: nystrom.KernelBasis | None = None
    weights: np.ndarray | None = None
    """The sparse method's weights. Each acts on the view deflated by the earlier components."""


class CorrelateWeights(NamedTuple):
    scalings: list[Scaling]
    views: list[ViewWeights]


def _variates(model: tuple[NetworkArchitecture | None, ViewWeights], x: jax.Array) -> jax.Array:
    network, weights = model
    if network is not None:
        x = network.outputs(not_none(weights.network), x)
    elif weights.basis is not None:
        x = nystrom.similarities(x, "rbf", weights.basis)
    return project(x, not_none(weights.cca))


def _squared_errors(
    model: tuple[NetworkArchitecture | None, ViewWeights], x: jax.Array
) -> jax.Array:
    network, weights = not_none(model[0]), model[1]
    codes = network.outputs(not_none(weights.network), x)
    rebuilt = networks.forward(not_none(weights.decoder), network.activation, codes)
    return jnp.mean((rebuilt - x) ** 2, axis=1)


@dataclasses.dataclass(frozen=True)
class CorrelatePredictor(Predictor):
    networks: tuple[NetworkArchitecture | None, ...]
    """One for each view."""
    weights: CorrelateWeights

    def encoder(self, view: int) -> ViewEncoder[tuple[NetworkArchitecture | None, ViewWeights]]:
        model = self.networks[view], self.weights.views[view]
        return ViewEncoder(self.weights.scalings[view], _variates, model)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        weights = self.weights.views[view]
        if self.networks[view] or weights.basis:
            return super().features(x, view)
        # One product takes less time than compiling it would.
        rows, (mean, projection) = self.weights.scalings[view].rows(x), not_none(weights.cca)
        return (rows - np.asarray(mean, rows.dtype)) @ np.asarray(projection, rows.dtype)

    def scores(self, split: Split) -> np.ndarray:
        """Return (rows, views, components), with the mean where a row lacks a view."""
        views = (self.features(x, view) for view, x in enumerate(split.arrays))
        return np.stack([*map(fill_absent_rows, views, split.present.T, strict=True)], axis=1)

    def reconstruction_error(self, split: Split) -> float:
        """Return the mean squared error of a correlated autoencoder, on the scaled views."""
        errors = []
        for view, x in enumerate(split.arrays):
            scaling, _, model = self.encoder(view)
            errors.append(in_batches(_squared_errors, model, x, prepare=scaling.rows))
        return float(np.mean(errors))


class ClosedFormFit(NamedTuple):
    params: list[ViewWeights]
    penalty: float | None = None
    """The ridge or, for the sparse method, the number of columns that a component keeps."""


class LinearCCAConfig(Config):
    components: int
    sparse: bool
    penalty: Scalar | None = traced()


def scaled_views(split: Split, scalings: Sequence[Scaling]) -> Split:
    """Scale each view, with the mean where a row lacks it."""
    views = map(Scaling.rows, scalings, split.arrays, strict=True)
    return split.with_views(*map(fill_absent_rows, views, split.present.T, strict=True))


def _choose_penalty(
    c: LinearCCAConfig,
    train: Split,
    validation: Split,
    whole: CanonicalPath,
    report: ProgressCallback,
) -> float:
    penalties = keeps_for([x.shape[1] for x in train.arrays]) if c.sparse else _RIDGES
    splits = held_out_splits(train, validation, narrow=0 if c.sparse else len(train.views))
    paths = []
    for fit, held in splits:
        report(0)
        path = whole if fit is train else CanonicalPath(fit.arrays, c.components, sparse=c.sparse)
        paths.append(path.scores(held.arrays, penalties))
    present = np.concatenate([held.present for _, held in splits])

    def loss(scores: list[np.ndarray]) -> float:
        correlations = mean_correlations(np.concatenate(scores), present)
        # Without the cube, components that are only noise would decide how many columns all keep.
        return -np.sum(correlations**3 if c.sparse else correlations)

    return selection.choose_penalty(penalties, paths, loss, report)[0]


@kept
@host_stage
def linear_cca(
    c: LinearCCAConfig, report: ProgressCallback, part: TrainingData, *scalings: Scaling
) -> ClosedFormFit:
    """Fit CCA, PLS or sparse PLS. Held-out rows choose the penalty unless it is given."""
    train, validation = (scaled_views(split, scalings) for split in (part.train, part.validation))
    path, penalty = CanonicalPath(train.arrays, c.components, sparse=c.sparse), c.penalty
    if penalty is None:
        penalty = _choose_penalty(c, train, validation, path, report)
    fits = path.at(float(penalty))
    views = [ViewWeights(fit.projection, weights=fit.weights if c.sparse else None) for fit in fits]
    return ClosedFormFit(views, float(penalty))


class KernelCCAConfig(Config):
    components: int
    landmarks: int
    ridge: Scalar = traced()
    gamma: Scalar = traced()


@checkpointed
@host_stage
def kernel_cca(
    c: KernelCCAConfig, report: ProgressCallback, part: TrainingData, *scalings: Scaling
) -> ClosedFormFit:
    views = map(Scaling.rows, scalings, part.train.arrays, strict=True)
    spans = [landmarks.LandmarkKernel(x, float(c.gamma), c.landmarks) for x in views]
    ccas = landmarks.kernel_cca(spans, c.components, float(c.ridge), report)
    return ClosedFormFit([ViewWeights(p, basis=s.basis) for p, s in zip(ccas, spans, strict=True)])


class DeepCCAConfig(Config):
    """The networks and the loss of deep CCA, which both solvers train."""

    networks: tuple[NetworkArchitecture, ...] = traced()
    objective: ComponentConfig[Objective]
    components: int
    ridge: Scalar = traced()
    leverage: Scalar = traced()
    correlation_weight: Scalar | None = traced()
    """The weight of correlation against reconstruction, or None if there are no decoders."""

    def init(self, key: jax.Array) -> tuple[list[ViewWeights], list[Statistics]]:
        views, all_statistics = [], []
        pairs = jax.random.split(key, (len(self.networks), 2))
        for network, (encoder_key, decoder_key) in zip(self.networks, pairs, strict=True):
            (weights, statistics), decoder = network.init(encoder_key), None
            if self.correlation_weight is not None:
                widths = [*reversed(network.widths), math.prod(network.shape)]
                decoder = networks.init_layers(decoder_key, widths, network.activation)
            views.append(ViewWeights(network=weights, decoder=decoder))
            all_statistics.append(statistics)
        return views, all_statistics

    def codes(self, params: list[ViewWeights], views: Sequence[jax.Array]) -> list[jax.Array]:
        def encode(network: NetworkArchitecture, weights: ViewWeights, x: jax.Array) -> jax.Array:
            # Under a gradient, recomputing each block is quicker than holding all of them.
            forward = jax.checkpoint(functools.partial(network.outputs, not_none(weights.network)))
            return map_blocks(forward, x, network.block_rows)

        return list(map(encode, self.networks, params, views, strict=True))

    def loss(
        self, params: list[ViewWeights], batch: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> Terms:
        terms = over_pairs(self.objective.build().loss, codes)
        if not is_off(self.leverage):
            excess = [dcca.excess_leverage(code, self.ridge) for code in codes]
            terms = terms | {"leverage": self.leverage * 2 * jnp.stack(excess).mean()}
        if self.correlation_weight is None:
            return terms
        activation = self.networks[0].activation
        rebuilt = [
            DecodedView(
                networks.forward(not_none(view.decoder), activation, code), x, bounded=False
            )
            for view, code, x in zip(params, codes, batch, strict=True)
        ]
        return correlated_autoencoder_loss(rebuilt, terms, self.correlation_weight)


def _fill_absent(
    codes: Sequence[jax.Array], present: jax.Array | None, rows: jax.Array | slice
) -> list[jax.Array]:
    """Put the mean code where one of these `rows` lacks a view, so that it adds no covariance."""
    if present is None:
        return [*codes]
    masks = present[rows].T
    means = (m @ x / jnp.maximum(m.sum(), 1) for m, x in zip(masks * 1.0, codes, strict=True))
    return list(map(jnp.where, masks[..., None], codes, means, strict=True))


class MinibatchCCAConfig(Config):
    model: DeepCCAConfig
    optimizer: OptimizerConfig
    dropout: DropoutConfig
    warp: WarpConfig | None
    centre: bool


@checkpointed
@device_stage
def deep_cca(
    c: MinibatchCCAConfig, pairs: Pairs, budget: TrainingBudget
) -> Process[Fit[list[ViewWeights]]]:
    train, model = pairs.train, c.model
    inputs = [training.fit_inputs(view, c.centre) for view in train.views]

    def step(
        params: list[ViewWeights], statistics: list[Statistics], key: jax.Array, rows: Indices
    ) -> tuple[Terms, list[Statistics]]:
        warp_key, *noise_keys = jax.random.split(key, 1 + len(params))
        batch = [view[rows[0]] for view in train.views]
        batch = c.warp(warp_key, batch) if c.warp else batch
        passes = []
        for i, network in enumerate(model.networks):
            x, noise = inputs[i](batch[i]), c.dropout.noise(noise_keys[i])
            passes.append(network.train(not_none(params[i].network), statistics[i], x, noise))
        codes = _fill_absent([code for code, _ in passes], train.present, rows[0])
        return model.loss(params, batch, codes), [updated for _, updated in passes]

    def export(params: list[ViewWeights], statistics: list[Statistics]) -> list[ViewWeights]:
        return [
            view._replace(network=change.fold_into(not_none(view.network).with_statistics(own)))
            for view, own, change in zip(params, statistics, inputs, strict=True)
        ]

    def score(params: list[ViewWeights]) -> jax.Array:
        """Fit a linear CCA to some training codes, and sum its validation correlations."""
        rows = slice(_EARLY_STOPPING_ROWS)
        seen, unseen = (
            _fill_absent(model.codes(params, [x[rows] for x in split.views]), split.present, rows)
            for split in (train, pairs.validation)
        )

        def held_out(a: jax.Array, b: jax.Array) -> jax.Array:
            fitted, codes = zip(*(jnp.split(x, [len(seen[0])]) for x in (a, b)), strict=True)
            ccas = dcca.fit_cca(fitted, model.components, model.ridge)
            return dcca.column_correlations(*map(project, codes, ccas, strict=True)).sum()

        return over_pairs(held_out, [*map(jnp.vstack, zip(seen, unseen, strict=True))])

    # Choosing the autoencoder's epoch by correlation alone would undo its trade-off.
    stops_early = len(pairs.validation.views[0]) > 1 and model.correlation_weight is None
    return training.train(
        c.optimizer,
        TrainingProblem(model.init, step, export),
        [IndexStream(len(train.views[0]), c.optimizer.batch_size, train.real_rows)],
        score=score if stops_early else None,
        budget=budget,
    )


class FullBatchCCAConfig(Config):
    model: DeepCCAConfig
    epochs: int
    seed: int = traced()
    l1: Scalar = traced()
    l2: Scalar = traced()


@checkpointed
@device_stage
def deep_cca_by_lbfgs(c: FullBatchCCAConfig, pairs: Pairs) -> Process[Fit[list[ViewWeights]]]:
    views, _, present = pairs.train

    def loss(params: list[ViewWeights]) -> Terms:
        codes = _fill_absent(c.model.codes(params, views), present, slice(None))
        terms = c.model.loss(params, views, codes)
        if is_off(c.l1) and is_off(c.l2):
            return terms
        weights = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim > 1]
        penalty = sum(c.l1 * jnp.abs(w).sum() + c.l2 * (w**2).sum() for w in weights)
        return terms | {"penalty": jnp.asarray(penalty)}

    rows, inputs = views[0].shape
    flops = 16 * rows * networks.weight_count([inputs, *c.model.networks[0].widths])
    return lbfgs.minimise(loss, lambda: c.model.init(keys(c.seed)[0])[0], c.epochs, flops)


CorrelateResult = selection.Fitted[CorrelateWeights, np.ndarray]
"""Its details are each component's correlation on the validation rows."""


class CorrelateResultConfig(Config):
    networks: tuple[NetworkArchitecture | None, ...] = traced()
    components: int
    ridge: Scalar | None = traced()
    sparse: bool


def _with_cca(c: CorrelateResultConfig, w: CorrelateWeights, train: Split) -> CorrelateWeights:
    """Follow each network with the linear CCA of the networks' training codes."""
    width = not_none(c.networks[0]).widths[-1]
    identity = Projection(np.zeros(width), np.eye(width))
    bare = w._replace(views=[view._replace(cca=identity) for view in w.views])
    codes = np.nan_to_num(CorrelatePredictor(c.networks, bare).scores(train)).swapaxes(0, 1)
    fits = CanonicalPath([*codes], c.components).at(float(not_none(c.ridge)))
    views = [view._replace(cca=fit.projection) for view, fit in zip(w.views, fits, strict=True)]
    return w._replace(views=views)


@host_stage
def conclude(
    c: CorrelateResultConfig,
    _: ProgressCallback,
    part: TrainingData,
    fit: Fit[list[ViewWeights]] | ClosedFormFit,
    *scalings: Scaling,
) -> CorrelateResult:
    """Complete the model, and score it on the validation rows."""
    network, penalty = (None, fit.penalty) if isinstance(fit, ClosedFormFit) else (fit, None)
    weights, rows = CorrelateWeights([*scalings], fit.params), len(part.validation)
    if network:
        weights = _with_cca(c, weights, part.train)
    scores = CorrelatePredictor(c.networks, weights).scores(part.validation)
    spectrum = mean_correlations(scores, part.validation.present)
    choices = selection.Choices(None, rows)
    if rows:
        # No blend softens a wrong choice here, so a network must win by a standard error.
        total, error = float(spectrum.sum()), float(np.sum((1 - spectrum**2) ** 2) / rows) ** 0.5
        choices = selection.Choices(total, rows, criterion=total, margin=error)
    columns: dict[str, object] = {"chosen_ridge": penalty}
    if c.sparse:
        columns = {"chosen_ridge": None, "chosen_keep": int(not_none(penalty))}
    return selection.fitted(weights, choices, columns, spectrum, network)


def networks_of(
    s: CorrelateSettings, schemas: Sequence[Schema]
) -> tuple[NetworkArchitecture | None, ...]:
    if s.method in CLOSED_FORM:
        return (None,) * len(schemas)
    return tuple(
        training.network_of(s, schema.shape, not_none(s.outputs), s.layers2 if view else s.layers)
        for view, schema in enumerate(schemas)
    )


def linear_penalty(s: CorrelateSettings) -> float | None:
    """Return a linear method's given penalty. PLS is CCA with an infinite ridge."""
    return {"cca": s.ridge, "pls": math.inf, "sparse": s.keep}[not_none(s.method)]


def _closed_form_task(
    s: CorrelateSettings, part: TrainingData, scalings: list[Task[Scaling]]
) -> Task[ClosedFormFit]:
    rows, inputs, count = len(part.train), max(view_widths(part.schemas)), len(scalings)
    rank = min(s.landmarks if s.method == "kcca" else inputs, rows)
    flops = (5 * max(rows, inputs) + 100 * rank) * count * rank**2
    cost = Cost(flops, 4 * count * rank * (rows + inputs + 6 * rank))
    if s.method == "kcca":
        return kernel_cca(KernelCCAConfig.of(s), part.task, *scalings, cost=cost)
    config = LinearCCAConfig.of(s, sparse=s.method == "sparse", penalty=linear_penalty(s))
    return linear_cca(config, part.task, *scalings, cost=cost)


def _network_task(
    s: CorrelateSettings,
    part: TrainingData,
    scalings: list[Task[Scaling]],
    budget: Task[TrainingBudget],
) -> Task[Fit[list[ViewWeights]]]:
    has_decoders, in_minibatches = s.method == "correlated_ae", s.solver == "minibatch"
    model = DeepCCAConfig.of(
        s,
        networks=networks_of(s, part.schemas),
        objective=OBJECTIVES.choose(s.objective, s.values, components=s.components, ridge=s.ridge),
        leverage=s.leverage if in_minibatches else 0.0,
        correlation_weight=s.correlation_weight if has_decoders else None,
    )
    optimizer, copies = OptimizerConfig.of(s), len(scalings) * (1 + has_decoders)
    widths = [max(view_widths(part.schemas)), *model.networks[0].widths]
    cost = training.cost(widths, len(part.train), optimizer.batch_size, optimizer.epochs, copies)
    pairs = pairs_task(part, None, scalings, padded=in_minibatches)
    if not in_minibatches:
        return deep_cca_by_lbfgs(FullBatchCCAConfig.of(s, model=model), pairs, cost=cost)
    dropout, warp = DropoutConfig.of(s), warp_config(s.warp, part.schemas)
    config = MinibatchCCAConfig.of(s, model=model, optimizer=optimizer, dropout=dropout, warp=warp)
    return deep_cca(config, pairs, budget, cost=cost)


def fit_task(s: CorrelateSettings, inputs: selection.FitInputs) -> Task[CorrelateResult]:
    part, networks = inputs.part, networks_of(s, inputs.part.schemas)
    scalings = [scale(ViewConfig(view=view), part.task) for view in range(len(networks))]
    fit: Task[object]
    if s.method in CLOSED_FORM:
        fit = _closed_form_task(s, part, scalings)
    else:
        fit = _network_task(s, part, scalings, inputs.budget)
    config = CorrelateResultConfig.of(s, networks=networks, sparse=s.method == "sparse")
    return conclude(config, part.task, fit, *scalings)
