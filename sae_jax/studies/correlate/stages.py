"""The stages that learn correlated codes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import VariableDict

from sae_jax.data import Split
from sae_jax.engine.tasks import checkpointed, device_stage, host_stage, kept
from sae_jax.models import landmarks, networks
from sae_jax.models.canonical import CanonicalPath, filled, keeps_for
from sae_jax.models.encoders import Network, NetworkWeights
from sae_jax.models.objectives import Objective, Rebuilt, correlated_autoencoder_loss
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report
from sae_jax.ops.blocks import map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.correlation import (
    Projection,
    column_correlations,
    excess_leverage,
    fit_cca,
    mean_correlations,
    over_pairs,
    project,
)
from sae_jax.ops.random import keys
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize import lbfgs
from sae_jax.optimize.minibatch import Budget, IndexStream, TrainingProblem
from sae_jax.optimize.process import Fit, Process, Terms
from sae_jax.settings import ComponentConfig, Config, Scalar, not_none, traced
from sae_jax.studies import training
from sae_jax.studies.holdout import TrainingData, held_out_splits
from sae_jax.studies.selection import choose_penalty
from sae_jax.studies.training import DropoutConfig, OptimizerConfig
from sae_jax.studies.views import Pairs, WarpConfig

_CHECKED_ROWS = 4096
_RIDGES = (*np.logspace(3, -4, 15), 1e-6, 1e-8, 1e-10, 1e-12)
Statistics = list[VariableDict | None]


class Encoder(NamedTuple):
    """Of one view: a network or a kernel, if any, and then the projection."""

    cca: Projection | None = None
    network: NetworkWeights | None = None
    decoder: list[networks.Layer] | None = None
    basis: kernels.Basis | None = None
    weights: np.ndarray | None = None
    """A sparse method's, which act on the view less its earlier components."""


Codes = Fit[list[Encoder]]


class Linear(Config):
    components: int
    ridge: Scalar | None = traced()


class ClosedForm(NamedTuple):
    params: list[Encoder]
    penalty: float | None = None
    """The ridge or, for a sparse method, the columns that a component keeps."""


class Penalised(Config):
    components: int
    sparse: bool
    penalty: Scalar | None = traced()


def scaled_views(split: Split, scalings: Sequence[Scaling]) -> Split:
    views = map(Scaling.rows, scalings, split.arrays, strict=True)
    return split.with_views(*map(filled, views, split.present.T, strict=True))


def _choose_penalty(
    c: Penalised, train: Split, validation: Split, whole: CanonicalPath, report: Report
) -> float:
    penalties = keeps_for([x.shape[1] for x in train.arrays]) if c.sparse else _RIDGES
    splits = held_out_splits(train, validation, narrow=0 if c.sparse else len(train.views))
    paths = []
    for fit, held in splits:
        report(0)
        path = whole if fit is train else CanonicalPath(fit.arrays, c.components, sparse=c.sparse)
        paths.append(path.scores(held.arrays, penalties))
    present = np.concatenate([held.present for _, held in splits])

    def shortfall(scores: list[np.ndarray]) -> float:
        found = mean_correlations(np.concatenate(scores), present)
        # Components that are only noise would otherwise decide how many columns all keep.
        return -np.sum(found**3 if c.sparse else found)

    return choose_penalty(penalties, paths, shortfall, report, patience=len(penalties))[0]


@kept
@host_stage
def linear_cca(c: Penalised, report: Report, part: TrainingData, *scalings: Scaling) -> ClosedForm:
    train, validation = (scaled_views(split, scalings) for split in (part.train, part.validation))
    whole = CanonicalPath(train.arrays, c.components, sparse=c.sparse)
    is_open = c.penalty is None
    penalty = (
        _choose_penalty(c, train, validation, whole, report) if is_open else not_none(c.penalty)
    )
    found = whole.at(float(penalty))
    encoders = [Encoder(own.projection, weights=own.weights if c.sparse else None) for own in found]
    return ClosedForm(encoders, float(penalty))


class Kernel(Config):
    linear: Linear
    landmarks: int
    gamma: Scalar = traced()


@checkpointed
@host_stage
def kernel_cca(c: Kernel, report: Report, part: TrainingData, *scalings: Scaling) -> ClosedForm:
    views = map(Scaling.rows, scalings, part.train.arrays, strict=True)
    spans = [landmarks.Span(x, float(c.gamma), c.landmarks) for x in views]
    ccas = landmarks.kernel_cca(spans, c.linear.components, float(not_none(c.linear.ridge)), report)
    return ClosedForm(
        [Encoder(cca, basis=span.basis) for cca, span in zip(ccas, spans, strict=True)]
    )


