"""The stages that learn to predict the second view. Each result's `score` is minus its error."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.engine.tasks import StageSettings, device_stage
from sae_jax.models import networks
from sae_jax.models.ridge import ridge_layer, ridge_path
from sae_jax.ops import kernels
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.ops.compiler import is_off
from sae_jax.ops.correlation import total_correlation
from sae_jax.ops.random import keys, mask_out
from sae_jax.optimize import minibatch
from sae_jax.optimize.minibatch import Stream
from sae_jax.optimize.process import DIVERGED, OK, Process, once
from sae_jax.studies import pretraining, training, views
from sae_jax.studies.scaling import floats

_RIDGE_DECADES = 7
_BRIDGE_PAIRS = 10_000
_ALIGNING = 1000
"""The purpose of its keys, far from those of the pre-trained layers."""


def inputs_of(mapping: dict[str, Any], x: jax.Array) -> jax.Array:
    return kernels.similarities(x, "rbf", mapping["basis"]) if "basis" in mapping else x


def outputs_of(static: tuple[str, bool], mapping: dict[str, Any], x: jax.Array) -> jax.Array:
    """The scaled second view. Pixels stay in [0, 1]: by a network's sigmoid, or by clipping."""
    activation, bounded = static
    outputs = networks.forward(mapping["layers"], activation, inputs_of(mapping, x))
    if not bounded:
        return outputs
    return jax.nn.sigmoid(outputs) if len(mapping["layers"]) > 1 else jnp.clip(outputs, 0, 1)


def _score(static: tuple[str, bool], mapping: dict[str, Any], x: Any, pairs: Any) -> jax.Array:
    outputs = map_blocks(functools.partial(outputs_of, static, mapping), x, block_rows(1024))
    return -jnp.mean(((outputs - pairs["validation"][1]) * pairs["units"]) ** 2)


@device_stage()
def fit_mean(_: StageSettings, pairs: dict[str, Any]) -> Process:
    x, y = pairs["train"]
    layer = {"kernel": jnp.zeros((x.shape[1], y.shape[1])), "bias": y.mean(axis=0)}
    return once(lambda: {"params": {"layers": [layer]}, "score": jnp.zeros(())})


@device_stage()
def fit_ridge(s: StageSettings, pairs: dict[str, Any]) -> Process:
    def fit() -> dict[str, Any]:
        (x, y), held_out, mapping = pairs["train"], pairs["validation"][0], {}
        if s.gamma is not None:
            space = kernels.nystrom(x, "rbf", s.gamma, s.landmarks)
            x, mapping = space["features"], {"basis": space["basis"]}
            held_out = inputs_of(mapping, held_out)
        if s.ridge is None:
            solve, scale = ridge_path(x, y)
            ridges = scale * jnp.logspace(2, -_RIDGE_DECADES, 2 * _RIDGE_DECADES + 5)
        else:
            # A kernel's features are too wide to decompose for the sake of one ridge.
            solve = ridge_path(x, y)[0] if s.gamma is None else functools.partial(ridge_layer, x, y)
            ridges = jnp.array([s.ridge])

        def layers_at(ridge: jax.Array) -> list[networks.Layer]:
            layer = solve(ridge)
            if s.gamma is not None:
                layer["kernel"] = kernels.to_landmark_weights(space["factor"], layer["kernel"])
            return [layer]

        def score(ridge: jax.Array) -> jax.Array:
            return _score(("linear", s.bounded), {"layers": layers_at(ridge)}, held_out, pairs)

        scores = jnp.nan_to_num(jax.lax.map(score, ridges), nan=-jnp.inf, neginf=-jnp.inf)
        ridge = ridges[scores.argmax()]
        return {
            "params": mapping | {"layers": layers_at(ridge)},
            "score": scores.max(),
            "ridge": ridge,
            "status": jnp.where(jnp.isfinite(scores.max()), OK, DIVERGED),
        }

    return once(jax.default_matmul_precision("highest")(fit))


@device_stage()
def gather_stacks(s: StageSettings, *fits: dict[str, Any]) -> Process:
    params = [fit["params"] for fit in fits]
    return once(lambda: {"params": [params[: len(s.layers)], params[len(s.layers) :]]})


