"""Train and scan your own model with the engine that the studies use."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from sae_jax.engine.progress import Progress
from sae_jax.engine.scheduler import Options, Scheduler
from sae_jax.engine.tasks import Host, StageSettings, device_stage, host_stage
from sae_jax.errors import UsageError
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs, minibatch
from sae_jax.optimize.process import STATUS_NAMES, Process
from sae_jax.settings import Picked


@host_stage()
def examples(_: StageSettings, host: Host) -> Any:
    return host.data


def train(
    loss: Callable[..., jax.Array],
    init: Callable[..., Any],
    data: Any,
    *,
    steps: int,
    scan: Mapping[str, Sequence[Any]] | None = None,
    static: Sequence[str] = (),
    batch_size: int | None = None,
    optimizer: Callable[[Any], optax.GradientTransformation] = lambda _: optax.adam(1e-3),
    score: Callable[[Any], jax.Array] | None = None,
    chunk: int | None = None,
    verbose: bool = False,
) -> list[dict[str, Any]]:
    """Minimise `loss(params, batch, key, s)` from `init(key, s)` at every point of `scan`.

    `s` has the scanned values as attributes, and `seed` (0 unless scanned). They are traced, so
    that the grid compiles once, except those named in `static`, such as a width. `data` is an
    array or a tree of arrays with one example a row.

    Without `batch_size`, this runs `steps` iterations of full-batch L-BFGS. With it, `steps`
    updates of `optimizer(s)`, keeping the epoch at which `score(params)` is highest, or the last.

    Each trial gives a dict of its `settings`, `params`, `loss`, `history` and `status`.

    >>> import jax.numpy as jnp
    >>> def loss(w, x, key, s): return jnp.mean((w - x) ** 2) + s.decay * w**2
    >>> fits = train(loss, lambda key, s: 0.0 * s.decay, jnp.full(4, 6.0), steps=9,
    ...              scan={"decay": [1.0, 2.0]})
    >>> [round(float(fit["params"]), 3) for fit in fits]
    [3.0, 2.0]
    """
    sizes = {len(leaf) for leaf in jax.tree.leaves(data)}
    if len(sizes) != 1:
        raise UsageError(f"The arrays of data must have one number of rows, not {sorted(sizes)}.")
    if steps < 1 or (batch_size is not None and batch_size < 1):
        raise UsageError("steps and batch_size must be at least 1.")
    if score is not None and batch_size is None:
        raise UsageError("score chooses among epochs, so it needs a batch_size.")
    (rows,), size = sizes, sum(leaf.nbytes for leaf in jax.tree.leaves(data))

    @device_stage()
    def custom(s: StageSettings, data: Any) -> Process:
        init_key, key = keys(s.seed)
        if batch_size is None:
            return lbfgs.minimise(lambda p: loss(p, data, key, s), lambda: init(init_key, s), steps)

        def batch_loss(params: Any, key: jax.Array, rows: jax.Array) -> jax.Array:
            return loss(params, jax.tree.map(lambda leaf: leaf[rows], data), key, s)

        schedule = minibatch.Schedule((minibatch.Stream(rows, batch_size),), steps, 1e8)
        return minibatch.minimise(
            batch_loss, lambda: init(init_key, s), optimizer(s), schedule, key, score=score
        )

    def pick(point: dict[str, Any]) -> Picked:
        fixed = {name: value for name, value in point.items() if name in static}
        return Picked(fixed, {name: point[name] for name in point if name not in fixed})

    axes = {"seed": [0], **(scan or {})}
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    source = examples(Picked({}, {}), flops=0, memory=size)
    plans = [{"fit": custom(pick(point), source, flops=1, memory=size)} for point in points]
    scheduler = Scheduler(plans, data=data, options=Options(chunk), progress=Progress(verbose))
    fits = {finished.position: finished.results["fit"] for finished in scheduler}
    return [
        fits[index] | {"settings": point, "status": STATUS_NAMES[fits[index]["status"]]}
        for index, point in enumerate(points)
    ]