class Deep(Config):
    """What both solvers train."""

    networks: tuple[Network, ...] = traced()
    objective: ComponentConfig[Objective]
    linear: Linear
    leverage: Scalar = traced()
    correlation_weight: Scalar | None = traced()
    """Against reconstruction; None for no decoders."""

    def init(self, key: jax.Array) -> tuple[list[Encoder], Statistics]:
        encoders, statistics = [], []
        pairs = jax.random.split(key, (len(self.networks), 2))
        for network, (up, down) in zip(self.networks, pairs, strict=True):
            weights, own = network.init(up)
            widths = [*reversed(network.widths), int(np.prod(network.shape))]
            has_decoder = self.correlation_weight is not None
            decoder = (
                networks.init_layers(down, widths, network.activation) if has_decoder else None
            )
            encoders.append(Encoder(network=weights, decoder=decoder))
            statistics.append(own)
        return encoders, statistics

    def codes(self, encoders: list[Encoder], views: Sequence[jax.Array]) -> list[jax.Array]:
        def encode(network: Network, encoder: Encoder, x: jax.Array) -> jax.Array:
            # Under a gradient, recomputing each block is quicker than holding all of them.
            forward = jax.checkpoint(functools.partial(network.outputs, not_none(encoder.network)))
            return map_blocks(forward, x, network.block_rows)

        return list(map(encode, self.networks, encoders, views, strict=True))

    def loss(
        self, encoders: list[Encoder], batch: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> Terms:
        terms = over_pairs(self.objective.build().loss, codes)
        if not is_off(self.leverage):
            excess = [excess_leverage(code, not_none(self.linear.ridge)) for code in codes]
            terms = terms | {"leverage": self.leverage * 2 * jnp.stack(excess).mean()}
        if self.correlation_weight is None:
            return terms
        rebuilt = [
            Rebuilt(
                networks.forward(not_none(encoder.decoder), self.networks[0].activation, code),
                x,
                bounded=False,
            )
            for encoder, code, x in zip(encoders, codes, batch, strict=True)
        ]
        return correlated_autoencoder_loss(rebuilt, terms, self.correlation_weight)


def _masked(views: Sequence[jax.Array], present: jax.Array | None) -> list[jax.Array]:
    """As `filled`: the mean stands in for a view that a row lacks."""
    if present is None:
        return [*views]
    means = (
        own @ x / jnp.maximum(own.sum(), 1) for own, x in zip(present.T * 1.0, views, strict=True)
    )
    return list(map(jnp.where, present.T[..., None], views, means, strict=True))


class Minibatches(Config):
    deep: Deep
    optimising: OptimizerConfig
    dropout: DropoutConfig
    warping: WarpConfig | None
    centre: bool


@checkpointed
@device_stage
def deep_cca(c: Minibatches, pairs: Pairs, budget: Budget) -> Process[Codes]:
    inputs = [training.inputs_of(view, centre=c.centre) for view in pairs.train]

    def step(
        encoders: list[Encoder], statistics: Statistics, key: jax.Array, rows: Sequence[jax.Array]
    ) -> tuple[Terms, Statistics]:
        warp_key, *noise_keys = jax.random.split(key, 1 + len(encoders))
        batch = [view[rows[0]] for view in pairs.train]
        batch = c.warping(warp_key, batch) if c.warping else batch
        passes = [
            network.train(
                not_none(encoders[i].network),
                statistics[i],
                inputs[i](batch[i]),
                c.dropout.noise(noise_keys[i]),
            )
            for i, network in enumerate(c.deep.networks)
        ]
        codes, statistics = map(list, zip(*passes, strict=True))
        present = pairs.present[0][rows[0]] if pairs.present else None
        return c.deep.loss(encoders, batch, _masked(codes, present)), statistics  # type: ignore[arg-type,return-value]

    def export(encoders: list[Encoder], statistics: Statistics) -> list[Encoder]:
        return [
            view._replace(network=change.absorbed(not_none(view.network).with_statistics(own)))
            for view, own, change in zip(encoders, statistics, inputs, strict=True)
        ]

    def score(encoders: list[Encoder]) -> jax.Array:
        """Held-out correlation, from samples of both splits."""
        seen, unseen = (
            _masked(
                c.deep.codes(encoders, [x[:_CHECKED_ROWS] for x in views]),
                pairs.present[split][:_CHECKED_ROWS] if pairs.present else None,
            )
            for split, views in enumerate((pairs.train, pairs.validation))
        )

        def held_out(a: jax.Array, b: jax.Array) -> jax.Array:
            fitted, codes = zip(*(jnp.split(x, [len(seen[0])]) for x in (a, b)), strict=True)
            ccas = fit_cca(fitted, c.deep.linear.components, not_none(c.deep.linear.ridge))
            return column_correlations(*map(project, codes, ccas, strict=True)).sum()

        return over_pairs(held_out, [*map(jnp.vstack, zip(seen, unseen, strict=True))])

    # Choosing the autoencoder's epoch by correlation alone would undo its trade-off.
    chooses = len(pairs.validation[0]) > 1 and c.deep.correlation_weight is None
    return training.train(
        c.optimising,
        TrainingProblem(c.deep.init, step, export),
        [IndexStream(len(pairs.train[0]), c.optimising.batch_size, pairs.real)],
        score=score if chooses else None,
        budget=budget,
    )


class FullBatch(Config):
    deep: Deep
    epochs: int
    seed: int = traced()
    l1: Scalar = traced()
    l2: Scalar = traced()


@checkpointed
@device_stage
def deep_cca_by_lbfgs(c: FullBatch, pairs: Pairs) -> Process[Codes]:
    def loss(encoders: list[Encoder]) -> Terms:
        present = pairs.present[0] if pairs.present else None
        codes = _masked(c.deep.codes(encoders, pairs.train), present)
        terms = c.deep.loss(encoders, pairs.train, codes)
        if is_off(c.l1) and is_off(c.l2):
            return terms
        weights = [leaf for leaf in jax.tree.leaves(encoders) if leaf.ndim > 1]
        penalty = sum(c.l1 * jnp.abs(w).sum() + c.l2 * (w**2).sum() for w in weights)
        return terms | {"penalty": jnp.asarray(penalty)}

    rows, inputs = pairs.train[0].shape
    flops = 16 * rows * networks.weight_count([inputs, *c.deep.networks[0].widths])
    return lbfgs.minimise(loss, lambda: c.deep.init(keys(c.seed)[0])[0], c.epochs, flops)
