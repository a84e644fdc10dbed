"""Greedy layer-wise pre-training: one task per layer, so that trials share what they can."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.engine.tasks import StageSettings, Task, device_stage
from sae_jax.errors import UsageError
from sae_jax.models import autoencoder, networks
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.random import mask_out
from sae_jax.optimize.minibatch import Stream
from sae_jax.optimize.process import Process, once
from sae_jax.settings import show
from sae_jax.studies import training
from sae_jax.studies.scaling import floats


def resolve_pretraining(s: Any, rows: int, used: bool) -> Any:
    """Fill in the settings of pre-training, once `layers` and `batch_size` are known."""
    s = s.fill(
        activation="sigmoid" if s.beta else "relu",
        pretrain_epochs=training.epochs_for(rows, s.batch_size, steps=2000, least=5),
    )
    if len(s.corruption) not in (1, len(s.layers)):
        raise UsageError(
            f"--corruption={show(s.corruption)} has {len(s.corruption)} values, but "
            f"--layers={show(s.layers)} has {len(s.layers)}. Give one value, or one per layer."
        )
    if used and s.beta and s.activation != "sigmoid":
        raise UsageError("The KL penalty of --beta needs --activation=sigmoid.")
    return s


def reconstruction_loss(outputs: jax.Array, x: jax.Array, bounded: bool) -> jax.Array:
    """Summed over an example: cross-entropy for values in [0, 1], else squared error."""
    return networks.output_loss("cross_entropy" if bounded else "squared", outputs, x).sum() / len(
        x
    )


@device_stage(keep=True)
def pretrain(s: StageSettings, x: jax.Array) -> Process:
    def init(key: jax.Array) -> autoencoder.Params:
        options = {"tied": s.tied, "kernel_init": networks.initializer(s.activation)}
        return autoencoder.init_autoencoder(key, x.shape[1], s.width, **options)

    def loss(params: autoencoder.Params, key: jax.Array, rows: jax.Array) -> jax.Array:
        clean = floats(x[rows])
        corrupted = mask_out(key, clean, s.corruption)
        codes, outputs = autoencoder.autoencode(params, corrupted, s.activation)
        error = reconstruction_loss(outputs, clean, s.bounded)
        if s.activation != "sigmoid" or is_off(s.beta):
            return error
        return error + s.beta * autoencoder.sparsity(params, corrupted, codes, s.rho)

    return training.train(s, loss, init, [Stream(len(x), s.batch_size)], purpose=s.purpose)


@device_stage()
def encode(s: StageSettings, x: jax.Array, below: dict[str, Any]) -> Process:
    def codes(block: jax.Array) -> jax.Array:
        return networks.encode([below["params"]["encoder"]], s.activation, floats(block))

    return once(lambda: map_blocks(codes, x, block_rows(x.shape[1])))


def stack_tasks(
    s: Any, examples: Task, shape: tuple[int, int], bounded: bool, *, view: int = 0, penalised: bool
) -> list[Task]:
    """One autoencoder per layer on `examples`, a matrix of this `shape`, in [0, 1] if `bounded`."""
    (rows, inputs), tasks = shape, list[Task]()
    for depth, width in enumerate(s.layers):
        if tasks:
            size: dict[str, float] = {"flops": 2 * rows * inputs**2, "memory": 8 * rows * inputs}
            examples = encode(s.pick("activation"), examples, tasks[-1], **size)
        picked = s.pick(
            *training.OPTIMISING, "activation", "tied", "rho", "beta",
            width=width,
            bounded=bounded,
            purpose=1 + 2 * depth + view,
            corruption=s.corruption[depth % len(s.corruption)],
            epochs=s.pretrain_epochs,
            learning_rate=s.pretrain_rate,
            **({} if penalised else {"l1": 0.0, "l2": 0.0}),
        )  # fmt: skip
        size = training.cost([inputs, width, inputs], rows, s.batch_size, s.pretrain_epochs)
        tasks.append(pretrain(picked, examples, **size))
        inputs, bounded = width, s.activation == "sigmoid"
    return tasks


def encoders(stack: Sequence[autoencoder.Params]) -> list[networks.Layer]:
    return [params["encoder"] for params in stack]


def decoders(stack: Sequence[autoencoder.Params]) -> list[networks.Layer]:
    return [autoencoder.decoder_of(params) for params in reversed(stack)]


def decode(stack: Sequence[autoencoder.Params], activation: str, codes: jax.Array) -> jax.Array:
    """From the top codes down to the first decoder's output, before any activation."""
    return networks.forward(
        decoders(stack), "sigmoid" if activation == "sigmoid" else "linear", codes
    )


def reconstruct(static: tuple[str, bool], stack: Sequence[Any], x: jax.Array) -> jax.Array:
    activation, bounded = static
    outputs = decode(stack, activation, networks.encode(encoders(stack), activation, x))
    return jax.nn.sigmoid(outputs) if bounded else jnp.asarray(outputs)
