"""Greedy layer-wise pre-training: one task per layer, so that trials share what they can."""

from collections.abc import Sequence

import jax

from sae_jax.engine.tasks import Cost, Task, device_stage, kept
from sae_jax.errors import UsageError, flag
from sae_jax.models import autoencoder, networks
from sae_jax.models.autoencoder import Params
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.random import mask_out
from sae_jax.optimize.minibatch import stateless
from sae_jax.optimize.process import Fit, Process, Terms, once
from sae_jax.settings import Config, Scalar, not_none, traced
from sae_jax.studies import training
from sae_jax.studies.holdout import PaddedRows
from sae_jax.studies.network_settings import PretrainingSettings
from sae_jax.studies.training import OptimizerConfig, floats


def resolve_pretraining[S: PretrainingSettings](s: S, rows: int, used: bool) -> S:
    """Fill in the settings of pre-training, once `layers` and `batch_size` are known."""
    s = s.fill(
        activation="sigmoid" if s.beta else "relu",
        pretrain_epochs=training.epochs_for(rows, not_none(s.batch_size), steps=2000, least=5),
    )
    if len(s.corruption) not in (1, depth := len(not_none(s.layers))):
        raise UsageError(
            f"{s.named('corruption')} has {len(s.corruption)} values, but {s.named('layers')} has "
            f"{depth}. Give one value, or one per layer."
        )
    if used and s.centre:
        raise UsageError(f"{flag('centre')} needs a network with no pre-training.")
    if used and s.beta and s.activation != "sigmoid":
        raise UsageError(f"The KL penalty of {flag('beta')} needs {flag('activation')}=sigmoid.")
    return training.with_usual_training(s)


class Pretraining(Config):
    optimising: OptimizerConfig
    width: int
    activation: str
    tied: bool
    bounded: bool
    purpose: int
    corruption: Scalar = traced()
    rho: Scalar = traced()
    beta: Scalar = traced()


@kept
@device_stage
def pretrain(c: Pretraining, examples: PaddedRows) -> Process[Fit[Params]]:
    x = examples.values

    def init(key: jax.Array) -> Params:
        return autoencoder.init_autoencoder(
            key, x.shape[1], c.width, tied=c.tied, start_for=c.activation
        )

    def loss(params: Params, key: jax.Array, rows: Sequence[jax.Array]) -> Terms:
        clean = floats(x[rows[0]])
        corrupted = mask_out(key, clean, c.corruption)
        codes, outputs = autoencoder.autoencode(params, corrupted, c.activation)
        terms = {"reconstruction": autoencoder.reconstruction_loss(outputs, clean, c.bounded)}
        if c.activation != "sigmoid" or is_off(c.beta):
            return terms
        return terms | {"sparsity": c.beta * autoencoder.sparsity(params, corrupted, codes, c.rho)}

    stream = examples.stream(c.optimising.batch_size)
    return training.train(c.optimising, stateless(init, loss), [stream], purpose=c.purpose)


class Units(Config):
    activation: str


@device_stage
def encode(c: Units, examples: PaddedRows, below: Fit[Params]) -> Process[PaddedRows]:
    def codes(block: jax.Array) -> jax.Array:
        return networks.encode([below.params["encoder"]], c.activation, floats(block))

    x = examples.values
    return once(lambda: PaddedRows(map_blocks(codes, x, block_rows(x.shape[1])), examples.real))


def stack_tasks(
    s: PretrainingSettings,
    examples: Task[PaddedRows],
    shape: tuple[int, int],
    bounded: bool,
    *,
    view: int = 0,
    penalised: bool,
) -> list[Task[Fit[Params]]]:
    """One autoencoder per layer on `examples`, a matrix of this `shape`, in [0, 1] if `bounded`."""
    (rows, inputs), tasks = shape, list[Task[Fit[Params]]]()
    optimising = OptimizerConfig.of(
        s, epochs=s.pretrain_epochs, learning_rate=s.pretrain_rate, weight_decay=0.0
    )
    optimising = optimising if penalised else optimising.replace(l1=0.0, l2=0.0)
    for depth, width in enumerate(not_none(s.layers)):
        if tasks:
            cost = Cost(2 * rows * inputs**2, 8 * rows * inputs)
            examples = encode(Units.of(s), examples, tasks[-1], cost=cost)
        config = Pretraining.of(
            s,
            optimising=optimising,
            width=width,
            bounded=bounded,
            purpose=1 + 2 * depth + view,
            corruption=s.corruption[depth % len(s.corruption)],
            rho=s.rho if s.beta else PretrainingSettings.rho,
        )
        cost = training.cost(
            [inputs, width, inputs], rows, optimising.batch_size, optimising.epochs
        )
        tasks.append(pretrain(config, examples, cost=cost))
        inputs, bounded = width, s.activation == "sigmoid"
    return tasks


def encoders(stack: Sequence[Params]) -> list[networks.Layer]:
    return [params["encoder"] for params in stack]


def decoders(stack: Sequence[Params]) -> list[networks.Layer]:
    return [autoencoder.decoder_of(params) for params in reversed(stack)]


def decode(stack: Sequence[Params], activation: str, codes: jax.Array) -> jax.Array:
    """From the top codes down to the first decoder's output, before any activation."""
    return networks.forward(
        decoders(stack), "sigmoid" if activation == "sigmoid" else "linear", codes
    )


def reconstruct(model: tuple[Units, Sequence[Params]], x: jax.Array) -> jax.Array:
    (units, stack) = model
    return decode(stack, units.activation, networks.encode(encoders(stack), units.activation, x))
