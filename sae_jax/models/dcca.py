"""Deep CCA: the total correlation of two views, and the losses that train networks to raise it."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from sae_jax.kernels.compiler import exact_dot
from sae_jax.models.autoencoder import reconstruction_loss
from sae_jax.ops.whitening import covariance
from sae_jax.optimize.process import Terms
from sae_jax.settings import Registry, Scalar, setting


class Projection(NamedTuple):
    """Turns a view x into its canonical variates, `(x - mean) @ projection`."""

    mean: jax.Array | np.ndarray
    projection: jax.Array | np.ndarray


class WhitenedPair(NamedTuple):
    """Cholesky factors of both covariances, and the cross-covariance between the whitened views."""

    left: jax.Array
    right: jax.Array
    cross: jax.Array


def _cholesky(view: jax.Array, ridge: ArrayLike) -> jax.Array:
    """Return the lower Cholesky factor of the view's covariance plus `ridge`."""
    matrix = covariance(view, view)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    # Each variance grows by its own rounding error, so that a singular matrix still factorises.
    rounding = 8 * view.shape[1] ** 0.5 * jnp.finfo(matrix.dtype).eps * matrix
    regularised = matrix + identity * (ridge + rounding + (matrix + ridge == 0))
    return jax.lax.linalg.cholesky(regularised, symmetrize_input=False)


def _whiten(a: jax.Array, b: jax.Array, ridges: tuple[ArrayLike, ArrayLike]) -> WhitenedPair:
    left, right = _cholesky(a, ridges[0]), _cholesky(b, ridges[1])
    half = solve_triangular(left, covariance(a, b), lower=True)
    return WhitenedPair(left, right, solve_triangular(right, half.T, lower=True).T)


@functools.partial(jax.jit, static_argnames=("squared", "top"))
def total_correlation(
    a: jax.Array, b: jax.Array, *, ridge: ArrayLike, squared: bool = False, top: int | None = None
) -> jax.Array:
    """Sum the canonical correlations between two views. Deep CCA maximises this.

    The correlations are the singular values of `(Saa + ridge)^(-1/2) Sab (Sbb + ridge)^(-1/2)`,
    where each S is a sample covariance. The views are whitened by Cholesky factors, which keeps the
    gradient finite where eigenvalues or singular values tie.

    Args:
        a: The first view, of shape (n, p).
        b: The second view of the same rows, of shape (n, q).
        ridge: What to add to the diagonal of each view's covariance. It may be traced.
        squared: Whether to sum the squares of the correlations.
        top: How many of the largest correlations to sum. The default is all of them.

    Returns:
        A scalar between 0 and the number of correlations summed.

    Raises:
        ValueError: If `top` is not between 1 and the narrower view's width.

    Warns:
        RuntimeWarning: If there are no more rows than a view has columns. Any data would then
            correlate perfectly, so each ridge grows by its view's mean non-zero eigenvalue.

    References:
        Andrew et al., "Deep canonical correlation analysis" (2013).

    Examples:
        >>> x = jnp.eye(8)[:, :2]
        >>> round(float(total_correlation(x, 5 * x, ridge=0.0)), 3)
        2.0
    """
    chex.assert_rank([a, b], 2)
    chex.assert_equal_shape_prefix([a, b], 1)
    rows, widths = len(a), (a.shape[1], b.shape[1])
    if top is not None and not 0 < top <= min(widths):
        raise ValueError(f"top={top} must be between 1 and the narrower width, {min(widths)}.")
    ridges = ridge, ridge
    if rows <= max(widths):
        warnings.warn(
            f"{rows} rows cannot estimate correlations between {widths[0]} and {widths[1]} "
            "columns, so the covariances are shrunk. Use a larger batch.",
            RuntimeWarning,
            stacklevel=2,
        )
        extra = [jnp.trace(covariance(v, v)) / max(min(rows - 1, v.shape[1]), 1) for v in (a, b)]
        ridges = ridge + extra[0], ridge + extra[1]
    with jax.default_matmul_precision("highest"):
        cross = _whiten(a, b, ridges).cross
        if squared and top is None:
            return jnp.sum(cross**2)
        correlations = jnp.linalg.svd(cross, compute_uv=False)[:top]
    return jnp.sum(correlations**2 if squared else correlations)


def excess_leverage(view: jax.Array, ridge: ArrayLike) -> jax.Array:
    """Estimate how many of the view's directions are due to a single row.

    Such a direction correlates perfectly with the same row's direction in any other view, so a
    network can raise a batch's correlation just by producing outliers. Adding this to the loss
    cancels that gain.
    """
    whitened = solve_triangular(_cholesky(view, ridge), (view - view.mean(axis=0)).T, lower=True)
    leverage = jnp.sum(whitened**2, axis=0) / (len(view) - 1)
    usual = (1 + view.shape[1] / len(view)) / 2
    return jnp.sum(jax.nn.relu(leverage - usual)) / (1 - usual)


