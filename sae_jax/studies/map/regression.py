"""The stages that predict the second view in closed form."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import NoConfig, checkpointed, device_stage, host_stage, kept
from sae_jax.models import encoders, landmarks
from sae_jax.models.linear import Affine, RidgePath
from sae_jax.ops.batches import Report
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Fit, Process, once
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.holdout import TrainingData, held_out_splits, scaling_of
from sae_jax.studies.map.mapping import Linear, Mapping, in_units, truth_of
from sae_jax.studies.selection import choose_penalty
from sae_jax.studies.views import Pairs

_RIDGES = (*np.logspace(4, -5, 19), 1e-6, 1e-7, 1e-8, 1e-10, 1e-12)
_GAMMAS = (0.0625, 0.25, 0.5, 1.0, 4.0)
_KERNEL_RIDGES = np.logspace(1, -7, 17)
_SCORED_ROWS = 4096


@device_stage
def fit_mean(_: NoConfig, pairs: Pairs) -> Process[Fit[Mapping]]:
    x, y = pairs.train
    layer = {"kernel": jnp.zeros((x.shape[1], y.shape[1])), "bias": y.mean(axis=0)}
    return once(
        lambda: Fit(Mapping(encoders.NetworkWeights([layer])), jnp.zeros(()), {}, jnp.int32(0))
    )


class Ridge(Config):
    labelled: int | None
    ridge: Scalar | None = traced()


class LinearFit(NamedTuple):
    linear: Linear
    ridge: float


@kept
@host_stage
def fit_ridge(c: Ridge, report: Report, part: TrainingData) -> LinearFit:
    """Where a view has strays or heavy tails, held-out rows say whether to compress them."""
    options = []
    for x, schema in zip(part.train.arrays, part.schemas, strict=True):
        bent = scaling_of(x, schema)
        options.append([scaling_of(x, schema, bend=False), bent] if bent.bends else [bent])

    # Only the latest is kept, which is usually the only one.
    @functools.lru_cache(maxsize=1)
    def on_all_rows(first: int, second: int) -> RidgePath:
        x, y = part.train[: c.labelled].arrays
        return RidgePath(options[0][first].rows(x), options[1][second].rows(y))

    def tuned(choice: tuple[int, ...]) -> tuple[float, float, tuple[int, ...]]:
        """The least held-out error with these scalings, and its ridge."""
        first, second = options[0][choice[0]], options[1][choice[1]]
        train, validation = (
            split.with_views(first.rows(split.x))
            for split in (part.train[: c.labelled], part.validation[:_SCORED_ROWS])
        )
        paths, truths = [], []
        for fit, held in held_out_splits(train, validation):
            path = on_all_rows(*choice) if fit is train else RidgePath(fit.x, second.rows(fit.y))
            paths.append(path.predictions(held.x[:_SCORED_ROWS]))
            truths.append(truth_of(held.y[:_SCORED_ROWS]))

        def error(predictions: list[np.ndarray]) -> float:
            misses = (
                in_units(scaled, second, part.schemas[1]) - y
                for scaled, y in zip(predictions, truths, strict=True)
            )
            return sum(float(np.sum(miss**2, dtype=float)) for miss in misses)

        ridges = _RIDGES if c.ridge is None else [float(c.ridge)]
        ridge, loss = choose_penalty(ridges, paths, error, report, patience=len(ridges))
        return loss, float(ridge), choice

    choices = list(itertools.product(*(range(len(own)) for own in options)))
    if c.ridge is not None and len(choices) == 1:
        ridge, choice = float(c.ridge), choices[0]
    else:
        _, ridge, choice = min(map(tuned, choices), key=lambda found: found[0])
    scalings = [own[index] for own, index in zip(options, choice, strict=True)]
    return LinearFit(Linear(scalings, on_all_rows(*choice).at(ridge)), ridge)


class Kernel(Config):
    labelled: int | None
    landmarks: int
    gamma: Scalar | None = traced()
    ridge: Scalar | None = traced()


class KernelFit(NamedTuple):
    mapping: Mapping
    gamma: float
    ridge: float


@checkpointed
@host_stage
def fit_kernel_ridge(
    c: Kernel, report: Report, part: TrainingData, guide: list[float] | None, *scalings: Scaling
) -> KernelFit:
    """With a `guide`, the gamma and the ridge that it chose on fewer rows."""
    x, y = map(Scaling.rows, scalings, part.train[: c.labelled].arrays, strict=True)
    held, (given_gamma, given_ridge) = part.validation[:_SCORED_ROWS], guide or (c.gamma, c.ridge)
    gammas = [float(given_gamma)] if given_gamma else _GAMMAS if len(held) else [1.0]

    def tuned(number: int, gamma: float) -> tuple[float, KernelFit]:
        def progress(fraction: float) -> None:
            report((number + fraction) / len(gammas))

        span = landmarks.Span(x, gamma, c.landmarks)
        path, loss = landmarks.ridge_path(span, y, progress), 0.0
        # The grid is in units of the variance that the kernel sees.
        ridges = _KERNEL_RIDGES * max(1 - span.gram.mean(), 1e-3)
        ridges = ridges if given_ridge is None else np.array([given_ridge])
        ridge = ridges[len(ridges) // 2]
        if len(held) and len(ridges) * len(gammas) > 1:
            values, truth = span.values(scalings[0].rows(held.x)), truth_of(held.y)

            def error(maps: list[Affine]) -> float:
                guess = in_units(maps[0](values), scalings[1], part.schemas[1])
                return float(np.sum((guess - truth) ** 2, dtype=float))

            ridge, loss = choose_penalty(
                [*ridges], [path], error, lambda _: progress(1), patience=4
            )
        kernel, bias, _ = path(ridge)
        mapping = Mapping(encoders.NetworkWeights([{"kernel": kernel, "bias": bias}]), span.basis)  # type: ignore[dict-item]
        return loss, KernelFit(mapping, gamma, float(ridge))

    return min(itertools.starmap(tuned, enumerate(gammas)), key=lambda found: found[0])[1]
