"""The stages that train a network to predict the second view."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from flax.typing import VariableDict

from sae_jax.engine.tasks import NoConfig, checkpointed, device_stage, host_stage, kept
from sae_jax.models import networks
from sae_jax.models.autoencoder import Params
from sae_jax.models.encoders import NetworkWeights
from sae_jax.models.linear import ridge_solver
from sae_jax.models.objectives import Objective, Rebuilt, correlated_autoencoder_loss
from sae_jax.ops.batches import Report
from sae_jax.ops.blocks import map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.random import keys, mask_out
from sae_jax.optimize import minibatch
from sae_jax.optimize.minibatch import Budget, IndexStream, TrainingProblem
from sae_jax.optimize.process import Fit, Process, Terms, once
from sae_jax.settings import ComponentConfig, Config, Scalar, not_none, traced
from sae_jax.studies import pretraining, training
from sae_jax.studies.holdout import PaddedRows
from sae_jax.studies.map.mapping import Form, Mapping
from sae_jax.studies.training import DropoutConfig, OptimizerConfig, floats
from sae_jax.studies.views import Pairs, WarpConfig

_BRIDGE_PAIRS = 10_000
_ALIGNING = 1000
"""The purpose of its keys, far from those of the pre-trained layers."""
Stacks = list[list[Params]]
"""Each view's autoencoders, from the input up."""


class Depth(Config):
    layers: int


@device_stage
def gather_stacks(c: Depth, *fits: Fit[Params]) -> Process[Fit[Stacks]]:
    params = [fit.params for fit in fits]
    status = jnp.stack([fit.status for fit in fits]).max()
    return once(lambda: Fit([params[: c.layers], params[c.layers :]], fits[-1].loss, {}, status))


class Decoding(Config):
    """What keeps the aligned codes decodable."""

    bounded: tuple[bool, ...]
    corruption: Scalar = traced()
    correlation_weight: Scalar = traced()


class Aligning(Config):
    activation: str
    objective: ComponentConfig[Objective]
    decoding: Decoding | None
    correlation_batch: int
    correlation_steps: int
    correlation_rate: Scalar = traced()
    seed: int = traced()


@kept
@device_stage
def align_codes(
    c: Aligning, stacks: Fit[Stacks], pairs: Pairs, *unpaired: PaddedRows
) -> Process[Fit[Stacks]]:
    """Raise the correlation of the autoencoders' codes."""

    def encode(stack: list[Params], x: jax.Array) -> jax.Array:
        return networks.encode(pretraining.encoders(stack), c.activation, x)

    def loss(params: Stacks, key: jax.Array, rows: Sequence[jax.Array]) -> Terms:
        terms = c.objective.build().loss(
            *map(encode, params, (view[rows[0]] for view in pairs.train), strict=True)
        )
        if c.decoding is None:
            return terms
        rebuilt = []
        for view, stack in enumerate(params):
            clean = floats(unpaired[view].values[rows[1 + view]])
            corrupted = mask_out(jax.random.fold_in(key, view), clean, c.decoding.corruption)
            outputs = pretraining.decode(stack, c.activation, encode(stack, corrupted))
            rebuilt.append(Rebuilt(outputs, clean, c.decoding.bounded[view]))
        return correlated_autoencoder_loss(rebuilt, terms, c.decoding.correlation_weight)

    def finish(fit: Fit[Stacks]) -> Fit[Stacks]:
        # DCCA alone leaves the target's decoder behind its encoder, so that pair stays as it was.
        params = fit.params if c.decoding else [fit.params[0], stacks.params[1]]
        return fit._replace(params=params, status=jnp.maximum(fit.status, stacks.status))

    streams = tuple(x.stream(c.correlation_batch) for x in (PaddedRows(pairs.train[0]), *unpaired))
    weights = sum(leaf.size for leaf in jax.tree.leaves(stacks.params))
    flops = training.step_flops(weights, sum(stream.batch for stream in streams))
    return minibatch.minimise(
        minibatch.stateless(lambda _: stacks.params, loss),
        optax.adam(minibatch.rate_schedule(c.correlation_rate, "decay", c.correlation_steps)),
        minibatch.Schedule(streams, c.correlation_steps, flops),
        keys(c.seed, _ALIGNING),
    ).then(finish)


def _bridged(activation: str, stacks: Stacks, x: jax.Array, y: jax.Array) -> list[networks.Layer]:
    """One view's encoders and the other's decoders, joined by ridge regression on the pairs."""
    source, target = map(pretraining.encoders, stacks)
    codes = networks.encode(source, activation, x[:_BRIDGE_PAIRS])
    solve = ridge_solver(codes, networks.forward(target, activation, y[:_BRIDGE_PAIRS]))
    return [*source, solve(codes.var(axis=0).sum() / len(codes)), *pretraining.decoders(stacks[1])]


@host_stage
def choose_network(_: NoConfig, __: Report, *fits: Fit[Mapping]) -> Fit[Mapping]:
    return max(fits, key=lambda fit: (not fit.status, float(not_none(fit.score))))


class Regressing(Config):
    form: Form
    optimising: OptimizerConfig
    dropout: DropoutConfig
    warping: WarpConfig | None
    loss: str
    centre: bool
    mixup: Scalar = traced()


@checkpointed
@device_stage
def fit_network(
    c: Regressing, pairs: Pairs, budget: Budget, stacks: Fit[Stacks] | None
) -> Process[Fit[Mapping]]:
    """A plain network or, from `stacks`, one view's encoder, a bridge and the other's decoder."""
    network, inputs = not_none(c.form.network), training.inputs_of(pairs.train[0], centre=c.centre)

    def init(key: jax.Array) -> tuple[NetworkWeights, VariableDict | None]:
        if stacks is None:
            return network.init(key)
        return NetworkWeights(_bridged(network.activation, stacks.params, *pairs.train)), None

    def step(
        weights: NetworkWeights,
        statistics: VariableDict | None,
        key: jax.Array,
        rows: Sequence[jax.Array],
    ) -> tuple[Terms, VariableDict | None]:
        warp_key, mix_key, noise_key = jax.random.split(key, 3)
        batch = [view[rows[0]] for view in pairs.train]
        batch = c.warping(warp_key, batch) if c.warping else batch
        if not is_off(c.mixup):
            share = c.mixup * jax.random.uniform(mix_key, (len(rows[0]), 1))
            batch = [view + share * (view[::-1] - view) for view in batch]
        outputs, statistics = network.train(
            weights, statistics, inputs(batch[0]), c.dropout.noise(noise_key)
        )
        kind = "sigmoid_squared" if c.form.bounded and c.loss == "squared" else c.loss
        return {"prediction": networks.output_loss(kind, outputs, batch[1]).mean()}, statistics

    def score(mapping: Mapping) -> jax.Array:
        """Minus the squared error, in the target's own units up to one factor."""
        forward, (x, y) = functools.partial(c.form.outputs, mapping), pairs.validation
        errors = ((map_blocks(forward, x, network.block_rows) - y) * pairs.units) ** 2
        return -PaddedRows(errors, pairs.real_validation).mean(errors.mean(axis=1))

    return training.train(
        c.optimising,
        TrainingProblem(init, step, NetworkWeights.with_statistics)
        .then(inputs.absorbed)
        .then(Mapping),
        [IndexStream(len(pairs.train[0]), c.optimising.batch_size, pairs.real)],
        score=score if len(pairs.validation[0]) else None,
        budget=budget,
    )
