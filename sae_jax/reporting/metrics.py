"""The metrics that studies are scored by, with their confidence intervals."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from sae_jax.ops.inference import GroupScores


class Estimate(NamedTuple):
    """A score with its 95% interval."""

    value: float
    low: float = math.nan
    high: float = math.nan


class Metric(Protocol):
    """A score that is a function of sums over rows, so that a jackknife can leave groups out."""

    name: str
    """The scores are stored in the columns `val_NAME` and `test_NAME`."""
    sign: int
    """1 if a higher score is better, and -1 if a lower one is."""
    beside: tuple[str, ...] = ()
    """Columns that the summary shows beside the score, such as the sparsity that it came at."""
    optional_scores: tuple[str, ...] = ()
    """Columns of further scores, which the summary shows if the run has them."""
    traded: tuple[str, ...] = ()
    """Settings that trade sparsity for a better score, so that a scan of one has no winner."""

    @property
    def criterion(self) -> str:
        """The column by which trials are selected, in the direction of `sign`."""
        return f"val_{self.name}"

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Each row's contribution to the sums, with shape (rows, terms)."""

    def value(self, sums: np.ndarray) -> np.ndarray:
        """The score, from sums whose last axis has the terms."""
        return sums[..., 0] / sums[..., 1]

    def bound(self, sums: np.ndarray) -> float:
        """The score's largest possible magnitude, where that depends on the data."""
        return math.inf

    def estimate(self, groups: GroupScores) -> Estimate:
        """The score with its 95% interval."""
        margin = groups.quantile * groups.variance**0.5
        return Estimate(groups.value, groups.value - margin, groups.value + margin)

    def show(self, value: float) -> str:
        return f"{value:.4g}"

    def show_gain(self, difference: float) -> str:
        return self.show(difference)

    def show_interval(self, low: float | None, high: float | None, *, of_gain: bool = False) -> str:
        """The interval as text, which is empty if either end is unknown."""
        if low is None or high is None or not np.isfinite([low, high]).all():
            return ""
        show = self.show_gain if of_gain else self.show
        return f"{show(low)} to {show(high)}"

    def score(self, outputs: np.ndarray, truth: np.ndarray) -> float | None:
        """The score of these rows, or None if there are none."""
        return float(self.value(self.tally(outputs, truth).sum(axis=0))) if len(truth) else None


class Accuracy(Metric):
    name, sign = "accuracy", 1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.c_[outputs.argmax(axis=1) == truth, np.ones(len(truth))]

    def estimate(self, groups: GroupScores) -> Estimate:
        """Wilson's interval, at the effective sample size that the groups' variance implies."""
        p, z, rows = min(max(groups.value, 0), 1), groups.quantile, groups.sizes.sum()
        # If all groups score alike, nothing shows that their rows are independent: count groups.
        n = groups.effective / groups.inflation
        if groups.variance > 1e-15:
            n = min(max(p * (1 - p) / groups.variance, n), rows / groups.inflation)
        centre, margin = p + z**2 / (2 * n), z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        low, high = ((centre + side * margin) / (1 + z**2 / n) for side in (-1, 1))
        return Estimate(p, max(min(low, p), 0.0), min(max(high, p), 1.0))

    def show(self, value: float) -> str:
        return f"{value:.2%}"

    def show_gain(self, difference: float) -> str:
        return f"{100 * difference:.2f} points"


class SquaredError(Metric):
    name, sign = "mse", -1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = (outputs - truth).reshape(len(truth), -1)
        return np.c_[np.mean(errors**2, axis=1, dtype=float), np.ones(len(truth))]

    def estimate(self, groups: GroupScores) -> Estimate:
        """The interval is symmetric on a log scale, since squared errors are skewed."""
        spread = groups.quantile * groups.variance**0.5 / (groups.value or 1)
        factor = math.exp(spread) if spread < 700 else math.inf
        return Estimate(groups.value, groups.value / factor, groups.value * factor)


class TotalCorrelation(Metric):
    """The sum of the components' correlations, as a mean over the pairs of views.

    `outputs` has shape (rows, views, components), and `truth` marks the views that each row has.
    """

    name, sign = "correlation", 1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        left, right = np.triu_indices(outputs.shape[1], 1)
        both = (truth[:, left] & truth[:, right])[..., None] * np.ones(outputs.shape[2])
        a, b = outputs[:, left] * both, outputs[:, right] * both
        terms = np.stack([both, a, b, a * a, b * b, a * b], axis=1).reshape(len(a), -1)
        # The last two terms carry the number of components through the sum, as their ratio.
        return np.c_[terms, np.broadcast_to([outputs.shape[2], 1], (len(a), 2))]

    def bound(self, sums: np.ndarray) -> float:
        return float(sums[-2] / sums[-1])

    def value(self, sums: np.ndarray) -> np.ndarray:
        n, a, b, aa, bb, ab = np.split(sums[..., :-2], 6, axis=-1)
        counted, n = np.maximum(np.sum(n > 2, axis=-1), 1), np.where(n > 2, n, np.nan)
        spreads = [squares - sums**2 / n for squares, sums in ((aa, a), (bb, b))]
        varies = (spreads[0] > 1e-12 * aa) & (spreads[1] > 1e-12 * bb)
        norms = np.sqrt(np.where(varies, spreads[0] * spreads[1], np.inf))
        components = sums[..., -2] / sums[..., -1]
        return np.nansum((ab - a * b / n) / norms, axis=-1) * components / counted

    def estimate(self, groups: GroupScores) -> Estimate:
        """The interval uses Fisher's z of the mean correlation, so that it stays in range."""
        if groups.bound == math.inf:  # Older runs store no bound.
            return super().estimate(groups)
        mean = float(np.clip(groups.value / groups.bound, 1e-12 - 1, 1 - 1e-12))
        spread = groups.quantile * groups.variance**0.5 / groups.bound / (1 - mean**2)
        low, high = (groups.bound * math.tanh(math.atanh(mean) + side * spread) for side in (-1, 1))
        return Estimate(groups.value, low, high)

    def show(self, value: float) -> str:
        return f"{value:.2f}"
