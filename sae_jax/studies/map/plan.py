"""The networks of `map`, and the tasks that fit any of its methods."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sae_jax.data import ImageSchema, Schema
from sae_jax.engine.tasks import (
    ABSENT,
    Cost,
    NoConfig,
    Task,
    checkpointed,
    device_stage,
    host_stage,
    kept,
)
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.kernels.blocks import map_blocks
from sae_jax.kernels.compiler import is_off
from sae_jax.models import networks
from sae_jax.models.autoencoder import Params
from sae_jax.models.dcca import OBJECTIVES, DecodedView, Objective, correlated_autoencoder_loss
from sae_jax.models.encoders import NetworkWeights
from sae_jax.models.linear import ridge_solver
from sae_jax.ops.random import keys, mask_out
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize import minibatch
from sae_jax.optimize.process import Fit, Process, Terms, once
from sae_jax.reporting.metrics import SquaredError
from sae_jax.settings import ComponentConfig, Config, Scalar, not_none, traced
from sae_jax.studies import selection, training
from sae_jax.studies.holdout import PaddedRows, TrainingData, ViewConfig, compact_rows, scale
from sae_jax.studies.map import mapping, regression
from sae_jax.studies.map.mapping import MapWeights, Regressor, RegressorConfig, RegressorWeights
from sae_jax.studies.map.settings import CLOSED_FORM, CORRELATED, MapSettings
from sae_jax.studies.pretraining import AutoencoderStack, stack_tasks
from sae_jax.studies.training import DropoutConfig, Indices, OptimizerConfig, Statistics, to_float
from sae_jax.studies.views import Pairs, WarpConfig, pairs_task, view_widths, warp_config

_TRIED_DROPOUTS = (0.0, 0.3)
_BRIDGE_PAIRS = 10_000
_ALIGNMENT_KEY_STREAM = 1000
"""This is far from the key streams of the pre-trained layers."""
Stacks = list[list[Params]]
"""Each view's autoencoders, from the input up."""


@host_stage
def unpaired(
    c: ViewConfig, _: ProgressCallback, part: TrainingData, scaling: Scaling
) -> PaddedRows:
    """Sort one view's examples by their bytes, so that pre-training cannot see their pairing."""
    flat = np.ascontiguousarray(part.train.arrays[c.view]).reshape(len(part.train), -1)
    order = np.argsort(flat.view(f"V{flat[0].nbytes}").ravel())
    return part.pad_train(compact_rows(flat[order], scaling))


@device_stage
def gather_stacks(_: NoConfig, *fits: Fit[Params]) -> Process[Fit[Stacks]]:
    params, depth = [fit.params for fit in fits], len(fits) // 2
    status = jnp.stack([fit.status for fit in fits]).max()
    return once(lambda: Fit([params[:depth], params[depth:]], fits[-1].loss, {}, status))


class ReconstructionConfig(Config):
    """The denoising loss that keeps aligned codes decodable."""

    bounded: tuple[bool, ...]
    corruption: Scalar = traced()
    correlation_weight: Scalar = traced()


class AlignmentConfig(Config):
    activation: str
    objective: ComponentConfig[Objective]
    reconstruction: ReconstructionConfig | None
    correlation_batch: int
    correlation_steps: int
    correlation_rate: Scalar = traced()
    seed: int = traced()


