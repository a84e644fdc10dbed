"""Train any learner on patches, and measure the code that it has learnt."""

from typing import Any

import jax
import jax.numpy as jnp

from sae_jax.models import learners
from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import drive, linear_decode
from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs, minibatch
from sae_jax.optimize.process import DIVERGED, OK, Process, all_finite, once

_MEASURED_PATCHES = 50_000


def _lloyd(s: Any, learner: learners.Learner, key: jax.Array, patches: jax.Array) -> Process:
    def advance(state: tuple, number: jax.Array) -> tuple:
        assert learner.refit is not None
        params, cost = learner.refit(s, state[0], patches)
        return params, state[1].at[number].set(cost), number + 1

    return Process(
        lambda: (learner.init(s, key, patches), jnp.zeros(s.iterations), jnp.int32(0)),
        advance,
        lambda state: jnp.where(state[2] < s.iterations, state[2] / s.iterations, 1),
        lambda state: {
            "params": state[0],
            "history": {"step": jnp.arange(s.iterations), "loss": state[1]},
            "status": jnp.where(all_finite(state), OK, DIVERGED),
        },
    )


def learn(s: Any, patches: jax.Array) -> Process:
    """Train `s.learner`. The result holds its `params`, `history` and `status`."""
    learner, (init_key, key) = learners.get(s.learner), keys(s.seed)
    if learner.refit is not None:
        return _lloyd(s, learner, init_key, patches)

    def init() -> Params:
        return learner.init(s, init_key, patches)

    if learner.loss is None:
        return once(lambda: {"params": init(), "history": {}, "status": jnp.int32(OK)})

    def loss(params: Params, key: jax.Array, rows: Any = slice(None)) -> jax.Array:
        assert learner.loss is not None
        return learner.loss(s, learner.constrain(params), key, patches[rows])

    flops = 10 * patches.shape[1] * s.hidden
    if s.solver == "lbfgs":
        process = lbfgs.minimise(lambda p: loss(p, key), init, s.iterations, flops * len(patches))
    else:
        stream = minibatch.Stream(len(patches), s.batch_size)
        schedule = minibatch.Schedule((stream,), s.iterations, flops * stream.batch)
        optimizer = minibatch.optimizer("adam", s.learning_rate, "decay", s.iterations)
        process = minibatch.minimise(loss, init, optimizer, schedule, key)
    return process.then(lambda fit: fit | {"params": learner.constrain(fit["params"])})


def measure(s: Any, params: Params, patches: jax.Array) -> dict[str, jax.Array]:
    """The final cost, and how the learner's own code behaves on the first patches.

    A unit is active on a patch above a tenth of the code's typical peak, and dead if its largest
    value stays under a hundredth of that peak.
    """
    learner, patches = learners.get(s.learner), patches[:_MEASURED_PATCHES]
    codes = learner.activate(s, drive(params, patches[:1000]))
    peak = jnp.abs(codes).max(axis=1).mean()
    decode = learner.decode or linear_decode

    def part(block: jax.Array, fresh: jax.Array) -> dict[str, jax.Array]:
        codes = learner.activate(s, drive(params, block))
        rebuilt, size = decode(s, params, codes) * fresh[:, None], jnp.abs(codes) * fresh[:, None]
        return {
            "activation": size.sum(),
            "active": jnp.sum(size > peak / 10, dtype=float),
            "alive": jnp.sum(size > peak / 100, axis=0, dtype=float),
            "error": jnp.sum((rebuilt - block * fresh[:, None]) ** 2),
            "overlap": jnp.sum(rebuilt * block),
            "power": jnp.sum(rebuilt**2),
        }

    sums, count = sum_blocks(part, patches, block_rows(s.hidden)), len(patches)
    error = sums["error"]
    if learner.decode is None:
        error = jnp.sum(patches**2) - sums["overlap"] ** 2 / (sums["power"] + 1e-30)
    whole = learner.loss and learner.loss(s, params, keys(s.seed)[1], patches)
    return {
        "cost": 0.5 * error / count if whole is None else whole,
        "mean_activation": sums["activation"] / (count * s.hidden),
        "active_units": sums["active"] / count,
        "dead_units": jnp.sum(sums["alive"] == 0),
        "explained_variance": 1 - error / (count * patches.var(axis=0).sum() + 1e-30),
    }
