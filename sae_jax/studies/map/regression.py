"""The stages that predict the second view in closed form."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import Nothing, checkpointed, device_stage, host_stage, kept
from sae_jax.models import encoders, networks
from sae_jax.models.linear import RidgePath, ridge_solver
from sae_jax.ops import kernels
from sae_jax.ops.batches import Report
from sae_jax.ops.blocks import block_rows, map_blocks
from sae_jax.optimize.process import Fit, Process, all_finite, once, status_if
from sae_jax.settings import Config, Scalar, traced
from sae_jax.studies.holdout import Part, Rows, held_out_splits, scaling_of
from sae_jax.studies.map.mapping import Form, Linear, Mapping, in_units, truth_of
from sae_jax.studies.selection import choose_penalty
from sae_jax.studies.views import Pairs

_RIDGES = (*np.logspace(4, -5, 19), 1e-6, 1e-7, 1e-8, 1e-10, 1e-12)
_KERNEL_RIDGES = np.logspace(1, -7, 17)
_SCORED_ROWS = 4096


def validation_score(form: Form, mapping: Mapping, x: jax.Array, pairs: Pairs) -> jax.Array:
    """Minus the squared error, in the target's own units up to one factor."""
    rows = form.network.block_rows if form.network else block_rows(1024)
    outputs = map_blocks(functools.partial(form.outputs, mapping), x, rows)
    errors = ((outputs - pairs.validation[1][: len(x)]) * pairs.units) ** 2
    return -Rows(errors, pairs.real_validation).mean(errors.mean(axis=1))


@device_stage
def fit_mean(_: Nothing, pairs: Pairs) -> Process[Fit[Mapping]]:
    x, y = pairs.train
    layer = {"kernel": jnp.zeros((x.shape[1], y.shape[1])), "bias": y.mean(axis=0)}
    return once(lambda: Fit(Mapping(encoders.Weights([layer])), jnp.zeros(()), {}, jnp.int32(0)))


class Ridge(Config):
    labelled: int | None
    ridge: Scalar | None = traced()


class LinearFit(NamedTuple):
    linear: Linear
    ridge: float


@kept
@host_stage
def fit_ridge(c: Ridge, report: Report, part: Part) -> LinearFit:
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
    landmarks: int
    bounded: bool
    gamma: Scalar = traced()
    ridge: Scalar | None = traced()


class KernelFit(NamedTuple):
    mapping: Mapping
    score: jax.Array
    gamma: jax.Array
    ridge: jax.Array
    status: jax.Array


@checkpointed
@device_stage
def fit_kernel_ridge(c: Kernel, pairs: Pairs, guide: list[jax.Array] | None) -> Process[KernelFit]:
    """With a `guide`, the gamma and the ridge that it chose on fewer rows."""

    def fit() -> KernelFit:
        gamma = guide[0] if guide else jnp.asarray(c.gamma)
        form = Form(network=None, bounded=c.bounded)
        space = kernels.nystrom(pairs.train[0], "rbf", gamma, c.landmarks)
        solve = ridge_solver(space.features, pairs.train[1])
        held_out = kernels.similarities(pairs.validation[0][:_SCORED_ROWS], "rbf", space.basis)

        def weights_at(ridge: jax.Array) -> encoders.Weights:
            layer: networks.Layer = solve(ridge)
            kernel = kernels.to_landmark_weights(space.factor, layer["kernel"])
            return encoders.Weights([layer | {"kernel": kernel}])

        def score(ridge: jax.Array) -> jax.Array:
            return validation_score(form, Mapping(weights_at(ridge)), held_out, pairs)

        ridges = jnp.asarray(_KERNEL_RIDGES * space.features.var(axis=0).sum())
        if guide or c.ridge is not None:
            ridges = jnp.array([guide[1] if guide else c.ridge])
        # With nothing to choose by, the middle of the grid.
        scores = -jnp.abs(jnp.arange(len(ridges)) - len(ridges) / 2)
        if len(held_out):
            scores = jnp.nan_to_num(jax.lax.map(score, ridges), nan=-jnp.inf, neginf=-jnp.inf)
        mapping = Mapping(weights_at(ridge := ridges[scores.argmax()]), space.basis)
        return KernelFit(mapping, scores.max(), gamma, ridge, status_if(all_finite(mapping)))

    return once(jax.default_matmul_precision("highest")(fit))


@host_stage
def choose_gamma(_: Nothing, __: Report, *fits: KernelFit) -> KernelFit:
    return max(fits, key=lambda fit: float(fit.score))
