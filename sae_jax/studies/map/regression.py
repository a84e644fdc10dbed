"""The closed-form methods of `map`: the mean, ridge regression and kernel ridge regression."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import NoConfig, checkpointed, device_stage, host_stage, kept
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.models import landmarks
from sae_jax.models.encoders import NetworkWeights
from sae_jax.models.linear import Affine, RidgePath
from sae_jax.ops import nystrom
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Fit, Process, once
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.holdout import TrainingData, held_out_splits, scaling_of
from sae_jax.studies.map import mapping
from sae_jax.studies.map.mapping import RegressorWeights, RidgeWeights
from sae_jax.studies.selection import choose_penalty
from sae_jax.studies.views import Pairs

_RIDGES = (*np.logspace(4, -5, 19), 1e-6, 1e-7, 1e-8, 1e-10, 1e-12)
_GAMMAS = (0.0625, 0.25, 0.5, 1.0, 4.0)
_KERNEL_RIDGES = np.logspace(1, -7, 17)
_SCORED_ROWS = 4096


@device_stage
def fit_mean(_: NoConfig, pairs: Pairs) -> Process[Fit[RegressorWeights]]:
    x, y = pairs.train.views
    layer = {"kernel": jnp.zeros((x.shape[1], y.shape[1])), "bias": y.mean(axis=0)}
    weights = RegressorWeights(NetworkWeights([layer]))
    return once(lambda: Fit(weights, jnp.zeros(()), {}, jnp.int32(0)))


def one_layer(affine: Affine, basis: nystrom.KernelBasis | None = None) -> RegressorWeights:
    layer = {name: array for name, array in affine._asdict().items() if array is not None}
    return RegressorWeights(NetworkWeights([layer]), basis)


def _squared_error(part: TrainingData, target: Scaling, scaled: np.ndarray, y: np.ndarray) -> float:
    """Sum the squared errors of `scaled` predictions, in the target's own units."""
    errors = mapping.in_target_units(scaled, target, part.schemas[1]) - mapping.truth_of(y)
    return float(np.sum(errors**2, dtype=float))


class RidgeConfig(Config):
    labelled: int | None
    ridge: Scalar | None = traced()


class RidgeFit(NamedTuple):
    weights: RidgeWeights
    ridge: float


@kept
@host_stage
def fit_ridge(c: RidgeConfig, report: ProgressCallback, part: TrainingData) -> RidgeFit:
    """Fit ridge regression. Held-out rows choose the ridge, and whether to compress outliers."""
    options = []
    for x, schema in zip(part.train.arrays, part.schemas, strict=True):
        bent = scaling_of(x, schema)
        options.append([scaling_of(x, schema, bend=False), bent] if bent.is_compressed else [bent])
    candidates = list(itertools.product(*options))

    # Only the latest path is kept, and there is usually only one.
    @functools.lru_cache(maxsize=1)
    def on_all_rows(candidate: int) -> RidgePath:
        views = part.train[: c.labelled].arrays
        return RidgePath(*map(Scaling.rows, candidates[candidate], views, strict=True))

    def tune(candidate: int) -> tuple[float, int, float]:
        source, target = candidates[candidate]
        train, validation = (
            split.with_views(source.rows(split.x))
            for split in (part.train[: c.labelled], part.validation[:_SCORED_ROWS])
        )
        paths, truths = [], []
        for fit, held in held_out_splits(train, validation):
            path = on_all_rows(candidate) if fit is train else RidgePath(fit.x, target.rows(fit.y))
            paths.append(path.predictions(held.x[:_SCORED_ROWS]))
            truths.append(held.y[:_SCORED_ROWS])

        def error(predictions: list[np.ndarray]) -> float:
            each = functools.partial(_squared_error, part, target)
            return sum(map(each, predictions, truths, strict=True))

        ridges = _RIDGES if c.ridge is None else [float(c.ridge)]
        ridge, loss = choose_penalty(ridges, paths, error, report)
        return loss, candidate, float(ridge)

    if c.ridge is not None and len(candidates) == 1:
        best, ridge = 0, float(c.ridge)
    else:
        _, best, ridge = min(map(tune, range(len(candidates))))
    return RidgeFit(RidgeWeights([*candidates[best]], on_all_rows(best).at(ridge)), ridge)


class KernelRidgeConfig(Config):
    labelled: int | None
    landmarks: int
    gamma: Scalar | None = traced()
    ridge: Scalar | None = traced()


class KernelRidgeFit(NamedTuple):
    weights: RegressorWeights
    gamma: float
    ridge: float


@checkpointed
@host_stage
def fit_kernel_ridge(
    c: KernelRidgeConfig,
    report: ProgressCallback,
    part: TrainingData,
    earlier: mapping.MapResult | None,
    *scalings: Scaling,
) -> KernelRidgeFit:
    """Fit kernel ridge regression. A refit takes the gamma and ridge that `earlier` chose."""
    if earlier:
        c = c.replace(gamma=earlier.columns["chosen_gamma"], ridge=earlier.columns["chosen_ridge"])
    x, y = map(Scaling.rows, scalings, part.train[: c.labelled].arrays, strict=True)
    held = part.validation[:_SCORED_ROWS]
    gammas = [float(c.gamma)] if c.gamma else _GAMMAS if len(held) else [1.0]

    def tune(number: int, gamma: float) -> tuple[float, KernelRidgeFit]:
        def progress(fraction: float) -> None:
            report((number + fraction) / len(gammas))

        span = landmarks.LandmarkKernel(x, gamma, c.landmarks)
        path, loss = landmarks.ridge_path(span, y, progress), 0.0
        # The grid is in units of the variance that the kernel sees.
        grid = _KERNEL_RIDGES * max(1 - span.gram.mean(), 1e-3)
        ridges = [*grid] if c.ridge is None else [np.float64(c.ridge)]
        ridge = ridges[len(ridges) // 2]
        if len(held) and len(ridges) * len(gammas) > 1:
            values = span.values(scalings[0].rows(held.x))

            def error(maps: list[Affine]) -> float:
                return _squared_error(part, scalings[1], maps[0](values), held.y)

            ridge, loss = choose_penalty(ridges, [path], error, lambda _: progress(1), patience=4)
        return loss, KernelRidgeFit(one_layer(path(ridge), span.basis), gamma, float(ridge))

    return min(itertools.starmap(tune, enumerate(gammas)), key=lambda found: found[0])[1]