def fit_cca(views: Sequence[jax.Array], components: int, ridge: ArrayLike) -> list[Projection]:
    """For each view, the projection onto its leading canonical variates."""
    a, b = views
    left, right, cross = _whiten(a, b, (ridge, ridge))
    u, _, vt = jnp.linalg.svd(cross, full_matrices=False)
    return [
        Projection(
            view.mean(axis=0), solve_triangular(factor, axes[:, :components], trans="T", lower=True)
        )
        for view, factor, axes in ((a, left, u), (b, right, vt.T))
    ]


def project(view: jax.Array, cca: Projection) -> jax.Array:
    return exact_dot(view - cca.mean, cca.projection)


def column_correlations[Array: (jax.Array, np.ndarray)](a: Array, b: Array) -> Array:
    """Pearson's correlation of each column of `a` with the same one of `b`; 0 for a constant."""
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    norms = (a**2).sum(axis=0) ** 0.5 * (b**2).sum(axis=0) ** 0.5
    return (a * b).sum(axis=0) / (norms + (norms == 0))


def pair_correlations(scores: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Correlate each pair of views on the rows that have both, as (pairs, components).

    `scores` is (rows, views, components), and `present` is (rows, views). A pair with fewer than
    three rows in common gets NaN.
    """
    pairs = [*itertools.combinations(range(scores.shape[1]), 2)]
    found = np.full((len(pairs), scores.shape[2]), np.nan)
    for number, (j, k) in enumerate(pairs):
        has_both = present[:, j] & present[:, k]
        both = scores.compress(has_both, axis=0).take([j, k], axis=1).astype(float)
        if len(both) > 2:
            found[number] = column_correlations(both[:, 0], both[:, 1])
    return found


def mean_correlations(scores: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Average each component's correlation over the pairs of views that have rows in common."""
    each = pair_correlations(scores, present)
    return np.nansum(each, axis=0) / max(1, np.isfinite(each[:, 0]).sum())


def over_pairs[R](function: Callable[[jax.Array, jax.Array], R], views: Sequence[jax.Array]) -> R:
    """The mean of `function` over all pairs of equally shaped views. It is traced once."""
    if len(views) == 2:  # On a CPU, a vmap over one pair gets slower kernels.
        return function(views[0], views[1])
    left, right = (jnp.stack(side) for side in zip(*itertools.combinations(views, 2), strict=True))
    return jax.tree.map(jnp.mean, jax.vmap(function)(left, right))


@dataclasses.dataclass(frozen=True)
class Objective(Protocol):
    """A loss on the codes that two networks give to two views of the same rows.

    Subclass it, declare settings as fields, and write `loss`. Training encodes a batch of each
    view, calls `loss`, and passes its gradient back through the networks. With more than two views
    it is called for each pair, and each term is averaged. The study sets `components` and `ridge`.
    """

    components: int = setting(1)
    """How many correlated directions are wanted; the codes may be wider."""
    ridge: Scalar = setting(0.0, traced=True)
    """What to add to the diagonal of each code's covariance. It is traced."""

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        """Compute the loss on a batch. It must be a pure function that JAX can differentiate.

        Args:
            a: One view's codes, of shape (n, width).
            b: The other view's codes for the same rows, of the same shape.

        Returns:
            Scalar terms by name. Their sum is minimised, and each gets a curve.
        """


def _dcca_loss(objective: Objective, a: jax.Array, b: jax.Array, *, squared: bool) -> Terms:
    """Return the distance from perfect correlation, whose curve suits a log scale."""
    top = objective.components if objective.components < a.shape[1] else None
    found = total_correlation(a, b, ridge=objective.ridge, squared=squared, top=top)
    return {"correlation": objective.components - found}


@dataclasses.dataclass(frozen=True)
class CorrelationSum(Objective):
    """k - sum_i r_i, over the k largest canonical correlations.

    See Andrew et al., "Deep canonical correlation analysis" (2013).
    """

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        return _dcca_loss(self, a, b, squared=False)


@dataclasses.dataclass(frozen=True)
class CorrelationSquares(Objective):
    """k - sum_i r_i^2: the same correlations, with no singular value decomposition to take.

    The sum is Pillai's trace ("Some new test criteria in multivariate analysis", 1955).
    """

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        return _dcca_loss(self, a, b, squared=True)


OBJECTIVES = Registry[Objective](
    "objective", Objective, lambda: {"sum": CorrelationSum, "squares": CorrelationSquares}
)


class DecodedView(NamedTuple):
    """A view `x`, and its decoder's `outputs` before any activation."""

    outputs: jax.Array
    x: jax.Array
    bounded: bool
    """Whether the view is in [0, 1] and its decoder ends in a sigmoid."""


def correlated_autoencoder_loss(
    views: Sequence[DecodedView], agreement: Terms, weight: Scalar
) -> Terms:
    """The views' reconstruction errors, plus `weight` times an objective's terms on their codes:

        L(g1(f1(x)), x) + L(g2(f2(y)), y) - weight corr(f1(x), f2(y))

    See Wang et al., "On deep multi-view representation learning" (2015).
    """
    errors = {f"reconstruction{n}": reconstruction_loss(*view) for n, view in enumerate(views, 1)}
    return errors | {name: weight * term for name, term in agreement.items()}
