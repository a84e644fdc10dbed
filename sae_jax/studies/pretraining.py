"""Greedy layer-wise pre-training. Each layer is a task, so that trials share what they can."""

from collections.abc import Sequence

import jax

from sae_jax.engine.tasks import Cost, Task, device_stage, kept
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.blocks import block_rows, map_blocks
from sae_jax.kernels.compiler import is_off
from sae_jax.models import autoencoder, networks
from sae_jax.models.autoencoder import Params
from sae_jax.ops.random import mask_out
from sae_jax.optimize.minibatch import stateless
from sae_jax.optimize.process import Fit, Process, Terms, once
from sae_jax.settings import Config, Scalar, not_none, traced
from sae_jax.studies import training
from sae_jax.studies.holdout import PaddedRows
from sae_jax.studies.network_settings import PretrainingSettings
from sae_jax.studies.training import Indices, OptimizerConfig, to_float


def resolve_pretraining[S: PretrainingSettings](s: S, rows: int) -> S:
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
    if s.method != "mlp" and s.centre:
        raise UsageError(f"{flag('centre')} needs a network with no pre-training.")
    if s.method != "mlp" and s.beta and s.activation != "sigmoid":
        raise UsageError(f"The KL penalty of {flag('beta')} needs {flag('activation')}=sigmoid.")
    return training.with_training_defaults(s)


class AutoencoderStack(Config):
    """Pre-trained autoencoders, from the input up."""

    activation: str
    params: Sequence[Params] = traced()

    @property
    def encoders(self) -> list[networks.Layer]:
        return [layer["encoder"] for layer in self.params]

    @property
    def decoders(self) -> list[networks.Layer]:
        return [autoencoder.decoder_of(layer) for layer in reversed(self.params)]

    def encode(self, x: jax.Array) -> jax.Array:
        return networks.encode(self.encoders, self.activation, x)

    def reconstruct(self, x: jax.Array) -> jax.Array:
        """Return the lowest decoder's output, before any activation."""
        activation = "sigmoid" if self.activation == "sigmoid" else "linear"
        return networks.forward(self.decoders, activation, self.encode(x))


class PretrainConfig(Config):
    optimizer: OptimizerConfig
    width: int
    activation: str
    tied: bool
    bounded: bool
    """Whether the inputs lie in [0, 1]."""
    key_stream: int
    corruption: Scalar = traced()
    rho: Scalar = traced()
    beta: Scalar = traced()


@kept
@device_stage
def pretrain(c: PretrainConfig, examples: PaddedRows) -> Process[Fit[Params]]:
    """Train one denoising autoencoder."""
    x = examples.values

    def init(key: jax.Array) -> Params:
        return autoencoder.init_autoencoder(
            key, x.shape[1], c.width, tied=c.tied, start_for=c.activation
        )

    def loss(params: Params, key: jax.Array, rows: Indices) -> Terms:
        clean = to_float(x[rows[0]])
        corrupted = mask_out(key, clean, c.corruption)
        codes, outputs = autoencoder.autoencode(params, corrupted, c.activation)
        terms = {"reconstruction": autoencoder.reconstruction_loss(outputs, clean, c.bounded)}
        if c.activation != "sigmoid" or is_off(c.beta):
            return terms
        return terms | {"sparsity": c.beta * autoencoder.sparsity(params, corrupted, codes, c.rho)}

    stream = examples.stream(c.optimizer.batch_size)
    return training.train(c.optimizer, stateless(init, loss), [stream], key_stream=c.key_stream)


class ActivationConfig(Config):
    activation: str


@device_stage
def encode(c: ActivationConfig, examples: PaddedRows, below: Fit[Params]) -> Process[PaddedRows]:
    """Compute the codes that the next autoencoder trains on."""
    x, stack = examples.values, AutoencoderStack.of(c, params=[below.params])

    def codes() -> PaddedRows:
        values = map_blocks(lambda block: stack.encode(to_float(block)), x, block_rows(x.shape[1]))
        return examples._replace(values=values)

    return once(codes)


def stack_tasks(
    s: PretrainingSettings,
    examples: Task[PaddedRows],
    shape: tuple[int, int],
    bounded: bool,
    *,
    view: int = 0,
    penalised: bool,
) -> list[Task[Fit[Params]]]:
    """Plan one autoencoder per layer on `examples`, a matrix of this `shape`.

    `bounded` says that the matrix lies in [0, 1], and `penalised` that `l1` and `l2` apply.
    """
    (rows, inputs), tasks = shape, list[Task[Fit[Params]]]()
    optimizer = OptimizerConfig.of(
        s, epochs=s.pretrain_epochs, learning_rate=s.pretrain_rate, weight_decay=0.0
    )
    optimizer = optimizer if penalised else optimizer.replace(l1=0.0, l2=0.0)
    for depth, width in enumerate(not_none(s.layers)):
        if tasks:
            cost = Cost(2 * rows * inputs**2, 8 * rows * inputs)
            examples = encode(ActivationConfig.of(s), examples, tasks[-1], cost=cost)
        config = PretrainConfig.of(
            s,
            optimizer=optimizer,
            width=width,
            bounded=bounded,
            key_stream=1 + 2 * depth + view,
            corruption=s.corruption[depth % len(s.corruption)],
            rho=s.rho if s.beta else PretrainingSettings.rho,
        )
        cost = training.cost([inputs, width, inputs], rows, optimizer.batch_size, optimizer.epochs)
        tasks.append(pretrain(config, examples, cost=cost))
        inputs, bounded = width, s.activation == "sigmoid"
    return tasks