@device_stage(keep=True)
def align_codes(s: StageSettings, stacks: Any, pairs: dict[str, Any], *unpaired: Any) -> Process:
    """Raise the correlation of the autoencoders' codes; given `unpaired`, keep them decodable."""

    def loss(params: Any, key: jax.Array, rows: jax.Array, *own_rows: jax.Array) -> jax.Array:
        codes = [
            networks.encode(pretraining.encoders(stack), s.activation, view[rows])
            for stack, view in zip(params, pairs["train"], strict=True)
        ]
        shortfall = s.layers[-1] - total_correlation(*codes, ridge=s.correlation_ridge)
        total = s.correlation_weight * shortfall if unpaired else shortfall
        for view, chosen in enumerate(own_rows):
            clean, stack = floats(unpaired[view][chosen]), params[view]
            corrupted = mask_out(jax.random.fold_in(key, view), clean, s.corruption[0])
            code = networks.encode(pretraining.encoders(stack), s.activation, corrupted)
            outputs = pretraining.decode(stack, s.activation, code)
            total += pretraining.reconstruction_loss(outputs, clean, s.bounded[view])
        return total

    streams = tuple(Stream(len(x), s.correlation_batch) for x in (pairs["train"][0], *unpaired))
    weights = sum(leaf.size for leaf in jax.tree.leaves(stacks["params"]))
    flops = training.step_flops(weights, sum(stream.batch for stream in streams))
    process = minibatch.minimise(
        loss,
        lambda: stacks["params"],
        minibatch.optimizer("adam", s.correlation_rate, "decay", s.correlation_steps),
        minibatch.Schedule(streams, s.correlation_steps, flops),
        keys(s.seed, _ALIGNING)[1],
    )
    if unpaired:
        return process
    # DCCA alone leaves the target's decoder behind its encoder, so that pair stays as it was.
    return process.then(lambda fit: fit | {"params": [fit["params"][0], stacks["params"][1]]})


def _bridge(
    activation: str, source: Any, target: Any, x: jax.Array, y: jax.Array
) -> networks.Layer:
    """The layer from one view's codes to the other's, by ridge regression on the pairs."""
    codes = networks.encode(pretraining.encoders(source), activation, x[:_BRIDGE_PAIRS])
    solve, _ = ridge_path(
        codes, networks.forward(pretraining.encoders(target), activation, y[:_BRIDGE_PAIRS])
    )
    return solve(codes.var(axis=0).sum() / len(codes))


@device_stage()
def fit_network(s: StageSettings, pairs: dict[str, Any], *stacks: Any) -> Process:
    """A plain network or, from `stacks`, one view's encoder, a bridge and the other's decoder."""
    x, y = pairs["train"]

    def init(key: jax.Array) -> dict[str, Any]:
        if not stacks:
            return {
                "layers": networks.init_layers(
                    key, [x.shape[1], *s.layers, y.shape[1]], s.activation
                )
            }
        source, target = stacks[0]["params"]
        bridge = _bridge(s.activation, source, target, x, y)
        return {"layers": [*pretraining.encoders(source), bridge, *pretraining.decoders(target)]}

    def loss(mapping: dict[str, Any], key: jax.Array, rows: jax.Array) -> jax.Array:
        warp_key, mix_key, noise_key = jax.random.split(key, 3)
        batch = views.warped_batch(s, warp_key, (x, y), rows)
        if not is_off(s.mixup):
            share = s.mixup * jax.random.uniform(mix_key, (len(rows), 1))
            batch = [view + share * (view[::-1] - view) for view in batch]
        inputs, targets = batch
        noise = training.noise_of(s, noise_key)
        outputs = networks.forward(mapping["layers"], s.activation, inputs, noise)
        kind = "sigmoid_squared" if s.bounded and s.loss == "squared" else s.loss
        return networks.output_loss(kind, outputs, targets).mean()

    def score(mapping: dict[str, Any]) -> jax.Array:
        return _score((s.activation, s.bounded), mapping, pairs["validation"][0], pairs)

    return training.train(s, loss, init, [Stream(len(x), s.batch_size)], score=score)
