"""What a study is scored by, and the interval of such a score."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from sae_jax.ops.inference import GroupScores


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Metric(Protocol):
    """A score that is a function of sums over rows, so that groups of rows can be left out."""

    @property
    def name(self) -> str:
        """Its scores are the columns `val_NAME` and `test_NAME`."""

    @property
    def sign(self) -> int:
        """1 where a higher score is better, else -1."""

    @property
    def criterion(self) -> str:
        """The column that selects among trials, in the direction of `sign`."""
        return f"val_{self.name}"

    @property
    def beside(self) -> tuple[str, ...]:
        """Columns without which a score cannot be read."""
        return ()

    @property
    def in_model(self) -> tuple[str, ...]:
        """Further scores, which only some data has."""
        return ()

    @property
    def traded(self) -> tuple[str, ...]:
        """Settings that buy a better score with a denser code, so that no value is the best."""
        return ()

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """What each row adds to the sums, as (n, terms)."""

    def value(self, sums: np.ndarray) -> np.ndarray:
        """The score, from sums whose last axis has the terms."""
        return sums[..., 0] / sums[..., 1]

    def bound(self, sums: np.ndarray) -> float:
        """The largest size that the score can have, if only the data can tell."""
        return math.inf

    def estimate(self, units: GroupScores) -> Estimate:
        """The score with its 95% interval."""
        margin = units.quantile * units.variance**0.5
        return Estimate(units.value, units.value - margin, units.value + margin)

    def show(self, value: float) -> str:
        return f"{value:.4g}"

    def score(self, outputs: np.ndarray, truth: np.ndarray) -> float | None:
        """None without rows."""
        return float(self.value(self.tally(outputs, truth).sum(axis=0))) if len(truth) else None


class Accuracy(Metric):
    name, sign = "accuracy", 1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.c_[outputs.argmax(axis=1) == truth, np.ones(len(truth))]

    def estimate(self, units: GroupScores) -> Estimate:
        """Wilson's interval, for as many independent rows as would vary this much."""
        p, z, rows = min(max(units.value, 0), 1), units.quantile, units.sizes.sum()
        # With all groups alike, nothing shows that rows within a group are independent.
        n = units.effective / units.inflation
        if units.variance > 1e-15:
            n = min(max(p * (1 - p) / units.variance, n), rows / units.inflation)
        centre, margin = p + z**2 / (2 * n), z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        low, high = ((centre + side * margin) / (1 + z**2 / n) for side in (-1, 1))
        return Estimate(p, max(min(low, p), 0.0), min(max(high, p), 1.0))

    def show(self, value: float) -> str:
        return f"{value:.2%}"


class SquaredError(Metric):
    name, sign = "mse", -1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        errors = (outputs - truth).reshape(len(truth), -1)
        return np.c_[np.mean(errors**2, axis=1, dtype=float), np.ones(len(truth))]

    def estimate(self, units: GroupScores) -> Estimate:
        """On a log scale, since squared errors are skewed."""
        spread = units.quantile * units.variance**0.5 / (units.value or 1)
        factor = math.exp(spread) if spread < 700 else math.inf
        return Estimate(units.value, units.value / factor, units.value * factor)


class TotalCorrelation(Metric):
    """The sum of the components' correlations, as a mean over the pairs of views.

    Its outputs are scores (rows, views, components), and its truth says which views a row has.
    """

    name, sign = "correlation", 1

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        left, right = np.triu_indices(outputs.shape[1], 1)
        both = (truth[:, left] & truth[:, right])[..., None] * np.ones(outputs.shape[2])
        a, b = outputs[:, left] * both, outputs[:, right] * both
        terms = np.stack([both, a, b, a * a, b * b, a * b], axis=1).reshape(len(a), -1)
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

    def estimate(self, units: GroupScores) -> Estimate:
        """On Fisher's scale of the mean correlation, so that it stays in its range."""
        margin = units.quantile * units.variance**0.5
        if units.bound == math.inf:  # Release 0.2.0 stored none.
            return Estimate(units.value, units.value - margin, units.value + margin)
        mean = float(np.clip(units.value / units.bound, 1e-12 - 1, 1 - 1e-12))
        spread = margin / units.bound / (1 - mean**2)
        low, high = (units.bound * math.tanh(math.atanh(mean) + side * spread) for side in (-1, 1))
        return Estimate(units.value, low, high)

    def show(self, value: float) -> str:
        return f"{value:.2f}"
