"""The stages that train a classifier."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sae_jax.data import UNLABELLED
from sae_jax.engine.tasks import Host, StageSettings, device_stage, host_stage
from sae_jax.models import ladder, networks
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.optimize.minibatch import Stream
from sae_jax.optimize.process import Process
from sae_jax.studies import pretraining, training
from sae_jax.studies.scaling import Scaling, floats, to_compact_rows, to_rows

_NORMALISING_ROWS = 4096


@host_stage()
def examples(s: StageSettings, host: Host, scaling: Scaling) -> np.ndarray:
    return to_compact_rows(host.data.train.x[: s.train_size], scaling)


@host_stage()
def labels(s: StageSettings, host: Host, scaling: Scaling) -> dict[str, Any]:
    """The only labels that reach training: the first `labelled`, and the validation split's."""
    train, validation = host.data.train, host.data.validation
    rows = np.flatnonzero(train.y[: s.train_size] != UNLABELLED)[: s.labelled].astype(np.int32)
    held_out = {"x": to_rows(validation.x, scaling), "y": validation.y}
    return {"rows": rows, "y": train.y[rows], "validation": held_out}


def _class_loss(kind: str, logits: jax.Array, y: jax.Array) -> jax.Array:
    targets = jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype)
    if kind == "squared":
        return jnp.sum((jax.nn.softmax(logits) - targets) ** 2) / len(y)
    return optax.softmax_cross_entropy(logits, targets).mean()


def _scorer(s: StageSettings, validation: dict[str, Any]) -> Any:
    def accuracy(layers: list[networks.Layer]) -> jax.Array:
        forward = functools.partial(networks.forward, layers, s.activation)
        logits = map_blocks(forward, validation["x"], block_rows(max(s.layers)))
        return jnp.mean(logits.argmax(axis=1) == validation["y"], dtype=float)

    return accuracy if len(validation["y"]) else None


@device_stage()
def fine_tune(s: StageSettings, x: jax.Array, known: dict[str, Any], *stack: Any) -> Process:
    def init(key: jax.Array) -> list[networks.Layer]:
        *hidden, output = networks.init_layers(
            key, [x.shape[1], *s.layers, s.classes], s.activation
        )
        pretrained = pretraining.encoders([fit["params"] for fit in stack])
        return [*(pretrained or hidden), jax.tree.map(jnp.zeros_like, output)]

    def loss(layers: list[networks.Layer], key: jax.Array, rows: jax.Array) -> jax.Array:
        logits = networks.forward(
            layers, s.activation, floats(x[known["rows"][rows]]), training.noise_of(s, key)
        )
        return _class_loss(s.loss, logits, known["y"][rows])

    stream = Stream(len(known["y"]), s.batch_size)
    return training.train(s, loss, init, [stream], score=_scorer(s, known["validation"]))


@device_stage()
def train_ladder(s: StageSettings, x: jax.Array, known: dict[str, Any]) -> Process:
    network = ladder.Ladder((x.shape[1], *s.layers, s.classes))
    streams = [Stream(len(x), s.batch_size)]
    if len(known["y"]) < len(x):
        streams.append(Stream(len(known["y"]), max(2, s.batch_size // 2)))

    def loss(params: Any, key: jax.Array, rows: jax.Array, *labelled: jax.Array) -> jax.Array:
        def noisy_pass(batch: jax.Array, key: jax.Array) -> Any:
            return network.apply({"params": params}, batch, key, s.noise)

        clean, (first, second) = floats(x[rows]), jax.random.split(key)
        logits, denoised = noisy_pass(clean, first)
        error = jnp.mean((denoised - clean) ** 2)
        if labelled:
            (rows,) = labelled
            logits, _ = noisy_pass(floats(x[known["rows"][rows]]), second)
        return _class_loss(s.loss, logits, known["y"][rows]) + s.denoising * error

    return training.train(
        s,
        loss,
        lambda key: network.init(key, floats(x[:2]), key, 0.0)["params"],
        streams,
        score=_scorer(s, known["validation"]),
        export=lambda params: ladder.to_layers(params, floats(x[:_NORMALISING_ROWS])),
    )
