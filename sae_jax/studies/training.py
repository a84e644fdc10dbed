"""Training that the studies of neural networks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from sae_jax.engine.tasks import StageSettings
from sae_jax.models import networks
from sae_jax.ops.random import keys
from sae_jax.optimize import minibatch
from sae_jax.optimize.process import Process
from sae_jax.reporting import exhibits

OPTIMISING = ("seed", "epochs", "batch_size", "optimizer", "schedule", "learning_rate", "l1", "l2")
NETWORK = (*OPTIMISING, "layers", "activation", "dropout", "input_dropout")
_STEP_OVERHEAD_ROWS = 40
"""A step reads and writes every weight, which takes as long as this many more examples would."""


def train(
    s: StageSettings,
    loss: Callable[..., jax.Array],
    init: Callable[[jax.Array], Any],
    streams: Sequence[minibatch.Stream],
    *,
    purpose: int = 0,
    **choosing: Any,
) -> Process:
    """Minibatch training under the `OPTIMISING` settings; `choosing` is `score` and `export`."""
    init_key, key = keys(s.seed, purpose)
    weights = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(init, init_key)))
    steps = s.epochs * streams[0].steps_per_epoch
    flops = step_flops(weights, sum(stream.batch for stream in streams))
    optimizer = optax.chain(
        networks.penalties(s.l1, s.l2),
        minibatch.optimizer(s.optimizer, s.learning_rate, s.schedule, steps),
    )
    schedule = minibatch.Schedule(tuple(streams), steps, flops)
    return minibatch.minimise(loss, lambda: init(init_key), optimizer, schedule, key, **choosing)


def noise_of(s: StageSettings, key: jax.Array) -> networks.Noise:
    return networks.Noise(key, s.dropout, s.input_dropout)


def step_flops(weights: int, batch: int) -> float:
    return 6.0 * weights * (batch + _STEP_OVERHEAD_ROWS) + 2e6


def cost(
    widths: Sequence[int], rows: int, batch: int, epochs: int, copies: int = 1
) -> dict[str, float]:
    """The `flops` and `memory` of a task that trains `copies` networks of these widths."""
    weights, batch = copies * networks.weight_count(widths), min(batch, rows)
    live_rows = max(4 * batch, 2048)
    return {
        "flops": epochs * (rows // batch) * step_flops(weights, batch),
        "memory": 4 * (7 * weights + copies * (rows * widths[0] + live_rows * sum(widths))),
    }


def epochs_for(rows: int, batch: int, steps: int, least: int) -> int:
    """Enough epochs for about `steps` steps."""
    return max(least, math.ceil(steps / max(1, rows // batch)))


def default_width(inputs: int) -> int:
    """A power of two near four times the inputs, from 128 to 512."""
    return min(512, max(128, 2 ** round(math.log2(4 * inputs))))


def learning_curves(history: dict[str, Any], score: str, sign: float = 1) -> dict[str, Any]:
    """Exhibits of the training loss and, where there is one, of the validation score."""
    unit = "epoch" if "epoch" in history else "step"
    loss = {"training": (history[unit], history["loss"])}
    shown = {"loss": exhibits.curves("Training loss", unit, "loss", loss, log="y")}
    if "score" in history:
        series = {"validation": (history[unit], sign * history["score"])}
        shown["learning_curve"] = exhibits.curves(
            "Learning curve", unit, f"validation {score}", series
        )
    return shown
