"""How `classify`, `correlate` and `map` build, size and train their networks."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.typing import VariableDict

from sae_jax.engine.tasks import Cost
from sae_jax.errors import UsageError, flag
from sae_jax.models import inputs, networks
from sae_jax.models.encoders import ENCODERS, NetworkArchitecture, NetworkWeights
from sae_jax.ops.random import keys
from sae_jax.optimize import minibatch, optimizers
from sae_jax.optimize.process import Fit, History, Process, Terms, recorded
from sae_jax.reporting import panels
from sae_jax.settings import Config, Scalar, not_none, traced
from sae_jax.studies.network_settings import NetworkSettings

_FEW_ROWS = 800
_SAMPLED_ROWS = 2048
_STEP_OVERHEAD_ROWS = 40
"""A step reads and writes every weight, which takes as long as this many more examples would."""

type Indices = Sequence[jax.Array]
"""The row numbers of one batch, from each stream."""
type Statistics = VariableDict | None
"""An encoder's variables that no gradient moves, such as those of batch normalisation."""


class OptimizerConfig(Config):
    seed: int = traced()
    epochs: int
    batch_size: int
    optimizer: str
    schedule: str
    learning_rate: Scalar = traced()
    weight_decay: Scalar = traced()
    l1: Scalar = traced()
    l2: Scalar = traced()


class DropoutConfig(Config):
    dropout: Scalar = traced()
    input_dropout: Scalar = traced()

    def noise(self, key: jax.Array) -> networks.DropoutNoise:
        return networks.DropoutNoise(key, self.dropout, self.input_dropout)


def network_of(
    s: NetworkSettings, shape: tuple[int, ...], outputs: int, hidden: Sequence[int] | None = None
) -> NetworkArchitecture:
    """Describe a network for examples of this `shape`. `hidden` overrides `s.layers`."""
    encoder = None if s.encoder == "none" else ENCODERS.choose(s.encoder, s.values)
    widths = (*not_none(hidden or s.layers), outputs)
    return NetworkArchitecture(
        encoder=encoder, shape=shape, widths=widths, activation=not_none(s.activation)
    )


def has_custom_network(s: NetworkSettings) -> bool:
    """Whether the user chose the network or the optimiser, which rules out the tuned defaults."""
    return s.layers is not None or s.encoder != "none" or s.optimizer != "adam"


def with_training_defaults[N: NetworkSettings](s: N) -> N:
    """Fill in what the study has left on auto."""
    if s.centre and s.encoder != "none":
        raise UsageError(f"{flag('centre')} needs a network with no {flag('encoder')}.")
    return s.fill(learning_rate=0.002, weight_decay=0.0, centre=False)


def fit_inputs(x: jax.Array, centre: bool, bins: int = 0) -> inputs.InputTransform:
    """Fit the change of inputs that a network trains with: binning, centring or none."""
    sample = to_float(x[:_SAMPLED_ROWS])
    if bins:
        return inputs.binned(sample, bins)
    return inputs.centred(sample) if centre else inputs.InputTransform()


def refuse_encoder(s: NetworkSettings, methods: str) -> None:
    if s.encoder != "none":
        raise UsageError(f"{s.named('encoder')} needs {flag('method')}={methods}.")


def with_sparse_method[N: NetworkSettings](s: N, keep: int | None) -> N:
    """Choose the sparse method if `keep` is given, since no other method reads it."""
    if keep and s.method not in (None, "sparse"):
        raise UsageError(f"{flag('keep')} needs {flag('method')}=sparse.")
    return s.fill(method="sparse") if keep else s


def to_float(rows: jax.Array) -> jax.Array:
    """Scale bytes to [0, 1]. Rows of any other type are scaled already."""
    return rows.astype(float) / 255 if rows.dtype == jnp.uint8 else rows


def train[P, S, R](
    config: OptimizerConfig,
    problem: minibatch.TrainingProblem[P, S, R],
    streams: Sequence[minibatch.IndexStream],
    *,
    key_stream: int = 0,
    score: Callable[[R], jax.Array] | None = None,
    budget: minibatch.TrainingBudget = minibatch.TrainingBudget(),  # noqa: B008
) -> Process[Fit[R]]:
    """Minimise `problem` in minibatches. A validation `score` chooses the epoch to keep."""
    seeds = keys(config.seed, key_stream)
    params, _ = jax.eval_shape(problem.init, seeds[0])
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    steps = config.epochs * streams[0].steps_per_epoch
    flops = step_flops(weights, sum(stream.batch for stream in streams))
    rates = minibatch.rate_schedule(config.learning_rate, config.schedule, steps)
    optimizer = optax.chain(
        networks.penalties(config.l1, config.l2),
        optimizers.named(config.optimizer, rates),
        networks.decay(config.weight_decay, rates),
    )
    schedule = minibatch.Schedule(tuple(streams), steps, flops)
    return minibatch.minimise(problem, optimizer, schedule, seeds, score=score, budget=budget)


def ensemble[P, S](
    one: minibatch.TrainingProblem[P, S, NetworkWeights], members: int
) -> minibatch.TrainingProblem[P, S, NetworkWeights]:
    """Train independent networks on the same batches, and save them as one wide network."""
    if members == 1:
        return one

    def step(params: P, state: S, key: jax.Array, rows: Indices) -> tuple[Terms, S]:
        each = jax.vmap(one.step, (0, 0, 0, None))
        terms, state = each(params, state, jax.random.split(key, members), rows)
        return jax.tree.map(jnp.sum, terms), state

    return minibatch.TrainingProblem(
        lambda key: jax.vmap(one.init)(jax.random.split(key, members)),
        step,
        lambda *trained: NetworkWeights(networks.merged(jax.vmap(one.export)(*trained).layers)),
    )


def step_flops(weights: int, batch: int) -> float:
    return 6.0 * weights * (batch + _STEP_OVERHEAD_ROWS) + 2e6


def cost(widths: Sequence[int], rows: int, batch: int, epochs: int, copies: int = 1) -> Cost:
    """Estimate the cost of training `copies` networks of these widths."""
    weights, batch = copies * networks.weight_count(widths), min(batch, rows)
    live_rows = max(4 * batch, 2048)
    return Cost(
        flops=epochs * (rows // batch) * step_flops(weights, batch),
        memory=4 * (7 * weights + copies * (rows * widths[0] + live_rows * sum(widths))),
        is_network=True,
    )


def epochs_for(rows: int, batch: int, steps: int, least: int) -> int:
    """Return enough epochs for about `steps` steps, or for half as many on a few hundred rows."""
    steps = steps // 2 if rows < _FEW_ROWS else steps
    return max(least, math.ceil(steps / max(1, rows // batch)))


def default_width(columns: int) -> int:
    """Return a power of two near four times the inputs, from 128 to 512."""
    return min(512, max(128, 2 ** round(math.log2(4 * columns))))


def learning_curves(history: History, score: str, factor: float = 1) -> dict[str, panels.Panel]:
    """Draw the training loss and any validation score, which is multiplied by `factor`."""
    curves, shown = recorded(history), dict[str, panels.Panel]()
    if curves:
        shown["loss"] = panels.losses("Training loss", curves)
    if "score" in curves and np.nansum(np.abs(curves["score"])):
        series = {"validation": (curves["epoch"], factor * curves["score"])}
        shown["learning_curve"] = panels.curves(
            "Learning curve", "epoch", f"validation {score}", series
        )
    return shown
