"""`sae_jax.train`: train and scan a user's own model with the engine that the studies use."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TypedDict

import jax
import numpy as np
import optax

from sae_jax.engine.progress import Progress
from sae_jax.engine.scheduler import Scheduler, SchedulerOptions
from sae_jax.engine.tasks import Cost, device_stage, given, kept
from sae_jax.engine.tensorboard import TensorBoardLog
from sae_jax.errors import UsageError
from sae_jax.kernels.compiler import in_x64
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs, minibatch
from sae_jax.optimize.process import Fit, Process, Status, Terms, recorded
from sae_jax.settings import Config, traced
from sae_jax.settings.provenance import code_digest, package_digest
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder

Point = dict[str, object]


class TrainResult[P](TypedDict):
    """The result at one point of the scan, whose entries `train` describes."""

    settings: Point
    params: P
    loss: np.ndarray
    history: dict[str, np.ndarray]
    status: str
    score: np.ndarray | None
    epoch: np.ndarray | None


class _PointConfig(Config):
    identity: str
    """A digest of the static values. It stands in for their repr, which may hold an address."""
    fixed: tuple[tuple[str, object], ...] = dataclasses.field(repr=False)
    varied: Point = traced()

    @property
    def namespace(self) -> SimpleNamespace:
        return SimpleNamespace(**dict(self.fixed), **self.varied)


def _default_optimizer(_: SimpleNamespace) -> optax.GradientTransformation:
    return optax.adam(1e-3)


def _refuse_other_work(folder: RunFolder, identity: Mapping[str, object]) -> None:
    if not folder.started:
        folder.write_config({"study": "train", **identity})  # type: ignore[typeddict-item]
    stored: Mapping[str, object] = folder.config()
    if changed := [name for name in identity if stored.get(name) != identity[name]]:
        raise UsageError(
            f"{folder.path} holds trials of other {' and '.join(changed)}. Give a new out."
        )


def _write_table[P](folder: RunFolder, results: Sequence[TrainResult[P]]) -> None:
    rows = [
        {"trial": n, **r["settings"], "status": r["status"], "loss": r["loss"], "score": r["score"]}
        for n, r in enumerate(results)
    ]
    folder.write_derived("results.csv", files.to_csv(rows).encode())


def train[P, D](
    loss: Callable[[P, D, jax.Array, SimpleNamespace], jax.Array | Terms],
    init: Callable[[jax.Array, SimpleNamespace], P],
    data: D,
    *,
    steps: int,
    scan: Mapping[str, Sequence[object]] | None = None,
    static: Sequence[str] = (),
    batch_size: int | None = None,
    optimizer: Callable[[SimpleNamespace], optax.GradientTransformation] = _default_optimizer,
    score: Callable[[P], jax.Array] | None = None,
    out: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    chunk: int | None = None,
    verbose: bool = False,
) -> list[TrainResult[P]]:
    """Minimise your own loss at every point of a grid of settings.

    Each function that you pass gets `s`, whose attributes are the scanned values and `seed` (0
    unless it is scanned). These values are traced, so that the whole grid compiles once.

    Args:
        loss: `loss(params, batch, key, s)` returns a scalar, or a dict of named terms. The terms
            are added up, and each gets its own curve in the history.
        init: `init(key, s)` returns the initial parameters, as any pytree.
        data: An array or a pytree of arrays, with one example in each row.
        steps: The number of optimiser updates, or of L-BFGS iterations.
        scan: The values to try for each name. Every combination is a trial.
        static: The scanned names that must not be traced, because they decide a shape or a
            branch. Each of their values compiles anew.
        batch_size: The number of rows in a minibatch. If None, full-batch L-BFGS is used.
        optimizer: `optimizer(s)` returns the Optax optimiser for minibatches. The default is Adam
            with a learning rate of 1e-3.
        score: If given, the parameters are kept from the epoch at which `score(params)` is
            highest, and not from the last one. It needs `batch_size`.
        out: A folder for the trials, their checkpoints and results.csv. The same call resumes
            from it, and a longer scan adds to it.
        checkpoint_seconds: The time between checkpoints in `out`.
        tensorboard: Whether to write TensorBoard curves into `out`.
        chunk: The number of trials to `vmap` on each device. By default, this follows from the
            backend and the free memory.
        verbose: Whether to show progress.

    Returns:
        A dict for each trial, in the order of the grid. It has the trial's `settings`, its
            `params`, its final `loss`, a `history` of curves and a `status`, which is "diverged"
            if training failed. With `score`, it also has the best `score` and its `epoch`.

    Raises:
        UsageError: If the arguments conflict, or `out` holds trials of other code or data.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss(w, x, key, s): return jnp.mean((w - x) ** 2) + s.decay * w**2
        >>> fits = train(loss, lambda key, s: 0.0 * s.decay, jnp.full(4, 6.0), steps=9,
        ...              scan={"decay": [1.0, 2.0]})
        >>> [round(float(fit["params"]), 3) for fit in fits]
        [3.0, 2.0]
    """
    leaves = jax.tree.leaves(data)
    if len(sizes := sorted({len(leaf) for leaf in leaves})) != 1:
        raise UsageError(f"The arrays of data must have one number of rows, not {sizes}.")
    if steps < 1 or (batch_size is not None and batch_size < 1):
        raise UsageError("steps and batch_size must be at least 1.")
    if score is not None and batch_size is None:
        raise UsageError("score chooses among epochs, so it needs a batch_size.")
    if tensorboard and out is None:
        raise UsageError("tensorboard needs an out folder to write to.")

    def process(point: _PointConfig, data: D) -> Process[Fit[P]]:
        s = point.namespace

        def terms(params: P, key: jax.Array, rows: Sequence[jax.Array] = ()) -> Terms:
            batch = jax.tree.map(lambda leaf: leaf[rows[0]], data) if rows else data
            value = loss(params, batch, key, s)
            return value if isinstance(value, dict) else {"loss": value}

        init_key, key = keys(s.seed)
        if batch_size is None:
            return lbfgs.minimise(
                lambda params: terms(params, key), lambda: init(init_key, s), steps
            )
        schedule = minibatch.Schedule((minibatch.IndexStream(sizes[0], batch_size),), steps, 1e8)
        problem = minibatch.stateless(lambda key: init(key, s), terms)
        return minibatch.minimise(problem, optimizer(s), schedule, (init_key, key), score=score)

    @kept
    @device_stage
    def custom(point: _PointConfig, data: D) -> Process[Fit[list[jax.Array]]]:
        # Only leaves are stored, so that any pytree of parameters comes back as it was.
        return process(point, data).then(lambda fit: Fit(jax.tree.leaves(fit.params), *fit[1:]))

    def config_of(point: Point) -> _PointConfig:
        fixed = tuple((name, value) for name, value in point.items() if name in static)
        varied = {n: np.asarray(value).tolist() for n, value in point.items() if n not in static}
        identity = code_digest(fixed) + ("" if out else repr(fixed))
        return _PointConfig(identity=identity, fixed=fixed, varied=varied)

    def result_of(point: Point, fit: Fit[list[jax.Array]]) -> TrainResult[P]:
        shapes = jax.eval_shape(lambda c: init(keys(0)[0], c.namespace), config_of(point))
        return TrainResult(
            settings=point,
            params=jax.tree.unflatten(jax.tree.structure(shapes), fit.params),
            loss=recorded({"loss": fit.loss})["loss"],
            history=recorded(fit.history),
            status=Status(int(fit.status)).name.lower(),
            score=jax.device_get(fit.score),
            epoch=jax.device_get(fit.epoch),
        )

    axes = {"seed": [0], **(scan or {})}
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    cost = Cost(flops=1, memory=sum(leaf.nbytes for leaf in leaves))
    plans = [[custom(config_of(point), given("data", data), cost=cost)] for point in points]
    folder, progress = RunFolder(out) if out else None, Progress(verbose)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.claim(0, 1))
            code = [package_digest(), code_digest(loss, init, optimizer, score)]
            lengths = {"steps": steps, "batch_size": batch_size, "x64": in_x64()}
            _refuse_other_work(folder, {"code": code, "data": code_digest(leaves), **lengths})
        if folder and tensorboard:
            named = {str(number): plan for number, plan in enumerate(plans)}
            board = progress.watch = TensorBoardLog(folder, named)
            stack.callback(board.close)
        store = folder.stages if folder else None
        options = SchedulerOptions(chunk, checkpoint_seconds)
        finished = Scheduler(plans, store=store, options=options, progress=progress)
        fits = {done.position: done.results[0] for done in finished}
        results = [result_of(point, fits[index]) for index, point in enumerate(points)]
        if folder:
            _write_table(folder, results)
    return results
