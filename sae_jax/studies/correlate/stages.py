"""The stages that learn correlated codes. Each ends with a linear CCA on the training codes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.engine.tasks import StageSettings, device_stage
from sae_jax.models import networks
from sae_jax.ops import kernels
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.ops.correlation import (
    column_correlations,
    excess_leverage,
    fit_cca,
    project,
    total_correlation,
)
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs
from sae_jax.optimize.minibatch import Stream
from sae_jax.optimize.process import DIVERGED, OK, Process, all_finite, once
from sae_jax.studies import training, views

_CHECKED_ROWS = 4096


def _with_status(encoders: list[dict[str, Any]], status: Any = OK) -> dict[str, Any]:
    return {"views": encoders, "status": jnp.where(all_finite(encoders), status, DIVERGED)}


@device_stage()
def linear_cca(s: StageSettings, pairs: dict[str, Any]) -> Process:
    return once(lambda: _with_status(fit_cca(pairs["train"], s.components, s.ridge)))


@device_stage()
def kernel_cca(s: StageSettings, pairs: dict[str, Any]) -> Process:
    def on_landmarks(space: dict[str, Any], cca: dict[str, Any]) -> dict[str, Any]:
        return {
            "basis": space["basis"],
            "mean": jnp.matmul(space["factor"], cca["mean"], precision="highest"),
            "projection": kernels.to_landmark_weights(space["factor"], cca["projection"]),
        }

    def fit() -> dict[str, Any]:
        a, b = (kernels.nystrom(view, "rbf", s.gamma, s.landmarks) for view in pairs["train"])
        ccas = fit_cca([a["features"], b["features"]], s.components, s.ridge)
        return _with_status([on_landmarks(a, ccas[0]), on_landmarks(b, ccas[1])])

    return once(fit)


def _codes(s: StageSettings, params: list[dict[str, Any]], both: Any) -> list[jax.Array]:
    def encode(layers: list[networks.Layer], x: jax.Array) -> jax.Array:
        # Under a gradient, recomputing each block is quicker than holding all of them.
        forward = jax.checkpoint(functools.partial(networks.forward, layers, s.activation))
        return map_blocks(forward, x, block_rows(max(s.layers)))

    return [encode(view["layers"], x) for view, x in zip(params, both, strict=True)]


def _loss(s: StageSettings, params: Any, batch: Any, codes: list[jax.Array]) -> jax.Array:
    top = s.components if s.components < s.outputs else None
    correlation = total_correlation(
        *codes, ridge=s.ridge, squared=s.objective == "squares", top=top
    )
    # The shortfall from perfect correlation: the same gradient, and a curve for a log scale.
    shortfall = s.components - correlation
    if s.solver == "minibatch":
        shortfall += excess_leverage(codes[0], s.ridge) + excess_leverage(codes[1], s.ridge)
    if s.method == "dcca":
        return shortfall
    errors = [
        jnp.sum((networks.forward(view["decoder"], s.activation, code) - x) ** 2) / len(x)
        for view, code, x in zip(params, codes, batch, strict=True)
    ]
    return errors[0] + errors[1] + s.correlation_weight * shortfall


@device_stage()
def deep_cca(s: StageSettings, pairs: dict[str, Any]) -> Process:
    train = pairs["train"]

    def init(key: jax.Array) -> list[dict[str, Any]]:
        params = []
        for x, hidden, (up, down) in zip(
            train, (s.layers, s.layers2), jax.random.split(key, (2, 2)), strict=True
        ):
            widths = [x.shape[1], *hidden, s.outputs]
            params.append({"layers": networks.init_layers(up, widths, s.activation)})
            if s.method == "correlated_ae":
                params[-1]["decoder"] = networks.init_layers(down, widths[::-1], s.activation)
        return params

    def batch_loss(params: Any, key: jax.Array, rows: jax.Array) -> jax.Array:
        warp_key, *noise_keys = jax.random.split(key, 3)
        batch = views.warped_batch(s, warp_key, train, rows)
        codes = [
            networks.forward(view["layers"], s.activation, x, training.noise_of(s, noise_key))
            for view, x, noise_key in zip(params, batch, noise_keys, strict=True)
        ]
        return _loss(s, params, batch, codes)

    def full_loss(params: Any) -> jax.Array:
        kernels = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 2]
        penalty = sum(s.l1 * jnp.abs(kernel).sum() + s.l2 * (kernel**2).sum() for kernel in kernels)
        return _loss(s, params, train, _codes(s, params, train)) + penalty

    def score(params: Any) -> jax.Array:
        """Held-out correlation, from samples of both splits."""
        held_out = [x[:_CHECKED_ROWS] for x in pairs["validation"]]
        codes = _codes(s, params, held_out)
        ccas = fit_cca(_codes(s, params, [x[:_CHECKED_ROWS] for x in train]), s.components, s.ridge)
        return column_correlations(*map(project, codes, ccas)).sum()

    def finish(fit: dict[str, Any]) -> dict[str, Any]:
        ccas = fit_cca(_codes(s, fit["params"], train), s.components, s.ridge)
        encoders = [view | cca for view, cca in zip(fit["params"], ccas, strict=True)]
        return _with_status(encoders, fit["status"]) | {"history": fit["history"]}

    if s.solver == "lbfgs":
        flops = (
            16 * len(train[0]) * networks.weight_count([train[0].shape[1], *s.layers, s.outputs])
        )
        process = lbfgs.minimise(full_loss, lambda: init(keys(s.seed)[0]), s.epochs, flops)
    else:
        # Choosing the autoencoder's epoch by correlation alone would undo its trade-off.
        chosen_by = score if s.method == "dcca" else None
        stream = Stream(len(train[0]), s.batch_size)
        process = training.train(s, batch_loss, init, [stream], score=chosen_by)
    return process.then(finish)
