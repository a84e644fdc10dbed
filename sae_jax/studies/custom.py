"""Train and scan your own model with the engine that the studies use."""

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
from sae_jax.ops.compiler import in_x64
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs, minibatch
from sae_jax.optimize.process import Fit, Process, Status, Terms, recorded
from sae_jax.settings import Config, traced
from sae_jax.settings.provenance import code_of, package_code
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder

Point = dict[str, object]


class Trial[P](TypedDict):
    settings: Point
    params: P
    loss: np.ndarray
    history: dict[str, np.ndarray]
    status: str
    score: np.ndarray | None
    epoch: np.ndarray | None


class _Point(Config):
    identity: str
    """Of the static values, whose own text may hold an address in memory."""
    fixed: tuple[tuple[str, object], ...] = dataclasses.field(repr=False)
    varied: Point = traced()


def _check(data: object, steps: int, batch_size: int | None, chooses: bool) -> int:
    sizes = {len(leaf) for leaf in jax.tree.leaves(data)}
    if len(sizes) != 1:
        raise UsageError(f"The arrays of data must have one number of rows, not {sorted(sizes)}.")
    if steps < 1 or (batch_size is not None and batch_size < 1):
        raise UsageError("steps and batch_size must be at least 1.")
    if chooses and batch_size is None:
        raise UsageError("score chooses among epochs, so it needs a batch_size.")
    return sizes.pop()


def _refuse_other_work(folder: RunFolder, identity: Mapping[str, object]) -> None:
    if not folder.started:
        folder.write_config({"study": "train", **identity})  # type: ignore[typeddict-item]
    stored: Mapping[str, object] = folder.config()
    if changed := [name for name in identity if stored.get(name) != identity[name]]:
        raise UsageError(
            f"{folder.path} holds trials of other {' and '.join(changed)}. Give a new out."
        )


def _write_table[P](folder: RunFolder, trials: Sequence[Trial[P]]) -> None:
    rows = [
        {"trial": n, **t["settings"], "status": t["status"], "loss": t["loss"], "score": t["score"]}
        for n, t in enumerate(trials)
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
    optimizer: Callable[[SimpleNamespace], optax.GradientTransformation] = lambda _: optax.adam(
        1e-3
    ),
    score: Callable[[P], jax.Array] | None = None,
    out: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    chunk: int | None = None,
    verbose: bool = False,
) -> list[Trial[P]]:
    """Minimise `loss(params, batch, key, s)` from `init(key, s)` at every point of `scan`.

    The loss is a number, or a dict of named terms to add up. `s` has the scanned values as
    attributes, and `seed` (0 unless scanned). They are traced, so that the grid compiles once,
    except those named in `static`, such as a width. `data` is an array or a tree of arrays with
    one example a row.

    Without `batch_size`, this runs `steps` iterations of full-batch L-BFGS. With it, `steps`
    updates of `optimizer(s)`, keeping the epoch at which `score(params)` is highest, or the last.
    With `out`, trials and checkpoints are stored there, and the same call goes on from them.

    >>> import jax.numpy as jnp
    >>> def loss(w, x, key, s): return jnp.mean((w - x) ** 2) + s.decay * w**2
    >>> fits = train(loss, lambda key, s: 0.0 * s.decay, jnp.full(4, 6.0), steps=9,
    ...              scan={"decay": [1.0, 2.0]})
    >>> [round(float(fit["params"]), 3) for fit in fits]
    [3.0, 2.0]
    """
    rows = _check(data, steps, batch_size, chooses=score is not None)
    if tensorboard and out is None:
        raise UsageError("tensorboard needs an out folder to write to.")

    def process(point: _Point, data: D) -> Process[Fit[P]]:
        s = SimpleNamespace(**dict(point.fixed), **point.varied)

        def terms(params: P, key: jax.Array, rows: Sequence[jax.Array] = ()) -> Terms:
            batch = jax.tree.map(lambda leaf: leaf[rows[0]], data) if rows else data
            value = loss(params, batch, key, s)
            return value if isinstance(value, dict) else {"loss": value}

        init_key, key = keys(s.seed)
        if batch_size is None:
            return lbfgs.minimise(
                lambda params: terms(params, key), lambda: init(init_key, s), steps
            )
        schedule = minibatch.Schedule((minibatch.IndexStream(rows, batch_size),), steps, 1e8)
        problem = minibatch.stateless(lambda key: init(key, s), terms)
        return minibatch.minimise(problem, optimizer(s), schedule, (init_key, key), score=score)

    @kept
    @device_stage
    def custom(point: _Point, data: D) -> Process[Fit[list[jax.Array]]]:
        # Only leaves are stored, so that any pytree of parameters comes back as it was.
        return process(point, data).then(lambda fit: Fit(jax.tree.leaves(fit.params), *fit[1:]))

    def config_of(point: Point) -> _Point:
        fixed = tuple((name, value) for name, value in point.items() if name in static)
        varied = {
            name: np.asarray(value).tolist() for name, value in point.items() if name not in static
        }
        return _Point(identity=code_of(fixed) + repr(fixed) * (not out), fixed=fixed, varied=varied)

    def trial_of(point: Point, fit: Fit[list[jax.Array]]) -> Trial[P]:
        def start(c: _Point) -> P:
            return init(keys(0)[0], SimpleNamespace(**dict(c.fixed), **c.varied))

        structure = jax.tree.structure(jax.eval_shape(start, config_of(point)))
        return Trial(
            settings=point,
            params=jax.tree.unflatten(structure, fit.params),
            loss=recorded({"loss": fit.loss})["loss"],
            history=recorded(fit.history),
            status=Status(int(fit.status)).name.lower(),
            score=jax.device_get(fit.score),
            epoch=jax.device_get(fit.epoch),
        )

    axes = {"seed": [0], **(scan or {})}
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    cost = Cost(flops=1, memory=sum(leaf.nbytes for leaf in jax.tree.leaves(data)))
    plans = [[custom(config_of(point), given("data", data), cost=cost)] for point in points]
    folder, progress = RunFolder(out) if out else None, Progress(verbose)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.claim(0, 1))
            code = [package_code(), code_of(loss, init, optimizer, score)]
            lengths = {"steps": steps, "batch_size": batch_size, "x64": in_x64()}
            _refuse_other_work(
                folder, {"code": code, "data": code_of(jax.tree.leaves(data)), **lengths}
            )
        if folder and tensorboard:
            board = progress.watch = TensorBoardLog(
                folder, {str(n): p for n, p in enumerate(plans)}
            )
            stack.callback(board.close)
        options, store = (
            SchedulerOptions(chunk, checkpoint_seconds),
            folder.stages if folder else None,
        )
        finished = Scheduler(plans, store=store, options=options, progress=progress)
        fits = {done.position: done.results[0] for done in finished}
        trials = [trial_of(point, fits[index]) for index, point in enumerate(points)]
        if folder:
            _write_table(folder, trials)
    return trials