@kept
@device_stage
def align_codes(
    c: AlignmentConfig, start: Fit[Stacks], pairs: Pairs, *examples: PaddedRows
) -> Process[Fit[Stacks]]:
    """Raise the correlation of the two autoencoders' codes."""

    def loss(params: Stacks, key: jax.Array, rows: Indices) -> Terms:
        stacks = [AutoencoderStack.of(c, params=layers) for layers in params]
        batch = (view[rows[0]] for view in pairs.train.views)
        terms = c.objective.build().loss(*map(AutoencoderStack.encode, stacks, batch, strict=True))
        if (denoising := c.reconstruction) is None:
            return terms
        rebuilt = []
        for view, stack in enumerate(stacks):
            clean = to_float(examples[view].values[rows[1 + view]])
            corrupted = mask_out(jax.random.fold_in(key, view), clean, denoising.corruption)
            rebuilt.append(
                DecodedView(stack.reconstruct(corrupted), clean, denoising.bounded[view])
            )
        return correlated_autoencoder_loss(rebuilt, terms, denoising.correlation_weight)

    def finish(fit: Fit[Stacks]) -> Fit[Stacks]:
        # DCCA alone moves the target's encoder away from its decoder, so both stay as they were.
        params = fit.params if c.reconstruction else [fit.params[0], start.params[1]]
        return fit._replace(params=params, status=jnp.maximum(fit.status, start.status))

    sources = PaddedRows(pairs.train.views[0]), *examples
    streams = tuple(rows.stream(c.correlation_batch) for rows in sources)
    weights = sum(leaf.size for leaf in jax.tree.leaves(start.params))
    flops = training.step_flops(weights, sum(stream.batch for stream in streams))
    return minibatch.minimise(
        minibatch.stateless(lambda _: start.params, loss),
        optax.adam(minibatch.rate_schedule(c.correlation_rate, "decay", c.correlation_steps)),
        minibatch.Schedule(streams, c.correlation_steps, flops),
        keys(c.seed, _ALIGNMENT_KEY_STREAM),
    ).then(finish)


def _bridged(activation: str, stacks: Stacks, x: jax.Array, y: jax.Array) -> NetworkWeights:
    """Join the first view's encoders to the second's decoders, by ridge regression on the pairs."""
    source, target = (AutoencoderStack(activation=activation, params=layers) for layers in stacks)
    codes = source.encode(x[:_BRIDGE_PAIRS])
    solve = ridge_solver(codes, networks.forward(target.encoders, activation, y[:_BRIDGE_PAIRS]))
    bridge = solve(codes.var(axis=0).sum() / len(codes))
    return NetworkWeights([*source.encoders, bridge, *target.decoders])


class RegressionNetworkConfig(Config):
    regressor: RegressorConfig
    optimizer: OptimizerConfig
    dropout: DropoutConfig
    warp: WarpConfig | None
    loss: str
    centre: bool
    mixup: Scalar = traced()


@checkpointed
@device_stage
def fit_network(
    c: RegressionNetworkConfig,
    pairs: Pairs,
    budget: minibatch.TrainingBudget,
    stacks: Fit[Stacks] | None,
) -> Process[Fit[RegressorWeights]]:
    """Train a network on the pairs, starting from the bridged `stacks` if there are any."""
    network, train, validation = not_none(c.regressor.network), pairs.train, pairs.validation
    inputs = training.fit_inputs(train.views[0], c.centre)
    loss = "sigmoid_squared" if c.regressor.bounded and c.loss == "squared" else c.loss

    def init(key: jax.Array) -> tuple[NetworkWeights, Statistics]:
        if stacks is None:
            return network.init(key)
        return _bridged(network.activation, stacks.params, *train.views), None

    def step(
        weights: NetworkWeights, statistics: Statistics, key: jax.Array, rows: Indices
    ) -> tuple[Terms, Statistics]:
        warp_key, mix_key, noise_key = jax.random.split(key, 3)
        batch = [view[rows[0]] for view in train.views]
        batch = c.warp(warp_key, batch) if c.warp else batch
        if not is_off(c.mixup):
            share = c.mixup * jax.random.uniform(mix_key, (len(rows[0]), 1))
            batch = [view + share * (view[::-1] - view) for view in batch]
        x, noise = inputs(batch[0]), c.dropout.noise(noise_key)
        outputs, statistics = network.train(weights, statistics, x, noise)
        return {"prediction": networks.output_loss(loss, outputs, batch[1]).mean()}, statistics

    def score(weights: RegressorWeights) -> jax.Array:
        """Return minus the mean squared error, in multiples of `error_unit`."""
        x, y = validation.views
        outputs = map_blocks(Regressor(c.regressor, weights).outputs, x, network.block_rows)
        errors = ((outputs - y) * pairs.target_scales) ** 2
        return -PaddedRows(errors, validation.real_rows).mean(errors.mean(axis=1))

    problem = minibatch.TrainingProblem(init, step, NetworkWeights.with_statistics)
    return training.train(
        c.optimizer,
        problem.then(inputs.fold_into).then(RegressorWeights),
        [minibatch.IndexStream(len(train.views[0]), c.optimizer.batch_size, train.real_rows)],
        score=score if len(validation.views[0]) else None,
        budget=budget,
    )


