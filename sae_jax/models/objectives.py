"""What two views' codes are trained on."""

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
    """Subclass this, declare settings as fields, and write `loss`. The study fills in these two."""

    components: int = setting(1)
    """How many correlated directions are wanted; the codes may be wider."""
    ridge: Scalar = setting(0.0, traced=True)

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        """Named terms, whose sum is minimised, for a batch of paired codes (n, width).

        With more than two views, each term is averaged over their pairs.
        """


def _shortfall(objective: Objective, a: jax.Array, b: jax.Array, *, squared: bool) -> Terms:
    # From perfect correlation: the same gradient, and a curve that suits a log scale.
    top = objective.components if objective.components < a.shape[1] else None
    found = total_correlation(a, b, ridge=objective.ridge, squared=squared, top=top)
    return {"correlation": objective.components - found}


@dataclasses.dataclass(frozen=True)
class CorrelationSum(Objective):
    """k - sum_i r_i, over the k largest canonical correlations.

    See Andrew et al., "Deep canonical correlation analysis" (2013).
    """

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        return _shortfall(self, a, b, squared=False)


@dataclasses.dataclass(frozen=True)
class CorrelationSquares(Objective):
    """k - sum_i r_i^2: the same correlations, with no singular value decomposition to take.

    The sum is Pillai's trace ("Some new test criteria in multivariate analysis", 1955).
    """

    def loss(self, a: jax.Array, b: jax.Array) -> Terms:
        return _shortfall(self, a, b, squared=True)


OBJECTIVES = Registry[Objective](
    "objective", Objective, lambda: {"sum": CorrelationSum, "squares": CorrelationSquares}
)


class Rebuilt(NamedTuple):
    """A view, and its decoder's output before any activation."""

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
