"""The losses of deep CCA, which train the codes of paired views to correlate."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax

from sae_jax.models.autoencoder import reconstruction_loss
from sae_jax.ops.correlation import total_correlation
from sae_jax.optimize.process import Terms
from sae_jax.settings import Registry, Scalar, setting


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


class Rebuilt(NamedTuple):
    """A view `x`, and its decoder's `outputs` before any activation."""

    outputs: jax.Array
    x: jax.Array
    bounded: bool
    """Whether the view is in [0, 1] and its decoder ends in a sigmoid."""


def correlated_autoencoder_loss(
    views: Sequence[Rebuilt], agreement: Terms, weight: Scalar
) -> Terms:
    """The views' reconstruction errors, plus `weight` times an objective's terms on their codes:

        L(g1(f1(x)), x) + L(g2(f2(y)), y) - weight corr(f1(x), f2(y))

    See Wang et al., "On deep multi-view representation learning" (2015).
    """
    errors = {f"reconstruction{n}": reconstruction_loss(*view) for n, view in enumerate(views, 1)}
    return errors | {name: weight * term for name, term in agreement.items()}