@host_stage
def choose_network(
    _: NoConfig, __: ProgressCallback, *fits: Fit[RegressorWeights]
) -> Fit[RegressorWeights]:
    return max(fits, key=lambda fit: (not fit.status, float(not_none(fit.score))))


class MapResultConfig(Config):
    regressor: RegressorConfig
    labelled: int | None
    linear: float | None
    blend: float | None


@host_stage
def conclude(
    c: MapResultConfig,
    _: ProgressCallback,
    part: TrainingData,
    fit: Fit[RegressorWeights] | None,
    kernel: regression.KernelRidgeFit | None,
    ridge: regression.RidgeFit | None,
    stacks: Fit[Stacks] | None,
    *scalings: Scaling,
) -> mapping.MapResult:
    """Blend the fitted models, in the shares that the validation rows choose."""
    if fit is not None:
        weights = MapWeights([*scalings], fit.params, ridge.weights if ridge else None)
        weights = weights._replace(blended=kernel.weights if kernel else None)
    elif kernel is not None:
        weights = MapWeights([*scalings], kernel.weights)
    else:
        line = not_none(ridge).weights
        # A line holds beyond the training range, unless its columns had to be compressed.
        unclipped = [
            scaling
            if scaling.is_compressed or isinstance(schema, ImageSchema)
            else scaling.unbounded()
            for scaling, schema in zip(line.scalings, part.schemas, strict=True)
        ]
        weights = MapWeights(unclipped, regression.one_layer(line.affine))
    metric, truth = SquaredError(), mapping.truth_of(part.validation.y)
    choices = selection.choose_blend(
        mapping.MapPredictor(c.regressor, weights, part.schemas[1]),
        part.validation.x,
        {"linear_share": c.linear, "blend": c.blend},
        lambda outputs: metric.tally(outputs, truth)[:, 0],
        lambda outputs: metric.score(outputs, truth),
    )
    unit = mapping.error_unit(scalings[-1], part.schemas[1])
    choices = choices._replace(criterion=choices.criterion / unit)
    columns: dict[str, object] = {
        "chosen_ridge": kernel.ridge if kernel else ridge.ridge if ridge else None,
        "chosen_gamma": kernel.gamma if kernel else None,
        "training_pairs": len(part.train[: c.labelled]),
    }
    return selection.fitted(weights, choices, columns, None, fit, [stacks])


def regressor_config(s: MapSettings, schemas: Sequence[Schema]) -> RegressorConfig:
    outputs = view_widths(schemas)[1]
    network = None if s.method in CLOSED_FORM else training.network_of(s, schemas[0].shape, outputs)
    return RegressorConfig(network=network, bounded=isinstance(schemas[1], ImageSchema))


def _kernel_task(
    s: MapSettings, part: TrainingData, earlier: Task[object], scalings: Sequence[Task[Scaling]]
) -> Task[regression.KernelRidgeFit]:
    rows, (inputs, outputs) = s.labelled or len(part.train), view_widths(part.schemas)
    width, gammas = min(s.landmarks, rows), 1 if s.gamma else 5
    flops = gammas * width * (2 * rows * (width + inputs + 2 * outputs) + 20 * width**2)
    memory = 4 * rows * (inputs + outputs) + 8 * width * (2 * min(rows, 8192) + 6 * width)
    config, cost = regression.KernelRidgeConfig.of(s), Cost(flops, memory)
    return regression.fit_kernel_ridge(config, part.task, earlier, *scalings, cost=cost)


def _ridge_task(s: MapSettings, part: TrainingData) -> Task[regression.RidgeFit]:
    rows, (inputs, outputs) = s.labelled or len(part.train), view_widths(part.schemas)
    rank = min(rows, inputs)
    flops = (8 * rows * inputs + 60 * min(rows, 5000) * outputs + 60 * rank**2) * rank
    cost = Cost(flops, 8 * (inputs + outputs) * (rows + 4 * rank))
    config = regression.RidgeConfig.of(s, ridge=s.ridge if s.method == "ridge" else None)
    return regression.fit_ridge(config, part.task, cost=cost)


def _stacks_task(
    s: MapSettings, part: TrainingData, scalings: Sequence[Task[Scaling]]
) -> Task[Fit[Stacks]]:
    """Plan both views' autoencoders and, for the correlated methods, align their codes."""
    rows, widths, hidden = len(part.train), view_widths(part.schemas), not_none(s.layers)
    bounded = tuple(isinstance(schema, ImageSchema) for schema in part.schemas)
    examples, layers = [], []
    for view, width in enumerate(widths):
        cost = Cost(400 * rows * width, 8 * rows * width)
        examples.append(x := unpaired(ViewConfig(view=view), part.task, scalings[view], cost=cost))
        layers += stack_tasks(s, x, (rows, width), bounded[view], view=view, penalised=False)
    stacks = gather_stacks(NoConfig(), *layers)
    if s.method not in CORRELATED:
        return stacks
    pairs = pairs_task(part, None if s.correlate_all_pairs else s.labelled, scalings, padded=False)
    objective = OBJECTIVES.choose(
        s.objective, s.values, components=hidden[-1], ridge=s.correlation_ridge
    )
    decodes, batch = s.method == "correlated_ae", s.correlation_batch
    denoising = None
    if decodes:
        denoising = ReconstructionConfig.of(s, bounded=bounded, corruption=s.corruption[0])
    config = AlignmentConfig.of(s, objective=objective, reconstruction=denoising)
    cost = training.cost([max(widths), *hidden], batch, batch, s.correlation_steps, copies=6)
    return align_codes(config, stacks, pairs, *(examples if decodes else ()), cost=cost)


def _network_task(
    s: MapSettings, part: TrainingData, *inputs: Task[object]
) -> Task[Fit[RegressorWeights]]:
    if s.dropout is None:
        fits = (_network_task(s.replace(dropout=d), part, *inputs) for d in _TRIED_DROPOUTS)
        return choose_network(NoConfig(), *fits)
    config = RegressionNetworkConfig.of(
        s,
        regressor=regressor_config(s, part.schemas),
        optimizer=OptimizerConfig.of(s),
        dropout=DropoutConfig.of(s),
        warp=warp_config(s.warp, part.schemas),
    )
    rows, (first, last) = s.labelled or len(part.train), view_widths(part.schemas)
    widths, batch = [first, *not_none(s.layers), last], not_none(s.batch_size)
    return fit_network(config, *inputs, cost=training.cost(widths, rows, batch, not_none(s.epochs)))


def fit_task(s: MapSettings, inputs: selection.FitInputs) -> Task[mapping.MapResult]:
    part, is_network = inputs.part, s.method not in CLOSED_FORM
    # The error is measured in the target's own units, so its scaling must stay linear.
    scalings = [scale(ViewConfig(view=v, bend=v == 0), inputs.tuning.task) for v in (0, 1)]
    shares = {} if is_network else {"linear": 0.0, "blend": 0.0}
    config = MapResultConfig.of(s, regressor=regressor_config(s, part.schemas), **shares)

    pairs = pairs_task(part, s.labelled, scalings, padded=is_network)
    fit: Task[object] = regression.fit_mean(NoConfig(), pairs) if s.method == "mean" else ABSENT
    is_pretrained = is_network and s.method != "mlp"
    stacks = _stacks_task(s, inputs.tuning, scalings) if is_pretrained else ABSENT
    if is_network:
        fit = _network_task(s, part, pairs, inputs.budget, stacks)
    has_kernel = s.method == "kernel_ridge" or config.blend != 0
    kernel = _kernel_task(s, part, inputs.earlier, scalings) if has_kernel else ABSENT
    ridge = _ridge_task(s, part) if s.method == "ridge" or config.linear != 0 else ABSENT
    # Ridge regression scales its own inputs.
    used = scalings[1:] if s.method == "ridge" else scalings
    return conclude(config, part.task, fit, kernel, ridge, stacks, *used)
